"""Pooling over the positions where `valid_BL` is true. A row with no valid position gives zeros."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array

MASKED_VALUE = -1e30  # Finite, so that an empty row has a gradient of 0.


def max_pool(x_BLD: Array, valid_BL: Array) -> Array:
    max_BD = jnp.where(valid_BL[..., None], x_BLD, MASKED_VALUE).max(axis=1)
    return jnp.where(valid_BL.any(axis=1, keepdims=True), max_BD, 0)


def mean_pool(x_BLD: Array, valid_BL: Array) -> Array:
    return jnp.where(valid_BL[..., None], x_BLD, 0).sum(axis=1) / jnp.maximum(valid_BL.sum(axis=1, keepdims=True), 1)


def last_pool(x_BLD: Array, valid_BL: Array) -> Array:
    last_B1 = jnp.where(valid_BL, jnp.arange(valid_BL.shape[1]), 0).max(axis=1, keepdims=True)
    return mean_pool(x_BLD, valid_BL & (jnp.arange(valid_BL.shape[1]) == last_B1))


def masked_softmax(scores: Array, mask: Array) -> Array:
    """Softmax over the last axis. A fully masked row gives zeros."""
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, MASKED_VALUE)), 0)


class AttentionPool(nn.Module):
    """Additive attention (Bahdanau et al. 2015) with one learned query."""

    @nn.compact
    def __call__(self, x_BLD: Array, valid_BL: Array) -> Array:
        keys_BLD = jnp.tanh(nn.Dense(x_BLD.shape[-1], name="keys")(x_BLD))
        scores_BL = nn.Dense(1, use_bias=False, name="query")(keys_BLD)[..., 0]
        return jnp.einsum("bl,bld->bd", masked_softmax(scores_BL, valid_BL), x_BLD)
