"""Dropout whose mask is a function of the seed and the index, so a kernel can recompute it instead of storing it.

Each row and column has a hashed odd key, and an element's random value is their product modulo 2**32. An odd factor
permutes the keys, so values are independent along any row or column, and each costs one multiplication.
"""

import math

import jax.numpy as jnp
from flax import struct

from bertjax.core.types import Array


@struct.dataclass
class DropoutSpec:
    rate: float = struct.field(pytree_node=False)
    seed: Array  # A uint32 scalar, different at each site and step.

    @property
    def keep_scale(self) -> float:
        """The scale factor of the values that are not dropped."""
        return 1 / (1 - self.rate)


def compute_row_keys(seed: Array, rows: Array) -> Array:
    return _compute_keys(seed, 2 * rows)


def compute_column_keys(seed: Array, columns: Array) -> Array:
    return _compute_keys(seed, 2 * columns + 1)


def compute_keep_mask(row_key: Array, column_key: Array, dropout_rate: float) -> Array:
    return row_key * column_key >= jnp.uint32(dropout_rate * 2**32)


def dropout(x: Array, dropout_spec: DropoutSpec | None) -> Array:
    """Columns are the last axis, and rows all the others."""
    if dropout_spec is None or dropout_spec.rate == 0:
        return x
    row_keys = compute_row_keys(dropout_spec.seed, jnp.arange(math.prod(x.shape[:-1]))).reshape(*x.shape[:-1], 1)
    keep_mask = compute_keep_mask(
        row_keys, compute_column_keys(dropout_spec.seed, jnp.arange(x.shape[-1])), dropout_spec.rate
    )
    # In float32, because bfloat16 would round `keep_scale` itself.
    return jnp.where(keep_mask, x.astype(jnp.float32) * dropout_spec.keep_scale, 0).astype(x.dtype)


def _compute_keys(seed: Array, index: Array) -> Array:
    # The seed is mixed in twice, so that no two seeds give permutations of the same keys.
    return _hash_uint32(_hash_uint32(index.astype(jnp.uint32) + seed) ^ seed) | 1


def _hash_uint32(x: Array) -> Array:
    """A bijection of uint32 in which each input bit flips half the output bits; MurmurHash3's constants."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
