"""Validates a command before `launch` allocates machines for it. It reads no data, no model and no bucket."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.commands.finetune import resolve_finetuning_recipe, validate_finetune_arguments
from bertjax.commands.flags import get_flag_specs, parse_flags
from bertjax.commands.pretrain import validate_pretrain_arguments
from bertjax.commands.pretraining.validation import validate_experiment
from bertjax.commands.registry import COMMON_OPTIONS, resolve_command, split_command
from bertjax.commands.study import validate_study_arguments
from bertjax.core.config import parse_overrides, require, validate_override_paths
from bertjax.core.errors import ConfigError
from bertjax.core.files import is_remote
from bertjax.core.log import log_info
from bertjax.core.user_modules import run_user_file
from bertjax.recipes.lookup import RECIPES, find_bert_recipe
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.language_config import LanguageModelConfig
from bertjax.training.schedule import TrainingPlan


class Target(NamedTuple):
    """The launcher's description of the machines that will run the command."""

    device_count: int  # The job's device count, or a divisor of it.
    is_remote: bool = False  # The workers cannot access this machine's files.
    uploads: Sequence[Path] | None = None  # If given, the only relative paths that exist on the workers.


def validate_command(arguments: Sequence[str], target: Target) -> None:
    """Raise the ConfigError that the command's flags, recipe or overrides would raise on the workers."""
    command, flags = split_command(arguments)
    options = [*get_flag_specs(resolve_command(command)), *COMMON_OPTIONS]
    values = {option.name: option.default for option in options} | parse_flags(command, options, flags, [])
    if not _are_python_files_readable(command, values, target):
        return
    with _disable_gpu_preallocation():
        for file in values["definitions"]:
            run_user_file(file, "definitions")
        if command == "pretrain":
            _validate_pretrain(values, target)
        elif command == "finetune":
            _call_with_known_arguments(validate_finetune_arguments, values)
        elif command == "study":
            _call_with_known_arguments(validate_study_arguments, values)
        elif command == "suite":
            resolve_finetuning_recipe(values["recipe"], values["init"]).set(values["set"])
        elif command in ("inspect", "bench step", "bench data"):
            find_bert_recipe(values["recipe"], values["set"], command)
        elif command == "evaluate":  # Its config comes from --model, so only the paths can be checked.
            paths = parse_overrides(values["set"])
            _require_any_valid(list(RECIPES.values()), lambda recipe: validate_override_paths(recipe, paths))


def _validate_pretrain(values: dict[str, Any], target: Target) -> None:
    recipe = _call_with_known_arguments(validate_pretrain_arguments, values)
    if values["dry_run"]:
        return
    overrides, workdir = parse_overrides(values["set"]), values["workdir"]
    is_run_readable = not (target.is_remote or is_remote(workdir))
    if is_run_readable and (run := RunDirectory(workdir)).is_run and run.latest_step:
        (recipe or run.read_experiment()).set(overrides)
        return

    def validate_new_run(candidate: Experiment) -> None:
        experiment = candidate.set(overrides)
        if not (values["init"] or experiment.init_from):  # Otherwise that model's config replaces the recipe's.
            validate_experiment(experiment)
        if recipe or "train.batch_size" in overrides:  # A default recipe's batch size is rounded to the devices.
            try:
                TrainingPlan(experiment.train, (), target.device_count).validate_batch_size()
            except ConfigError as error:
                remedy = " To resume an existing run on these devices, omit --recipe and train.batch_size."
                raise ConfigError(f"{error}{'' if is_run_readable else remedy}") from None

    _require_any_valid([recipe] if recipe else _list_default_recipes(bool(values["init"])), validate_new_run)


def _list_default_recipes(has_init: bool) -> list[Experiment]:
    """Return the recipes that `pretrain` can select, depending on the corpus, the devices and --init."""
    if has_init:
        return [
            RECIPES["continued"],
            *(recipe for recipe in RECIPES.values() if isinstance(recipe.task, LanguageModelConfig)),
        ]
    return [RECIPES[f"bert_{size}_fast"] for size in ("base", "medium", "small", "mini", "tiny")]


def _require_any_valid(recipes: Sequence[Experiment], validate: Callable[[Experiment], None]) -> None:
    """If `validate` rejects every recipe, raise its error for the first."""
    errors = []
    for recipe in recipes:
        try:
            return validate(recipe)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _are_python_files_readable(command: str, values: dict[str, Any], target: Target) -> bool:
    """False if a recipe, study or definitions file may exist on the workers only."""
    reference = values["name"] if command == "study" else values.get("recipe") or ""
    recipe_file = reference if reference.endswith(".py") else reference.rpartition(":")[0]
    paths = [Path(file).expanduser() for file in (*values["definitions"], recipe_file) if file]
    for path in paths:
        if target.uploads is not None and not path.is_absolute() and ".." not in path.parts:
            is_uploaded = any(path.is_relative_to(upload) for upload in target.uploads)
            require(is_uploaded, f"{path} will not exist on the workers. Add --upload {path}.")
        elif target.is_remote and not path.is_file():
            log_info(f"{path} is not on this machine, so only the command's flags were validated.")
            return False
    return True


def _call_with_known_arguments[Result](function: Callable[..., Result], values: dict[str, Any]) -> Result:
    return function(**{name: values[name] for name in inspect.signature(function).parameters if name in values})


@contextlib.contextmanager
def _disable_gpu_preallocation() -> Iterator[None]:
    """If a user's file creates a JAX array, the launcher must not reserve the GPU memory that its job needs."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    original_value, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        if original_value is None:
            del os.environ[name]
        else:
            os.environ[name] = original_value
