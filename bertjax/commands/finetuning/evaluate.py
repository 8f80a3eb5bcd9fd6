"""`bertjax evaluate` for labeled tasks: computes metrics for a model or a predictions file, and writes submissions."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.commands.finetuning.ancestry import collect_digests, get_split_record
from bertjax.commands.finetuning.split_assignment import (
    HEAD_PROBLEM_TYPES,
    HELD_OUT_SPLIT,
    PROBLEM_NAMES,
    NamedSplit,
    check_pairs,
    get_training_split_name,
    partition_examples,
    split_validation,
    validate_labels,
)
from bertjax.commands.finetuning.training_record import find_seen
from bertjax.core.config import require
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.log import log_info
from bertjax.core.outputs import guard_outputs
from bertjax.core.temporary import create_temporary_directory
from bertjax.data.labeled.labels import collect_label_names, normalize_label
from bertjax.data.labeled.splits import DatasetSplits, read_splits
from bertjax.models.config import HeadConfig
from bertjax.runs.experiment import Experiment
from bertjax.tasks.finetuning.config import LabeledTaskConfig
from bertjax.tasks.finetuning.prediction import make_processor
from bertjax.tasks.finetuning.processor import (
    LogitsFunction,
    PredictionResult,
    TaskProcessor,
    collect_sequences,
    get_confidences,
)
from bertjax.tasks.metrics.prediction_files import read_predictions, resolve_submission_path, write_submission
from bertjax.tasks.metrics.report import CONFUSION_FILE, LABELS_FILE, MISTAKES_FILE, write_report
from bertjax.tasks.metrics.task_metrics import compute_task_metrics, find_best_null_threshold

if TYPE_CHECKING:
    from bertjax.runs.loading import LoadedModel

_OVERRIDABLE_HEAD_FIELDS = ("labels", "context", "stride", "longest_answer", "null_threshold")
OVERRIDABLE_PATHS = (
    "task.max_length",
    *(f"task.head.{name}" for name in _OVERRIDABLE_HEAD_FIELDS),
    "model.dtype",
    "model.kernels",
)


def evaluate_labeled_task(
    task: str,
    data: Any,
    *,
    model: str | None,
    predictions: Path | None,
    split: str | None,
    out: Path | None,
    report: Path | None,
    overrides: Mapping[str, Any],
    read_options: Mapping[str, Any],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Evaluate `model` or the file `predictions` on one split. `read_options` are passed to `read_splits`."""
    loaded_model = _open_task_model(model) if model else None
    if loaded_model and loaded_model.head and task == "classify" and not read_options.get("problem"):
        read_options = {**read_options, "problem": PROBLEM_NAMES[loaded_model.head.problem]}
    splits = read_splits(task, data, head=loaded_model.head if loaded_model else None, **read_options)
    digests = collect_digests(loaded_model, {name: value for name, value in read_options.items() if name != "problem"})
    eval_split, train_examples = _select_eval_split(splits, split, loaded_model, digests)
    train_examples = (
        list(itertools.compress(eval_split.examples, find_seen(digests, eval_split.examples))) or train_examples
    )
    out = out and resolve_submission_path(out, task, eval_split.name)
    is_labeled = eval_split.examples[0].label is not None
    require(is_labeled or out, f"The {eval_split.name} split has no labels. Pass --out to write its predictions.")
    report_paths = (
        [report / name for name in (MISTAKES_FILE, LABELS_FILE, CONFUSION_FILE)] if report and is_labeled else []
    )
    require(not report or report.is_dir() or not report.exists(), f"--report {report} is not a directory.")
    require(out not in report_paths, f"--out {out} is also a file of --report. Choose another --out.")

    output_paths, input_paths = [*report_paths, *([out] if out else [])], [predictions, *splits.files]
    with guard_outputs("evaluate", output_paths, input_paths=input_paths, overwrite=overwrite):
        results: Sequence[PredictionResult] = [{}]
        tuned_metrics = {}
        if loaded_model:
            processor, engine = _build_processor_and_engine(loaded_model, splits, eval_split, overrides)
            encoded_examples = processor.encode_examples(eval_split.examples)
            logits = engine(collect_sequences(encoded_examples))
            results = processor.decode_results(eval_split.examples, encoded_examples, logits)
            predicted = [processor.get_prediction(result) for result in results]
            if task == "squad2" and is_labeled:
                no_threshold_processor = replace(processor, head=replace(processor.head, null_threshold=None))
                tuned_metrics = {
                    "tuned": _tune_null_threshold(
                        eval_split, no_threshold_processor.decode_results(eval_split.examples, encoded_examples, logits)
                    )
                }
        else:
            predicted = read_predictions(predictions or "", task, eval_split.examples)
        metrics: dict[str, Any] = {"task": task, "split": eval_split.name, "examples": len(predicted)}
        if is_labeled:
            with create_temporary_directory("bertjax-report-") as temporary_directory:
                (report_directory := report or temporary_directory).mkdir(parents=True, exist_ok=True)
                metrics |= write_report(
                    report_directory,
                    task,
                    eval_split.examples,
                    predicted,
                    train_examples=train_examples,
                    confidences=get_confidences(results),
                )
        if out:
            metrics["out"] = str(write_submission(out, task, eval_split.examples, predicted))
    return metrics | tuned_metrics


