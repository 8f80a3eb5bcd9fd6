"""Packs contiguous chunks of text into rows, and builds the model's input arrays from them."""

from typing import NamedTuple

import numpy as np

from bertjax.core.types import Array, Tokens
from bertjax.data.config import RowsConfig
from bertjax.data.corpus import Corpus
from bertjax.data.rng import RngStream, sample_integers, sample_uniform
from bertjax.text.tokenizer import Tokenizer

MIN_CHUNK_LENGTH = 6  # Remaining capacity below this many tokens is left as padding.


class SegmentPlan(NamedTuple):
    """The corpus ranges of each sequence. Axis G indexes its segments; unused entries have length 0."""

    starts_BSG: Array
    lengths_BSG: Array
    labels_BS: Array  # 0 if B follows A in the text, else 1.

    @property
    def sequence_lengths_BS(self) -> Array:
        """The length of each sequence, including [CLS] and one [SEP] per segment."""
        return self.lengths_BSG.sum(axis=2) + (self.lengths_BSG[..., 0] > 0) * (1 + self.lengths_BSG.shape[2])


def find_row_starts(corpus: Corpus, config: RowsConfig, offsets_B: Array) -> Array:
    """Each row's start offset: the first sentence start after `offsets_B`, or a word start if that is too far."""
    starts_B = corpus.find_sentence_bounds(offsets_B)[1]
    distant_rows = np.flatnonzero(starts_B - offsets_B > config.max_length // 2)
    starts_B[distant_rows] = corpus.find_next_word_start(offsets_B[distant_rows], starts_B[distant_rows])
    document_starts_B, document_ends_B = corpus.find_document_bounds(offsets_B)
    # Skip the tail of a very short document: it would use one of the row's S sequences for few tokens.
    is_short_B = (
        document_ends_B - document_starts_B + config.special_token_count
        <= config.max_length / config.max_sequences_per_row
    )
    return np.where(is_short_B, document_ends_B, starts_B)


def split_chunks(corpus: Corpus, config: RowsConfig, offsets_B: Array, keys_B: Array) -> tuple[Array, Array]:
    """The start and length of each row's chunks. A chunk ends with its document or when the row is full."""
    starts_BS, lengths_BS = np.zeros((2, len(offsets_B), config.max_sequences_per_row), np.int64)
    cursors_B = find_row_starts(corpus, config, offsets_B)
    capacity_B = np.full_like(cursors_B, config.max_length - config.special_token_count)
    split_starts_B, split_ends_B = corpus.find_split_bounds(offsets_B)
    unread_B = split_ends_B - split_starts_B  # A split shorter than a row is read only once.
    chunk_counts_B = np.zeros_like(cursors_B)
    rows = np.arange(len(offsets_B))
    for attempt in range(2 * config.max_sequences_per_row):
        starts = np.where(cursors_B == split_ends_B, split_starts_B, cursors_B)[rows]
        lengths = np.minimum(corpus.find_document_bounds(starts)[1] - starts, np.minimum(capacity_B, unread_B)[rows])
        if attempt == 0:
            # The rest of a shortened row is a second short sequence, so the row probability is below `short_share`.
            is_short = sample_uniform(keys_B, RngStream.SHORT) < config.short_share / (2 - config.short_share)
            lengths[is_short] = _sample_short_lengths(
                corpus, config, starts[is_short], lengths[is_short], keys_B[is_short]
            )
        is_valid = lengths >= config.segment_count  # One token cannot make a pair.
        valid_rows = rows[is_valid]
        starts_BS[valid_rows, chunk_counts_B[valid_rows]], lengths_BS[valid_rows, chunk_counts_B[valid_rows]] = (
            starts[is_valid],
            lengths[is_valid],
        )
        chunk_counts_B[valid_rows] += 1
        capacity_B[valid_rows] -= lengths[is_valid] + config.special_token_count
        cursors_B[rows], unread_B[rows] = starts + lengths, unread_B[rows] - lengths
        has_capacity_B = (capacity_B >= MIN_CHUNK_LENGTH) | (chunk_counts_B == 0)
        rows = np.flatnonzero(has_capacity_B & (chunk_counts_B < config.max_sequences_per_row) & (unread_B > 0))
        if not rows.size:
            break
    return starts_BS, lengths_BS


def _sample_short_lengths(
    corpus: Corpus, config: RowsConfig, starts_B: Array, lengths_B: Array, keys_B: Array
) -> Array:
    """BERT's short sequences: complete sentences up to a uniformly sampled length."""
    lasts_B = starts_B + sample_integers(config.max_length - config.special_token_count, keys_B, RngStream.SHORT_LENGTH)
    if config.segment_count == 2:
        lasts_B = np.maximum(lasts_B, corpus.find_sentence_bounds(starts_B)[1])  # Each segment needs a sentence.
    short_B = corpus.find_sentence_bounds(np.minimum(lasts_B, starts_B + lengths_B - 1))[1] - starts_B
    return np.where(short_B + config.special_token_count + MIN_CHUNK_LENGTH <= lengths_B, short_B, lengths_B)


def build_token_rows(plan: SegmentPlan, text_T: Array, tokenizer: Tokenizer, length: int) -> tuple[Tokens, Array]:
    """Build rows of `[CLS] A [SEP] B [SEP]` sequences from `text_T`, and the mask of their text positions."""
    lengths_BS = plan.sequence_lengths_BS
    row_count, max_sequences, segment_count = plan.lengths_BSG.shape
    used_BS = lengths_BS > 0
    starts_BS = ((np.cumsum(lengths_BS, axis=1) - lengths_BS) * used_BS).astype(np.int32)

    # Run-length encoding of a row: R runs per sequence ([CLS], A, [SEP], B, [SEP]), then the padding.
    counts_BSR = np.repeat(used_BS[..., None], 1 + 2 * segment_count, axis=2).astype(np.int64)
    counts_BSR[..., 1::2] = plan.lengths_BSG
    counts = np.column_stack(
        [counts_BSR.reshape(row_count, max_sequences * (1 + 2 * segment_count)), length - lengths_BS.sum(axis=1)]
    )

    def expand_runs(values_BSR: Array, padding: int = 0) -> Array:
        values = np.full(counts.shape, padding, np.int32)
        values[:, :-1] = np.broadcast_to(values_BSR, counts_BSR.shape).reshape(row_count, counts.shape[1] - 1)
        return np.repeat(values.ravel(), counts.ravel()).reshape(row_count, length)

    ids_BL = expand_runs([tokenizer.cls_id, *[-1, tokenizer.sep_id] * segment_count], tokenizer.pad_id)
    is_text_BL = ids_BL < 0
    ids_BL[is_text_BL] = text_T
    types_BL = expand_runs([0, 0, 0, 1, 1][: 1 + 2 * segment_count])
    sequences_BL = expand_runs(np.arange(1, max_sequences + 1)[:, None])
    positions_BL = np.maximum(np.arange(length, dtype=np.int32) - expand_runs(starts_BS[..., None], length), 0)
    return Tokens(ids_BL, types_BL, positions_BL, sequences_BL, starts_BS), is_text_BL
