"""A feed-forward block whose activation is fused into the matmul epilogue, which saves a pass over memory.

The forward matmul stores the activation and its derivative, so the backward matmul only multiplies by the derivative.
In FP8, each also stores its result quantized for the next matmul, so only hidden-size arrays need a separate cast.
"""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.core.types import Array
from bertjax.models.kernels import float8
from bertjax.models.kernels.hopper import common, matmul
from bertjax.models.kernels.hopper.common import HALF_TILE, TILE_SIZE, WGMMA_LAYOUT, Ref, slice_block
from bertjax.models.kernels.hopper.matmul import HALF_SLICES, OutputTile, matmul_with_epilogue

# GELU is x * (1 + tanh(x * p(x^2))) / 2. These are p's coefficients; for "gelu" they fit erf's form within 3e-5.
GELU_COEFFICIENTS = {
    "gelu_tanh": (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)),
    "gelu": (0.7975078843, 0.0370056460, -0.0003515168),
}


class FeedForwardOptions(NamedTuple):
    activation: str
    gated: bool
    float8: bool


def supports_shape(x: Array, down_kernel_FD: Array, in_float8: bool) -> bool:
    intermediate_size, hidden_size = down_kernel_FD.shape
    return matmul.supports_shape(x.size // hidden_size, hidden_size, intermediate_size, itemsize=1 if in_float8 else 2)


def _compute_activation_and_derivative(x: Array, activation: str) -> tuple[Array, Array]:
    if activation == "relu":
        return jnp.maximum(x, 0.0), jnp.where(x > 0, common.fill_registers(x.shape, 1, WGMMA_LAYOUT), 0.0)
    coefficients: tuple[Array, ...] = GELU_COEFFICIENTS[activation]
    square = x * x if len(coefficients) == 2 else jnp.minimum(x * x, 49.0)  # Beyond |x| = 7, the fit is not monotonic.
    polynomial, d_polynomial = coefficients[-1], 2 * (2 * len(coefficients) - 1) * coefficients[-1]
    for power in reversed(range(len(coefficients) - 1)):
        polynomial, d_polynomial = (
            polynomial * square + coefficients[power],
            d_polynomial * square + 2 * (2 * power + 1) * coefficients[power],
        )
    gate = 0.5 * jnp.tanh(x * polynomial) + 0.5
    value = x * gate
    return value, (value - value * gate) * d_polynomial + gate


def _compute_tile(options: FeedForwardOptions, tile: OutputTile) -> Array:
    return tile.compute_matmul() * (1 / float8.WEIGHT_SCALE) if options.float8 else tile.compute_matmul()


def _activation_epilogue(options: FeedForwardOptions, tile: OutputTile, bias: Ref | None, outputs: Any) -> None:
    (hidden, derivatives, quantized), up_NF, first = (
        outputs,
        _compute_tile(options, tile),
        tile.column * tile.block_count,
    )

    def store_activation(row_block: int, column_block: Array, value: Array, *others: Any) -> None:
        tile.store_subtiles(row_block, (value, hidden, column_block), *others)
        if quantized is not None:
            tile.store_subtiles(row_block, (float8.quantize_fp8(value, quantized.dtype), quantized, column_block))

    if options.gated:
        for row_block in range(2):
            gate, derivative = _compute_activation_and_derivative(
                tile.get_subtile(up_NF, row_block, 0, bias), options.activation
            )
            value = tile.get_subtile(up_NF, row_block, 1, bias)
            store_activation(row_block, tile.column, gate * value)
            tile.store_subtiles(row_block, (derivative * value, derivatives, first), (gate, derivatives, first + 1))
        return
    for column_block, row_block in itertools.product(range(tile.block_count), range(2)):
        value, derivative = _compute_activation_and_derivative(
            tile.get_subtile(up_NF, row_block, column_block, bias), options.activation
        )
        store_activation(row_block, first + column_block, value, (derivative, derivatives, first + column_block))


def _derivative_epilogue(options: FeedForwardOptions, tile: OutputTile, derivatives: Ref, outputs: Any) -> None:
    """Load the derivatives into the staging buffer and store gradients from it. A gated tile takes two passes."""
    (d_up, bias_sums, quantized), stage, gated = outputs, tile.stages[derivatives.dtype], options.gated
    for pass_index in range(1 + gated):
        first = 2 * ((1 + gated) * tile.column + pass_index)
        indices = [
            (slice_block(tile.row, TILE_SIZE), slice_block(first + column_block, HALF_TILE))
            for column_block in range(2)
        ]
        if pass_index:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Fence: the previous column sums are read before the TMA overwrites the buffer.
        for column_block, index in enumerate(indices):
            plgpu.copy_gmem_to_smem(derivatives.at[index], stage.at[column_block], tile.load_barrier)
        if pass_index == 0:
            d_hidden_NF = _compute_tile(options, tile)
        plgpu.barrier_wait(tile.load_barrier)
        for column_block, index in enumerate(indices):
            d_up_NF = d_hidden_NF[:, HALF_SLICES[pass_index if gated else column_block]] * stage[column_block].astype(
                jnp.float32
            )
            stage[column_block] = d_up_NF.astype(jnp.bfloat16)
            if quantized is not None:
                tile.stages[quantized.dtype][column_block] = float8.quantize_fp8(d_up_NF, quantized.dtype)
            plgpu.commit_smem()
            for output in (d_up,) if quantized is None else (d_up, quantized):
                plgpu.copy_smem_to_gmem(tile.stages[output.dtype].at[column_block], output.at[index])
            if bias_sums is not None:
                bias_sums[tile.row, :, index[1]] = common.sum_columns(stage.at[column_block])


def feed_forward(x: Array, up_DF: Array, bias_F: Array | None, down_FD: Array, options: FeedForwardOptions) -> Array:
    def interleave_gates(x_F: Array) -> Array:
        """Reorder the columns so that each tile has 64 gates and the 64 values that they multiply."""
        return x_F.reshape(*x_F.shape[:-1], 2, -1, HALF_TILE).swapaxes(-2, -3).reshape(x_F.shape)

    if options.gated:
        up_DF, bias_F = jax.tree.map(interleave_gates, (up_DF, bias_F))
    x_ND = x.reshape(-1, x.shape[-1])
    return _fused_feed_forward(x_ND, up_DF.astype(x.dtype), bias_F, down_FD.astype(x.dtype), options).reshape(x.shape)


@partial(jax.jit, static_argnums=4)
def _feed_forward_forward(
    x_ND: Array, up_DF: Array, bias_F: Array | None, down_FD: Array, options: FeedForwardOptions
) -> tuple[Array, Any]:
    hidden, derivatives = (
        jax.ShapeDtypeStruct((len(x_ND), width), jnp.bfloat16) for width in (len(down_FD), up_DF.shape[1])
    )
    run_matmul = partial(
        matmul_with_epilogue, partial(_activation_epilogue, options), "feed_forward", allow_wide_tiles=not options.gated
    )
    if options.float8:
        operands = float8.quantize_fp8(x_ND, float8.FORWARD_DTYPE), float8.quantize_weights(up_DF.T)
        outputs = hidden, derivatives, hidden.update(dtype=float8.FORWARD_DTYPE)
        hidden_NF, derivatives_NF, quantized_NF = run_matmul(*operands, bias_F, outputs, transpose_weights=True)
        y_ND = float8.matmul_quantized(quantized_NF, down_FD.T, x_ND.dtype)
    else:
        hidden_NF, derivatives_NF, _ = run_matmul(x_ND, up_DF, bias_F, (hidden, derivatives, None))
        y_ND = hidden_NF @ down_FD
    return y_ND, (x_ND, up_DF, bias_F, down_FD, hidden_NF, derivatives_NF)


@partial(jax.jit, static_argnums=0)
def _feed_forward_backward(
    options: FeedForwardOptions, residuals: Any, d_y_ND: Array
) -> tuple[Array, Array, Array | None, Array]:
    x_ND, up_DF, bias_F, down_FD, hidden_NF, derivatives_NF = residuals
    d_up = jax.ShapeDtypeStruct(derivatives_NF.shape, jnp.bfloat16)
    sums_shape = len(x_ND) // TILE_SIZE, common.SUM_ROWS, up_DF.shape[1]
    sums = None if bias_F is None else jax.ShapeDtypeStruct(sums_shape, jnp.float32)
    run_matmul = partial(
        matmul_with_epilogue, partial(_derivative_epilogue, options), "feed_forward_backward", transpose_weights=True
    )
    if options.float8:  # The kernel's results are then multiplied by `scale` to dequantize them.
        quantized_ND, scale = float8.quantize_gradient(d_y_ND)
        outputs = d_up, sums, d_up.update(dtype=float8.GRADIENT_DTYPE)
        d_up_NF, bias_sums, quantized_NF = run_matmul(
            quantized_ND, float8.quantize_weights(down_FD), derivatives_NF, outputs
        )
        d_x_ND = float8.matmul_quantized(quantized_NF, up_DF, x_ND.dtype)
    else:
        d_up_NF, bias_sums, _ = run_matmul(d_y_ND, down_FD, derivatives_NF, (d_up, sums, None))
        d_x_ND = d_up_NF @ up_DF.T
    up_gradients = d_x_ND, x_ND.T @ d_up_NF, None if bias_F is None else bias_sums.sum((0, 1))
    if options.float8:
        up_gradients = jax.tree.map(lambda gradient: gradient * scale, up_gradients)
    return *up_gradients, hidden_NF.T @ d_y_ND


_fused_feed_forward = jax.custom_vjp(lambda *arguments: _feed_forward_forward(*arguments)[0], nondiff_argnums=(4,))
_fused_feed_forward.defvjp(_feed_forward_forward, _feed_forward_backward)
