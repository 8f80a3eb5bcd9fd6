"""Cross-entropy in three matmuls, with no other pass over an array as large as the logits.

The first matmul stores exp(logit - target logit), which needs no maximum because bfloat16 has float32's range. The
softmax normalizer is one number per row, so the backward matmuls apply it to their small operands.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.kernels.hopper import common, matmul
from bertjax.models.kernels.hopper.common import HALF_TILE, TILE_SIZE, WGMMA_LAYOUT, slice_block
from bertjax.models.kernels.hopper.matmul import OutputTile, matmul_with_epilogue

LOG2_E = math.log2(math.e)
# The target's term is 2**-EXPONENT_OFFSET and none exceeds 2**MAX_EXPONENT, so the loss saturates above 104 nats.
EXPONENT_OFFSET, MAX_EXPONENT = 60, 90.0


def supports_shape(hidden_ND: Array, embedding_VD: Array) -> bool:
    return matmul.supports_shape(matmul.CLUSTER_ROWS, hidden_ND.shape[1], len(embedding_VD))


def vocabulary_loss(hidden_ND: Array, embedding_VD: Array, bias_V: Array, targets_N: Array) -> Array:
    padding = (0, -len(targets_N) % matmul.CLUSTER_ROWS)
    return _fused_loss(jnp.pad(hidden_ND, (padding, (0, 0))), embedding_VD, bias_V, jnp.pad(targets_N, padding))[
        : len(targets_N)
    ]


def _exp_epilogue(tile: OutputTile, epilogue_inputs: Any, outputs: Any) -> None:
    (bias, shifts), (terms, totals) = epilogue_inputs, outputs
    halves = [slice_block(2 * tile.row + row_block, HALF_TILE) for row_block in range(2)]
    shifts_N = [common.load_registers(shifts.at[rows], WGMMA_LAYOUT.reduce(1)) for rows in halves]
    logits_NV = tile.compute_matmul()
    for row_block, rows in enumerate(halves):
        shift_NV = common.broadcast_rows(shifts_N[row_block], (HALF_TILE, HALF_TILE))
        exponents = [
            tile.get_subtile(logits_NV, row_block, column_block, bias) * LOG2_E - shift_NV for column_block in range(2)
        ]
        left, right = (jnp.exp2(jnp.minimum(exponent_NV, MAX_EXPONENT)) for exponent_NV in exponents)
        totals[tile.column, rows] = (left + right).sum(axis=1)
        tile.store_subtiles(row_block, (left, terms, 2 * tile.column), (right, terms, 2 * tile.column + 1))


@jax.jit
def _loss_forward(hidden_ND: Array, embedding_VD: Array, bias_V: Array, targets_N: Array) -> tuple[Array, Any]:
    row_count, vocab_size = len(hidden_ND), len(embedding_VD)
    target_logit_N = (hidden_ND.astype(jnp.float32) * embedding_VD[targets_N]).sum(-1) + bias_V[targets_N]
    outputs = (
        jax.ShapeDtypeStruct((row_count, vocab_size), jnp.bfloat16),
        jax.ShapeDtypeStruct((vocab_size // TILE_SIZE, row_count), jnp.float32),
    )
    epilogue_inputs = bias_V, target_logit_N * LOG2_E + EXPONENT_OFFSET
    terms_NV, totals = matmul_with_epilogue(
        _exp_epilogue, "loss", hidden_ND, embedding_VD, epilogue_inputs, outputs, transpose_weights=True
    )
    total_N = totals.sum(0)
    # With this entry at the target, each row equals total * (softmax - one-hot).
    target_term_N = (2.0**-EXPONENT_OFFSET - total_N).astype(jnp.bfloat16)
    errors_NV = terms_NV.at[jnp.arange(row_count), targets_N].set(
        target_term_N, unique_indices=True, indices_are_sorted=True
    )
    return jnp.log(total_N) + EXPONENT_OFFSET / LOG2_E, (hidden_ND, embedding_VD, errors_NV, total_N)


@jax.jit
def _loss_backward(residuals: Any, d_loss_N: Array) -> tuple[Array, Array, Array, None]:
    hidden_ND, embedding_VD, errors_NV, total_N = residuals
    scale_N1, hidden_size = (d_loss_N / total_N)[:, None], hidden_ND.shape[1]
    d_hidden_ND = jnp.matmul(errors_NV, embedding_VD, preferred_element_type=jnp.float32) * scale_N1
    # The bias is a weight whose input is 1. Eight such columns keep the rows aligned.
    inputs_ND = (jnp.pad(hidden_ND, ((0, 0), (0, 8)), constant_values=1) * scale_N1).astype(jnp.bfloat16)
    d_weights_VD = errors_NV.T @ inputs_ND
    return (
        d_hidden_ND.astype(jnp.bfloat16),
        d_weights_VD[:, :hidden_size],
        d_weights_VD[:, hidden_size].astype(jnp.float32),
        None,
    )


_fused_loss = jax.custom_vjp(lambda *arguments: _loss_forward(*arguments)[0])
_fused_loss.defvjp(_loss_forward, _loss_backward)
