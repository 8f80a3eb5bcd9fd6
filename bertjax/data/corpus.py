"""The splits of one or more stores, concatenated into one token stream with global offsets."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from bertjax.core.types import Array
from bertjax.data.store import StoreSplit
from bertjax.text.ragged import concatenate_ranges, lengths_to_offsets
from bertjax.text.tokenizer import Tokenizer

MAX_WORD_TOKENS = 16  # An offset inside a longer word is not aligned to a word start.


def search_sorted(get_values: Callable[[Array], Array], size: int, limits_N: Array) -> Array:
    """For each limit, count how many of `size` sorted values are less than or equal to it.

    The binary searches run in lockstep, so they share their first probes and overlap their memory latency. On a 1 GB
    index that is several times faster than `np.searchsorted`, and reads fewer pages.
    """
    lows_N = np.zeros(len(limits_N), np.int64)
    while size > 1:
        lows_N += (get_values(lows_N + size // 2) <= limits_N) * (size // 2)
        size -= size // 2
    return lows_N + (get_values(lows_N) <= limits_N) if size else lows_N


def _find_containing_index(get_bounds: Callable[[Array], tuple[Array, Array]], size: int, offsets_N: Array) -> Array:
    return search_sorted(lambda indices: get_bounds(indices)[0], size, offsets_N) - 1


class Corpus:
    """Methods accept arrays of any shape. Bounds are half-open (start, end) token offsets."""

    def __init__(self, splits: Sequence[StoreSplit], tokenizer: Tokenizer) -> None:
        self.splits, self.tokenizer = splits, tokenizer
        self.split_token_offsets = np.cumsum([0, *(split.token_count for split in splits)])
        self._split_sentence_offsets = np.cumsum([0, *(split.sentence_count for split in splits)])
        self.token_count, self.sentence_count = int(self.split_token_offsets[-1]), int(self._split_sentence_offsets[-1])
        self.document_count = sum(split.document_count for split in splits)

    def read_tokens(self, offsets: Array) -> Array:
        return self._query_splits(
            offsets, self.split_token_offsets, lambda split, local_indices: [split.read_tokens(local_indices)]
        )[0]

    def get_annotation_ids(self, annotation_type: str, starts_N: Array, lengths_N: Array) -> Array:
        """For each token of the concatenated ranges, the index of its `annotation_type` span, or -1."""
        edges_N = lengths_to_offsets(lengths_N)
        span_ids_T = np.full(edges_N[-1], -1)
        for split, (first, last) in zip(self.splits, itertools.pairwise(self.split_token_offsets), strict=True):
            spans, selected = (
                split.get_spans(annotation_type),
                np.flatnonzero((first <= starts_N) & (starts_N < last) & (lengths_N > 0)),
            )
            starts, ends = starts_N[selected] - first, (starts_N + lengths_N)[selected] - first
            # Two searches per range: one per token would cost more than the rest of the batch.
            lows = search_sorted(spans.ends.take, len(spans), starts)
            counts = search_sorted(spans.starts.take, len(spans), ends - 1) - lows
            spans_K, ranges_K = concatenate_ranges(lows, counts), np.repeat(np.arange(len(selected)), counts)
            starts_K = np.maximum(spans.starts[spans_K], starts[ranges_K])
            lengths_K = np.minimum(spans.ends[spans_K], ends[ranges_K]) - starts_K
            span_ids_T[concatenate_ranges(starts_K + (edges_N[selected] - starts)[ranges_K], lengths_K)] = np.repeat(
                spans_K, lengths_K
            )
        return span_ids_T

    def find_split_bounds(self, offsets: Array) -> tuple[Array, Array]:
        """The bounds of the split that contains each token."""
        indices = np.searchsorted(self.split_token_offsets, offsets, side="right")
        return self.split_token_offsets[indices - 1], self.split_token_offsets[indices]

    def find_document_bounds(self, offsets: Array) -> Array:
        """The bounds of the document that contains each token."""
        return self._query_splits(
            offsets,
            self.split_token_offsets,
            lambda split, local_indices: split.get_document_bounds(
                _find_containing_index(split.get_document_bounds, split.document_count, local_indices)
            ),
            self.split_token_offsets,
        )

    def find_sentence_bounds(self, offsets: Array) -> Array:
        """The bounds of the sentence that contains each token."""
        return self.get_sentence_bounds(self.find_sentence_index(offsets))

    def find_sentence_index(self, offsets: Array) -> Array:
        return self._query_splits(
            offsets,
            self.split_token_offsets,
            lambda split, local_indices: [
                _find_containing_index(split.get_sentence_bounds, split.sentence_count, local_indices)
            ],
            self._split_sentence_offsets,
        )[0]

    def get_sentence_bounds(self, indices: Array) -> Array:
        return self._query_splits(
            indices,
            self._split_sentence_offsets,
            lambda split, local_indices: split.get_sentence_bounds(local_indices),
            self.split_token_offsets,
        )

    def find_next_word_start(self, offsets_N: Array, ends_N: Array) -> Array:
        """Advance each offset to the next word start, if there is one before `ends_N`."""
        lookahead_NK = np.minimum(offsets_N[:, None] + np.arange(MAX_WORD_TOKENS), ends_N[:, None] - 1)
        return offsets_N + self.tokenizer.is_word_start[self.read_tokens(lookahead_NK)].argmax(axis=1)

    def _query_splits(
        self,
        indices: Array,
        origins: Array,
        query: Callable[[StoreSplit, Array], Sequence[Array]],
        bases: Array | None = None,
    ) -> Array:
        """Call `query` on each split with `indices` relative to its entry of `origins`, and add `bases` to results."""
        flat_N = indices.ravel()
        if len(self.splits) == 1:
            results_KN = np.asarray(query(self.splits[0], flat_N), np.int64)
        else:
            split_indices_N = np.searchsorted(origins, flat_N, side="right") - 1
            for index, split in enumerate(self.splits):
                selected = np.flatnonzero(split_indices_N == index)
                result = np.asarray(query(split, flat_N[selected] - origins[index]), np.int64)
                if index == 0:
                    results_KN = np.empty((len(result), flat_N.size), np.int64)
                results_KN[:, selected] = result if bases is None else result + bases[index]
        return results_KN.reshape(len(results_KN), *indices.shape)
