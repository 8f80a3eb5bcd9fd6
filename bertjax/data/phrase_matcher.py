"""Finds listed phrases in a token stream by traversing a trie from all word starts in parallel."""

import dataclasses

import numpy as np

from bertjax.data.store.chunks import TokenizedChunk
from bertjax.text.ragged import concatenate_ranges, lengths_to_offsets


class PhraseMatcher:
    """A trie with one sorted array for each depth. A node's key combines its parent's index and its token id.

    Args:
        ids: The concatenated token ids of the phrases.
        lengths: The positive token count of each phrase.
        word_boundaries: By token id, whether a phrase may start or end just before that token.
    """

    def __init__(self, ids: np.ndarray, lengths: np.ndarray, word_boundaries: np.ndarray) -> None:
        self._word_boundaries = word_boundaries
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # The nodes' keys, and whether each ends a phrase.
        edges = lengths_to_offsets(lengths)
        indices, ends, nodes = edges[:-1], edges[1:], np.zeros(len(lengths), np.int64)
        while len(indices):
            keys, nodes = np.unique(nodes * len(word_boundaries) + ids[indices], return_inverse=True)
            is_active, is_phrase = indices + 1 < ends, np.zeros(len(keys), bool)
            is_phrase[nodes[~is_active]] = True
            self._levels.append((keys, is_phrase))
            indices, ends, nodes = indices[is_active] + 1, ends[is_active], nodes[is_active]

    def annotate_chunk(self, chunk: TokenizedChunk, annotation_type: str) -> TokenizedChunk:
        """Add the matches to the `annotation_type` spans of `chunk`. Existing spans take precedence."""
        annotated = chunk.spans.get(annotation_type, np.zeros((0, 2), np.int64))
        spans = np.concatenate([annotated, _select_non_overlapping(self._find_longest_matches(chunk, annotated))])
        return dataclasses.replace(chunk, spans={**chunk.spans, annotation_type: spans[np.argsort(spans[:, 0])]})

    def _find_longest_matches(self, chunk: TokenizedChunk, annotated: np.ndarray) -> np.ndarray:
        """Sorted (start, end) rows: the longest match at each word start that has one."""
        sentences = lengths_to_offsets(chunk.sentences)
        is_boundary = np.append(self._word_boundaries[chunk.ids], True)
        is_boundary[sentences] = True
        is_free = np.arange(len(is_boundary)) < len(chunk.ids)
        is_free[concatenate_ranges(annotated[:, 0], annotated[:, 1] - annotated[:, 0])] = False
        starts = np.flatnonzero(is_boundary & is_free)
        is_free[sentences] = False  # A phrase may start at a sentence boundary, but not cross one.

        lengths, nodes = np.zeros(len(chunk.ids), np.int64), np.zeros(len(starts), np.int64)
        for depth, (keys, is_phrase) in enumerate(self._levels, 1):
            # Deduplicate and sort the queries: many repeat, and sorted lookups are more cache-friendly.
            queries, inverse = np.unique(
                nodes * len(self._word_boundaries) + chunk.ids[starts + depth - 1], return_inverse=True
            )
            indices = np.minimum(np.searchsorted(keys, queries), len(keys) - 1)
            nodes, is_match = indices[inverse], (keys[indices] == queries)[inverse]
            lengths[starts[is_match & is_phrase[nodes] & is_boundary[starts + depth]]] = depth
            is_active = is_match & is_free[starts + depth]
            starts, nodes = starts[is_active], nodes[is_active]
            if not len(starts):
                break
        starts = np.flatnonzero(lengths)
        return np.stack([starts, starts + lengths[starts]], axis=1)


def _select_non_overlapping(spans: np.ndarray) -> np.ndarray:
    """Greedily select non-overlapping spans from the sorted `spans`, left to right."""
    next_indices, selected, index = np.searchsorted(spans[:, 0], spans[:, 1]).tolist(), [], 0
    while index < len(next_indices):
        selected.append(index)
        index = next_indices[index]
    return spans[selected]
