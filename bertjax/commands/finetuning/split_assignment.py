"""Assigns examples to training, checkpoint selection and reporting, and infers the head config from their labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.commands.finetuning.training_record import NO_DIGESTS, SplitRecord, find_seen
from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.data.labeled.examples import ChoiceExample, Example, QuestionExample, TaggingExample, TextExample
from bertjax.data.labeled.labels import collect_label_names
from bertjax.data.labeled.splits import DatasetSplits, split_stratified
from bertjax.models.config import HeadConfig

HELD_OUT_SPLIT = "held_out"  # Split from train for reporting.
SELECTION_SPLIT = "selection"  # Split from train for checkpoint selection.
VALIDATION_FRACTION, MAX_VALIDATION_EXAMPLES = 0.1, 5000
HEAD_PROBLEM_TYPES: dict[Any, Any] = {"single_label": "single", "multi_label": "multi", "regression": "regression"}
PROBLEM_NAMES = {problem: name for name, problem in HEAD_PROBLEM_TYPES.items()}


class NamedSplit(NamedTuple):
    name: str
    examples: list[Any]


class SplitAssignment(NamedTuple):
    train_examples: list[Any]
    selection_split: NamedSplit | None
    reported_splits: list[NamedSplit]  # The first is the run's result.
    record: SplitRecord


def split_validation(
    examples: Sequence[Example], ancestor_digests: np.ndarray = NO_DIGESTS, *, reserves_selection: bool = False
) -> tuple[list[Any], list[Any]]:
    """Return the remaining and held-out examples. The split ignores seed and config, so that runs are comparable.

    Args:
        ancestor_digests: Digests of examples that are never held out.
        reserves_selection: Leave about half of the eligible examples for a second call.
    """
    seen_N, fraction = (
        find_seen(ancestor_digests, examples),
        min(VALIDATION_FRACTION, MAX_VALIDATION_EXAMPLES / len(examples)),
    )
    if reserves_selection and not seen_N.all():
        fraction = min(fraction, (1 - seen_N.mean()) / (2 - VALIDATION_FRACTION))
    return split_stratified(examples, fraction, seed=0, excluded_indices={*np.flatnonzero(seen_N).tolist()})


def partition_examples(examples: Sequence[Example], indices: Sequence[int]) -> tuple[list[Any], list[Any]]:
    """Return the examples that are not at `indices`, and those that are."""
    selected_indices = set(indices)
    return (
        [example for index, example in enumerate(examples) if index not in selected_indices],
        [example for index, example in enumerate(examples) if index in selected_indices],
    )


def get_training_split_name(splits: DatasetSplits) -> str:
    """Return "train", or the only split's name if the data is a single file."""
    return splits.names[0] if len(splits.names) == 1 and Path(splits.source).expanduser().is_file() else "train"


def assign_splits(
    splits: DatasetSplits,
    split: str | None,
    selects_checkpoint: bool,
    ancestor_digests: np.ndarray = NO_DIGESTS,
    saved_record: SplitRecord | None = None,
) -> SplitAssignment:
    """Assign the splits. Checkpoint selection never uses a reported split or a test split.

    Args:
        ancestor_digests: Digests of examples that are neither held out nor used for selection.
        saved_record: The resumed run's record, whose partition is reused if the data is unchanged.
    """
    train = all_examples = _get_labeled_examples(splits, get_training_split_name(splits))
    record = SplitRecord(
        fingerprint=splits.compute_fingerprint(get_training_split_name(splits)), split=split, encoding=splits.encoding
    )
    previous_record = saved_record if saved_record and saved_record.fingerprint == record.fingerprint else record
    eval_names = [name for name in splits.names if name != get_training_split_name(splits)]
    primary_name = split or next((name for name in eval_names if splits[name][0].label is not None), HELD_OUT_SPLIT)
    require(
        primary_name == HELD_OUT_SPLIT or splits[primary_name] is not train,
        f"{primary_name} is trained on, so it cannot be the reported split.",
    )

    selection_split = None
    if (
        selects_checkpoint
        and "dev" in eval_names
        and (primary_name == HELD_OUT_SPLIT or splits["dev"] is not splits[primary_name])
    ):
        dev = _get_labeled_examples(splits, "dev")
        excluded_indices = previous_record.excluded_dev_indices or tuple(
            np.flatnonzero(find_seen(ancestor_digests, dev)).tolist()
        )
        record, (dev, _) = (
            replace(record, excluded_dev_indices=excluded_indices),
            partition_examples(dev, excluded_indices),
        )
        selection_split = NamedSplit("dev", dev) if dev else None
    selects_on_train = selects_checkpoint and not selection_split

    def remove_from_train(
        saved_indices: tuple[int, ...], reserves_selection: bool
    ) -> tuple[list[Any], tuple[int, ...]]:
        nonlocal train
        if saved_indices:
            examples = partition_examples(all_examples, saved_indices)[1]
        else:
            examples = split_validation(train, ancestor_digests, reserves_selection=reserves_selection)[1]
        ids = {example.id for example in examples}
        train = [example for example in train if example.id not in ids]
        return examples, tuple(index for index, example in enumerate(all_examples) if example.id in ids)

    if primary_name == HELD_OUT_SPLIT:
        examples, indices = remove_from_train(previous_record.held_out_indices, selects_on_train)
        log_info(f"Holding out {len(examples):,} of the {len(all_examples):,} examples for evaluation.")
        reported_splits, record = [NamedSplit(primary_name, examples)], replace(record, held_out_indices=indices)
    else:
        reported_splits = [NamedSplit(primary_name, _get_labeled_examples(splits, primary_name))]
    if split is None:
        # A benchmark's test split is evaluated only on request; a user-supplied one is evaluated by default.
        extra_names = ("dev_mismatched", *["test"] * (splits.task == "classify"))
        reported_splits += [
            NamedSplit(n, splits[n])
            for n in extra_names
            if n != primary_name and n in eval_names and splits[n][0].label is not None
        ]
    if selects_on_train:
        examples, indices = remove_from_train(previous_record.selection_indices, False)
        log_info(
            f"Holding out {len(examples):,} training examples to select the checkpoint, since {primary_name} is "
            "reported."
        )
        selection_split, record = NamedSplit(SELECTION_SPLIT, examples), replace(record, selection_indices=indices)
    return SplitAssignment(train, selection_split, reported_splits, record)


