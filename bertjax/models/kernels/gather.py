"""Gathers with deterministic gradients. GPU scatter-add is nondeterministic, so the backward passes use matmuls."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bertjax.core.types import Array
from bertjax.models.kernels.backend import Backend

MAX_ONE_HOT_ROWS = 1024  # Up to this many embedding rows, a one-hot matmul is faster than sorting.
BLOCK_SIZE = 128


def gather_embeddings(embedding_VD: Array, ids: Array, dtype: DTypeLike, *, backend: Backend) -> Array:
    if backend.is_gpu:
        return _gather_embeddings(embedding_VD, ids, len(embedding_VD), dtype)
    return embedding_VD[ids].astype(dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _gather_embeddings(embedding_VD: Array, ids: Array, size: int, dtype: DTypeLike) -> Array:
    return embedding_VD[ids].astype(dtype)


def _gather_embeddings_backward(size: int, dtype: DTypeLike, ids: Array, gradient: Array) -> tuple[Array, None]:
    ids_N, rows_ND = ids.reshape(-1), gradient.reshape(ids.size, -1)
    if size <= MAX_ONE_HOT_ROWS:
        return _sum_rows_by_id(jnp.arange(size), ids_N, rows_ND), None
    return _sum_rows_by_sorted_id(size, ids_N, rows_ND), None


_gather_embeddings.defvjp(
    lambda table_VD, ids, size, dtype: (_gather_embeddings(table_VD, ids, size, dtype), ids),
    _gather_embeddings_backward,
)


def _sum_rows_by_id(segment_ids_W: Array, ids_N: Array, rows_ND: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """For each of `segment_ids_W`, the sum of the rows that have that id."""
    matches_WN = (segment_ids_W[:, None] == ids_N).astype(rows_ND.dtype)
    precision = "highest" if rows_ND.dtype == jnp.float32 else None
    return jnp.matmul(matches_WN, rows_ND, precision=precision, preferred_element_type=dtype)


def _sum_rows_by_sorted_id(size: int, ids_N: Array, rows_ND: Array) -> Array:
    """`_sum_rows_by_id` for every id below `size`. Sorted ids form runs, summed within and then across blocks."""
    ids_N = jnp.pad(ids_N, (0, -len(ids_N) % BLOCK_SIZE), constant_values=size)
    ids_N, order_N = jax.lax.sort_key_val(ids_N, jnp.arange(len(ids_N)))
    ids_GT = ids_N.reshape(-1, BLOCK_SIZE)
    runs_GTD = jax.vmap(_sum_rows_by_id)(ids_GT, ids_GT, rows_ND.at[order_N.reshape(-1, BLOCK_SIZE)].get(mode="clip"))
    # A block's first run may continue the previous block's last run.
    previous_G = jnp.pad(ids_GT[:-1, -1], (1, 0), constant_values=-1)
    continued_G = jnp.where(ids_GT[:, 0] == previous_G, previous_G, -1)
    tails_GD = _sum_rows_by_id(ids_GT[:, -1], continued_G, runs_GTD[:, 0])
    ids_V = jnp.arange(size)
    first_V = jnp.minimum(jnp.searchsorted(ids_N, ids_V, method="scan_unrolled"), len(ids_N) - 1)
    block_V = first_V // BLOCK_SIZE
    head_VD = jnp.where((ids_N[first_V] == ids_V)[:, None], runs_GTD[block_V, first_V % BLOCK_SIZE], 0)
    return head_VD + jnp.where((ids_GT[block_V, -1] == ids_V)[:, None], tails_GD[block_V], 0)


def gather_positions(x_BLD: Array, positions_BQ: Array) -> Array:
    """The vectors of each row at `positions_BQ`."""
    return _gather_positions(x_BLD, positions_BQ, x_BLD.shape[1])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _gather_positions(x_BLD: Array, positions_BQ: Array, length: int) -> Array:
    return jnp.take_along_axis(x_BLD, positions_BQ[..., None], axis=1, mode="clip")


def _gather_positions_backward(length: int, positions_BQ: Array, gradient_BQD: Array) -> tuple[Array, None]:
    scatter_add = partial(_sum_rows_by_id, jnp.arange(length), dtype=gradient_BQD.dtype)
    return jax.vmap(scatter_add)(positions_BQ, gradient_BQD), None


_gather_positions.defvjp(
    lambda x, slots, length: (_gather_positions(x, slots, length), slots), _gather_positions_backward
)
