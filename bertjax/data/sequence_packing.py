"""Packs complete sequences, such as labeled examples or inference inputs, into rows."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.core.types import Array, Tokens
from bertjax.text.ragged import concatenate_ranges


class Encoded(NamedTuple):
    """One sequence, with its special tokens."""

    ids: Sequence[int]
    second: int | None = None  # The offset of segment B, in a pair.


class PackingLayout(NamedTuple):
    """The location of each sequence in a packed batch."""

    rows_N: Array
    sequence_indices_N: Array  # Its index along S.
    starts_N: Array  # Of its first token, along L.

    @property
    def row_count(self) -> int:
        return int(self.rows_N.max(initial=-1)) + 1


def pack_best_fit(lengths_N: Array, row_length: int, max_sequences_per_row: int) -> PackingLayout:
    """Best-fit decreasing: assign each sequence, longest first, to the fullest row that has capacity for it."""
    layout_3N = np.zeros((3, len(lengths_N)), np.int64)
    open_rows: list[tuple[int, int, int]] = []  # Sorted (remaining length, row index, sequence count).
    row_count = 0
    for index in np.argsort(-lengths_N, kind="stable"):
        length = int(lengths_N[index])
        if (best := bisect.bisect_left(open_rows, (length,))) < len(open_rows):
            capacity, row, sequence_count = open_rows.pop(best)
        else:
            capacity, row, sequence_count, row_count = row_length, row_count, 0, row_count + 1
        layout_3N[:, index] = row, sequence_count, row_length - capacity
        if sequence_count + 1 < max_sequences_per_row and capacity > length:
            bisect.insort(open_rows, (capacity - length, row, sequence_count + 1))
    return PackingLayout(*layout_3N)


def pack_sequences(
    sequences: Sequence[Encoded], layout: PackingLayout, shape: tuple[int, int, int], pad_id: int
) -> Tokens:
    """Write `sequences` at the locations in `layout`. `shape` is (B, L, S), and unused rows are all padding."""
    row_count, length, max_sequences = shape
    lengths_N = np.array([len(sequence.ids) for sequence in sequences], np.int64)
    b_starts_N = np.array([sequence.second or length for sequence in sequences], np.int64)
    positions_T = concatenate_ranges(np.zeros_like(lengths_N), lengths_N)
    flat_indices_T = np.repeat(layout.rows_N * length + layout.starts_N, lengths_N) + positions_T

    def scatter_values(values_T: Array, padding: int = 0) -> Array:
        values_BL = np.full((row_count, length), padding, np.int32)
        values_BL.flat[flat_indices_T] = values_T
        return values_BL

    starts_BS = np.zeros((row_count, max_sequences), np.int32)
    starts_BS[layout.rows_N, layout.sequence_indices_N] = layout.starts_N
    return Tokens(
        ids_BL=scatter_values([token for sequence in sequences for token in sequence.ids], pad_id),
        types_BL=scatter_values(positions_T >= np.repeat(b_starts_N, lengths_N)),
        positions_BL=scatter_values(positions_T),
        sequences_BL=scatter_values(np.repeat(layout.sequence_indices_N + 1, lengths_N)),
        starts_BS=starts_BS,
    )
