"""The first pass over a corpus's chunks: token counts, exact duplicates and a uniform sample of the documents."""

import collections
from collections.abc import Iterable

import numpy as np

from bertjax.core.errors import DataError
from bertjax.data.store.chunks import TokenizedChunk

SAMPLE_SIZE = 50_000


class CorpusStatistics:
    """Keeps 8 bytes for each document, which is the only memory that grows with the corpus.

    Attributes:
        sample_hashes: The `SAMPLE_SIZE` lowest document hashes, sorted: a uniform sample of the distinct documents.
        sample_lengths: The lengths of those documents.
    """

    def __init__(self, chunks: Iterable[TokenizedChunk], vocabulary_size: int, drop_duplicates: bool) -> None:
        self.drop_duplicates = drop_duplicates
        self.token_counts = np.zeros(vocabulary_size, np.int64)
        self.reader_counts: collections.Counter[str] = collections.Counter()
        self.sample_hashes, self.sample_lengths = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        buffer = bytearray()
        for chunk in chunks:
            if len(chunk.ids) and (chunk.ids.min() < 0 or chunk.ids.max() >= vocabulary_size):
                raise DataError(f"Token ids must lie between 0 and {vocabulary_size - 1}, the vocabulary's last.")
            self.token_counts += np.bincount(chunk.ids, minlength=vocabulary_size)
            self.reader_counts.update(chunk.notes)
            buffer += chunk.hashes.tobytes()
            lowest, first = np.unique(np.concatenate([self.sample_hashes, chunk.hashes]), return_index=True)
            self.sample_hashes = lowest[:SAMPLE_SIZE]
            self.sample_lengths = np.concatenate([self.sample_lengths, chunk.documents])[first[:SAMPLE_SIZE]]
        self.token_count = int(self.token_counts.sum())
        self._hashes = np.frombuffer(buffer, np.uint64)
        self._hashes.sort()
        is_repeat = self._hashes[1:] == self._hashes[:-1]
        self.duplicate_count = int(is_repeat.sum())
        self._duplicate_hashes = np.unique(self._hashes[1:][is_repeat])
        self._is_stored = np.zeros(len(self._duplicate_hashes), bool)

    def count_stored_copies(self, hashes: np.ndarray) -> np.ndarray:
        return np.ones(len(hashes), np.int64) if self.drop_duplicates else self._count_copies(hashes)

    def estimate_stored_tokens(self) -> int:
        """Exact unless duplicates are dropped; then the sample estimates how much the corpus shrinks."""
        if not self.drop_duplicates:
            return self.token_count
        lengths = self.sample_lengths
        return int(self.token_count * (lengths.sum() / (lengths @ self._count_copies(self.sample_hashes))))

    def select_stored(self, hashes: np.ndarray) -> np.ndarray:
        """The mask of documents to store. Stateful: call it once per chunk, in order."""
        if not self.drop_duplicates:
            return np.ones(len(hashes), bool)
        indices = find_hashes(self._duplicate_hashes, hashes)
        is_selected = indices < 0
        groups, first = np.unique(indices, return_index=True)
        groups, first = groups[groups >= 0], first[groups >= 0]
        is_selected[first] = ~self._is_stored[groups]
        self._is_stored[groups] = True
        return is_selected

    def _count_copies(self, hashes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._hashes, hashes, side="right") - np.searchsorted(self._hashes, hashes)


def find_hashes(sorted_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Each hash's index in `sorted_hashes`, or -1."""
    if not len(sorted_hashes):
        return np.full(len(hashes), -1)
    indices = np.minimum(np.searchsorted(sorted_hashes, hashes), len(sorted_hashes) - 1)
    return np.where(sorted_hashes[indices] == hashes, indices, -1)
