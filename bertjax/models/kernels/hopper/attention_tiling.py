"""Tiling shared by both attention kernels. A block iterates over the rows of one head in 128 x 128 tiles.

Each query attends to one range of keys, which covers both packing and windows. Tiles outside all ranges are skipped.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.core.types import Array
from bertjax.models.kernels.dropout import compute_keep_mask
from bertjax.models.kernels.hopper import common
from bertjax.models.kernels.hopper.common import (
    CONSUMER_COUNT,
    HALF_TILE,
    TILE_SIZE,
    WGMMA_LAYOUT,
    Ref,
    SmemQueue,
    broadcast_rows,
    load_registers,
    slice_block,
)

HEAD_DIM = 64
SOFTMAX_SCALE = HEAD_DIM**-0.5
LOG2_SOFTMAX_SCALE = SOFTMAX_SCALE * math.log2(math.e)  # The hardware's exponential is in base 2.
ROW_LAYOUT, COLUMN_LAYOUT = WGMMA_LAYOUT.reduce(1), WGMMA_LAYOUT.reduce(0)


class AttentionTiling(NamedTuple):
    """The attention mask as key ranges, and the dropout keys. Lengths are padded to a multiple of `TILE_SIZE`."""

    first_BQ: Array  # A query attends to the keys in [first, stop).
    stop_BQ: Array
    tile_ranges_BT2: Array | None  # For each outer tile, the range of inner tiles that are not fully masked.
    dropout_row_keys_BHQ: Array | None
    dropout_column_keys_L: Array | None
    rotation: tuple[Array, Array] | None  # Cosines and sines, [B, L, K].


def make_qkv_slicers(qkv_refs: Sequence[Ref], head_count: int) -> list[Callable[[Array, Any], Ref]]:
    """For queries, keys and values: a function from (row, positions) to the slice of this block's head."""
    head = lax.axis_index("head")
    offsets = [(ref, start) for ref in qkv_refs for start in range(0, ref.shape[2] // HEAD_DIM, head_count)]
    return [partial(slice_head, ref, start + head) for ref, start in offsets]


def slice_head(ref: Ref, head: Array, row: Array, positions: Any) -> Ref:
    return ref.at[row, positions, slice_block(head, HEAD_DIM)]


def make_grid(row_count: int, head_count: int, *, block_per_row: bool = False) -> dict[str, Any]:
    """One block per SM or, with `block_per_row`, one per row and head."""
    group_count = row_count if block_per_row else max(1, min(row_count, common.get_sm_count() // head_count))
    return {
        "grid": (group_count, head_count),
        "grid_names": ("group", "head"),
        "num_threads": CONSUMER_COUNT + 1,
        "thread_name": "warpgroup",
    }


def iterate_tiles(
    tiling: AttentionTiling, outer_tile_count: int, inner_tile_count: int, visit: Callable[..., Any], carry: Any = None
) -> tuple[Array, Array, Any]:
    """Call `visit(row, tile, first, stop, outer_item, inner_item, carry)` on each of this block's outer tiles.

    Its inner tiles are [first, stop), and inner tile i has index `inner_item + i` in its queue.
    """
    group, group_count = lax.axis_index("group"), lax.axis_size("group")
    item_count = lax.div(tiling.first_BQ.shape[0] - group + group_count - 1, group_count) * outer_tile_count

    def process_item(item: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        visited_count, carry = state
        row, tile = group + lax.div(item, outer_tile_count) * group_count, lax.rem(item, outer_tile_count)
        first, stop = 0, inner_tile_count
        if inner_tile_count > 1 and tiling.tile_ranges_BT2 is not None:
            first, stop = tiling.tile_ranges_BT2[row, tile, 0], tiling.tile_ranges_BT2[row, tile, 1]
        return visited_count + stop - first, visit(row, tile, first, stop, item, visited_count - first, carry)

    inner_count, carry = lax.fori_loop(0, item_count, process_item, (jnp.int32(0), carry))
    return item_count, inner_count, carry


def load_tiles(
    tiling: AttentionTiling, queues: Sequence[SmemQueue], sources: Sequence[Any], tile_counts: Sequence[int]
) -> None:
    """The producer's loop. `queues`, `sources` and `tile_counts` are (outer, inner) pairs."""

    def enqueue_tiles(
        row: Array, tile: Array, first: Array, stop: Array, outer_item: Array, inner_item: Array, _: None
    ) -> None:
        queues[0].enqueue_copy(outer_item, [source(row, slice_block(tile, TILE_SIZE)) for source in sources[0]])
        pl.loop(first, stop)(
            lambda i: queues[1].enqueue_copy(
                inner_item + i, [source(row, slice_block(i, TILE_SIZE)) for source in sources[1]]
            )
        )

    for queue, item_count in zip(
        queues, iterate_tiles(tiling, tile_counts[0], tile_counts[1], enqueue_tiles), strict=False
    ):
        queue.wait_until_drained(item_count)


class QueryTile(NamedTuple):
    """The `AttentionTiling` of one consumer's queries, in registers."""

    first: Array
    stop: Array
    dropout_keys: Array | None

    @staticmethod
    def from_tiling(tiling: AttentionTiling, row: Array, positions: Any) -> "QueryTile":
        dropout_keys = tiling.dropout_row_keys_BHQ
        return QueryTile(
            load_registers(tiling.first_BQ.at[row, positions], ROW_LAYOUT),
            load_registers(tiling.stop_BQ.at[row, positions], ROW_LAYOUT),
            None
            if dropout_keys is None
            else load_registers(dropout_keys.at[row, lax.axis_index("head"), positions], ROW_LAYOUT),
        )

    def make_attention_mask(self, start: Array, count: int) -> Array:
        """A lane holds every eighth key. One bit mask per lane is cheaper than a range comparison per key."""
        shape = (HALF_TILE, 8)
        lane_keys = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=WGMMA_LAYOUT) + start
        first, stop = (
            jnp.clip((broadcast_rows(end, shape) - lane_keys + 7) >> 3, 0, count // 8)
            for end in (self.first, self.stop)
        )
        bits = lax.optimization_barrier((1 << stop) - (1 << first))
        return jnp.concatenate([bits & (1 << bit) for bit in range(count // 8)], axis=1) != 0

    def apply_dropout(
        self, weights: Array, dropped: Any, tiling: AttentionTiling, start: Array, dropout_rate: float
    ) -> Array:
        """Omits the dropout scale, which is cheaper to apply to the results."""
        if tiling.dropout_column_keys_L is None:
            return weights
        shape = weights.shape
        dropout_keys = common.broadcast_columns(
            load_registers(tiling.dropout_column_keys_L.at[pl.ds(start, shape[1])], COLUMN_LAYOUT), shape
        )
        # Without the barrier, LLVM selects among 16-bit halves, at twice the instructions.
        return lax.optimization_barrier(
            jnp.where(
                compute_keep_mask(broadcast_rows(self.dropout_keys, shape), dropout_keys, dropout_rate),
                weights,
                dropped,
            )
        )
