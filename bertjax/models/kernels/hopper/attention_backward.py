"""The attention backward pass in one kernel. A block holds a key/value tile and iterates over its query tiles.

One consumer accumulates each query's gradient over key tiles in global memory, in order, so it is deterministic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.core.types import Array
from bertjax.models.kernels.hopper import common, rotary
from bertjax.models.kernels.hopper.attention_tiling import (
    HEAD_DIM,
    LOG2_SOFTMAX_SCALE,
    ROW_LAYOUT,
    SOFTMAX_SCALE,
    AttentionTiling,
    QueryTile,
    iterate_tiles,
    load_tiles,
    make_grid,
    make_qkv_slicers,
    slice_head,
)
from bertjax.models.kernels.hopper.common import (
    CONSUMER_COUNT,
    HALF_TILE,
    TILE_SIZE,
    Ref,
    SmemQueue,
    broadcast_rows,
    load_registers,
    slice_block,
    transpose_ref,
)


class SharedMemory(NamedTuple):
    """A block's shared memory."""

    kv_queue: SmemQueue
    q_queue: SmemQueue  # Queries, and the gradient of the attention output.
    dropped_weights_QL: Ref  # The weights after dropout.
    d_scores_QL: Ref
    stages: Ref  # Two [64, 64] staging buffers for each consumer's results.
    written: Ref  # Barriers on `dropped_weights_QL` and `d_scores_QL`.
    consumed: Ref


@partial(jax.jit, static_argnums=(0, 1))
def attention_backward(
    head_count: int, dropout_rate: float, residuals: Any, d_mixed_BQD: Array
) -> tuple[Any, Any, None]:
    qkv_arrays, biases, tiling, context_BQD, logsumexp_BHQ = residuals
    row_count, query_count = tiling.first_BQ.shape
    tile_counts = (qkv_arrays[-1].shape[1] // TILE_SIZE, query_count // TILE_SIZE)
    # The softmax gradient subtracts each query's weighted mean gradient. With one key tile, the kernel computes it.
    means_BHQ = None
    if tile_counts[0] > 1:
        means_BQD = context_BQD.astype(jnp.float32) * d_mixed_BQD
        means_BHQ = means_BQD.reshape(row_count, query_count, head_count, HEAD_DIM).sum(-1).swapaxes(1, 2) * (
            1 - dropout_rate
        )

    def backward_kernel(inputs: Any, d_qkv: Any, bias_sums: Ref, shared: SharedMemory) -> None:
        qkv_arrays, tiling, d_context, logsumexp, means = inputs
        (q, k, v), head = make_qkv_slicers(qkv_arrays, head_count), lax.axis_index("head")

        def run_consumer(index: Array) -> None:
            consumer = BackwardConsumer(
                index, shared, tiling, logsumexp, means, make_qkv_slicers(d_qkv, head_count), dropout_rate, tile_counts
            )
            zeros = common.fill_registers((common.SUM_ROWS, HEAD_DIM), 0, common.SUM_LAYOUT)
            plgpu.barrier_arrive(shared.consumed)
            *sums, _ = iterate_tiles(tiling, *tile_counts, consumer.process_key_tile, (zeros, zeros, jnp.int32(0)))[2]
            plgpu.barrier_wait(shared.consumed)
            for bias_index, partial_sums in enumerate(sums):
                bias_sums[bias_index, lax.axis_index("group"), index, :, slice_block(head, HEAD_DIM)] = partial_sums

        sources = ([k, v], [q, partial(slice_head, d_context, head)])
        common.specialize_warpgroups(
            lambda: load_tiles(tiling, (shared.kv_queue, shared.q_queue), sources, tile_counts), run_consumer
        )

    # Long rows differ in cost. With one block per row, the hardware scheduler balances the load.
    mesh = make_grid(row_count, head_count, block_per_row=min(tile_counts) > 1)
    outputs = (
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in qkv_arrays],
        jax.ShapeDtypeStruct((2, mesh["grid"][0], CONSUMER_COUNT, common.SUM_ROWS, head_count * HEAD_DIM), jnp.float32),
    )
    queue, scores = (
        SmemQueue.allocate_buffers(2, [(TILE_SIZE, HEAD_DIM)] * 2, CONSUMER_COUNT),
        common.allocate_smem(TILE_SIZE, TILE_SIZE),
    )
    barrier = plgpu.Barrier(num_arrivals=CONSUMER_COUNT)
    shared = SharedMemory(
        queue, queue, scores, scores, common.allocate_smem(CONSUMER_COUNT, 2, HALF_TILE, HEAD_DIM), barrier, barrier
    )
    kernel = common.build_kernel(backward_kernel, "attention_backward", outputs, (shared,), **mesh)
    d_qkv, bias_sums = kernel((qkv_arrays, tiling, d_mixed_BQD, logsumexp_BHQ, means_BHQ))
    d_q_D, d_v_D = bias_sums.sum((1, 2, 3))
    # The key bias shifts all of a query's scores equally, so its gradient is zero.
    return d_qkv, None if biases is None else (d_q_D, jnp.zeros_like(d_q_D), d_v_D), None


