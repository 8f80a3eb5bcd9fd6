"""Translation: sentence pairs packed into rows, trained with label-smoothed next-token cross-entropy."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.core.types import Array, Batch, Module, PyTree, Stage, Tokens
from bertjax.data.language_model_dataset import get_neighbor_tokens
from bertjax.data.parallel_corpus import ParallelText
from bertjax.data.rng import RngStream, fold_in, make_key
from bertjax.data.sequence_packing import Encoded, PackingLayout, pack_best_fit, pack_sequences
from bertjax.data.shuffling import permute_indices
from bertjax.models import kernels
from bertjax.models.baselines.language_head import TranslationInputs
from bertjax.models.heads import VocabularyLogits
from bertjax.tasks.language_config import TranslationConfig
from bertjax.text.tokenizer import Tokenizer

LENGTH_MULTIPLE = 32


class TranslationDataset:
    """A `Dataset`. The pairs are packed once, and each epoch shuffles the rows."""

    def __init__(self, text: ParallelText, tokenizer: Tokenizer, max_length: int) -> None:
        self.tokenizer = tokenizer
        encoded = zip(*map(tokenizer.encode, text), strict=True)
        # The source ends in [SEP]. The decoder input starts with [CLS], and its last target is [SEP].
        self.pairs = [
            (np.array([*source, tokenizer.sep_id], np.int32), np.array([tokenizer.cls_id, *target], np.int32))
            for source, target in encoded
            if 0 < len(source) < max_length and 0 < len(target) < max_length
        ]
        reason = f"a side that is empty or longer than task.max_length={max_length}"
        if not self.pairs:
            raise DataError(f"Every pair has {reason}. Check --data, or increase task.max_length.")
        if skipped_count := len(text.sources) - len(self.pairs):
            log_info(f"{skipped_count:,} of {len(text.sources):,} pairs have {reason}, and are skipped.")
        lengths_N = np.array([max(map(len, pair)) for pair in self.pairs])
        self.length = math.ceil(lengths_N.max() / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        rows_N = pack_best_fit(lengths_N, self.length, self.length).rows_N
        self.row_pair_indices = np.split(np.argsort(rows_N, kind="stable"), np.cumsum(np.bincount(rows_N))[:-1])
        self.max_sequences_per_row = max(map(len, self.row_pair_indices))
        digest = hashlib.sha256()
        for source, target in self.pairs:
            digest.update(source.tobytes() + target.tobytes())
        self.fingerprint = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.row_pair_indices)

    def count_tokens(self, batch: Batch) -> int:
        return sum(int(np.count_nonzero(side.sequences_BL)) for side in batch.inputs)

    def batch(self, seed: int, start: int, size: int, rows: slice = slice(None)) -> Batch:
        epochs_B, indices_B = np.divmod(np.arange(start, start + size)[rows], len(self))
        return self.build_batch(
            permute_indices(indices_B, len(self), fold_in(make_key(seed), RngStream.ORDER, epochs_B)), len(indices_B)
        )

    def build_batch(self, row_indices: Iterable[int], batch_size: int) -> Batch:
        """Build a batch from `row_indices`, padded with empty rows to `batch_size`."""
        row_pairs = [self.row_pair_indices[row] for row in row_indices]
        source, target = (
            self._pack_side([[self.pairs[i][side] for i in row] for row in row_pairs], batch_size) for side in (0, 1)
        )
        next_BL, has_next_BL = get_neighbor_tokens(target, "next")
        targets = {"translation": np.where(has_next_BL, next_BL, np.int32(self.tokenizer.sep_id))}
        return Batch(
            TranslationInputs(source, target), targets, {"translation": (target.sequences_BL > 0).astype(np.float32)}
        )

    def _pack_side(self, rows: list[list[Array]], row_count: int) -> Tokens:
        positions = [
            (row, sequence_index, start)
            for row, sequences in enumerate(rows)
            for sequence_index, start in enumerate(np.cumsum([0, *map(len, sequences[:-1])]))
        ]
        sequences = [Encoded(ids.tolist()) for row in rows for ids in row]
        return pack_sequences(
            sequences,
            PackingLayout(*np.array(positions).T),
            (row_count, self.length, self.max_sequences_per_row),
            self.tokenizer.pad_id,
        )


def smoothed_cross_entropy(logits: VocabularyLogits, targets_BL: Array, smoothing: float) -> Array:
    """Cross-entropy with uniform label smoothing. The mean logit is linear, so logits are never materialized."""
    target_embeddings_BLD = kernels.gather_embeddings(
        logits.embedding_VD, targets_BL, jnp.float32, backend=logits.backend
    )
    above_mean_BL = (logits.hidden_BMD * (target_embeddings_BLD - logits.embedding_VD.mean(0))).sum(-1)
    above_mean_BL += logits.bias_V[targets_BL] - logits.bias_V.mean()
    return logits.cross_entropy(targets_BL) + smoothing * above_mean_BL


class TranslationTask:
    """Evaluates the perplexity of the references. BLEU requires beam search, so inference computes it."""

    def __init__(
        self, train: ParallelText, dev: ParallelText | None, tokenizer: Tokenizer, config: TranslationConfig
    ) -> None:
        self.config, self.train_dataset = config, TranslationDataset(train, tokenizer, config.max_length)
        self.eval_dataset = TranslationDataset(dev, tokenizer, config.max_length) if dev else None
        self.rows_per_pair = len(self.train_dataset) / len(self.train_dataset.pairs)

    def stages(self) -> list[Stage]:
        return [Stage(0.0, self.train_dataset, self.rows_per_pair)]  # train.batch_size counts pairs.

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        if self.eval_dataset:
            row_count = math.ceil(batch_size * self.rows_per_pair)
            for first_row in range(0, len(self.eval_dataset), row_count):
                yield self.eval_dataset.build_batch(
                    range(len(self.eval_dataset))[first_row : first_row + row_count], row_count
                )

    def model(self, encoder: Module) -> Module:
        return self.config.build_module(encoder)

    def losses(self, outputs: VocabularyLogits, batch: Batch) -> dict[str, Array]:
        return {"translation": smoothed_cross_entropy(outputs, batch.targets["translation"], self.config.smoothing)}

    def measure(self, outputs: VocabularyLogits, batch: Batch) -> PyTree:
        return outputs.cross_entropy(batch.targets["translation"])

    def score(self, measured: Iterable[tuple[PyTree, Batch]]) -> Mapping[str, float]:
        losses = [loss_BL[batch.weights["translation"] > 0] for loss_BL, batch in measured]
        return {"perplexity": float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))} if losses else {}
