"""Selects and corrupts the MLM targets.

A unit is a range of positions that is selected together: a token, word, word span, phrase or entity. Axis U indexes
units, identified by their first position in the flattened rows, and axis N indexes sequences.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bertjax.core.types import Array, Tokens
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.rng import RngStream, fold_in, sample_integers, sample_uniform
from bertjax.text.ragged import concatenate_ranges
from bertjax.text.tokenizer import Tokenizer

PRIORITY_RANGE = 1 << 40  # Integer priorities combine with the sequence index into one exact sort key.


class SelectionPass(NamedTuple):
    """One pass of target selection, over the positions that earlier passes did not select."""

    unit_starts_BL: Array  # Whether a unit starts at each position.
    eligible_BL: Array
    budget_fraction: float = 1.0  # Fraction of each sequence's target count allowed by the end of this pass.
    corrupt_together: bool = False  # Whether all tokens of a unit share one corruption type.


def compute_target_counts(lengths: Array, mask_rate: float) -> Array:
    """The BERT paper's target count for sequences of `lengths`, which include special tokens."""
    return np.maximum(1, np.round(mask_rate * lengths)).astype(np.int64)


def mask_tokens(
    tokens: Tokens,
    is_text_BL: Array,
    config: RowsConfig,
    tokenizer: Tokenizer,
    keys_B: Array,
    annotations_BL: Array | None = None,
) -> tuple[Tokens, Array, Array]:
    """Return the corrupted tokens, and the target id and loss weight of each masked position.

    `annotations_BL` has the span id of each token in a phrase or entity, and -1 elsewhere.
    """
    row_count, length = is_text_BL.shape
    ids = tokens.ids_BL.ravel().copy()
    counters = _select_targets(tokens, is_text_BL, config, tokenizer, keys_B, annotations_BL)
    selected_T = np.flatnonzero(counters >= 0)
    rows_T, positions_T = np.divmod(selected_T, length)

    positions_BM, targets_BM = np.zeros((2, row_count, config.max_masked_per_row), np.int32)
    weights_BM = np.zeros((row_count, config.max_masked_per_row), np.float32)
    indices = rows_T, np.arange(len(rows_T)) - np.searchsorted(rows_T, rows_T)
    positions_BM[indices], targets_BM[indices], weights_BM[indices] = positions_T, ids[selected_T], 1

    masking, regular_ids_V = config.masking, tokenizer.regular_ids
    uniform_T = sample_uniform(fold_in(keys_B, RngStream.CORRUPTION)[rows_T], counters[selected_T])
    random_T = regular_ids_V[
        sample_integers(len(regular_ids_V), fold_in(keys_B, RngStream.REPLACEMENT)[rows_T], positions_T)
    ]
    ids[selected_T] = np.select(
        [uniform_T < masking.mask_share, uniform_T < masking.mask_share + masking.random_share],
        [tokenizer.mask_id, random_T],
        ids[selected_T],
    )
    return tokens._replace(ids_BL=ids.reshape(row_count, length), slots_BM=positions_BM), targets_BM, weights_BM


def _select_targets(
    tokens: Tokens,
    is_text_BL: Array,
    config: RowsConfig,
    tokenizer: Tokenizer,
    keys_B: Array,
    annotations_BL: Array | None,
) -> Array:
    """For each position of the flattened rows: -1, or for a target the RNG counter that decides its corruption."""
    row_count, length = is_text_BL.shape
    sequence_count = config.max_sequences_per_row + 1  # Padding counts as a sequence that has no text.
    sequence_ids = (tokens.sequences_BL + sequence_count * np.arange(row_count)[:, None]).ravel()
    counts_N = np.minimum(
        compute_target_counts(np.bincount(sequence_ids, minlength=row_count * sequence_count), config.masking.rate),
        np.bincount(sequence_ids[is_text_BL.ravel()], minlength=row_count * sequence_count),
    )
    remaining_N = counts_N.copy()
    counters = np.full(row_count * length, -1)
    passes = _iterate_selection_passes(tokens.ids_BL, is_text_BL, config.masking, tokenizer, keys_B, annotations_BL)
    for pass_index, (starts_BL, eligible_BL, budget_fraction, corrupt_together) in enumerate(passes):
        budgets_N = remaining_N - np.floor((1 - budget_fraction) * counts_N).astype(np.int64)
        is_eligible = eligible_BL.ravel() & (counters < 0) & (budgets_N > 0)[sequence_ids]
        starts_U, lengths_U = _find_units(starts_BL.ravel(), is_eligible)
        rows_U = starts_U // length
        positions_U = starts_U - rows_U * length
        priorities_U = sample_uniform(fold_in(keys_B, RngStream.CHOICE, pass_index)[rows_U], positions_U)
        selected = _select_units(sequence_ids[starts_U], priorities_U, lengths_U, budgets_N, config.masking.rate)
        selected_T = concatenate_ranges(starts_U[selected], lengths_U[selected])
        counters[selected_T] = (
            np.repeat(positions_U[selected], lengths_U[selected]) if corrupt_together else selected_T % length
        )
        remaining_N -= np.bincount(sequence_ids[selected_T], minlength=len(remaining_N))
        if not remaining_N.any():
            break
    return counters