def _tune_null_threshold(split: NamedSplit, spans: Sequence[PredictionResult]) -> dict[str, Any]:
    """Find the best null threshold for `split`. Its F1 is optimistically biased, so it is reported separately."""
    answers, null_scores = [span["answer"] for span in spans], [span["null_odds"] for span in spans]
    threshold = find_best_null_threshold(split.examples, answers, null_scores)
    thresholded_answers = [
        answer if null_score <= threshold else "" for answer, null_score in zip(answers, null_scores, strict=True)
    ]
    return {
        "selected_on": split.name,
        "null_threshold": threshold,
        "f1": compute_task_metrics("squad2", split.examples, thresholded_answers)["f1"],
    }


def _open_task_model(model: str) -> "LoadedModel":
    from bertjax.runs.loading import open_model  # Evaluating a predictions file must not import JAX.

    loaded_model = open_model(model)
    if not loaded_model.head:
        raise DataError(
            f"{loaded_model.name} has no head for a labeled task. Train one with `bertjax finetune --init {model}`."
        )
    return loaded_model


def _select_eval_split(
    splits: DatasetSplits, split: str | None, loaded_model: "LoadedModel | None", digests: np.ndarray
) -> tuple[NamedSplit, Sequence[Any]]:
    """Return the split to evaluate, and the training examples to check it against for overlap."""
    train_name = get_training_split_name(splits)
    other_names = [name for name in splits.names if name != train_name]
    require(
        split != "all" or not other_names,
        f"--split all requires a single file. Choose from: {', '.join(splits.names)}.",
    )
    use_held_out = split == HELD_OUT_SPLIT or not (split or other_names)
    if use_held_out and loaded_model and (partition := _find_own_partition(splits, loaded_model)):
        train_examples, examples = partition
        if examples:
            log_info(
                f"The model was trained on {splits.source}, so its held-out rows are evaluated. Pass --split all to "
                "evaluate every row."
            )
            return NamedSplit(HELD_OUT_SPLIT, examples), train_examples
        raise ConfigError(
            f"The model was trained on {splits.source} and held no rows out for evaluation. Pass other examples as "
            f"--data, or pass --split {train_name if other_names else 'all'} to evaluate on the training examples."
        )
    # Such as the training file with rows added or removed. A file that is named dev or test stays complete.
    if not (split or other_names) and train_name not in ("dev", "test") and splits[train_name][0].label is not None:
        return _exclude_training_examples(NamedSplit(train_name, splits[train_name]), digests, splits.source), ()
    split = split if split and split != "all" else (*other_names, train_name)[0]
    if split == HELD_OUT_SPLIT:
        train_examples, examples = split_validation(splits[train_name], digests)
        return NamedSplit(split, examples), train_examples
    eval_split = NamedSplit(split, splits[split])
    has_train_split = train_name in splits and splits[train_name] is not eval_split.examples
    return eval_split, splits[train_name] if has_train_split else ()


def _exclude_training_examples(split: NamedSplit, digests: np.ndarray, source: str) -> NamedSplit:
    examples = list(itertools.compress(split.examples, ~find_seen(digests, split.examples)))
    require(
        examples,
        f"The model was trained on every example of {source}. Pass other examples as --data, or --split all.",
    )
    if seen_count := len(split.examples) - len(examples):
        log_info(f"Excluding {seen_count:,} examples that the model was trained on. --split all evaluates every row.")
        return NamedSplit(HELD_OUT_SPLIT, examples)
    return split


