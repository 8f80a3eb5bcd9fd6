"""GloVe's co-occurrence matrix and training task. N is the number of nonzero entries."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from bertjax.core.errors import DataError
from bertjax.core.log import create_progress_bar
from bertjax.core.types import Array, Batch, Module, Stage
from bertjax.data.rng import RngStream, make_key, sample_uniform
from bertjax.data.store import Store
from bertjax.models.baselines.word_vectors import Glove, GloveInputs
from bertjax.tasks.word_vectors.config import GloveConfig
from bertjax.tasks.word_vectors.objective import MeanLossTask, get_word_counts

PAIRS_PER_BLOCK = 2**25


def count_cooccurrences(store: Store, window: int) -> Any:
    """Return the sparse upper triangle of the symmetric co-occurrence matrix. Words `gap` apart add 1 / `gap`."""
    split, in_vocabulary_V = store.train, get_word_counts(store) > 0
    shape, stride = (len(in_vocabulary_V),) * 2, max(PAIRS_PER_BLOCK // window, 1)
    matrix, previous_2T = scipy.sparse.csr_array(shape, dtype=np.float32), np.zeros((2, 0), np.int32)
    for start in create_progress_bar(iterable=range(0, split.token_count, stride), desc="Counting pairs", leave=False):
        offsets_T = np.arange(start, min(start + stride, split.token_count))
        new_2T = np.stack([split.read_tokens(offsets_T), split.find_document_index(offsets_T).astype(np.int32)])
        ids_T, documents_T = combined_2T = np.hstack([previous_2T, new_2T[:, in_vocabulary_V[new_2T[0]]]])
        lows, highs, counts = [], [], []
        for gap in range(1, window + 1):
            second_indices = gap + np.flatnonzero(documents_T[gap:] == documents_T[:-gap])
            # Skip pairs counted in the previous block.
            second_indices = second_indices[np.searchsorted(second_indices, previous_2T.shape[1]) :]
            pair = ids_T[second_indices - gap], ids_T[second_indices]
            lows.append(np.minimum(*pair))
            highs.append(np.maximum(*pair))
            # Each word is the other's context, so a diagonal entry counts twice.
            counts.append((1 + (pair[0] == pair[1])) * np.float32(1 / gap))
        entries = np.concatenate(counts, dtype=np.float32), (np.concatenate(lows), np.concatenate(highs))
        matrix += scipy.sparse.csr_array(entries, shape=shape)
        previous_2T = combined_2T[:, -window:]
    return matrix


class CooccurrenceDataset:
    """A `Dataset` that samples each pair in proportion to its weight in the paper's loss.

    The expected gradient is unchanged, and little compute is spent on the many rare pairs with near-zero weight.
    """

    def __init__(self, store: Store, config: GloveConfig) -> None:
        matrix = count_cooccurrences(store, config.window).tocoo()
        if not matrix.nnz:
            raise DataError("No document has two of the vocabulary's words, so GloVe has no pairs. Give longer texts.")
        self.fingerprint = store.fingerprint
        self.lows_N, self.highs_N, self.counts_N = matrix.row, matrix.col, matrix.data
        weights_N = np.minimum(matrix.data / config.full_count, 1) ** config.power
        weights_N[matrix.row != matrix.col] *= 2  # For both orders.
        self.cumulative_weights_N = np.cumsum(weights_N, dtype=np.float64)

    def __len__(self) -> int:
        """The number of samples in which a pair of weight 1 is expected to occur once."""
        return math.ceil(self.cumulative_weights_N[-1])

    def count_tokens(self, batch: Batch) -> int:
        return len(batch.inputs.words_B)

    def batch(self, seed: int, start: int, size: int, rows: slice = slice(None)) -> Batch:
        key, rows_B = make_key(seed), np.arange(size)[rows]
        # Stratified sampling from `size` equal-weight intervals. The indices are sorted, which improves cache locality.
        quantiles_B = (rows_B + sample_uniform(key, RngStream.ROW, start + rows_B)) / size
        indices_B = np.searchsorted(
            self.cumulative_weights_N[:-1], quantiles_B * self.cumulative_weights_N[-1], "right"
        )
        pair_2B = np.array([self.lows_N[indices_B], self.highs_N[indices_B]], np.int32)
        pairs = GloveInputs(
            *np.where(sample_uniform(key, RngStream.ORDER, start + rows_B) < 0.5, pair_2B, np.flip(pair_2B, 0))
        )
        return Batch(pairs, {"log_count": np.log(self.counts_N[indices_B])}, {"pair": np.ones(len(rows_B), np.float32)})


class GloveTask(MeanLossTask):
    def __init__(self, store: Store, config: GloveConfig) -> None:
        self.dataset = CooccurrenceDataset(store, config)

    def stages(self) -> list[Stage]:
        return [Stage(0, self.dataset)]

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        """Yield a fixed sample of the training matrix: counts from a smaller corpus would have a different scale."""
        yield self.dataset.batch(2**32, 0, batch_size)

    def model(self, encoder: Module) -> Module:
        return Glove(encoder)

    def losses(self, outputs: Array, batch: Batch) -> dict[str, Array]:
        return {"pair": (outputs - batch.targets["log_count"]) ** 2}
