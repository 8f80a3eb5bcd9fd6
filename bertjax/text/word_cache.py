"""Tokenizes each distinct word once. A corpus repeats its words, so most of the work becomes array lookups."""

from collections.abc import Callable

import numpy as np

from bertjax.text.ragged import concatenate_ranges, lengths_to_offsets

_MAX_CACHED_WORDS = 500_000  # About 60 MB.
_MAX_CACHED_IDS = 5_000_000  # Reached first in scripts without spaces, where an entire sentence is one word.


class WordCache:
    """Memoizes `encode_words` for a tokenizer whose tokens never span a space."""

    _word_indices: dict[str, int]  # Each word's index in `_starts` and `_lengths`.
    _starts: np.ndarray
    _lengths: np.ndarray
    _ids: np.ndarray

    def __init__(self, encode_words: Callable[[list[str]], tuple[np.ndarray, np.ndarray]]) -> None:
        self._encode_words = encode_words
        self._clear_cache()

    def encode_flat(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The concatenated ids of `texts`, and the token count of each text."""
        import pyarrow as pa
        import pyarrow.compute as pc

        # Split on U+0020 only: BERT deletes some other whitespace, such as a form feed, joining the adjacent words.
        words = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        unique_words = pc.dictionary_encode(words.values)
        rows = self._look_up_words(unique_words.dictionary.to_pylist())
        occurrences = unique_words.indices.to_numpy()
        starts, lengths = self._starts[rows][occurrences], self._lengths[rows][occurrences]
        return self._ids[concatenate_ranges(starts, lengths)], np.diff(
            lengths_to_offsets(lengths)[words.offsets.to_numpy()]
        )

    def _look_up_words(self, words: list[str]) -> np.ndarray:
        if len(self._word_indices) > _MAX_CACHED_WORDS or len(self._ids) > _MAX_CACHED_IDS:
            self._clear_cache()
        cached_count = len(self._word_indices)
        rows = np.array([self._word_indices.setdefault(word, len(self._word_indices)) for word in words], np.int64)
        try:
            ids, lengths = self._encode_words([words[index] for index in np.flatnonzero(rows >= cached_count).tolist()])
        except BaseException:  # An interrupted notebook cell must not leave words that have no ids.
            self._clear_cache()
            raise
        self._starts = np.concatenate([self._starts, len(self._ids) + lengths_to_offsets(lengths)[:-1]])
        self._lengths = np.concatenate([self._lengths, lengths])
        self._ids = np.concatenate([self._ids, ids])
        return rows

    def _clear_cache(self) -> None:
        self._word_indices = {}
        self._ids, self._starts, self._lengths = np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, np.int64)
