"""Fine-tuning batches, packed into rows of a fixed shape.

Examples are sorted by length into P buckets, where P is the number of examples per step, and each of an epoch's T steps
samples one from every bucket. All steps then have similar token counts, so a single layout, planned for the longest
example of each bucket, fits every step. U is the number of encoded examples and K the sequences in each.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.core.types import Array, Batch
from bertjax.data.rng import RngStream, make_key, sample_uniform
from bertjax.data.sequence_packing import PackingLayout, pack_best_fit, pack_sequences
from bertjax.tasks.finetuning.losses import build_labeled_batch
from bertjax.tasks.finetuning.processor import EncodedExample, TaskProcessor, collect_sequences

PADDING_INDEX = -1
ATTENTION_PARITY_LENGTH = 1000  # The row length at which attention costs about as much as the rest of the model.


class LabeledDataset:
    """A `Dataset` in which each epoch contains every example exactly once.

    Args:
        batch_size: Examples per step. If examples are split into windows, this is the mean.
        shard_count: Device count times microbatch count. A multiple-choice example stays within one shard.
        use_packing: Whether sequences may share a row. Otherwise each step has sequences of similar length.
        length_multiple: The row length is a multiple of this.
    """

    def __init__(
        self,
        processor: TaskProcessor,
        examples: Sequence[Any],
        *,
        batch_size: int,
        shard_count: int,
        use_packing: bool,
        length_multiple: int,
    ) -> None:
        self.processor, self.batch_size, self.use_packing, self.length_multiple = (
            processor,
            batch_size,
            use_packing,
            length_multiple,
        )
        self.encoded_examples = processor.encode_examples(examples)
        self.targets = processor.encode_targets(examples, self.encoded_examples)
        self.steps_per_epoch = min(math.ceil(len(examples) / batch_size), len(self.encoded_examples))
        self.examples_per_step = math.ceil(len(self.encoded_examples) / self.steps_per_epoch)
        self.fingerprint = _compute_fingerprint(self.encoded_examples, self.targets)

        # The extra last row, all zeros, is selected by PADDING_INDEX.
        lengths_UK = np.zeros(
            (
                len(self.encoded_examples) + 1,
                max(len(encoded_example.sequences) for encoded_example in self.encoded_examples),
            ),
            np.int64,
        )
        for lengths_K, encoded_example in zip(lengths_UK, self.encoded_examples, strict=False):
            lengths_K[: len(encoded_example.sequences)] = [len(sequence.ids) for sequence in encoded_example.sequences]
        self.max_lengths_U = lengths_UK.max(axis=1)
        self.buckets_PT = self._pad_indices(
            np.lexsort((self._sample_sort_keys(0, 0), -self.max_lengths_U[:-1])),
            self.examples_per_step,
            self.steps_per_epoch,
        )
        capacity_PK = lengths_UK[self.buckets_PT].max(axis=1)
        self.rows_PK, self.shape = (
            _plan_packed_rows(capacity_PK, shard_count, length_multiple)
            if use_packing
            else _plan_unpacked_rows(capacity_PK, shard_count)
        )
        self._shuffle_epoch = functools.lru_cache(2)(self._shuffle_epoch)  # type: ignore[method-assign]

    def __len__(self) -> int:
        return self.steps_per_epoch * self.batch_size

    def count_tokens(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch.inputs.sequences_BL))

    def batch(self, seed: int, start: int, size: int, rows: slice = slice(None)) -> Batch:
        """Return a full global batch; `size` and `rows` are ignored."""
        epoch, step = divmod(start // self.batch_size, self.steps_per_epoch)
        indices_P = self._shuffle_epoch(seed, epoch)[step]
        row_count, length, max_sequences_per_row = self.shape
        if not self.use_packing:
            length = min(length, int(bucket_lengths(self.max_lengths_U[indices_P].max())))

        valid_positions = np.flatnonzero(indices_P != PADDING_INDEX)
        encoded_examples = [self.encoded_examples[index] for index in indices_P[valid_positions]]
        sequences = collect_sequences(encoded_examples)
        rows_N = np.concatenate(
            [
                self.rows_PK[position, : len(encoded_example.sequences)]
                for position, encoded_example in zip(valid_positions, encoded_examples, strict=True)
            ]
        )
        layout = _compute_layout(rows_N, [len(sequence.ids) for sequence in sequences], row_count)
        tokens = pack_sequences(
            sequences, layout, (row_count, length, max_sequences_per_row), self.processor.tokenizer.pad_id
        )
        targets = [self.targets[index] for index in indices_P[valid_positions]]
        return build_labeled_batch(self.processor.head, tokens, layout, encoded_examples, targets)

    def make_sample_batches(self, size: int) -> list[Batch]:
        """Return none: packed batches have one shape, and the few unpacked shapes are compiled on first use."""
        return []

    def _shuffle_epoch(self, seed: int, epoch: int) -> Array:
        """Return the [T, P] indices of the encoded examples in each step of `epoch`."""
        if self.use_packing:
            sort_keys_PT = self._sample_sort_keys(seed, epoch + 1, self.buckets_PT.size).reshape(self.buckets_PT.shape)
            return np.take_along_axis(self.buckets_PT, sort_keys_PT.argsort(axis=1), axis=1).T
        order_U = np.lexsort((self._sample_sort_keys(seed, epoch + 1), bucket_lengths(self.max_lengths_U[:-1])))
        steps = [
            self._pad_indices(indices, self.examples_per_step)
            for indices in np.array_split(order_U, self.steps_per_epoch)
        ]
        return np.stack(steps)[
            sample_uniform(make_key(seed), RngStream.ROW, epoch, np.arange(self.steps_per_epoch)).argsort()
        ]

    def _sample_sort_keys(self, seed: int, counter: int, key_count: int | None = None) -> Array:
        return sample_uniform(
            make_key(seed), RngStream.ORDER, counter, np.arange(key_count or len(self.encoded_examples))
        )

    @staticmethod
    def _pad_indices(indices_U: Array, *shape: int) -> Array:
        return np.pad(indices_U, (0, math.prod(shape) - len(indices_U)), constant_values=PADDING_INDEX).reshape(shape)


def _plan_packed_rows(capacity_PK: Array, shard_count: int, length_multiple: int) -> tuple[Array, tuple[int, int, int]]:
    """Return each sequence's row and the batch shape, for the row length with the lowest estimated cost."""
    # Assign buckets to shards in serpentine order, which balances their token counts.
    rounds_P, offsets_P = np.divmod(np.arange(len(capacity_PK)), shard_count)
    shards_PK = np.broadcast_to(
        np.where(rounds_P % 2, shard_count - 1 - offsets_P, offsets_P)[:, None], capacity_PK.shape
    )

    def plan_for_length(length: int) -> tuple[Array, tuple[int, int, int]]:
        rows_PK, row_count, max_sequences_per_row = np.zeros_like(capacity_PK), 1, 1
        for shard in range(shard_count):
            in_shard_PK = (shards_PK == shard) & (capacity_PK > 0)
            layout = pack_best_fit(capacity_PK[in_shard_PK], length, length)
            rows_PK[in_shard_PK] = layout.rows_N
            row_count, max_sequences_per_row = (
                max(row_count, layout.row_count),
                max(max_sequences_per_row, int(layout.sequence_indices_N.max(initial=0)) + 1),
            )
        if length_multiple >= 128:  # Accelerator kernels require multiples of 256 tokens and of 4 sequences per row.
            row_count, max_sequences_per_row = (
                row_count + row_count * length // 128 % 2,
                -(-max_sequences_per_row // 4) * 4,
            )
        return shards_PK * row_count + rows_PK, (shard_count * row_count, length, max_sequences_per_row)

    min_length = math.ceil(capacity_PK.max() / length_multiple) * length_multiple
    plans = map(plan_for_length, range(min_length, min_length + 129, length_multiple))
    return min(plans, key=lambda plan: plan[1][0] * plan[1][1] * (ATTENTION_PARITY_LENGTH + plan[1][1]))


def _plan_unpacked_rows(capacity_PK: Array, shard_count: int) -> tuple[Array, tuple[int, int, int]]:
    example_count, ending_count = capacity_PK.shape
    rows_PK = np.arange(capacity_PK.size).reshape(capacity_PK.shape)
    return rows_PK, (math.ceil(example_count / shard_count) * shard_count * ending_count, int(capacity_PK.max()), 1)


def bucket_lengths(lengths: Array) -> Array:
    """Round up to a power of two, since each distinct length is compiled separately."""
    return 2 ** np.ceil(np.log2(np.maximum(lengths, 16)))


def _compute_layout(rows_N: Array, lengths: Sequence[int], row_count: int) -> PackingLayout:
    """Lay out the sequences of each row contiguously, in order."""
    used_B2, positions_N2 = np.zeros((row_count, 2), np.int64), np.zeros((len(lengths), 2), np.int64)
    for index, (row, length) in enumerate(zip(rows_N, lengths, strict=True)):
        positions_N2[index] = used_B2[row]
        used_B2[row] += 1, length
    return PackingLayout(rows_N, *positions_N2.T)


def _compute_fingerprint(encoded_examples: Sequence[EncodedExample], targets: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for encoded_example, target in zip(encoded_examples, targets, strict=True):
        digest.update(repr((encoded_example.sequences, np.asarray(target).tolist())).encode())
    return digest.hexdigest()[:32]
