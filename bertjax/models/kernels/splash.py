"""TPU attention with JAX's splash kernel, which never materializes the scores."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from bertjax.core.types import Array

LANE_COUNT = 128  # The kernel requires the key count to be a multiple of this.
MAX_BLOCK_SIZE = 512


def splash_attention(
    q_BLHK: Array, k_BLHK: Array, v_BLHK: Array, sequences_BL: Array, *, window: int | None, interpret: bool
) -> Array:
    _, length, heads, head_dim = q_BLHK.shape
    padding = -length % LANE_COUNT
    shape, block_size = (length + padding,) * 2, math.gcd(length + padding, MAX_BLOCK_SIZE)
    mask = splash.FullMask(shape) if window is None else splash.LocalMask(shape, (window, window), offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block_size,
            block_kv=block_size,
            block_q_dkv=block_size,
            block_kv_dkv=block_size,
            block_q_dq=block_size,
            block_kv_dq=block_size,
        ),
        interpret=interpret,
    )
    # Padding is a separate sequence, so no token attends to it and none of its rows is fully masked.
    ids_BL = jnp.pad(sequences_BL.astype(jnp.int32), ((0, 0), (0, padding)), constant_values=-1)
    q_BHLK, k_BHLK, v_BHLK = (
        jnp.pad(x_BLHK, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2)
        for x_BLHK in (q_BLHK * head_dim**-0.5, k_BLHK, v_BLHK)  # The kernel does not scale.
    )
    context_BHLK = jax.vmap(kernel)(q_BHLK, k_BHLK, v_BHLK, splash.SegmentIds(ids_BL, ids_BL))
    return context_BHLK.swapaxes(1, 2)[:, :length]
