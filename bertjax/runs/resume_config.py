"""Merges a run's saved config with the recipe and the overrides of the command that resumes it."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from bertjax.core.config import apply_overrides, flatten_config, to_dict
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RESUMABLE_PATHS, RunDirectory

_LENGTH_PATHS = {"train.steps", "train.epochs", "train.max_epochs"}


class ResolvedConfig(NamedTuple):
    base: Experiment | None  # None for a new run with no recipe.
    overrides: dict[str, Any]  # To apply to `base`.
    is_saved: bool  # If true, `base` already includes the defaults that depend on the data and the model.


def resolve_run_config(
    run_directory: RunDirectory, recipe: Experiment | None, overrides: Mapping[str, Any]
) -> ResolvedConfig:
    """Retain each saved value unless it is in `overrides` or `recipe` differs there from the recorded recipe.

    `recipe` is None unless the user named one. `run_directory` records it in config.json when training starts.
    """
    values = {}
    if recipe:
        values = to_dict({field.name: getattr(recipe, field.name) for field in fields(Experiment)})
        run_directory.provenance["recipe"] = values
    if not (run_directory.is_run and run_directory.latest_step):
        return ResolvedConfig(recipe, dict(overrides), False)
    saved = run_directory.read_experiment()
    if recipe is None:
        return ResolvedConfig(saved, dict(overrides), True)

    recorded, current = (
        flatten_config(run_directory.read_run_config().get("provenance", {}).get("recipe", {})),
        flatten_config(values),
    )
    edits = {path: current[path] for path in recorded.keys() & current.keys() if current[path] != recorded[path]}
    if not recorded or {"model.kind", "task.kind"} & edits.keys():
        # The edits are unknown. `RunDirectory.validate_resume` rejects differences outside `RESUMABLE_PATHS`.
        recipe = replace(recipe, init_from=recipe.init_from or saved.init_from)
        return ResolvedConfig(recipe, _get_resumable_values(saved, recipe, overrides) | dict(overrides), False)
    # The saved train.steps already includes the earlier cap, so a new cap applies to the recipe's.
    if _LENGTH_PATHS & edits.keys() or ("train.max_epochs" in overrides and not saved.train.epochs):
        edits |= {path: current[path] for path in _LENGTH_PATHS}
    edits = {path: value for path, value in edits.items() if path not in overrides}
    return ResolvedConfig(apply_overrides(saved, edits), dict(overrides), True)


def _get_resumable_values(saved: Experiment, recipe: Experiment, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved values of the fields that a resume may change, as overrides for `recipe`."""
    values = flatten_config(to_dict(saved))
    paths = (RESUMABLE_PATHS - _LENGTH_PATHS) | ({"train.select"} if saved.train.select else set())
    if not _LENGTH_PATHS & overrides.keys():
        paths.add("train.epochs" if saved.train.epochs else "train.steps")
    paths = {path for path in paths if path.startswith("train.") or saved.model.kind == recipe.model.kind}
    return {path: values[path] for path in sorted(paths & values.keys())}
