"""Assigns sequences to batches with few distinct shapes, because each new shape triggers a compilation."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bertjax.core.types import Array
from bertjax.data.sequence_packing import PackingLayout, pack_best_fit

MIN_ROW_LENGTH = 16
MIN_PACKED_ROW_LENGTH = 64  # Shorter rows pack loosely, and longer ones waste attention on other sequences.
MAX_SINGLE_ROW_TOKENS = 256  # Inputs with at most this many tokens in total are packed into one row.
TOKENS_PER_SEQUENCE = 4  # S = L / TOKENS_PER_SEQUENCE in packed rows.


class BatchPlan(NamedTuple):
    """The sequences of one batch."""

    indices_N: Array
    layout: PackingLayout
    shape: tuple[int, int, int]  # B, L and S.


@dataclass
class ShapeBucketer:
    """Buckets lengths by powers of two, and adds a tighter shape once its padding costs more than compiling it."""

    use_packing: bool  # Whether sequences may share a row.
    token_budgets: tuple[int, ...]  # Tokens per batch: the first that fits all sequences, else the last.
    compile_cost_tokens: float  # The number of tokens that can be processed in the time of one compilation.
    max_length: int | None = None  # The maximum row length without packing.
    _padding_token_counts: Counter[tuple[int, int, int]] = field(default_factory=Counter)

    def plan_batches(self, lengths_N: Array) -> Iterator[BatchPlan]:
        """Yield batches that cover each sequence once, longest first."""
        token_count = int(lengths_N.sum())
        budget = next((budget for budget in self.token_budgets if token_count <= budget), self.token_budgets[-1])
        is_single_row = len(lengths_N) == 1 or (self.use_packing and token_count <= MAX_SINGLE_ROW_TOKENS)
        min_length = (
            max(token_count, TOKENS_PER_SEQUENCE * len(lengths_N))
            if is_single_row
            else MIN_PACKED_ROW_LENGTH
            if self.use_packing
            else MIN_ROW_LENGTH
        )
        pending_N = np.arange(len(lengths_N))
        while len(pending_N):
            length = _round_up_to_power_of_two(max(min_length, lengths_N[pending_N].max()))
            # Shorter sequences fill the remaining capacity; those left over are deferred to a shorter bucket.
            in_bucket_N = lengths_N[pending_N] > (length // 2 if length > _round_up_to_power_of_two(min_length) else -1)
            length = length if self.use_packing else min(length, self.max_length or length)
            row_count, max_sequences = (
                1 if is_single_row else max(1, budget // length),
                length // TOKENS_PER_SEQUENCE if self.use_packing else 1,
            )
            rows_N, sequence_indices_N, starts_N = pack_best_fit(lengths_N[pending_N], length, max_sequences)
            batches_N = rows_N // row_count
            batch_count = batches_N[in_bucket_N].max() + 1
            for indices in np.split(np.argsort(batches_N, kind="stable"), np.cumsum(np.bincount(batches_N)))[
                :batch_count
            ]:
                layout = PackingLayout(rows_N[indices] % row_count, sequence_indices_N[indices], starts_N[indices])
                used_length = int((layout.starts_N + lengths_N[pending_N[indices]]).max())
                yield BatchPlan(
                    pending_N[indices],
                    layout,
                    self._select_shape((row_count, length, max_sequences), layout.row_count, used_length),
                )
            pending_N = pending_N[batches_N >= batch_count]

    def _select_shape(self, shape: tuple[int, int, int], used_rows: int, used_length: int) -> tuple[int, int, int]:
        row_count, length, max_sequences = shape
        tight_shape = (used_rows, min(length, used_length + -used_length % max(8, length // 16)), max_sequences)
        self._padding_token_counts[tight_shape] += row_count * length - tight_shape[0] * tight_shape[1]
        return tight_shape if self._padding_token_counts[tight_shape] > self.compile_cost_tokens else shape


def _round_up_to_power_of_two(length: int) -> int:
    return max(MIN_ROW_LENGTH, 1 << int(length - 1).bit_length())
