"""`bertjax finetune`: trains a model on a labeled task and writes its report."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bertjax.commands.finetuning.ancestry import collect_ancestor_digests, save_training_record
from bertjax.commands.finetuning.initialization import (
    FinetuningInitialization,
    build_finetuning_params,
    is_head_compatible,
    open_initial_model,
    resolve_finetuning_initialization,
)
from bertjax.commands.finetuning.split_assignment import (
    HELD_OUT_SPLIT,
    NamedSplit,
    assign_splits,
    check_pairs,
    compute_initial_bias,
    infer_head_config,
    iterate_texts,
    validate_labels,
)
from bertjax.commands.finetuning.training_record import NO_DIGESTS, compute_digests, find_seen, read_split_record
from bertjax.commands.finetuning.trees import train_trees
from bertjax.core.config import format_suggestion, require
from bertjax.core.files import write_json
from bertjax.core.log import log_info
from bertjax.data.labeled.splits import DatasetSplits
from bertjax.data.labeled.task_registry import get_primary_metric
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train import run_training
from bertjax.tasks.finetuning.batches import LabeledDataset
from bertjax.tasks.finetuning.prediction import make_processor
from bertjax.tasks.finetuning.processor import get_confidences
from bertjax.tasks.finetuning.task import LabeledTask
from bertjax.tasks.metrics.prediction_files import resolve_submission_path, write_submission
from bertjax.tasks.metrics.report import write_report
from bertjax.tasks.metrics.task_metrics import compute_task_metrics
from bertjax.training.schedule import TrainingPlan
from bertjax.training.sharding import DeviceMesh
from bertjax.training.trainer import make_evaluator

# Computes default overrides from the experiment and the number of training examples.
OverrideFunction = Callable[[Experiment, int], Mapping[str, Any]]
PRIMARY_METRIC_ALIAS = "main"  # The value of train.select that stands for the task's primary metric.
SCORES_DIRECTORY_NAME = "scores"


def run_finetuning(
    experiment: Experiment,
    splits: DatasetSplits,
    run_directory: RunDirectory,
    *,
    overrides: Mapping[str, Any],
    compute_overrides: OverrideFunction | None = None,
    split: str | None = None,
    extendable: bool = True,
    is_saved: bool = False,
    is_init_given: bool = False,
) -> dict[str, Any]:
    """Start or resume a fine-tuning run. The caller must hold the lock on `run_directory`.

    Args:
        overrides: User overrides, which take precedence over the data, the model and `compute_overrides`.
        split: The split to report. Defaults to dev, then test, then a held-out subset of train.
        is_saved: Whether `experiment` comes from the resumed run, so that its head is already configured.
        is_init_given: Whether the user specified `experiment.init_from`.
    """
    experiment = experiment.set(overrides)
    columns = splits.columns  # Reads the data, so that data errors are raised before a model download.
    base_initialization = open_initial_model(
        experiment, run_directory, {*overrides, *(["init_from"] if is_init_given else [])}
    )
    selector = splits.selector
    column_options = {option: getattr(selector, option) for option in ("text_column", "pair_column", "label_column")}
    ancestor_digests = collect_ancestor_digests(
        run_directory, base_initialization.initial_model, column_options | {"encoding": splits.encoding}
    )
    # A resumed run reuses its recorded partition, even if its ancestors have changed.
    saved_record = read_split_record(run_directory.path) if run_directory.latest_step else None
    excluded_digests = NO_DIGESTS if run_directory.latest_step else ancestor_digests
    assignment = assign_splits(splits, split, bool(experiment.train.select), excluded_digests, saved_record)
    initialization = resolve_finetuning_initialization(
        base_initialization, run_directory, iterate_texts(assignment.train_examples), overrides
    )
    head_fields: dict[str, Any] = {
        "columns": run_directory.read_experiment().task.head.columns if run_directory.latest_step else columns
    }
    if is_saved:
        head_fields |= {"context": experiment.task.head.context, "dropout": experiment.task.head.dropout}
    experiment = _resolve_experiment(
        initialization, splits, assignment.train_examples, head_fields, compute_overrides, overrides
    )
    config, head, eval_split = (
        experiment.train,
        experiment.task.head,
        assignment.selection_split or assignment.reported_splits[0],
    )
    for named_split in (NamedSplit("train", assignment.train_examples), eval_split, *assignment.reported_splits):
        validate_labels(head, named_split)
        check_pairs(head, named_split)
    if config.select:
        metrics = compute_task_metrics(
            splits.task,
            eval_split.examples,
            [_get_gold_prediction(example, head.form) for example in eval_split.examples],
        )
        require(
            config.select in metrics,
            f"{splits.task} has no metric {config.select}. {format_suggestion(config.select, metrics)}",
        )
    if initialization.initial_model and not run_directory.latest_step:
        _ = initialization.initial_model.params  # Reject invalid weights before compilation.

    mesh = DeviceMesh()
    dataset = LabeledDataset(
        make_processor(head, initialization.tokenizer, experiment.task.max_length),
        assignment.train_examples,
        batch_size=config.batch_size,
        shard_count=mesh.device_count * (config.microbatches or 1),
        use_packing=experiment.model.packs,
        length_multiple=8 if mesh.first_device.platform == "cpu" else 128,
    )

    def make_task(named_split: NamedSplit) -> LabeledTask:
        return LabeledTask(experiment.task, dataset, named_split.examples, partial(compute_task_metrics, splits.task))

    def save_record() -> None:
        if assignment.record != saved_record:
            save_training_record(
                run_directory, assignment.record, compute_digests(assignment.train_examples), ancestor_digests
            )

    def log_plan(plan: TrainingPlan) -> None:
        log_info(
            f"{len(assignment.train_examples):,} examples, a batch size of {config.batch_size}, learning rate "
            f"{config.learning_rate:g}, on {mesh}."
        )
        if not run_directory.latest_step:
            initialization.tokenizer.save(run_directory.vocab_directory)
        save_record()

    task = make_task(eval_split)
    data: dict[str, Any] = {
        "vocabulary": initialization.tokenizer.fingerprint,
        "path": splits.source,
        "training data": assignment.record.fingerprint,
    }
    data |= {
        "use of held_out": assignment.reported_splits[0].name == HELD_OUT_SPLIT,
        "split that selects": assignment.selection_split and eval_split.name,
    }
    is_trees = experiment.model.kind == "trees"
    result = (
        partial(train_trees, initial_model=initialization.initial_model, save_record=save_record)
        if is_trees
        else run_training
    )(
        experiment,
        task,
        run_directory,
        data=data,
        make_initial_params=lambda trainer: build_finetuning_params(
            trainer, initialization, head, compute_initial_bias(head, assignment.train_examples), config.seed
        ),
        eval_size=len(eval_split.examples),
        on_plan=log_plan,
        extendable=extendable,
    )

    reports = {}
    for named_split in assignment.reported_splits:
        split_task = task if named_split is eval_split else make_task(named_split)
        if not split_task.results:
            make_evaluator(result.model, split_task, mesh, 1)(result.params)
        seen_examples = [
            *assignment.train_examples,
            *itertools.compress(named_split.examples, find_seen(ancestor_digests, named_split.examples)),
        ]
        reports[named_split.name] = _write_split_report(
            run_directory.path / SCORES_DIRECTORY_NAME / named_split.name, splits.task, split_task, seen_examples
        )
    split_name = assignment.reported_splits[0].name
    report = {"task": splits.task, "split": split_name} | reports.pop(split_name) | reports
    report |= {
        "selected_on": assignment.selection_split and eval_split.name,
        "train_examples": len(assignment.train_examples),
    } | result.report
    write_json(run_directory.report_path, report)
    return report


def _resolve_experiment(
    initialization: FinetuningInitialization,
    splits: DatasetSplits,
    examples: Sequence[Any],
    head_fields: Mapping[str, Any],
    compute_overrides: OverrideFunction | None,
    overrides: Mapping[str, Any],
) -> Experiment:
    experiment = initialization.experiment
    head = replace(infer_head_config(splits, examples, experiment.task.head), **head_fields)
    if (
        initialization.initial_model
        and (initial_head := initialization.initial_model.head)
        and is_head_compatible(head, initialization.initial_model)
    ):
        head = replace(head, labels=initial_head.labels, mean=initial_head.mean, spread=initial_head.spread)
    experiment = replace(experiment, task=replace(experiment.task, name=splits.task, head=head))
    if compute_overrides:
        experiment = experiment.set(compute_overrides(experiment, len(examples)))
    # model.vocab_size is already resolved, and a trained vocabulary may be smaller than the override.
    experiment = experiment.set({path: value for path, value in overrides.items() if path != "model.vocab_size"})
    if experiment.train.select == PRIMARY_METRIC_ALIAS:
        experiment = experiment.set({"train.select": get_primary_metric(splits.task, splits.problem)})
    if head.form == "choice":  # An example's choices must share a microbatch, so the count is fixed in advance.
        experiment = experiment.set({"train.microbatches": experiment.train.microbatches or 1})
    experiment.validate_compatibility()
    return experiment


def _get_gold_prediction(example: Any, task_type: str) -> Any:
    return "" if task_type == "spans" else example.label


def _write_split_report(
    output_directory: Path, name: str, task: LabeledTask, train_examples: Sequence[Any]
) -> dict[str, Any]:
    output_directory.mkdir(parents=True, exist_ok=True)
    predictions = [task.processor.get_prediction(result) for result in task.results]
    write_submission(
        resolve_submission_path(output_directory, name, output_directory.name), name, task.examples, predictions
    )
    return write_report(
        output_directory,
        name,
        task.examples,
        predictions,
        train_examples=train_examples,
        confidences=get_confidences(task.results),
    )
