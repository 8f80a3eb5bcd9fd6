"""Fused RoPE: the projection rotates queries and keys, and the attention backward kernel inverts the rotation."""

from typing import Any

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.kernels.hopper import common, matmul
from bertjax.models.kernels.hopper.common import HALF_TILE, TILE_SIZE, WGMMA_LAYOUT, Ref, slice_block
from bertjax.models.kernels.hopper.matmul import HALF_SLICES, OutputTile, matmul_with_epilogue

ROTARY_PAIR_COUNT = HALF_TILE // 2  # Per head.


def supports_shape(x_BLD: Array) -> bool:
    return matmul.supports_shape(x_BLD.size // x_BLD.shape[-1], x_BLD.shape[-1], x_BLD.shape[-1])


def load_rotary_tables(tables: tuple[Ref, Ref], *rows: Any) -> list[Array]:
    """Load the cosines and sines of `rows` into registers."""
    return [common.load_registers(table.at[(*rows, slice(ROTARY_PAIR_COUNT))], WGMMA_LAYOUT) for table in tables]


def apply_rotary(head: Array, cos: Array, sin: Array) -> Array:
    first, second = head[:, :ROTARY_PAIR_COUNT], head[:, ROTARY_PAIR_COUNT:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1)


def _rotary_epilogue(tile: OutputTile, tables: Any, output: Ref) -> None:
    cos, sin = load_rotary_tables(tables, slice_block(tile.row, TILE_SIZE))
    is_rotated = (3 * tile.column < 2 * output.shape[1] // TILE_SIZE).astype(jnp.float32)  # Values are not rotated.
    heads = tile.compute_matmul()
    cos, sin = cos * is_rotated + (1 - is_rotated), sin * is_rotated
    for row_block, rows in enumerate(HALF_SLICES):
        rotated = [apply_rotary(heads[rows, columns], cos[rows], sin[rows]) for columns in HALF_SLICES]
        tile.store_subtiles(row_block, *[(head, output, 2 * tile.column + i) for i, head in enumerate(rotated)])


def project_and_rotate(x_BLD: Array, kernel_DE: Array, rotation: tuple[Array, Array]) -> Array:
    """Rotated queries and keys, and values. The JVP omits the rotation, so pass `rotation` to `flash_attention`."""
    x_ND, tables = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (x_BLD, rotation))
    return _project_and_rotate(x_ND, kernel_DE.astype(x_ND.dtype), tables).reshape(*x_BLD.shape[:2], -1)


@jax.custom_jvp
@jax.jit
def _project_and_rotate(x_ND: Array, kernel_DE: Array, tables: tuple[Array, Array]) -> Array:
    output = jax.ShapeDtypeStruct((len(x_ND), kernel_DE.shape[1]), jnp.bfloat16)
    return matmul_with_epilogue(_rotary_epilogue, "rotary_projection", x_ND, kernel_DE, tables, output)


_project_and_rotate.defjvps(
    lambda d_x, _, x, kernel, tables: d_x @ kernel, lambda d_kernel, _, x, kernel, tables: x @ d_kernel, None
)
