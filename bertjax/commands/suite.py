"""`bertjax.suite`: a learning-rate search on each task of a benchmark, and a table of the metrics."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

from bertjax.commands.finetune import finetune_splits, resolve_finetuning_recipe
from bertjax.commands.run_group import RunArguments, read_group_arguments, save_group_arguments
from bertjax.core.config import Overrides, format_suggestion, parse_overrides, require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote, write_json
from bertjax.core.log import log_info
from bertjax.core.metrics import is_higher_better
from bertjax.recipes.finetuning import FINETUNE_PAPER
from bertjax.recipes.lookup import find_recipe
from bertjax.recipes.suites import SUITES, SuiteEntry
from bertjax.runs.experiment import Experiment

if TYPE_CHECKING:
    from bertjax.data.labeled.splits import DatasetSplits


def suite(
    name: str = "glue",
    *,
    data: PathLike,
    workdir: PathLike,
    init: PathLike | None = None,
    task: Sequence[str] = (),
    rate: Sequence[float] = (),
    recipe: str | Experiment | None = None,
    set: Overrides = (),
    seeds: int | None = None,
) -> dict[str, Any]:
    """Fine-tune on all GLUE tasks, and compare the metrics with the paper's. Repeat the call to resume.

    A resumed suite uses its saved --init, --rate, --recipe, --set and --seeds, except those that are passed again.

    Args:
        name: The suite name.
        data: A directory with one subdirectory per task, such as MRPC and SST-2.
        workdir: The output directory, for one subdirectory of runs per task and suite.json.
        init: The initial model: a hub name, a Hugging Face directory or a run. By default BERT-Base.
        task: Run only this task.
        rate: A learning rate to try, instead of the paper's four.
        recipe: A name from `bertjax recipes`, or file.py:NAME. By default finetune_paper.
        set: A config override as path=value, applied to every run.
        seeds: The number of runs at the selected learning rate. Their mean is reported.
    """
    require(name in SUITES, f"There is no suite {name}. {format_suggestion(name, SUITES)}")
    overrides, suite_tasks = parse_overrides(set), list(dict.fromkeys(entry.task for entry in SUITES[name].entries))
    tasks = [task] if isinstance(task, str) else list(task)
    for task_name in tasks:
        require(
            task_name in suite_tasks,
            f"The suite {name} has no task {task_name}. {format_suggestion(task_name, suite_tasks)}",
        )
    require(not is_remote(workdir), "A suite's --workdir must be on a local or mounted disk.")
    require(seeds is None or seeds > 0, f"--seeds {seeds} must be 1 or more.")
    require(not (rate and "train.learning_rate" in overrides), "Give --rate or --set train.learning_rate, not both.")
    output_directory = Path(workdir).expanduser()
    defaults = RunArguments(recipe=FINETUNE_PAPER, rates=SUITES[name].learning_rates).merge(
        read_group_arguments(output_directory)
    )
    arguments = RunArguments(
        init=os.fspath(init) if init else None,
        recipe=find_recipe(recipe) if recipe else None,
        changes=overrides,
        seeds=seeds,
    )
    merged_arguments = defaults.merge(arguments)
    experiment = resolve_finetuning_recipe(merged_arguments.recipe, merged_arguments.init).set(merged_arguments.changes)
    learning_rates = (
        (experiment.train.learning_rate,)
        if "train.learning_rate" in overrides
        else tuple(map(float, rate)) or defaults.rates
    )
    require(min(learning_rates) >= 0, f"--rate {min(learning_rates)} must be 0 or more.")

    splits_by_task = {
        task_name: _read_task_splits(task_name, Path(data).expanduser()) for task_name in tasks or suite_tasks
    }
    skipped = {task_name: reason for task_name, reason in splits_by_task.items() if isinstance(reason, str)}
    if len(skipped) == len(splits_by_task):
        raise DataError(
            f"{data} holds none of the tasks ({', '.join(splits_by_task)}) with both train and dev. Check --data."
        )
    for task_name, reason in skipped.items():
        log_info(f"Skipping {task_name}: {reason}.")

    run_finetuning = partial(finetune_splits, defaults=defaults, extendable=False)
    with save_group_arguments(output_directory, replace(merged_arguments, rates=learning_rates)):
        results = {
            task_name: _search_learning_rate(
                partial(run_finetuning, splits), output_directory / task_name, learning_rates, arguments
            )
            for task_name, splits in splits_by_task.items()
            if not isinstance(splits, str)
        }
    entries = [entry for entry in SUITES[name].entries if entry.task in results]
    primary_metrics = {entry.task: results[entry.task][entry.metric] for entry in reversed(entries)}
    report = {"tasks": results, "skipped": skipped, "mean": mean(primary_metrics.values())}
    write_json(output_directory / "suite.json", report)
    return report | {"text": _format_table(entries, report, searched=len(learning_rates) > 1)}


def _read_task_splits(task: str, data: Path) -> "DatasetSplits | str":
    """Return the task's splits, or the reason to skip it. Invalid files raise here, before any training."""
    from bertjax.data.labeled.cells import normalize_name
    from bertjax.data.labeled.splits import read_splits

    if not data.is_dir():
        raise DataError(f"There is no directory {data}. Check --data.")
    directory = next(
        (path for path in sorted(data.iterdir()) if normalize_name(path.name) == task and path.is_dir()), None
    )
    if directory is None or not any(directory.iterdir()):
        return "no files"
    splits = read_splits(task, directory)
    return next((f"no {name} split" for name in ("train", "dev") if name not in splits or not splits[name]), splits)


