"""Trained word vectors: nearest neighbors, analogies and text file formats."""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, write_atomically
from bertjax.core.log import log_info
from bertjax.core.types import Array, PyTree
from bertjax.data.readers.lines import LineReader, is_binary, wrap_read_errors
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.text.base import SPECIAL_TOKENS, Tokenizer, has_uppercase, replace_lone_surrogates
from bertjax.text.word_level import make_word_tokenizer

# Not `\s`: published vocabularies have words that contain a no-break space.
_SEPARATOR_PATTERN = re.compile(r"[ \t]+")


class WordVectors:
    """One vector per word. Lookup is exact, with a case-insensitive fallback."""

    def __init__(self, words: Sequence[str], vectors_VD: Array) -> None:
        self.words, self.vectors_VD = list(words), np.asarray(vectors_VD, np.float32)
        self.cased = has_uppercase(self.words)
        # Files are sorted by descending frequency, so the fallback uses a word's first case variant.
        self._word_indices = {word.lower(): row for row, word in reversed(list(enumerate(self.words)))}
        self._word_indices |= {word: row for row, word in enumerate(self.words)}

    @classmethod
    def from_model(cls, config: WordVectorsConfig, tokenizer: Tokenizer, params: PyTree) -> Self:
        """Extract a model's word vectors, excluding the special tokens."""
        embedding_VD = np.asarray(config.build().apply({"params": params["encoder"]}, method="compute_word_vectors"))
        return cls([tokenizer.tokens[index] for index in tokenizer.regular_ids], embedding_VD[tokenizer.regular_ids])

    def to_model(self) -> tuple[WordVectorsConfig, Tokenizer, PyTree]:
        """The inverse of `from_model`."""
        # The tokenizer would treat "##s" as a continuation subword.
        rows = [row for row, word in enumerate(self.words) if word not in SPECIAL_TOKENS.values() and word[:2] != "##"]
        tokenizer = make_word_tokenizer([self.words[row] for row in rows], cased=self.cased)
        embedding_VD = np.pad(self.vectors_VD[rows], ((len(SPECIAL_TOKENS), 0), (0, 0)))
        config = WordVectorsConfig(vocab_size=tokenizer.size, embedding_width=embedding_VD.shape[1], cased=self.cased)
        return (
            config,
            tokenizer,
            {"encoder": {"words": embedding_VD, "contexts": np.zeros(embedding_VD.shape, np.float32)}},
        )

    def find_index(self, word: str) -> int | None:
        """Return the row of `word`, or None if it is out of vocabulary."""
        return self._word_indices.get(word, self._word_indices.get(word.lower()))

    def get_index(self, word: str) -> int:
        row = self.find_index(word)
        require(row is not None, f"{word!r} is not among the {len(self.words):,} words that have vectors.")
        return row or 0

    def initialize_embedding(self, embedding_VD: Array, tokenizer: Tokenizer) -> Array:
        """Return `embedding_VD` with each whole-word token set to its vector, rescaled to the same standard deviation.

        Vectors of lower dimension fill the first columns. Those of higher dimension are reduced by PCA.
        """
        embedding_VD = np.array(embedding_VD)
        words = {id: tokenizer.tokens[id].lstrip("▁") for id in tokenizer.regular_ids if tokenizer.is_word_start[id]}
        rows = {id: row for id, word in words.items() if (row := self.find_index(word)) is not None}
        require(len(rows) > 1, "The word vectors have none of this vocabulary's words. Check --init.")
        log_info(
            f"{len(rows):,} of the {tokenizer.size:,} token embeddings start from word vectors; the rest are random."
        )
        vectors_ND = self.vectors_VD[list(rows.values())]
        vectors_ND = vectors_ND - vectors_ND.mean(0)
        if vectors_ND.shape[1] > embedding_VD.shape[1]:
            vectors_ND = vectors_ND @ np.linalg.eigh(vectors_ND.T @ vectors_ND)[1][:, -embedding_VD.shape[1] :]
        embedding_VD[list(rows), : vectors_ND.shape[1]] = vectors_ND * embedding_VD.std() / max(vectors_ND.std(), 1e-12)
        return embedding_VD

    @functools.cached_property
    def unit_vectors_VD(self) -> Array:
        return self.vectors_VD / np.maximum(np.linalg.norm(self.vectors_VD, axis=1, keepdims=True), 1e-12)

    def compute_cosines(self, rows_NK: Array, signs_K: Sequence[int]) -> Array:
        """Return [N, V] cosines between each signed sum of K unit vectors and every word. The K inputs get -inf."""
        sums_ND = np.einsum("nkd,k->nd", self.unit_vectors_VD[rows_NK], np.array(signs_K, np.float32))
        cosines_NV = (
            sums_ND / np.maximum(np.linalg.norm(sums_ND, axis=1, keepdims=True), 1e-12) @ self.unit_vectors_VD.T
        )
        np.put_along_axis(cosines_NV, rows_NK, -np.inf, axis=1)
        return cosines_NV

    def find_nearest(self, words: Sequence[str], signs_K: Sequence[int], top_k: int) -> list[tuple[str, float]]:
        require(top_k > 0, f"top_k={top_k} must be 1 or more.")
        (cosines_V,) = self.compute_cosines(np.array([[self.get_index(word) for word in words]]), signs_K)
        nearest_rows = np.argsort(-cosines_V)[:top_k]
        return [(self.words[row], float(cosines_V[row])) for row in nearest_rows if cosines_V[row] > -np.inf]

    def save_text(self, path: PathLike, format: Literal["word2vec", "glove"] = "word2vec") -> None:
        """Write a word and its vector per line. The word2vec format has a header with the word count and dimension."""
        require(format in ("word2vec", "glove"), f"format={format!r} should be word2vec or glove.")
        word_count, dimension = self.vectors_VD.shape
        line = "%s" + " %.6g" * dimension + "\n"
        lines = (line % (word, *vector.tolist()) for word, vector in zip(self.words, self.vectors_VD, strict=True))
        try:
            write_atomically(
                Path(path).expanduser(), f"{word_count} {dimension}\n" * (format == "word2vec") + "".join(lines)
            )
        except OSError as error:
            raise DataError(f"Cannot write {os.fspath(path)}: {error.strerror}. Choose another path.") from None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read either text format, optionally compressed. For a duplicate word, the first line is used."""
        lines = read_numbered_lines(path)
        line_number, first_line = next(lines, (1, ""))
        fields = _SEPARATOR_PATTERN.split(first_line)
        has_header = len(fields) == 2 and all(field.isdecimal() for field in fields)
        dimension, word_count = int(fields[1]) if has_header else len(fields) - 1, 0
        vectors: dict[str, Array] = {}
        for line_number, line in itertools.chain([(line_number, first_line)] * (not has_header), lines):  # noqa: B020
            parts, word_count = line.replace("\t", " ").split(" "), word_count + 1
            parts = _SEPARATOR_PATTERN.split(line) if "" in parts else parts
            # A few of GloVe's published words contain spaces, but none of those ends in a number.
            is_valid = len(parts) > dimension > 0 and (
                len(parts) == dimension + 1 or _parse_floats([parts[-dimension - 1]]) is None
            )
            if not is_valid or (vector_D := _parse_floats(parts[-dimension:])) is None:
                raise DataError(
                    f"{path}, line {line_number}: expected a word and {dimension or 'some'} numbers. "
                    "A model given as a file must be word vectors in the text format of word2vec or GloVe; "
                    "other models are directories."
                )
            vectors.setdefault(" ".join(parts[:-dimension]), vector_D)
        if not word_count or (has_header and word_count != int(fields[0])):
            raise DataError(f"{path} has {word_count:,} vectors, and its first line says {fields[0]}. Copy it again.")
        return cls(list(vectors), np.stack(list(vectors.values())))


def _parse_floats(fields: list[str]) -> Array | None:
    try:
        numbers = np.array(fields, np.float32)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (line number, stripped text) for each non-blank line."""
    if not path.is_file():
        raise DataError(f"There is no file {path}. Check the path.")
    with wrap_read_errors(path), path.open("rb") as file:
        lines = LineReader(file, path, None)
        if is_binary("".join(lines.head)):
            raise DataError(f"{path} is not a text file. Word vectors and their tests are read as text; save it so.")
        yield from (
            (lines.line_number, replace_lone_surrogates(text)) for line in lines if (text := line.strip(" \t\n"))
        )
