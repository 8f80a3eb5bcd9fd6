"""word2vec's training data: frequent-word subsampling, a random window size per word, and negative sampling."""

import math
from collections.abc import Iterator

import numpy as np

from bertjax.core.types import Array, Batch, Module, Stage
from bertjax.data.rng import RngStream, fold_in, make_key, sample_integers, sample_uniform
from bertjax.data.shuffling import permute_indices
from bertjax.data.store import Store, StoreSplit
from bertjax.models.baselines.word_vectors import Word2Vec, Word2VecInputs
from bertjax.tasks.word_vectors.config import Word2VecConfig
from bertjax.tasks.word_vectors.objective import MeanLossTask, get_word_counts


class Word2VecDataset:
    """A `Dataset`. Each row is a span of text whose expected length after subsampling is `max_length`."""

    def __init__(self, store: Store, split: StoreSplit, config: Word2VecConfig) -> None:
        self.split, self.config, self.fingerprint = split, config, store.fingerprint
        counts_V = get_word_counts(store)
        ratios_V = config.subsample * counts_V.sum() / np.maximum(counts_V, 1)
        # The formula of the released code, which differs from the paper's.
        self.keep_probabilities_V = np.minimum(np.sqrt(ratios_V) + ratios_V, 1) * (counts_V > 0)
        self.cumulative_noise_V = np.cumsum(counts_V**0.75)
        self.tokens_per_row = min(
            round(config.max_length * store.train.token_count / (self.keep_probabilities_V @ counts_V)), 2**12
        )
        self.tokens_per_row = max(self.tokens_per_row, config.max_length)

    def __len__(self) -> int:
        return math.ceil(self.split.token_count / self.tokens_per_row)

    def count_tokens(self, batch: Batch) -> int:
        """Count tokens before subsampling, as word2vec's throughput is conventionally reported."""
        return len(batch.inputs.ids_BL) * min(self.tokens_per_row, self.split.token_count)

    def batch(self, seed: int, start: int, size: int, rows: slice = slice(None)) -> Batch:
        config, key, rows_B1 = self.config, make_key(seed), np.arange(start, start + size)[rows, None]
        epochs_B, indices_B = np.divmod(rows_B1[:, 0], len(self))
        starts_B = permute_indices(indices_B, len(self), fold_in(key, RngStream.ORDER, epochs_B)) * self.tokens_per_row
        starts_B += sample_integers(self.tokens_per_row, key, RngStream.SHIFT, epochs_B)
        offsets_BT = (starts_B[:, None] + np.arange(self.tokens_per_row)) % self.split.token_count
        ids_BT = self.split.read_tokens(offsets_BT)

        keep_mask_BT = (
            sample_uniform(key, RngStream.CHOICE, rows_B1, np.arange(self.tokens_per_row))
            < self.keep_probabilities_V[ids_BT]
        )
        positions_BL = np.argsort(~keep_mask_BT, axis=1, kind="stable")[:, : config.max_length]
        ids_BL, offsets_BL, valid_BL = (
            np.take_along_axis(x, positions_BL, 1) for x in (ids_BT, offsets_BT, keep_mask_BT)
        )
        uniform_BK = sample_uniform(key, RngStream.REPLACEMENT, rows_B1, np.arange(config.noise_words))
        inputs = Word2VecInputs(
            ids_BL,
            (self.split.find_document_index(offsets_BL) + 1) * valid_BL,
            1 + sample_integers(config.window, key, RngStream.SPAN, rows_B1, np.arange(config.max_length)),
            np.searchsorted(self.cumulative_noise_V, uniform_BK * self.cumulative_noise_V[-1], "right"),
        )
        return Batch(Word2VecInputs(*(x.astype(np.int32) for x in inputs)), {}, {"word": valid_BL.astype(np.float32)})


class Word2VecTask(MeanLossTask):
    def __init__(self, store: Store, config: Word2VecConfig) -> None:
        self.config = config
        self.train_dataset, self.eval_dataset = (
            Word2VecDataset(store, store.train, config),
            Word2VecDataset(store, store.held_out, config),
        )

    def stages(self) -> list[Stage]:
        return [Stage(0, self.train_dataset)]

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self.eval_dataset), batch_size):
            batch = self.eval_dataset.batch(0, start, batch_size)
            batch.weights["word"][len(self.eval_dataset) - start :] = 0
            yield batch

    def model(self, encoder: Module) -> Module:
        return Word2Vec(encoder, self.config.method == "cbow", self.config.negatives)

    def losses(self, outputs: Array, batch: Batch) -> dict[str, Array]:
        return {"word": outputs}
