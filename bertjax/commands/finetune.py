"""`bertjax.finetune`: resolves the recipe, reads the dataset and starts the fine-tuning runs."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bertjax.commands.language_models import (
    TRANSLATION_TASK,
    configure_translator,
    finetune_translator,
    resolve_language_model_recipe,
)
from bertjax.commands.pretrain import Run
from bertjax.commands.run_group import RunArguments, merge_overrides, read_group_arguments, save_group_arguments
from bertjax.core.config import Overrides, flatten_config, parse_overrides, require, to_dict, validate_override_paths
from bertjax.core.files import PathLike, is_remote, read_json, write_json
from bertjax.core.log import log_info
from bertjax.data.labeled.task_registry import find_task
from bertjax.recipes.adaptation import Adapt, resolve_recipe
from bertjax.recipes.finetuning import FINETUNE
from bertjax.recipes.lookup import RECIPES, find_recipe
from bertjax.runs.description import read_description
from bertjax.runs.experiment import Experiment
from bertjax.runs.resume_config import resolve_run_config
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.finetuning.config import LabeledTaskConfig

if TYPE_CHECKING:
    from bertjax.data.labeled.splits import DatasetSplits

_TIMING_KEYS = ("tokens_per_s", "seconds")
_DATA_DERIVED_PATHS = (
    "task.name",
    *(f"task.head.{name}" for name in ("form", "labels", "problem", "pairs", "columns")),
)


def finetune(
    *,
    task: str,
    data: PathLike | Any,
    workdir: PathLike,
    init: PathLike | None = None,
    recipe: str | Experiment | None = None,
    set: Overrides = (),
    split: str | None = None,
    features: Literal["last", "mix"] | None = None,
    patience: int | None = None,
    seeds: int | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    problem: str | None = None,
    encoding: str | None = None,
) -> Run:
    """Fine-tune a model on a labeled task or a custom table, and evaluate it. Repeat the call to resume.

    A resumed run uses its saved config, columns and split, except for the arguments that are passed again.

    Args:
        task: classify for a custom table; cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, snli, squad, squad2,
            swag, ner or clinc150; or translate, for a directory of line-aligned files such as train.en and train.de.
        data: A directory with the publisher's files or with train.*, dev.* and test.*; one file; or tfds:NAME.
        workdir: The run directory.
        init: The initial model: a hub name, a Hugging Face directory or a run. By default BERT-Base.
        recipe: A name from `bertjax recipes`, or file.py:NAME. By default the learning rate and the epoch count are
            derived from the model size and the dataset size.
        set: A config override as path=value.
        split: The split to evaluate. By default dev, then test, then held_out (a 10% validation split of train).
        features: Freeze the encoder, and train a head on its last layer or on a learned mix of its layers.
        patience: Early stopping: stop after this many evaluations without improvement, and select the best checkpoint.
        seeds: The number of runs, in seed_0, seed_1 and so on. Their mean and standard deviation are reported.
        text_column: The text column, by name or 1-based index. By default that of the --init model, or else detected.
        pair_column: The column of a pair's second text, by name or 1-based index.
        label_column: The label column, by name or 1-based index, or a comma-separated list of binary columns.
        problem: For classify: single_label, multi_label or regression. By default it is inferred from the labels.
        encoding: The encoding of text files that are not UTF-8, UTF-16 or Windows-1252.
    """
    recipe = find_recipe(recipe) if recipe else None
    columns: dict[str, Any] = {"text_column": text_column, "pair_column": pair_column, "label_column": label_column}
    overrides = _collect_changes(set, features, patience)
    validate_finetune_arguments(
        task=task, init=init, recipe=recipe, set=overrides, features=features, seeds=seeds, problem=problem, **columns
    )
    if task == TRANSLATION_TASK:
        return finetune_translator(data, workdir, init, recipe, overrides, split=split, encoding=encoding)

    run_directory = RunDirectory(workdir)
    arguments = RunArguments(init=os.fspath(init) if init else None, recipe=recipe, changes=overrides, seeds=seeds)
    saved_arguments = (
        RunArguments() if is_remote(workdir) or run_directory.is_run else read_group_arguments(run_directory.path)
    )
    merged_arguments = saved_arguments.merge(arguments)
    is_group = (merged_arguments.seeds or 1) > 1
    require(not (is_group and is_remote(workdir)), "With --seeds, --workdir must be on a local or mounted disk.")
    candidate_runs = map(RunDirectory, sorted(run_directory.path.glob("seed_*"))) if is_group else [run_directory]
    resumed_run = next((candidate for candidate in candidate_runs if candidate.is_run and candidate.latest_step), None)
    saved_experiment = resumed_run.read_experiment() if resumed_run else None
    if resumed_run and saved_experiment and not isinstance(saved_experiment.task, LabeledTaskConfig):
        raise resumed_run.make_resume_error("it is not a fine-tuning run")
    # Validate the overrides before reading the data and importing JAX.
    language_model_recipe = resolve_language_model_recipe(recipe, merged_arguments.init, workdir, allow_download=False)
    _apply_changes(
        saved_experiment
        if saved_experiment and not recipe
        else resolve_finetuning_recipe(language_model_recipe, merged_arguments.init),
        overrides,
    )

    from bertjax.commands.finetuning.split_assignment import PROBLEM_NAMES
    from bertjax.commands.finetuning.training_record import read_split_record
    from bertjax.data.labeled.splits import read_splits

    if resumed_run and saved_experiment:
        head, record = saved_experiment.task.head, read_split_record(resumed_run.path)
        split, encoding = (split or record.split, encoding or record.encoding) if record else (split, encoding)
        problem = problem or (PROBLEM_NAMES[head.problem] if task == saved_experiment.task.name == "classify" else None)
    else:
        initial_model_name = merged_arguments.init or (merged_arguments.recipe and merged_arguments.recipe.init_from)
        head = read_description(initial_model_name, hub=True).head if initial_model_name else None
    splits = read_splits(
        task, data, problem=problem, encoding=encoding, head=head, is_ancestor=not saved_experiment, **columns
    )
    if not is_group:
        return finetune_splits(splits, workdir, arguments, split=split)
    _check_seeds_directory(run_directory)
    with save_group_arguments(run_directory.path, merged_arguments):
        return finetune_splits(splits, workdir, arguments, saved_arguments, split=split)


def validate_finetune_arguments(
    *,
    task: str,
    init: PathLike | None = None,
    recipe: str | Experiment | None = None,
    set: Overrides = (),
    features: str | None = None,
    patience: int | None = None,
    seeds: int | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    problem: str | None = None,
) -> None:
    """Run the validation of `finetune` that opens no run, model or data."""
    overrides = _collect_changes(set, features, patience)
    require(seeds is None or seeds > 0, f"--seeds {seeds} must be 1 or more.")
    if task == TRANSLATION_TASK:
        has_unsupported_option = features or (seeds or 1) > 1 or text_column or pair_column or label_column or problem
        require(
            not has_unsupported_option, "--features, --seeds, --problem and the columns do not apply to translation."
        )
    else:
        find_task(task)
        for path in overrides:
            require(
                not path.startswith(_DATA_DERIVED_PATHS),
                f"{path} comes from --task and the data. Remove it from --set.",
            )
    if not recipe:  # The model is that of --init or of the resumed run, so it may be of any type.
        model_paths = [path for path in overrides if path.startswith("model.")]
        if model_paths and not init:  # --init may be a model type that the user defined.
            fields = {name: None for builtin_recipe in RECIPES.values() for name in vars(builtin_recipe.model)}
            validate_override_paths({"model": fields}, model_paths)
        head_paths = [path for path in overrides if path.startswith("task.head.") and task != TRANSLATION_TASK]
        validate_override_paths(FINETUNE, head_paths)  # Which of their values are valid also depends on the model.
        overrides = {path: value for path, value in overrides.items() if path not in (*model_paths, *head_paths)}
    if task == TRANSLATION_TASK:
        configure_translator(find_recipe(recipe or "transformer_small"), overrides)
    else:
        _apply_changes(
            resolve_finetuning_recipe(
                resolve_language_model_recipe(recipe, init, None, allow_download=False) if recipe else None, init
            ),
            overrides,
        )


def finetune_splits(
    splits: "DatasetSplits",
    workdir: PathLike,
    arguments: RunArguments,
    defaults: RunArguments | None = None,
    **options: Any,
) -> Run:
    """Start or resume one run, or one for each seed.

    Args:
        defaults: Values for omitted arguments. They apply only to runs that have not started.
    """
    from bertjax.commands.finetuning import finetune as job

    run_directory, merged_arguments = RunDirectory(workdir), (defaults or RunArguments()).merge(arguments)
    if (seed_count := merged_arguments.seeds or 1) > 1:
        _check_seeds_directory(run_directory)
        recipe = resolve_finetuning_recipe(
            resolve_language_model_recipe(merged_arguments.recipe, merged_arguments.init, workdir, allow_download=True),
            merged_arguments.init,
        )
        first_seed, runs = _apply_changes(recipe, merged_arguments.changes).train.seed, []
        for seed in range(first_seed, first_seed + seed_count):
            seed_arguments = replace(arguments.with_changes({"train.seed": seed}), seeds=1)
            runs.append(
                finetune_splits(splits, run_directory.path / f"seed_{seed}", seed_arguments, defaults, **options)
            )
        write_json(run_directory.report_path, report := _aggregate_seeds(runs))
        return Run(report, workdir=str(run_directory.path))

    saved_experiment = run_directory.read_experiment() if run_directory.is_run and run_directory.latest_step else None
    if saved_experiment and not isinstance(saved_experiment.task, LabeledTaskConfig):
        raise run_directory.make_resume_error("it is not a fine-tuning run")
    arguments = arguments if saved_experiment else merged_arguments
    init = arguments.init
    recipe = resolve_finetuning_recipe(
        resolve_language_model_recipe(arguments.recipe, init, workdir, allow_download=True), init
    )
    recipe, recipe_overrides, adapt = resolve_recipe(recipe)
    base_experiment, overrides, is_saved = resolve_run_config(
        run_directory, recipe if arguments.recipe else None, arguments.changes
    )
    experiment = base_experiment or recipe
    if is_saved:
        adapt = None
    else:
        recipe_overrides = {
            path: value for path, value in recipe_overrides.items() if not path.startswith(_DATA_DERIVED_PATHS)
        }
        overrides = merge_overrides(recipe_overrides, overrides)
        adapt = _reuse_saved_values(adapt, saved_experiment) if adapt and saved_experiment else adapt
    overrides = _add_default_selection(experiment, overrides)
    init = init or experiment.init_from or (saved_experiment.init_from if saved_experiment else None)
    if not init and experiment.model.is_bert:
        init = f"google-bert/bert-base-{'cased' if splits.task == 'ner' else 'uncased'}"
        log_info(f"No --init was given, so the model is initialized from {init}.")
    experiment = replace(experiment, init_from=init or None)
    options |= {"is_saved": is_saved, "is_init_given": bool(arguments.init)}
    with run_directory.acquire_run_lock():
        report = job.run_finetuning(
            experiment, splits, run_directory, overrides=overrides, compute_overrides=adapt, **options
        )
    return Run(report, workdir=str(run_directory.path))


def _collect_changes(overrides: Overrides, features: str | None, patience: int | None) -> dict[str, Any]:
    feature_overrides: dict[str, Any] = {"train.frozen": True, "task.head.features": features} if features else {}
    return feature_overrides | ({} if patience is None else {"train.patience": patience}) | parse_overrides(overrides)


def _add_default_selection(experiment: Experiment, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Early stopping monitors the task's primary metric, unless `train.select` is set."""
    needs_metric = str(changes.get("train.patience")).lower() not in ("none", "null") and not experiment.train.select
    return ({"train.select": "main"} if needs_metric else {}) | dict(changes)


