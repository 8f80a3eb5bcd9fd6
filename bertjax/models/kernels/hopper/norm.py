"""Fused bias, dropout, residual and layer norm. Each warp processes one row, so reductions need no shared memory."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.core.types import Array
from bertjax.models.kernels.dropout import DropoutSpec, compute_column_keys, compute_keep_mask, compute_row_keys
from bertjax.models.kernels.hopper import common
from bertjax.models.kernels.hopper.common import WARPS_PER_WARPGROUP, Ref, slice_block

PIPELINE_DEPTH = 4
BLOCKS_PER_SM = 2  # As many as the registers allow.


def supports_shape(x: Array) -> bool:
    width = x.shape[-1]
    return width % 128 == 0 and width <= 1024 and x.size // width % WARPS_PER_WARPGROUP == 0


class RowOps(NamedTuple):
    """Arithmetic on the four rows that a warpgroup holds."""

    width: int

    @property
    def layout(self) -> common.Layout:
        return common.make_warp_row_layout(4)

    def broadcast_rows(self, x_R: Array) -> Array:
        return common.broadcast_rows(x_R, (WARPS_PER_WARPGROUP, self.width), self.layout)

    def load_parameter(self, ref: Ref | None) -> Array | None:
        return None if ref is None else self._broadcast_columns(common.load_registers(ref, self.layout.reduce(0)))

    def _broadcast_columns(self, x_D: Array) -> Array:
        return common.broadcast_columns(x_D, (WARPS_PER_WARPGROUP, self.width), self.layout)

    def compute_row_means(self, x: Array) -> Array:
        return x.sum(axis=1) * (1 / self.width)

    def standardize_rows(self, x: Array, epsilon: float) -> tuple[Array, Array]:
        """The rows standardized to mean 0 and variance 1, and their inverse standard deviation."""
        centered = x - self.broadcast_rows(self.compute_row_means(x))
        inverse_std = self.broadcast_rows(lax.rsqrt(self.compute_row_means(centered * centered) + epsilon))
        return centered * inverse_std, inverse_std

    def make_dropout(self, dropout_spec: DropoutSpec | None) -> Callable[[Array, Array], Array]:
        """A function that applies dropout to the rows of a step: `(x, step) -> x`."""
        if dropout_spec is None:
            return lambda x, step: x
        seed = dropout_spec.seed[0]
        column_keys = self._broadcast_columns(
            compute_column_keys(seed, common.make_iota(self.width, self.layout.reduce(0)))
        )

        def apply_dropout(x: Array, step: Array) -> Array:
            row_keys = compute_row_keys(
                seed, common.make_iota(WARPS_PER_WARPGROUP, self.layout.reduce(1)) + step * WARPS_PER_WARPGROUP
            )
            return jnp.where(
                compute_keep_mask(self.broadcast_rows(row_keys), column_keys, dropout_spec.rate),
                x * dropout_spec.keep_scale,
                0.0,
            )

        return apply_dropout


def _count_blocks(x_ND: Array) -> int:
    return min(len(x_ND) // WARPS_PER_WARPGROUP, BLOCKS_PER_SM * common.get_sm_count())


def _launch_row_kernel(
    body: Callable[..., None], name: str, row_inputs: Sequence[Array | None], constants: Any, outputs: Any
) -> Any:
    """Launch `body(loop, constants, outputs)`, where `loop(visit, carry)` calls `visit(step, rows, carry)`.

    `rows` holds four float32 rows of each of `row_inputs`, prefetched `PIPELINE_DEPTH` steps ahead.
    """
    present = [x for x in row_inputs if x is not None]
    (row_count, width), block_count = present[0].shape, _count_blocks(present[0])
    chunk_size = math.gcd(width, 256)  # The TMA copies at most 256 elements along an axis.
    present, chunk_count = [x.reshape(-1, chunk_size) for x in present], WARPS_PER_WARPGROUP * width // chunk_size

    def row_kernel(inputs: Any, outputs: Any, buffers: Ref, filled: Ref) -> None:
        sources, constants = inputs
        block = lax.axis_index("block")
        iterations = lax.div(row_count // WARPS_PER_WARPGROUP - block + block_count - 1, block_count)

        def prefetch_rows(iteration: Array) -> None:
            slot = lax.rem(iteration, PIPELINE_DEPTH)
            for source, buffer in zip(sources, buffers, strict=True):
                plgpu.copy_gmem_to_smem(
                    source.at[slice_block(iteration * block_count + block, chunk_count)],
                    buffer.at[slot],
                    filled.at[slot],
                )

        def process_step(visit: Callable[..., Any], iteration: Array, carry: Any) -> Any:
            slot = lax.rem(iteration, PIPELINE_DEPTH)
            plgpu.barrier_wait(filled.at[slot])
            loaded = iter(
                [
                    common.load_registers(buffer.at[slot].reshape(WARPS_PER_WARPGROUP, width), RowOps(width).layout)
                    for buffer in buffers
                ]
            )
            plgpu.commit_smem()  # Fence: every warp reads its row before the slot is refilled.
            pl.when(iteration + PIPELINE_DEPTH < iterations)(lambda: prefetch_rows(iteration + PIPELINE_DEPTH))
            rows = [None if x is None else next(loaded).astype(jnp.float32) for x in row_inputs]
            return visit(iteration * block_count + block, rows, carry)

        pl.loop(0, jnp.minimum(iterations, PIPELINE_DEPTH))(prefetch_rows)
        body(lambda visit, carry: lax.fori_loop(0, iterations, partial(process_step, visit), carry), constants, outputs)

    scratch = (
        [plgpu.SMEM((PIPELINE_DEPTH, chunk_count, chunk_size), jnp.bfloat16) for _ in present],
        plgpu.Barrier(num_arrivals=len(present), num_barriers=PIPELINE_DEPTH),
    )
    return common.build_kernel(row_kernel, name, (outputs,), scratch, grid=(block_count,), grid_names=("block",))(
        (present, constants)
    )[0]


@partial(jax.jit, static_argnums=6)
def _compute_add_norm(
    x_ND: Array,
    y_ND: Array | None,
    bias_D: Array,
    scale_D: Array,
    offset_D: Array,
    dropout_spec: DropoutSpec | None,
    epsilon: float,
) -> tuple[Array, Array]:
    row_ops = RowOps(len(scale_D))

    def run_forward(loop: Callable[..., Any], constants: Any, outputs: Any) -> None:
        bias, scale, offset = map(row_ops.load_parameter, constants[0])
        dropout = row_ops.make_dropout(constants[1])
        total_ref, normed_ref = outputs

        def process_rows(step: Array, loaded: list[Array], _: None) -> None:
            total, y = loaded
            if y is not None:
                # Round first, to match the value that the backward pass reads.
                total = (total + dropout(y if bias is None else y + bias, step)).astype(jnp.bfloat16)
                total_ref[slice_block(step, WARPS_PER_WARPGROUP)] = total
            normed = row_ops.standardize_rows(total.astype(jnp.float32), epsilon)[0] * scale
            normed_ref[slice_block(step, WARPS_PER_WARPGROUP)] = (normed if offset is None else normed + offset).astype(
                jnp.bfloat16
            )

        loop(process_rows, None)

    output_spec = jax.ShapeDtypeStruct(x_ND.shape, x_ND.dtype)
    constants = (bias_D, scale_D, offset_D), jax.tree.map(jnp.atleast_1d, dropout_spec)
    total_ND, normed_ND = _launch_row_kernel(
        run_forward, "norm", (x_ND, y_ND), constants, (None if y_ND is None else output_spec, output_spec)
    )
    return x_ND if y_ND is None else total_ND, normed_ND


@partial(jax.jit, static_argnums=(5, 6))
def _compute_gradients(
    total_ND: Array,
    d_normed_ND: Array,
    d_total_ND: Array | None,
    scale_D: Array,
    dropout_spec: DropoutSpec | None,
    epsilon: float,
    needs_gradient: tuple[bool, ...],
) -> tuple[Array, Array, list[Array | None]]:
    """Gradients of the sum, of the branch, and of each of bias, scale and offset for which `needs_gradient`."""
    row_ops = RowOps(len(scale_D))

    def run_backward(loop: Callable[..., Any], constants: Any, outputs: Any) -> None:
        scale, dropout = row_ops.load_parameter(constants[0]), row_ops.make_dropout(constants[1])
        d_total_ref, d_y_ref, sums_ref = outputs

        def process_rows(step: Array, loaded: list[Array], sums: list[Array]) -> list[Array]:
            total, d_normed, d_residual = loaded
            x_hat, inverse_std = row_ops.standardize_rows(total, epsilon)
            d_x_hat = d_normed * scale
            d_total = (
                d_x_hat
                - row_ops.broadcast_rows(row_ops.compute_row_means(d_x_hat))
                - x_hat * row_ops.broadcast_rows(row_ops.compute_row_means(d_x_hat * x_hat))
            ) * inverse_std
            d_total = d_total if d_residual is None else d_total + d_residual
            d_total_ref[slice_block(step, WARPS_PER_WARPGROUP)] = d_total.astype(jnp.bfloat16)
            d_y = dropout(d_total, step)
            if d_y_ref is not None:
                d_y_ref[slice_block(step, WARPS_PER_WARPGROUP)] = d_y.astype(jnp.bfloat16)
            terms = [
                term for term, needed in zip((d_y, d_normed * x_hat, d_normed), needs_gradient, strict=True) if needed
            ]
            return [previous + term for previous, term in zip(sums, terms, strict=True)]

        for index, column_sums in enumerate(
            loop(
                process_rows,
                [common.fill_registers((WARPS_PER_WARPGROUP, row_ops.width), 0, row_ops.layout)] * sum(needs_gradient),
            )
        ):
            sums_ref[index, slice_block(lax.axis_index("block"), WARPS_PER_WARPGROUP)] = column_sums

    output_spec = jax.ShapeDtypeStruct(total_ND.shape, total_ND.dtype)
    sums = jax.ShapeDtypeStruct(
        (sum(needs_gradient), _count_blocks(total_ND) * WARPS_PER_WARPGROUP, row_ops.width), jnp.float32
    )
    row_inputs, constants = (total_ND, d_normed_ND, d_total_ND), (scale_D, jax.tree.map(jnp.atleast_1d, dropout_spec))
    d_x_ND, d_y_ND, sums = _launch_row_kernel(
        run_backward,
        "norm_backward",
        row_inputs,
        constants,
        (output_spec, None if dropout_spec is None else output_spec, sums),
    )
    summed = iter(sums.sum(axis=1))
    return (
        d_x_ND,
        d_x_ND if dropout_spec is None else d_y_ND,
        [next(summed) if needed else None for needed in needs_gradient],
    )


@partial(jax.custom_vjp, nondiff_argnums=(6,))
def add_norm(
    x_ND: Array,
    y_ND: Array | None,
    bias_D: Array,
    scale_D: Array,
    offset_D: Array,
    dropout_spec: DropoutSpec | None,
    epsilon: float,
) -> tuple[Array, Array]:
    """Returns `x + dropout(y + bias)` and its layer norm. `y_ND`, `bias_D` and `offset_D` may be None."""
    return _compute_add_norm(x_ND, y_ND, bias_D, scale_D, offset_D, dropout_spec, epsilon)


def _add_norm_forward(*arguments: Any) -> tuple[tuple[Array, Array], Any]:
    x_ND, y_ND, bias_D, scale_D, offset_D, dropout_spec = jax.tree.map(lambda primal: primal.value, arguments[:-1])
    total_ND, normed_ND = _compute_add_norm(x_ND, y_ND, bias_D, scale_D, offset_D, dropout_spec, arguments[-1])
    return (total_ND, normed_ND), (total_ND, None if y_ND is None else (), (bias_D, scale_D, offset_D), dropout_spec)


def _add_norm_backward(epsilon: float, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Array | None, ...]:
    total_ND, branch, parameters, dropout_spec = residuals
    d_total_ND, d_normed_ND = (None if isinstance(d, SymbolicZero) else d for d in cotangents)
    d_normed_ND = jnp.zeros_like(total_ND) if d_normed_ND is None else d_normed_ND
    needs_gradient = tuple(parameter is not None for parameter in parameters)
    d_x_ND, d_y_ND, d_parameters = _compute_gradients(
        total_ND, d_normed_ND, d_total_ND, parameters[1], dropout_spec, epsilon, needs_gradient
    )
    return d_x_ND, None if branch is None else d_y_ND, *d_parameters, None


add_norm.defvjp(_add_norm_forward, _add_norm_backward, symbolic_zeros=True)
