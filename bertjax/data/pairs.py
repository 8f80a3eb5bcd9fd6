"""Splits each chunk into segments A and B, and makes half of the pairs negative samples.

Lengths and boundaries are fixed before the label is sampled, so they cannot leak it. Axis N indexes chunks, and G
segments.
"""

import numpy as np

from bertjax.core.types import Array
from bertjax.data.config import RowsConfig
from bertjax.data.corpus import Corpus
from bertjax.data.packing import SegmentPlan
from bertjax.data.rng import RngStream, fold_in, sample_integers, sample_uniform

MIN_FRAGMENT_LENGTH = 6  # A sentence truncated to fewer tokens cannot be a segment by itself.
MAX_LENGTH_DIFFERENCE = 4  # Two truncated B segments can be swapped if their lengths differ by less than this.
NEGATIVE_SAMPLE_ATTEMPTS = 64


def make_pairs(corpus: Corpus, config: RowsConfig, starts_BS: Array, lengths_BS: Array, keys_B: Array) -> SegmentPlan:
    used_BS = lengths_BS > 0
    starts_N, ends_N = starts_BS[used_BS], (starts_BS + lengths_BS)[used_BS]
    keys_N = fold_in(keys_B[:, None], RngStream.SPLIT, np.arange(config.max_sequences_per_row))[used_BS]
    if config.pairs == "nsp":
        pairs = _make_nsp_pairs(corpus, starts_N, ends_N, keys_N)
    elif config.pairs == "sop":
        pairs = _make_sop_pairs(corpus, starts_N, ends_N, keys_N, config.max_length // 2)
    else:
        pairs = starts_N[:, None], ends_N[:, None], np.zeros_like(starts_N)
    starts_NG, ends_NG, labels_N = pairs
    starts_BSG, lengths_BSG = np.zeros((2, *used_BS.shape, config.segment_count), np.int64)
    labels_BS = np.zeros(used_BS.shape, np.int32)
    starts_BSG[used_BS], lengths_BSG[used_BS], labels_BS[used_BS] = starts_NG, ends_NG - starts_NG, labels_N
    return SegmentPlan(starts_BSG, lengths_BSG, labels_BS)


def _sample_segment_boundaries(
    corpus: Corpus, starts_N: Array, ends_N: Array, keys_N: Array
) -> tuple[Array, Array, Array]:
    """Sample B's start uniformly from the chunk's later sentence starts, or a word start if it has one sentence.

    Also returns whether B starts, and whether it ends, at a sentence boundary.
    """
    first_N, last_N = corpus.find_sentence_index(starts_N), corpus.find_sentence_index(ends_N - 1)
    last_starts_N, last_ends_N = corpus.get_sentence_bounds(last_N)
    end_aligned_N = ends_N == last_ends_N
    last_N -= ~end_aligned_N & (ends_N - last_starts_N < MIN_FRAGMENT_LENGTH) & (last_N > first_N)
    splits_N = corpus.get_sentence_bounds(last_N - sample_integers(last_N - first_N, keys_N, RngStream.SPLIT))[0]
    single = np.flatnonzero(first_N == last_N)
    lengths = (ends_N - starts_N)[single]
    margins = np.maximum(lengths // 4, 1)
    middles = starts_N[single] + margins + sample_integers(lengths - 2 * margins + 1, keys_N[single], RngStream.SPLIT)
    splits_N[single] = corpus.find_next_word_start(middles, ends_N[single])
    return splits_N, first_N < last_N, end_aligned_N


def _make_nsp_pairs(corpus: Corpus, starts_N: Array, ends_N: Array, keys_N: Array) -> tuple[Array, Array, Array]:
    """Build negative samples by swapping the B segments of two pairs, so that no text is dropped."""
    splits_N, start_aligned_N, end_aligned_N = _sample_segment_boundaries(corpus, starts_N, ends_N, keys_N)
    lengths_N = ends_N - splits_N
    documents_2N = corpus.find_document_bounds(starts_N)

    # Partners come from one bucket: B segments of similar length with the same sentence alignment at both ends.
    buckets_N = (
        np.where(end_aligned_N, lengths_N, lengths_N // MAX_LENGTH_DIFFERENCE) * 4 + start_aligned_N * 2 + end_aligned_N
    )
    order_N = np.lexsort((lengths_N, buckets_N))
    partners_N = _pair_adjacent_items(order_N, buckets_N)
    negatives_N, negative_lengths_N = splits_N[partners_N], lengths_N[partners_N]
    unpaired = np.flatnonzero(documents_2N[0, partners_N] == documents_2N[0])
    negatives_N[unpaired], negative_lengths_N[unpaired] = _sample_negative_segments(
        corpus,
        documents_2N[:, unpaired],
        lengths_N[unpaired],
        start_aligned_N[unpaired],
        end_aligned_N[unpaired],
        keys_N[unpaired],
    )
    lengths_N = np.minimum(lengths_N, negative_lengths_N)

    # Partners share a label. Adjacent partner pairs get opposite labels, which keeps each batch balanced.
    ranks_N = np.empty_like(order_N)
    ranks_N[order_N] = np.cumsum(partners_N[order_N] >= order_N) - 1
    ranks_N = ranks_N[np.minimum(np.arange(len(partners_N)), partners_N)]
    labels_N = (ranks_N + sample_integers(2, keys_N[:1], RngStream.LABEL, ranks_N // 2)) % 2

    b_starts_N = np.where(labels_N, negatives_N, splits_N)
    return np.stack([starts_N, b_starts_N], 1), np.stack([splits_N, b_starts_N + lengths_N], 1), labels_N


def _pair_adjacent_items(order_N: Array, buckets_N: Array) -> Array:
    """Pair consecutive items of each bucket along `order_N`. An unpaired item is its own partner."""
    sorted_N = buckets_N[order_N]
    firsts_N, ends_N = np.searchsorted(sorted_N, sorted_N), np.searchsorted(sorted_N, sorted_N, side="right")
    partners_N = np.empty_like(order_N)
    partners_N[order_N] = order_N[np.minimum(firsts_N + ((np.arange(len(order_N)) - firsts_N) ^ 1), ends_N - 1)]
    return partners_N


def _sample_negative_segments(
    corpus: Corpus, documents_2N: Array, lengths_N: Array, start_aligned_N: Array, end_aligned_N: Array, keys_N: Array
) -> tuple[Array, Array]:
    """For pairs with no partner in another document, sample the start and length of a similar B from one."""
    source_starts_N, source_ends_N = documents_2N
    offsets_N = sample_integers(
        corpus.token_count - (source_ends_N - source_starts_N), keys_N, RngStream.NEGATIVE_SAMPLE
    )
    offsets_N += np.where(offsets_N >= source_starts_N, source_ends_N - source_starts_N, 0)
    # The first candidate is always in another document. The rest are the following sentences, for memory locality.
    candidates_NK = (
        corpus.find_sentence_index(offsets_N)[:, None] + np.arange(NEGATIVE_SAMPLE_ATTEMPTS)
    ) % corpus.sentence_count
    starts_NK, ends_NK = corpus.get_sentence_bounds(candidates_NK)
    unaligned = np.flatnonzero(~start_aligned_N)
    sentence_lengths = (ends_NK - starts_NK)[unaligned]
    starts_NK[unaligned] += sample_integers(
        sentence_lengths, keys_N[unaligned, None], RngStream.NEGATIVE_SAMPLE_START, np.arange(NEGATIVE_SAMPLE_ATTEMPTS)
    )
    document_starts_NK, document_ends_NK = corpus.find_document_bounds(starts_NK)
    lengths_NK = np.minimum(document_ends_NK - starts_NK, lengths_N[:, None])
    similarity_NK = (
        lengths_NK * 8
        + (np.isin(starts_NK + lengths_NK, ends_NK) == end_aligned_N[:, None]) * 4
        + corpus.tokenizer.is_word_start[corpus.read_tokens(starts_NK)] * 2
        + (starts_NK > document_starts_NK)  # A true B never starts its document.
    )
    best = np.arange(len(keys_N)), np.where(document_starts_NK == source_starts_N[:, None], -1, similarity_NK).argmax(1)
    return starts_NK[best], lengths_NK[best]


def _make_sop_pairs(
    corpus: Corpus, starts_N: Array, ends_N: Array, keys_N: Array, max_shift: int
) -> tuple[Array, Array, Array]:
    """Two consecutive segments of one document, swapped with probability 0.5."""
    # Truncating only the later segment would leak the order, so both are truncated or neither is.
    lengths_N = ends_N - starts_N
    margins_N = np.minimum(MIN_FRAGMENT_LENGTH, lengths_N // 2)
    a_ends_N = starts_N + margins_N + sample_integers(lengths_N - 2 * margins_N + 1, keys_N, RngStream.SHORT_LENGTH)
    skips_N = corpus.find_sentence_bounds(a_ends_N - 1)[1] - a_ends_N
    last_starts_N, last_ends_N = corpus.find_sentence_bounds(ends_N - 1)
    is_truncated_N = ends_N < last_ends_N
    truncate_both_N = (
        is_truncated_N & (skips_N <= max_shift) & (ends_N + skips_N <= corpus.find_document_bounds(starts_N)[1])
    )
    drop_fragment_N = is_truncated_N & (last_starts_N - starts_N >= 2) & (ends_N - last_starts_N <= max_shift)
    ends_N = np.where(truncate_both_N, ends_N + skips_N, np.where(drop_fragment_N, last_starts_N, ends_N))
    a_ends_N = np.where(truncate_both_N, a_ends_N, _sample_segment_boundaries(corpus, starts_N, ends_N, keys_N)[0])

    starts_NG, ends_NG = np.stack([starts_N, a_ends_N + skips_N * truncate_both_N], 1), np.stack([a_ends_N, ends_N], 1)
    swaps_N = sample_uniform(keys_N, RngStream.LABEL) < 0.5
    starts_NG[swaps_N], ends_NG[swaps_N] = starts_NG[swaps_N, ::-1], ends_NG[swaps_N, ::-1]
    return starts_NG, ends_NG, swaps_N
