"""Creates a stratified validation split for data that has none."""

import collections
import functools
import random
import unicodedata
from collections.abc import Hashable, Sequence, Set
from typing import Any

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import ChoiceExample, Example, QuestionExample, TaggingExample, TextExample

_REGRESSION_BIN_COUNT = 10  # Quantile bins used to stratify regression targets.


def split_stratified[AnyExample: Example](
    examples: Sequence[AnyExample], validation_fraction: float, seed: int, excluded_indices: Set[int] = frozenset()
) -> tuple[list[AnyExample], list[AnyExample]]:
    """Return the training and validation examples, each in their original order.

    Each label contributes about `validation_fraction` of its examples and retains at least one for training.
    Duplicate texts, a document's sentences and a passage's questions form groups that are never divided. A group
    that contains one of `excluded_indices` is never held out.
    """
    require(
        0 < validation_fraction < 1,
        f"The validation fraction is {validation_fraction}. Give a number between 0 and 1, such as 0.1.",
    )
    groups = _group_related_examples(examples)
    strata = collections.defaultdict(list)
    for stratum, group in zip(_assign_strata([examples[group[0]] for group in groups]), groups, strict=True):
        strata[stratum].append(group)
    generator = random.Random(seed)
    validation_indices: set[int] = set()
    quota = 0.0  # Carried across labels, so that many small classes together still contribute their fraction.
    candidates = {}
    for stratum, stratum_groups in sorted(strata.items(), key=lambda item: len(item[1])):
        generator.shuffle(stratum_groups)
        quota += validation_fraction * sum(map(len, stratum_groups))
        candidates[stratum] = [group for group in stratum_groups[1:] if excluded_indices.isdisjoint(group)]
        has_excluded = len(candidates[stratum]) < len(stratum_groups) - 1
        if has_excluded and excluded_indices.isdisjoint(stratum_groups[0]):
            candidates[stratum].append(stratum_groups[0])  # An excluded group keeps the label in training.
        for group in candidates[stratum]:
            if len(group) <= 2 * quota:
                validation_indices.update(group)
                quota -= len(group)
        if has_excluded:
            quota = min(quota, 0.5)  # Filling this label's shortfall from another would skew the label distribution.
    if not validation_indices:
        eligible_groups = [group for stratum in strata for group in candidates[stratum]]
        if not eligible_groups and excluded_indices:
            raise DataError(
                f"Cannot hold out any of {len(examples):,} examples: the model was already trained on "
                f"{len(excluded_indices):,} of them. Add new examples, or give a directory with a dev or test file. "
                "train.select and --patience need unseen examples besides the reported ones."
            )
        if not eligible_groups:
            raise DataError(
                f"Cannot hold out any of {len(examples):,} examples: no label has two different texts. "
                "Add examples, check --label_column, or give a directory with train.* and dev.* files."
            )
        validation_indices = {*min(eligible_groups, key=len)}
    train_examples = [example for index, example in enumerate(examples) if index not in validation_indices]
    return train_examples, [examples[index] for index in sorted(validation_indices)]


def normalize_example_text(example: Example) -> tuple[str, ...]:
    """Return a key that ignores case, whitespace and the order of a pair."""
    if isinstance(example, TextExample):
        texts = [example.text, example.pair or ""]
    elif isinstance(example, TaggingExample):
        texts = [" ".join(example.words)]
    else:
        texts = [example.context, *(example.endings if isinstance(example, ChoiceExample) else [example.question])]
    return tuple(sorted(map(_normalize_text, texts)))


@functools.lru_cache(16)  # A passage's questions are consecutive.
def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _group_related_examples(examples: Sequence[Example]) -> list[list[int]]:
    document_sizes = collections.Counter(
        example.document for example in examples if isinstance(example, TaggingExample)
    )
    prompt_counts = collections.Counter(
        _normalize_text(example.context) for example in examples if isinstance(example, ChoiceExample)
    )
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, example in enumerate(examples):
        # A prompt shared by most examples is an instruction, and leaks no answer.
        if (
            isinstance(example, QuestionExample | ChoiceExample)
            and prompt_counts[_normalize_text(example.context)] <= len(examples) / 2
        ):
            groups[_normalize_text(example.context)].append(index)
        elif isinstance(example, TaggingExample) and 1 < document_sizes[example.document] < len(examples):
            groups[example.document].append(index)
        else:
            groups[normalize_example_text(example)].append(index)
    return list(groups.values())


def _assign_strata(examples: Sequence[Example]) -> list[Hashable]:
    labels: list[Any] = [example.label if isinstance(example, TextExample) else None for example in examples]
    counts = collections.Counter(name for label in labels if isinstance(label, tuple) for name in label)
    targets = sorted(label for label in labels if isinstance(label, float))
    bin_count = min(_REGRESSION_BIN_COUNT, len(targets) // 4)
    bin_indices = {target: rank * bin_count // len(targets) for rank, target in enumerate(targets)}
    # Stratify a multi-label example by its rarest label, which a split is most likely to lack.
    return [
        min(label, key=counts.__getitem__, default=None) if isinstance(label, tuple) else bin_indices.get(label, label)
        for label in labels
    ]
