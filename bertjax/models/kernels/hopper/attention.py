"""Flash attention: the entry point and the forward kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.core.types import Array
from bertjax.models.kernels.dropout import DropoutSpec, compute_column_keys, compute_row_keys
from bertjax.models.kernels.hopper import common
from bertjax.models.kernels.hopper.attention_backward import attention_backward
from bertjax.models.kernels.hopper.attention_tiling import (
    HEAD_DIM,
    LOG2_SOFTMAX_SCALE,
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
    slice_block,
    transpose_ref,
)

MASKED_SCORE = -(2.0**100)  # A power of two, so that scaling is exact and a fully masked tile stays finite.
SCORE_TILE_SHAPE = (HALF_TILE, TILE_SIZE)  # One consumer's half of a tile.


@partial(jax.jit, static_argnames="in_order")
def flash_attention(
    qkv_arrays: Sequence[Array],
    *,
    key_ranges: tuple[Array, Array],
    dropout_spec: DropoutSpec | None,
    in_order: bool,
    biases: Any = None,
    rotation: Any = None,
) -> Array:
    """The attention output [B, Q, D]. `qkv_arrays` holds queries, keys and values, in order, in one to three arrays.

    `biases` and `rotation` have already been applied. The backward kernel needs them to sum the bias gradients and to
    apply the inverse rotation to the query and key gradients. `in_order` means that query i is at position i.
    """
    first_BQ, stop_BQ = key_ranges
    row_count, query_count = first_BQ.shape
    head_count = sum(array.shape[2] for array in qkv_arrays) // (3 * HEAD_DIM)
    qkv_arrays = [_pad_to_tiles(array) for array in qkv_arrays]
    length = qkv_arrays[-1].shape[1]
    if in_order:
        first_BTQ, stop_BTQ = (_pad_to_tiles(x, "edge").reshape(row_count, -1, TILE_SIZE) for x in (first_BQ, stop_BQ))
        tile_ranges_BT2 = jnp.stack([first_BTQ[..., 0] // TILE_SIZE, pl.cdiv(stop_BTQ[..., -1], TILE_SIZE)], axis=-1)
    else:
        tile_ranges_BT2 = None
    dropout_keys: tuple[Array, Array] = (None, None)
    if dropout_spec is not None:
        index_BHQ = jnp.arange(row_count * head_count).reshape(row_count, head_count, 1) * query_count + jnp.arange(
            qkv_arrays[0].shape[1]
        )
        dropout_keys = (
            compute_row_keys(dropout_spec.seed, index_BHQ),
            compute_column_keys(dropout_spec.seed, jnp.arange(length)),
        )
    tiling = AttentionTiling(
        _pad_to_tiles(first_BQ, "edge"),
        _pad_to_tiles(stop_BQ, "edge"),
        tile_ranges_BT2,
        *dropout_keys,
        jax.tree.map(_pad_to_tiles, rotation),
    )
    return _flash_attention(qkv_arrays, biases, tiling, head_count, dropout_spec.rate if dropout_spec else 0.0)[
        :, :query_count
    ]


def _pad_to_tiles(x: Array, mode: str = "constant") -> Array:
    return jnp.pad(x, [(0, -size % TILE_SIZE if axis == 1 else 0) for axis, size in enumerate(x.shape)], mode)


@partial(jax.jit, static_argnums=(3, 4))
def _attention_forward(
    qkv_arrays: Sequence[Array], biases: Any, tiling: AttentionTiling, head_count: int, dropout_rate: float
) -> tuple[Array, Any]:
    row_count, query_count = tiling.first_BQ.shape
    tile_counts = (query_count // TILE_SIZE, qkv_arrays[-1].shape[1] // TILE_SIZE)

    def forward_kernel(
        qkv_arrays: Any,
        tiling: AttentionTiling,
        context: Ref,
        logsumexp: Ref,
        q_queue: SmemQueue,
        kv_queue: SmemQueue,
        stage: Ref,
    ) -> None:
        q, k, v = make_qkv_slicers(qkv_arrays, head_count)
        head = lax.axis_index("head")

        def process_query_tile(
            consumer: Array, row: Array, tile: Array, first: Array, stop: Array, item: Array, kv_item: Array, _: None
        ) -> None:
            positions = slice_block(tile * CONSUMER_COUNT + consumer, HALF_TILE)
            query_tile = QueryTile.from_tiling(tiling, row, positions)
            q_QK = q_queue.wait_for_item(item)[0].at[slice_block(consumer, HALF_TILE)]

            def accumulate_key_tile(key_tile: Array, state: Any) -> tuple[Array, Array, Array]:
                k_LK, v_LK = kv_queue.wait_for_item(kv_item + key_tile)
                scores_QL = jnp.where(
                    query_tile.make_attention_mask(key_tile * TILE_SIZE, TILE_SIZE),
                    common.matmul(q_QK, transpose_ref(k_LK)),
                    MASKED_SCORE,
                )
                max_Q = scores_QL.max(axis=1) * LOG2_SOFTMAX_SCALE
                max_Q = max_Q if state is None else jnp.maximum(max_Q, state[0])
                weights_QL = jnp.exp2(scores_QL * LOG2_SOFTMAX_SCALE - broadcast_rows(max_Q, SCORE_TILE_SHAPE))
                normalizer_Q = weights_QL.sum(axis=1)
                sum_QK = common.matmul(
                    query_tile.apply_dropout(weights_QL, 0.0, tiling, key_tile * TILE_SIZE, dropout_rate).astype(
                        jnp.bfloat16
                    ),
                    v_LK,
                )
                kv_queue.release_slot(kv_item + key_tile)
                if state is None:
                    return max_Q, normalizer_Q, sum_QK
                rescale_Q = jnp.exp2(state[0] - max_Q)
                return (
                    max_Q,
                    state[1] * rescale_Q + normalizer_Q,
                    state[2] * broadcast_rows(rescale_Q, sum_QK.shape) + sum_QK,
                )

            state = accumulate_key_tile(first, None)
            max_Q, normalizer_Q, sum_QK = (
                lax.fori_loop(first + 1, stop, accumulate_key_tile, state) if tile_counts[1] > 1 else state
            )
            q_queue.release_slot(item)
            logsumexp[row, head, positions] = max_Q + jnp.log(normalizer_Q) * math.log2(math.e)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            stage[consumer] = (sum_QK * broadcast_rows(1 / (1 - dropout_rate) / normalizer_Q, sum_QK.shape)).astype(
                jnp.bfloat16
            )
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(stage.at[consumer], slice_head(context, head, row, positions))

        def run_consumer(consumer: Array) -> None:
            iterate_tiles(tiling, *tile_counts, partial(process_query_tile, consumer))

        common.specialize_warpgroups(
            lambda: load_tiles(tiling, (q_queue, kv_queue), ([q], [k, v]), tile_counts), run_consumer
        )

    outputs = (
        jax.ShapeDtypeStruct((row_count, query_count, head_count * HEAD_DIM), jnp.bfloat16),
        jax.ShapeDtypeStruct((row_count, head_count, query_count), jnp.float32),
    )
    scratch = (
        SmemQueue.allocate_buffers(3, [(TILE_SIZE, HEAD_DIM)], CONSUMER_COUNT),
        SmemQueue.allocate_buffers(4, [(TILE_SIZE, HEAD_DIM)] * 2, CONSUMER_COUNT),
        common.allocate_smem(CONSUMER_COUNT, HALF_TILE, HEAD_DIM),
    )
    context_BQD, logsumexp_BHQ = common.build_kernel(
        forward_kernel, "attention", outputs, scratch, **make_grid(row_count, head_count)
    )(qkv_arrays, tiling)
    return context_BQD, (qkv_arrays, biases, tiling, context_BQD, logsumexp_BHQ)


_flash_attention = jax.custom_vjp(lambda *arguments: _attention_forward(*arguments)[0], nondiff_argnums=(3, 4))
_flash_attention.defvjp(_attention_forward, attention_backward)
