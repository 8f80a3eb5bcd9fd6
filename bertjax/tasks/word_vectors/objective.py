"""Code shared by word2vec and GloVe."""

import abc
import collections
from collections.abc import Iterable

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.types import Array, Batch, PyTree
from bertjax.data.store import Store


def get_word_counts(store: Store) -> Array:
    """Return each id's training count, with 0 for [UNK]: out-of-vocabulary words are skipped."""
    counts_V = np.zeros_like(store.token_counts)
    counts_V[store.tokenizer.regular_ids] = store.token_counts[store.tokenizer.regular_ids]
    if counts_V.sum() < 2:
        raise DataError("This text has almost none of the vocabulary's words. Give more text, or another --vocab.")
    return counts_V


class MeanLossTask(abc.ABC):
    """Base class of a `Task` whose only metric is its mean loss."""

    @abc.abstractmethod
    def losses(self, outputs: Array, batch: Batch) -> dict[str, Array]: ...

    def measure(self, outputs: Array, batch: Batch) -> PyTree:
        return self.losses(outputs, batch)

    def score(self, measured: Iterable[tuple[PyTree, Batch]]) -> dict[str, float]:
        sums: dict[str, Array] = collections.defaultdict(lambda: np.zeros(2))
        for losses, batch in measured:
            for name, weights in batch.weights.items():
                sums[name] += (losses[name] * weights).sum(), weights.sum()
        return {f"{name}_loss": float(total / weight) for name, (total, weight) in sums.items() if weight}
