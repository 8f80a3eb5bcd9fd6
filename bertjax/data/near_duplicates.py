"""Finds near duplicates of a few documents in a corpus of any size, with bottom-k MinHash sketches.

A shingle is a run of consecutive token ids, and a query document's sketch is its `SKETCH_SIZE` lowest shingle hashes.
The fraction of the sketch that occurs in a corpus document estimates how much of the query that document contains.
Containment is never below Jaccard similarity, and also detects excerpts. Only the queries are indexed, so memory does
not depend on the corpus.
"""

import concurrent.futures
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.text.ragged import concatenate_ranges, lengths_to_offsets

SKETCH_SIZE = 64
MIN_CONTAINMENT = 0.5  # In one document.
MIN_CORPUS_CONTAINMENT = 0.8  # In all documents together: the same text with other document boundaries.
MAX_POSTINGS = 128  # A shingle in more sketches counts as present in every document, which keeps a scan linear.
_SHINGLE_BITS = 50
_MIN_SHINGLE_LENGTH, _MAX_SHINGLE_LENGTH = 5, 32
_BLOCK_SIZE = 1 << 15  # Tokens hashed at once, so that the arrays stay in the CPU cache.
_MULTIPLIER = 0x9E3779B97F4A7C15
_POWERS = np.cumprod(np.full(_BLOCK_SIZE + _MAX_SHINGLE_LENGTH, _MULTIPLIER, np.uint64))
_INVERSE_POWERS = np.cumprod(np.full(_BLOCK_SIZE, pow(_MULTIPLIER, -1, 2**64), np.uint64)) * _POWERS[0]


class NearDuplicateMatches(NamedTuple):
    """Corpus document `document_indices[i]` is a near duplicate of query `query_indices[i]`."""

    query_indices: np.ndarray
    document_indices: np.ndarray
    shingle_indices: np.ndarray  # The indexed shingles that occur in the batch, across document boundaries too.


def choose_shingle_length(token_counts: np.ndarray) -> int:
    """Five tokens for natural language; more for characters or DNA, where short shingles match by chance."""
    probabilities = token_counts[token_counts > 0] / token_counts.sum()
    entropy = max(float(-probabilities @ np.log2(probabilities)), _SHINGLE_BITS / _MAX_SHINGLE_LENGTH)
    return max(round(_SHINGLE_BITS / entropy), _MIN_SHINGLE_LENGTH)


def hash_shingles(ids: np.ndarray, shingle_length: int) -> np.ndarray:
    """The polynomial hash modulo 2^64 of the shingle at each offset. The last shingles are truncated."""
    hashes = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), _BLOCK_SIZE):
        output = hashes[start : start + _BLOCK_SIZE]
        terms = ids[start : start + len(output) + shingle_length - 1].astype(np.uint64)
        terms += 1
        terms *= _POWERS[: len(terms)]
        prefix_sums = np.zeros(len(output) + shingle_length, np.uint64)
        np.cumsum(terms, out=prefix_sums[1 : len(terms) + 1])
        prefix_sums[len(terms) + 1 :] = prefix_sums[len(terms)]
        np.subtract(prefix_sums[shingle_length:], prefix_sums[: len(output)], out=output)
        output *= _INVERSE_POWERS[: len(output)]
    return hashes


def compute_sketch(ids: np.ndarray, shingle_length: int) -> np.ndarray:
    """The lowest distinct hashes. A document shorter than `shingle_length` is a single shingle."""
    hashes = np.sort(hash_shingles(ids, shingle_length)[: max(len(ids) - shingle_length + 1, 1)])
    return hashes[np.append(True, hashes[1:] != hashes[:-1])][:SKETCH_SIZE]