def _apply_changes(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    return experiment.set(_add_default_selection(experiment, changes))


def _reuse_saved_values(adapt: Adapt, saved_experiment: Experiment) -> Adapt:
    """Wrap `adapt` to return the saved values, so that a resumed run's computed defaults do not change."""
    saved_values = flatten_config(to_dict(saved_experiment))
    return lambda experiment, example_count: {
        path: saved_values[path] for path in adapt(experiment, example_count) if path in saved_values
    }


def _check_seeds_directory(run_directory: RunDirectory) -> None:
    is_available = not run_directory.is_run and (
        not run_directory.report_path.exists() or "seeds" in read_json(run_directory.report_path)
    )
    require(is_available, f"{run_directory.root} holds another run or report. Choose another --workdir for --seeds.")


def resolve_finetuning_recipe(recipe: str | Experiment | None, init: PathLike | None) -> Experiment:
    experiment = find_recipe(recipe) if recipe else FINETUNE
    if isinstance(experiment.task, LabeledTaskConfig):
        return experiment
    name = next((name for name, builtin_recipe in RECIPES.items() if builtin_recipe is experiment), "This recipe")
    require(
        experiment.model.is_bert and (init or experiment is RECIPES["bert_base"]),
        f"{name} is for pre-training. Run `bertjax pretrain` with it, and give that run or any other model as --init.",
    )
    return FINETUNE  # The architecture comes from --init.


def _aggregate_seeds(runs: Sequence[Run]) -> dict[str, Any]:
    """Return each metric's mean and standard deviation (`spread`). Selecting the best seed would bias the result."""
    first_run = runs[0]
    metric_names = [name for name, value in first_run.items() if isinstance(value, float) and name not in _TIMING_KEYS]
    report = {name: first_run[name] for name in ("task", "split", "examples", "train_examples", "main", "selected_on")}
    report |= {"seen_in_training": first_run["seen_in_training"]}
    report |= {name: statistics.mean(run[name] for run in runs) for name in metric_names}
    report["spread"] = {name: statistics.stdev(run[name] for run in runs) for name in metric_names}
    return report | {"seeds": {Path(run.workdir).name: run[run.main] for run in runs}}