def _get_labeled_examples(splits: DatasetSplits, name: str) -> list[Example]:
    if splits[name][0].label is None:
        raise DataError(f"The {name} split of {splits.source} has no labels. Check --data, --split and --label_column.")
    return splits[name]


def infer_head_config(splits: DatasetSplits, train_examples: Sequence[Any], head: HeadConfig) -> HeadConfig:
    task_type, problem = splits.spec.task_type, HEAD_PROBLEM_TYPES.get(splits.problem, "single")
    head = replace(head, form=task_type, problem=problem, labels=splits.labels, context=task_type == "tagging")
    head = replace(
        head, pairs=task_type == "classification" and all(example.pair is not None for example in train_examples)
    )
    if task_type == "spans":
        dropout = 0.0 if head.dropout == HeadConfig.dropout else head.dropout  # BERT's span head has none by default.
        threshold = (head.null_threshold or 0.0) if splits.task == "squad2" else None
        return replace(head, dropout=dropout, null_threshold=threshold)
    if problem == "regression":
        values_N = np.array([example.label for example in train_examples])
        return replace(head, labels=("value",), mean=float(values_N.mean()), spread=float(values_N.std()) or 1.0)
    if problem == "single" and task_type != "choice" and len(head.labels) < 2:
        raise DataError(f"Every label in {splits.source} is {head.labels[0]!r}. Check --data and --label_column.")
    return head


def compute_initial_bias(head: HeadConfig, train_examples: Sequence[Any]) -> np.ndarray:
    """Return the head's initial bias: label log-priors for tagging and multi-label tasks, else zeros."""
    if head.problem != "multi" and head.form != "tagging":
        return np.zeros(head.output_count, np.float32)
    counts = Counter(name for example in train_examples for name in example.label)
    counts_C = np.array([counts[name] for name in head.labels]) + 1
    return np.log(
        counts_C / (counts_C.max() if head.form == "tagging" else len(train_examples) + 2 - counts_C), dtype=np.float32
    )


def validate_labels(head: HeadConfig, named_split: NamedSplit) -> None:
    """Reject labels that the head cannot predict. An unknown entity type only lowers recall, so it is logged."""
    if head.form in ("spans", "choice") or head.problem == "regression":
        return
    split_labels = collect_label_names(named_split.examples)
    if unknown_labels := sorted(split_labels - {*head.labels}):
        known_labels = ", ".join(head.labels[:12]) + ", ..." * (len(head.labels) > 12)
        message = (
            f"The {named_split.name} split has the label {unknown_labels[0]!r}, "
            f"and the model knows only {known_labels}."
        )
        if head.form != "tagging" or not split_labels & {*head.labels} - {"O"}:
            raise DataError(f"{message} Fix or remove those rows, or train with examples of that label.")
        log_info(message)


def check_pairs(head: HeadConfig, part: NamedSplit) -> None:
    require(
        not (
            head.pairs and any(isinstance(example, TextExample) and example.pair is None for example in part.examples)
        ),
        f"The model is trained on pairs of texts, and the {part.name} split has single texts. "
        "Name its two columns with --text_column and --pair_column.",
    )


def iterate_texts(examples: Sequence[Example]) -> Iterator[str]:
    for example in examples:
        if isinstance(example, TaggingExample):
            yield " ".join(example.words)
        elif isinstance(example, QuestionExample):
            yield from (example.question, example.context)
        elif isinstance(example, ChoiceExample):
            yield from (example.context, *example.endings)
        else:
            yield from (example.text, example.pair or "")