def _search_learning_rate(
    run_finetuning: Any, directory: Path, rates: Sequence[float], arguments: RunArguments
) -> dict[str, Any]:
    """Select the learning rate on a validation split of train, then retrain on all of train. Dev is only reported."""
    metric_by_learning_rate, select_best = {}, max
    for learning_rate in rates if len(rates) > 1 else ():
        trial_arguments = replace(arguments.with_changes({"train.learning_rate": learning_rate}), seeds=1)
        trial = run_finetuning(directory / f"trial_{learning_rate:g}", trial_arguments, split="held_out")
        metric_by_learning_rate[learning_rate], select_best = (
            trial[trial.main],
            max if is_higher_better(trial.main) else min,
        )
    best_learning_rate = select_best(metric_by_learning_rate, key=metric_by_learning_rate.__getitem__, default=rates[0])
    result = run_finetuning(
        directory / f"rate_{best_learning_rate:g}", arguments.with_changes({"train.learning_rate": best_learning_rate})
    )
    trials = {f"{learning_rate:g}": value for learning_rate, value in metric_by_learning_rate.items()}
    return {
        **result,
        "learning_rate": best_learning_rate,
        "rate_selected_on": "held_out" if metric_by_learning_rate else None,
        "trials": trials,
    }


def _format_table(entries: Sequence[SuiteEntry], report: Mapping[str, Any], searched: bool) -> str:
    def format_row(*cells: object) -> str:
        return "{:<6}{:<10}{:>9}{:>8}{:>10}{:>11}{:>12}".format(*cells).rstrip()

    def format_percent(value: float | None) -> str:
        return "-" if value is None else f"{100 * value:.1f}"

    lines = [format_row("task", "metric", "trained", "rate", "our dev", "paper dev", "paper test")]
    for task, metric, *paper_metrics in entries:
        result = report["tasks"][task]
        formatted_metrics = map(format_percent, (result[metric], *paper_metrics))
        lines.append(
            format_row(
                task, metric, f"{result['train_examples']:,}", f"{result['learning_rate']:g}", *formatted_metrics
            )
        )
    lines += [format_row("mean", f"{len(report['tasks'])} tasks", "", "", format_percent(report["mean"]), "", ""), ""]
    lines.append(
        "The paper's scores are BERT-Base's." + " Each rate was chosen on a held-out part of train." * searched
    )
    return "\n".join(lines + [f"Skipped {task}: {reason}." for task, reason in report["skipped"].items()])
