"""The saved arguments of a command that starts several runs: `finetune --seeds` and `suite`.

A run that has started resumes with its saved config. These arguments apply to the runs that have not started.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bertjax.core.config import from_dict, to_dict
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.files import read_json, write_json
from bertjax.recipes.adaptive import AdaptiveRecipe
from bertjax.runs.experiment import Experiment

ARGUMENTS_FILE = ".arguments.json"
_LENGTH_PATHS = {"train.steps", "train.epochs"}


def merge_overrides(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """`second` takes precedence. Its `train.steps` or `train.epochs` replaces both of those in `first`."""
    replaced_paths = _LENGTH_PATHS if _LENGTH_PATHS & second.keys() else set()
    return {path: value for path, value in first.items() if path not in replaced_paths} | dict(second)


@dataclass(frozen=True, kw_only=True)
class RunArguments:
    """None and an empty value mean that the argument was omitted. Only a group uses `seeds` and `rates`."""

    init: str | None = None
    recipe: Experiment | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    seeds: int | None = None
    rates: tuple[float, ...] = ()

    def merge(self, other: "RunArguments") -> "RunArguments":
        """Return these arguments, overridden by those that are set in `other`."""
        return RunArguments(
            init=other.init or self.init,
            recipe=other.recipe or self.recipe,
            changes=merge_overrides(self.changes, other.changes),
            seeds=other.seeds or self.seeds,
            rates=other.rates or self.rates,
        )

    def with_changes(self, changes: Mapping[str, Any]) -> "RunArguments":
        return self.merge(RunArguments(changes=changes))


def read_group_arguments(directory: Path) -> RunArguments:
    """Return empty arguments unless a run has a checkpoint, so that a command that failed early has no effect."""
    path = directory / ARGUMENTS_FILE
    if not (path.exists() and any(directory.glob("**/checkpoints/[0-9]*"))):
        return RunArguments()
    values = read_json(path)
    try:
        recipe = values["recipe"]
        recipe = recipe and from_dict(AdaptiveRecipe if "base_recipe" in recipe else Experiment, recipe)
        values |= {"recipe": recipe, "rates": tuple(values["rates"])}
        return RunArguments(**values)
    except (KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error!r}). Delete it, and repeat the original arguments.") from None


@contextlib.contextmanager
def save_group_arguments(directory: Path, arguments: RunArguments) -> Iterator[None]:
    """The recipe is saved by value, so reading it runs no code. Rejected arguments are rolled back."""
    path, init_path = directory / ARGUMENTS_FILE, Path(arguments.init or "").expanduser()
    previous_arguments = read_json(path) if path.exists() else None
    if arguments.init and init_path.exists():
        arguments = replace(arguments, init=os.fspath(init_path.resolve()))
    overrides = {name: value.item() if hasattr(value, "item") else value for name, value in arguments.changes.items()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_json(path, to_dict(replace(arguments, changes=overrides)))
    except OSError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror}. Choose another --workdir.") from None
    try:
        yield
    except (ConfigError, DataError):
        if previous_arguments:
            write_json(path, previous_arguments)
        raise
