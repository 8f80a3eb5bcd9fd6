"""The class that `bertjax.load` returns for a word2vec or GloVe run, or a file of word vectors."""

from typing import Literal

import numpy as np

from bertjax.core.files import PathLike
from bertjax.inference.model import Model
from bertjax.inference.predictor import Predictor
from bertjax.tasks.word_vectors.vectors import WordVectors


class Vectors(Model):
    """`embed` gives the mean of a text's word vectors, in which [CLS], [SEP] and unknown words are zeros."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        self._cached: tuple[object, WordVectors] | None = None

    @property
    def _vectors(self) -> WordVectors:
        params = self._predictor.params  # The caller may have assigned others.
        if self._cached is None or self._cached[0] is not params:
            self._cached = params, WordVectors.from_model(self.config, self.tokenizer, params)
        return self._cached[1]

    def vector(self, word: str) -> np.ndarray:
        """The word's row of the embedding matrix."""
        return self._vectors.vectors_VD[self._vectors.get_index(word)].copy()

    def neighbours(self, word: str, top_k: int = 10) -> list[tuple[str, float]]:
        """The nearest other words, with their cosine similarities."""
        return self._vectors.find_nearest([word], [1], top_k)

    def analogy(self, a: str, b: str, c: str, top_k: int = 5) -> list[tuple[str, float]]:
        """`a` is to `b` as `c` is to what? The words nearest to b - a + c, other than those three."""
        return self._vectors.find_nearest([a, b, c], [-1, 1, 1], top_k)

    def save_text(self, path: PathLike, format: Literal["word2vec", "glove"] = "word2vec") -> None:
        """Write the vectors in either tool's text format."""
        self._vectors.save_text(path, format)