@dataclass
class BackwardConsumer:
    """Processes half of a tile's queries up to the score gradients, and half of its keys after that."""

    index: Array
    shared: SharedMemory
    tiling: AttentionTiling
    logsumexp: Ref
    means: Ref | None
    outputs: Sequence[Any]  # For the gradients of queries, keys and values.
    dropout_rate: float
    tile_counts: tuple[int, int]  # Tiles of keys and of queries in a row.

    def process_key_tile(
        self, row: Array, key_tile: Array, first: Array, stop: Array, item: Array, q_item: Array, carry: Any
    ) -> Any:
        """`carry` holds the bias gradients' column sums, and the number of the row's query tiles already written."""
        (q_sums, v_sums, written_count), shared = carry, self.shared
        written_count = jnp.where(key_tile == 0, 0, written_count)
        (k_LK, v_LK), half = shared.kv_queue.wait_for_item(item), slice_block(self.index, HALF_TILE)

        def accumulate_query_tile(d_k_LK: Ref, d_v_LK: Ref, tile: Array, q_sums: Array) -> Array:
            q_QK, d_context_QK = self.write_score_gradients(row, tile, key_tile, q_item + tile, k_LK, v_LK)
            d_q_QK = self.apply_inverse_rotary(common.matmul(shared.d_scores_QL.at[half], k_LK), row, tile)
            plgpu.barrier_wait(shared.written)
            plgpu.wgmma(d_v_LK, transpose_ref(shared.dropped_weights_QL.at[:, half]), d_context_QK)
            plgpu.wgmma(d_k_LK, transpose_ref(shared.d_scores_QL.at[:, half]), q_QK)
            # Wait for earlier stores, which makes the order of the additions deterministic.
            plgpu.wait_smem_to_gmem(0, wait_read_only=self.tile_counts[0] == 1)
            staged = self.stage_gradient(0, d_q_QK, SOFTMAX_SCALE)
            store = partial(plgpu.copy_smem_to_gmem, staged, self.outputs[0](row, self.get_positions(tile)))
            lax.cond(tile < written_count, lambda: store(reduction_op="add"), store)
            q_sums += common.sum_columns(staged)
            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(shared.consumed)
            shared.q_queue.release_slot(q_item + tile)
            return q_sums

        def accumulate_query_tiles(d_k_LK: Ref, d_v_LK: Ref) -> tuple[Array, Array, Array]:
            add = partial(accumulate_query_tile, d_k_LK, d_v_LK)
            sums = lax.fori_loop(first, stop, add, q_sums) if self.tile_counts[1] > 1 else add(0, q_sums)
            return sums, d_k_LK[...], d_v_LK[...]

        q_sums, d_k_LK, d_v_LK = pl.run_scoped(
            accumulate_query_tiles, *[plgpu.ACC((HALF_TILE, HEAD_DIM), jnp.float32)] * 2
        )
        shared.kv_queue.release_slot(item)
        d_k_LK, staged = self.apply_inverse_rotary(d_k_LK, row, key_tile), self.stage_gradient(1, d_v_LK, 1)
        plgpu.copy_smem_to_gmem(staged, self.outputs[2](row, self.get_positions(key_tile)))
        v_sums += common.sum_columns(staged)
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        plgpu.copy_smem_to_gmem(
            self.stage_gradient(0, d_k_LK, SOFTMAX_SCALE), self.outputs[1](row, self.get_positions(key_tile))
        )
        return q_sums, v_sums, jnp.int32(stop)

    def write_score_gradients(
        self, row: Array, tile: Array, key_tile: Array, item: Array, k_LK: Ref, v_LK: Ref
    ) -> list[Ref]:
        """Write this consumer's rows of `dropped_weights_QL` and `d_scores_QL`. Returns the `q_queue` buffers."""
        shared, half, index = (
            self.shared,
            slice_block(self.index, HALF_TILE),
            (row, lax.axis_index("head"), self.get_positions(tile)),
        )
        query_tile = QueryTile.from_tiling(self.tiling, row, self.get_positions(tile))
        logsumexp_Q = load_registers(self.logsumexp.at[index], ROW_LAYOUT)
        mean_Q = None if self.means is None else load_registers(self.means.at[index], ROW_LAYOUT)
        q_QK, d_context_QK = shared.q_queue.wait_for_item(item)
        # Processing half of the keys at a time saves registers, but needs precomputed means.
        shape = (HALF_TILE, TILE_SIZE if mean_Q is None else HALF_TILE)

        for offset in range(0, TILE_SIZE, shape[1]):
            keys, start = pl.ds(offset, shape[1]), key_tile * TILE_SIZE + offset
            scores_QL = common.matmul(q_QK.at[half], transpose_ref(k_LK.at[keys]))
            log2_weights_QL = scores_QL * LOG2_SOFTMAX_SCALE - broadcast_rows(logsumexp_Q, shape)
            weights_QL = jnp.where(query_tile.make_attention_mask(start, shape[1]), jnp.exp2(log2_weights_QL), 0.0)
            # The sign marks a dropped weight, because a second array would not fit in registers.
            signed_QL = query_tile.apply_dropout(weights_QL, -weights_QL, self.tiling, start, self.dropout_rate)
            if offset == 0:
                plgpu.barrier_wait(shared.consumed)
            shared.dropped_weights_QL[half, keys] = jnp.maximum(signed_QL.astype(jnp.bfloat16), 0)
            weighted_QL = jnp.maximum(signed_QL, 0.0) * common.matmul(
                d_context_QK.at[half], transpose_ref(v_LK.at[keys])
            )
            mean_QL = broadcast_rows(weighted_QL.sum(axis=1) if mean_Q is None else mean_Q, shape)
            shared.d_scores_QL[half, keys] = (weighted_QL - jnp.abs(signed_QL) * mean_QL).astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.written)
        return [q_QK, d_context_QK]

    def get_positions(self, tile: Array) -> Any:
        return slice_block(tile * CONSUMER_COUNT + self.index, HALF_TILE)

    def apply_inverse_rotary(self, gradient: Array, row: Array, tile: Array) -> Array:
        if self.tiling.rotation is None:
            return gradient
        cos, sin = rotary.load_rotary_tables(self.tiling.rotation, row, self.get_positions(tile))
        return rotary.apply_rotary(gradient, cos, -sin)

    def stage_gradient(self, stage_index: int, gradient: Array, scale: float) -> Ref:
        """Write the scaled `gradient`, including the dropout scale, to a staging buffer and return that buffer."""
        staged = self.shared.stages.at[self.index, stage_index]
        staged[...] = (gradient * (scale / (1 - self.dropout_rate))).astype(jnp.bfloat16)
        plgpu.commit_smem()
        return staged