def _find_own_partition(splits: DatasetSplits, loaded_model: "LoadedModel") -> tuple[list[Any], list[Any]] | None:
    """Return the model's training and held-out examples if it was trained on `splits`, else None."""
    name = get_training_split_name(splits)
    if record := get_split_record(loaded_model):
        is_same = record.fingerprint == splits.compute_fingerprint(name)
        return partition_examples(splits[name], record.held_out_indices) if is_same else None
    # A run without a `SplitRecord` excluded no examples.
    data = loaded_model.run.read_run_config()["data"] if loaded_model.run else {}
    if not data or data.get("training data") != splits.compute_fingerprint(name):
        return None
    return split_validation(splits[name]) if data["use of held_out"] else (splits[name], [])


def _build_processor_and_engine(
    loaded_model: "LoadedModel", splits: DatasetSplits, eval_split: NamedSplit, overrides: Mapping[str, Any]
) -> tuple[TaskProcessor, LogitsFunction]:
    from bertjax.inference.engine import make_logits_engine

    assert loaded_model.head
    head, spec = loaded_model.head, splits.spec
    if splits.task in ("squad", "squad2"):
        head = replace(head, null_threshold=(head.null_threshold or 0.0) if splits.task == "squad2" else None)
    max_length = loaded_model.max_length or LabeledTaskConfig.max_length
    max_length = (
        min(max_length, 384) if spec.task_type == "spans" and not loaded_model.run else max_length
    )  # BERT's SQuAD length.
    experiment = Experiment(
        model=loaded_model.get_inference_config(), task=LabeledTaskConfig(max_length=max_length, head=head)
    ).set(overrides)
    experiment.validate_compatibility()
    head = experiment.task.head
    require(
        head.output_count == loaded_model.head.output_count,
        f"task.head.labels must name the model's {loaded_model.head.output_count} outputs.",
    )
    actual_type, expected_type = (
        (head.form, head.problem),
        (spec.task_type, HEAD_PROBLEM_TYPES.get(splits.problem, "single")),
    )
    if actual_type != expected_type:
        raise DataError(
            f"{loaded_model.name} has a head for {_describe_task_type(*actual_type)}, and {splits.task} needs one "
            f"for {_describe_task_type(*expected_type)}. Check --task and --model."
        )
    head = _align_label_names(head, splits, eval_split, loaded_model.name)
    validate_labels(head, eval_split)
    check_pairs(head, eval_split)
    processor = make_processor(head, loaded_model.tokenizer, experiment.task.max_length)
    engine = make_logits_engine(
        loaded_model.build_module(experiment.model),
        loaded_model.params,
        experiment.model,
        head,
        loaded_model.tokenizer.pad_id,
    )
    return processor, engine


def _describe_task_type(task_type: str, problem: str) -> str:
    return {"multi": "several labels", "regression": "regression"}.get(problem, task_type)


def _align_label_names(head: HeadConfig, splits: DatasetSplits, eval_split: NamedSplit, model: str) -> HeadConfig:
    """Map the head's labels to the canonical labels. Matches by name, since models order them differently."""
    spec = splits.spec
    if not spec.labels:
        labels = (
            collect_label_names(eval_split.examples)
            if spec.task_type == "classification" and head.problem != "regression"
            else ()
        )
        canonical_labels = {normalize_label(label): label for label in sorted(labels) if label not in head.labels}
        return replace(head, labels=tuple(canonical_labels.get(normalize_label(name), name) for name in head.labels))
    # transformers' default name LABEL_1 maps to 1 only if the dataset has the label "1".
    unprefixed_names = [
        name.removeprefix("LABEL_") if name.removeprefix("LABEL_") in spec.labels else name for name in head.labels
    ]
    names = [spec.resolve_label(name) for name in unprefixed_names]
    if set(names) != set(spec.labels):
        example = ",".join(f'"{name}"' for name in spec.labels)
        raise DataError(
            f"{model} has the labels {', '.join(head.labels[:12])}, which are not those of {splits.task}. If they are "
            f"the same classes under other names, list them in output order: --set 'task.head.labels=[{example}]'."
        )
    return replace(head, labels=tuple(map(str, names)))