class NearDuplicateIndex:
    """An inverted index over the sketches of `queries`, which are distinct, non-empty documents.

    Attributes:
        is_boilerplate: By query, whether its shingles above `MAX_POSTINGS` alone reach `MIN_CONTAINMENT`. Such a query
            resembles too many documents to list, and `match_batches` omits it.
    """

    def __init__(self, queries: Sequence[np.ndarray], shingle_length: int) -> None:
        import scipy.sparse

        sketches = [compute_sketch(ids, shingle_length) for ids in queries]
        self._shingle_length = shingle_length
        self._sketch_sizes = np.array([len(sketch) for sketch in sketches])
        self._hashes, rows, posting_counts = np.unique(np.hstack(sketches), return_inverse=True, return_counts=True)
        columns = np.repeat(np.arange(len(queries)), self._sketch_sizes)
        self._entries = rows, columns
        is_frequent = posting_counts[rows] > MAX_POSTINGS
        frequent_counts = np.bincount(columns[is_frequent], minlength=len(queries))
        self._required_counts = np.ceil(MIN_CONTAINMENT * self._sketch_sizes) - frequent_counts
        self.is_boilerplate = self._required_counts <= 0
        is_indexed = ~is_frequent & ~self.is_boilerplate[columns]
        self._postings = scipy.sparse.csr_array(
            (np.ones(is_indexed.sum(), np.int32), (rows[is_indexed], columns[is_indexed])),
            shape=(len(self._hashes), len(queries)),
        )
        # A one-hash Bloom filter, which spares most shingles the binary search.
        self._filter = np.zeros(1 << min((32 * len(self._hashes)).bit_length(), 25), bool)
        self._filter[self._compute_buckets(self._hashes)] = True

    def match_batches(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[NearDuplicateMatches]:
        """The matches of each batch, in order. A batch is its concatenated ids and its documents' lengths."""
        thread_count = min(os.cpu_count() or 1, 8)
        with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
            for group in itertools.batched(batches, thread_count):  # `map` alone would load every batch at once.
                yield from pool.map(lambda batch: self._match_batch(*batch), group)

    def find_contained_queries(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """By query, whether the corpus has a near duplicate of it, or has its text spread over several documents."""
        is_contained, is_present = self.is_boilerplate.copy(), np.zeros(len(self._hashes), bool)
        for matches in self.match_batches(batches):
            is_contained[matches.query_indices] = True
            is_present[matches.shingle_indices] = True
        rows, columns = self._entries
        return is_contained | (np.bincount(columns, is_present[rows]) >= MIN_CORPUS_CONTAINMENT * self._sketch_sizes)

    def _match_batch(self, ids: np.ndarray, lengths: np.ndarray) -> NearDuplicateMatches:
        import scipy.sparse

        edges, hashes = lengths_to_offsets(lengths), hash_shingles(ids, self._shingle_length)
        is_short = lengths < self._shingle_length
        if is_short.any():
            starts, short_lengths = edges[:-1][is_short], lengths[is_short]
            terms = ids[concatenate_ranges(starts, short_lengths)].astype(np.uint64) + 1
            terms *= _POWERS[concatenate_ranges(np.zeros_like(starts), short_lengths)]
            hashes[starts] = np.add.reduceat(terms, lengths_to_offsets(short_lengths)[:-1])

        offsets = np.flatnonzero(self._filter.take(self._compute_buckets(hashes)))
        shingles = np.searchsorted(self._hashes[:-1], hashes[offsets])
        is_hit = self._hashes[shingles] == hashes[offsets]
        offsets, shingles = offsets[is_hit], shingles[is_hit]
        documents = np.searchsorted(edges, offsets, side="right") - 1
        is_inside = (offsets + self._shingle_length <= edges[documents + 1]) | (offsets == edges[documents])
        occurrences = scipy.sparse.csr_array(  # Boolean, so a repeated shingle counts once.
            (np.ones(is_inside.sum(), bool), (documents[is_inside], shingles[is_inside])),
            shape=(len(lengths), len(self._hashes)),
        )
        shared_counts = (occurrences @ self._postings).tocoo()
        is_match = shared_counts.data >= self._required_counts[shared_counts.col]
        return NearDuplicateMatches(shared_counts.col[is_match], shared_counts.row[is_match], shingles)

    def _compute_buckets(self, hashes: np.ndarray) -> np.ndarray:
        buckets = hashes.view(np.int64) >> 24  # Middle bits: the high bits of a sketch's hashes are mostly zero.
        buckets &= len(self._filter) - 1
        return buckets
