"""Validates a corpus against the config: raises on unusable combinations, and warns about ineffective ones."""

import math
from collections.abc import Sequence

import numpy as np

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.corpus import Corpus
from bertjax.data.packing import SegmentPlan
from bertjax.data.store import Store

MAX_UNKNOWN_RATE = 0.5
UNKNOWN_RATE_WARNING_THRESHOLD = 0.05
MIN_FILL_FRACTION = 0.95
MIN_CONTINUATION_FRACTION = 0.05


def validate_stores(stores: Sequence[Store], weights: Sequence[float] | None) -> None:
    require(stores, "There is no text to read. Give --text or --store.")
    if weights is not None:
        require(
            len(weights) == len(stores), f"There are {len(stores)} stores but {len(weights)} weights. Give one each."
        )
        require(
            all(0 < weight < math.inf for weight in weights),
            f"The stores' weights {list(weights)} must be positive numbers. To exclude a store, omit it.",
        )
    for store in stores:
        if store.tokenizer.fingerprint != stores[0].tokenizer.fingerprint:
            raise DataError(
                f"The stores {stores[0].path} and {store.path} have different vocabularies. "
                f"Prepare the second again with --vocab {stores[0].path}."
            )
        if store.counts["unknown_rate"] > MAX_UNKNOWN_RATE:
            raise DataError(
                f"{store.counts['unknown_rate']:.0%} of the tokens in {store.path} are [UNK], so its vocabulary does "
                "not suit the text. Use one made for this language, or train one with `bertjax vocab`."
            )


def validate_corpus(stores: Sequence[Store], corpus: Corpus, config: RowsConfig, split: str) -> None:
    split_description = {"train": "training text", "held_out": "held-out text"}.get(split, "text")
    subject = f"The {split_description} of {', '.join(str(store.path) for store in stores)}"
    min_tokens = config.max_length if split == "train" else config.segment_count
    if corpus.token_count < min_tokens:
        raise DataError(
            f"{subject} has {corpus.token_count} tokens, and it takes at least {min_tokens}. Give more text."
        )
    if config.pairs == "nsp" and corpus.document_count < 2:
        raise DataError(
            f"{subject} is a single document, but next-sentence prediction samples from another. "
            "Separate the documents with blank lines, choose another --layout, "
            "or use --set task.pairs=sop or --set task.pairs=none."
        )
    # A small validation split may have only one-sentence documents by chance; those are split at a word.
    if config.pairs != "none" and corpus.document_count == (
        corpus.token_count if split == "held_out" else corpus.sentence_count
    ):
        raise DataError(
            f"{subject} has one sentence in each of its {corpus.document_count:,} documents, so no sentence has "
            "a true next one. Put blank lines between documents only, or use --set task.pairs=none."
        )


def collect_warnings(
    stores: Sequence[Store], corpus: Corpus, config: RowsConfig, sample_plan: SegmentPlan
) -> list[str]:
    warnings = [warning for store in stores for warning in _collect_store_warnings(store, config)]
    warnings += _collect_unused_field_warnings(config.masking)
    fill_fraction = sample_plan.sequence_lengths_BS.sum(axis=1).mean() / config.max_length
    if fill_fraction < MIN_FILL_FRACTION and corpus.token_count >= config.max_length:
        is_at_capacity = (sample_plan.sequence_lengths_BS[:, -1] > 0).mean() > 0.5
        suggested_count = min(
            math.ceil(1.5 * config.max_sequences_per_row / max(fill_fraction, 0.01)), config.max_length // 3
        )
        warnings.append(
            f"Only {fill_fraction:.0%} of slots hold tokens, as the documents are short. "
            + (
                f"Try --set task.sequences_per_row={suggested_count}."
                if is_at_capacity
                else "Try a lower task.max_length."
            )
        )
    if config.pairs == "nsp":
        largest_fraction = (
            np.diff(corpus.find_document_bounds(np.array([corpus.token_count // 2])), axis=0).item()
            / corpus.token_count
        )
        if largest_fraction > 0.6:
            warnings.append(
                f"One document is {largest_fraction:.0%} of the text, so most random second segments repeat the rest. "
                "Divide it into chapters, or use --set task.pairs=sop."
            )
    return warnings


def _collect_store_warnings(store: Store, config: RowsConfig) -> list[str]:
    counts, masking, warnings = store.counts, config.masking, []
    if counts["unknown_rate"] > UNKNOWN_RATE_WARNING_THRESHOLD:
        warnings.append(
            f"{counts['unknown_rate']:.0%} of the tokens in {store.path} are [UNK]. Try another vocabulary."
        )
    if config.pairs != "none" and counts["sentences"] < 2 * counts["documents"]:
        warnings.append(
            f"The documents in {store.path} average {counts['sentences'] / counts['documents']:.2f} sentences, so "
            "many pairs are two halves of one sentence. Check how its text was divided, or use --set task.pairs=none."
        )
    if masking.annotation_type and not counts[masking.annotation_type]:
        warnings.append(
            f"task.masking.unit={masking.unit} masks only whole words in {store.path}, which has no "
            f"{masking.annotation_type}. Prepare it from annotated input, or with a list: "
            f"`bertjax prepare --{masking.annotation_type} FILE`."
        )
    continuation_fraction = 1 - counts["words"] / counts["tokens"]
    if masking.unit == "word" and not continuation_fraction:
        warnings.append(f"task.masking.unit=word has no effect on {store.path}, where every word is one token.")
    elif masking.unit == "word" and continuation_fraction < MIN_CONTINUATION_FRACTION:
        warnings.append(
            f"task.masking.unit=word has almost no effect on {store.path}, where only {continuation_fraction:.1%} of "
            "tokens continue a word. In Chinese each character counts as a word: give a word list to "
            "`bertjax prepare --phrases FILE` and use task.masking.unit=phrase, or use task.masking.unit=span."
        )
    if config.short_share != RowsConfig.short_share and counts["sentences"] == counts["documents"]:
        warnings.append(f"task.short_share has no effect on {store.path}, where every document is one sentence.")
    return warnings


def _collect_unused_field_warnings(masking: MaskingConfig) -> list[str]:
    units_by_field = {"span_words": ["span"], "max_span_words": ["span"], "annotated_share": ["phrase", "entity"]}
    return [
        f"task.masking.{name} has no effect unless task.masking.unit is {' or '.join(units)}."
        for name, units in units_by_field.items()
        if masking.unit not in units and getattr(masking, name) != getattr(MaskingConfig, name)
    ]