def _iterate_selection_passes(
    ids_BL: Array,
    is_text_BL: Array,
    masking: MaskingConfig,
    tokenizer: Tokenizer,
    keys_B: Array,
    annotations_BL: Array | None,
) -> Iterator[SelectionPass]:
    """Yield the largest units first. Smaller units fill the part of the budget that they cannot."""
    if masking.unit != "token":
        word_starts_BL = tokenizer.is_word_start[ids_BL]
        if masking.unit == "span":
            yield SelectionPass(
                _sample_span_starts(word_starts_BL & is_text_BL, masking, keys_B), is_text_BL, corrupt_together=True
            )
        elif annotations_BL is not None:
            in_span_BL = annotations_BL >= 0
            boundaries_BL = annotations_BL != np.roll(annotations_BL, 1, axis=1)
            yield SelectionPass(boundaries_BL, in_span_BL, masking.annotated_share, corrupt_together=True)
            yield SelectionPass(boundaries_BL | (word_starts_BL & ~in_span_BL), is_text_BL, corrupt_together=True)
        yield SelectionPass(word_starts_BL, is_text_BL)
    yield SelectionPass(is_text_BL, is_text_BL)


def _sample_span_starts(word_starts_BL: Array, masking: MaskingConfig, keys_B: Array) -> Array:
    """Partition the words into spans of geometrically distributed length, as in SpanBERT."""
    uniform_BL = sample_uniform(keys_B[:, None], RngStream.SPAN, np.arange(word_starts_BL.shape[1]))
    word_indices_BL = np.cumsum(word_starts_BL, axis=1)
    starts_BL = word_starts_BL & (uniform_BL * masking.span_words < 1)
    span_offsets_BL = word_indices_BL - np.maximum.accumulate(word_indices_BL * starts_BL, axis=1)
    return word_starts_BL & (span_offsets_BL % masking.max_span_words == 0)


def _find_units(is_start: Array, is_eligible: Array) -> tuple[Array, Array]:
    """The start and length of each unit. An ineligible position, such as a [SEP], also ends a unit."""
    starts_U = np.flatnonzero(is_eligible & (is_start | ~np.roll(is_eligible, 1)))
    lasts_U = np.flatnonzero(is_eligible & np.roll(is_start | ~is_eligible, -1))
    return starts_U, lasts_U - starts_U + 1


def _select_units(
    sequence_ids_U: Array, priorities_U: Array, lengths_U: Array, budgets_N: Array, mask_rate: float
) -> Array:
    """Select each sequence's units by priority, skipping any that would exceed its budget, as BERT does."""
    budgets_N, selected = budgets_N.copy(), [sequence_ids_U[:0]]
    # The highest-priority units nearly always exhaust the budget, so the rest rarely need sorting.
    is_likely_U = priorities_U < 1.5 * mask_rate
    for is_candidate_U in (is_likely_U, ~is_likely_U):
        queue = np.flatnonzero(is_candidate_U & (lengths_U <= budgets_N[sequence_ids_U]))
        queue = queue[
            np.argsort(
                sequence_ids_U[queue] * PRIORITY_RANGE + (priorities_U[queue] * PRIORITY_RANGE).astype(np.int64),
                kind="stable",
            )
        ]
        while queue.size:
            sequence_ids, lengths = sequence_ids_U[queue], lengths_U[queue]
            totals_N = np.bincount(sequence_ids, lengths, len(budgets_N)).astype(np.int64)
            fits = np.cumsum(lengths) <= (np.cumsum(totals_N) - totals_N + budgets_N)[sequence_ids]
            budgets_N -= np.bincount(sequence_ids, lengths * fits, len(budgets_N)).astype(np.int64)
            selected.append(queue[fits])
            queue = queue[~fits & (lengths <= budgets_N[sequence_ids])]
    return np.concatenate(selected)
