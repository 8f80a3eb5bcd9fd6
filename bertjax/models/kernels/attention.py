"""Self-attention over rows of packed sequences, from the layer's input to just before the output projection."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from bertjax.core.config import require
from bertjax.core.types import Array
from bertjax.models.kernels.backend import Backend
from bertjax.models.kernels.dense import dense
from bertjax.models.kernels.dropout import DropoutSpec, dropout
from bertjax.models.kernels.gather import gather_positions

KERNEL_HEAD_DIM = 64  # The only head size that the Hopper kernel supports.
QkvArrays = tuple[Array, Array, Array]  # For queries, keys and values.
RotaryTables = tuple[Array, Array]  # Cosines and sines, each [B, L, K].
Rescore = Callable[[Array], Array]  # Modifies the float32 scores [B, H, Q, L] before the softmax.


def self_attention(
    x_BLD: Array,
    kernels: QkvArrays,
    biases: QkvArrays | None,
    sequences_BL: Array,
    *,
    heads: int,
    dropout_spec: DropoutSpec | None,
    backend: Backend,
    slots_BQ: Array | None = None,
    rotate: RotaryTables | None = None,
    window: int | None = None,
    causal: bool = False,
    rescore: Rescore | None = None,
) -> Array:
    """The attention output [B, Q, D]. A query attends to the keys of its own sequence within `window` positions.

    The query positions are `slots_BQ`, or all positions if it is None. Padding is treated as one more sequence, so its
    output is finite. If `causal`, a query attends to no later key.
    """
    if causal or rescore:  # No fused attention kernel supports either.
        backend = replace(backend, kernels="plain")
    require(
        backend.kernels != "splash" or dropout_spec is None,
        "model.kernels=splash has no attention dropout. Add --set model.attention_dropout=0, or keep the dropout "
        "with --set model.kernels=auto.",
    )
    if backend.has_fused_kernels(x_BLD) and x_BLD.shape[-1] == kernels[0].shape[1] == heads * KERNEL_HEAD_DIM:
        from bertjax.models.kernels.hopper import attention, rotary

        key_ranges = _compute_key_ranges(sequences_BL, slots_BQ, window)
        attend = partial(
            attention.flash_attention, key_ranges=key_ranges, dropout_spec=dropout_spec, in_order=slots_BQ is None
        )
        if rotate is None:
            return attend(_project_qkv_fused(x_BLD, kernels, biases, backend, slots_BQ), biases=biases)
        if biases is None and slots_BQ is None and rotary.supports_shape(x_BLD):
            return attend([rotary.project_and_rotate(x_BLD, jnp.concatenate(kernels, axis=1), rotate)], rotation=rotate)
        projections = _project_qkv(x_BLD, kernels, biases, heads, backend, slots_BQ, rotate)
        return attend([projection.reshape(*projection.shape[:2], -1) for projection in projections])

    q_BQHK, k_BLHK, v_BLHK = _project_qkv(x_BLD, kernels, biases, heads, backend, slots_BQ, rotate)
    mask_B1QL = _make_attention_mask(sequences_BL, slots_BQ, window, causal)
    if backend.kernels == "splash" and slots_BQ is None:  # A few queries would underfill the kernel's tile.
        from bertjax.models.kernels import splash

        context_BQHK = splash.splash_attention(
            q_BQHK, k_BLHK, v_BLHK, sequences_BL, window=window, interpret=backend.interpret
        )
    elif backend.kernels == "cudnn" and dropout_spec is None and _is_cudnn_compatible(q_BQHK, k_BLHK):
        context_BQHK = jax.nn.dot_product_attention(q_BQHK, k_BLHK, v_BLHK, mask=mask_B1QL, implementation="cudnn")
    elif x_BLD.dtype == jnp.float32 and not (backend.is_gpu or rescore):
        context_BQHK = _attend_on_cpu(q_BQHK, k_BLHK, v_BLHK, mask_B1QL, dropout_spec)
    else:
        weights_BHQL = dropout(_compute_probabilities(q_BQHK, k_BLHK, mask_B1QL, rescore), dropout_spec).astype(
            x_BLD.dtype
        )
        context_BQHK = jnp.einsum("bhql,blhk->bqhk", weights_BHQL, v_BLHK)
    return context_BQHK.reshape(*context_BQHK.shape[:2], -1)


def compute_attention_weights(
    x_BLD: Array,
    kernels: QkvArrays,
    biases: QkvArrays | None,
    sequences_BL: Array,
    *,
    heads: int,
    slots_BQ: Array | None = None,
    rotate: RotaryTables | None = None,
    window: int | None = None,
    causal: bool = False,
    rescore: Rescore | None = None,
) -> Array:
    """The float32 attention probabilities [B, H, Q, L] that `self_attention` applies to the values."""
    q_BQHK, k_BLHK, _ = _project_qkv(x_BLD, kernels, biases, heads, Backend(), slots_BQ, rotate)
    return _compute_probabilities(q_BQHK, k_BLHK, _make_attention_mask(sequences_BL, slots_BQ, window, causal), rescore)


def _project_qkv(
    x_BLD: Array,
    kernels: QkvArrays,
    biases: QkvArrays | None,
    heads: int,
    backend: Backend,
    slots_BQ: Array | None,
    rotate: RotaryTables | None,
) -> QkvArrays:
    inputs = (_gather_queries(x_BLD, slots_BQ), x_BLD, x_BLD)
    q_BQHK, k_BLHK, v_BLHK = (
        dense(x, kernel, bias, backend=backend).reshape(*x.shape[:2], heads, -1)
        for x, kernel, bias in zip(inputs, kernels, biases or (None,) * 3, strict=True)
    )
    if rotate is not None:
        q_BQHK = _apply_rotary(q_BQHK, *(_gather_queries(table_BLK, slots_BQ) for table_BLK in rotate))
        k_BLHK = _apply_rotary(k_BLHK, *rotate)
    return q_BQHK, k_BLHK, v_BLHK


def _project_qkv_fused(
    x_BLD: Array, kernels: QkvArrays, biases: QkvArrays | None, backend: Backend, slots_BQ: Array | None
) -> list[Array]:
    """Project with as few matmuls as possible. The attention kernel computes the biases' gradients."""

    def project_slice(x: Array, qkv_slice: slice) -> Array:
        bias = None if biases is None else jax.lax.stop_gradient(jnp.concatenate(biases[qkv_slice]))
        return dense(x, jnp.concatenate(kernels[qkv_slice], axis=1), bias, backend=backend)

    if slots_BQ is None:
        return [project_slice(x_BLD, slice(3))]
    return [project_slice(gather_positions(x_BLD, slots_BQ), slice(1)), project_slice(x_BLD, slice(1, 3))]


def _gather_queries(x_BLD: Array, slots_BQ: Array | None) -> Array:
    return x_BLD if slots_BQ is None else gather_positions(x_BLD, slots_BQ)


def _apply_rotary(x_BLHK: Array, cos_BLK: Array, sin_BLK: Array) -> Array:
    first, second = jnp.split(x_BLHK, 2, axis=-1)
    rotated_BLHK = jnp.concatenate([-second, first], axis=-1)
    return (x_BLHK * cos_BLK[:, :, None] + rotated_BLHK * sin_BLK[:, :, None]).astype(x_BLHK.dtype)


@partial(jax.jit, static_argnums=2)
def _compute_key_ranges(sequences_BL: Array, slots_BQ: Array | None, window: int | None) -> tuple[Array, Array]:
    """The half-open range of key positions that each query attends to."""
    length = sequences_BL.shape[1]
    keys_L = jnp.arange(length)
    is_boundary_BL = sequences_BL != jnp.roll(sequences_BL, 1, axis=1)
    first_BL = jax.lax.cummax(jnp.where(is_boundary_BL, keys_L, 0), axis=1)
    stop_BL = jax.lax.cummin(jnp.where(jnp.roll(is_boundary_BL, -1, axis=1), keys_L + 1, length), axis=1, reverse=True)
    if window is not None:
        first_BL, stop_BL = jnp.maximum(first_BL, keys_L - window), jnp.minimum(stop_BL, keys_L + window + 1)
    if slots_BQ is None:
        return first_BL, stop_BL
    return jnp.take_along_axis(first_BL, slots_BQ, axis=1), jnp.take_along_axis(stop_BL, slots_BQ, axis=1)


def _make_attention_mask(
    sequences_BL: Array, slots_BQ: Array | None, window: int | None, causal: bool = False
) -> Array:
    keys_L = jnp.arange(sequences_BL.shape[1])
    queries_BQ = keys_L[None] if slots_BQ is None else slots_BQ
    mask_BQL = _gather_queries(sequences_BL[..., None], slots_BQ) == sequences_BL[:, None]
    if window is not None:
        mask_BQL &= jnp.abs(queries_BQ[..., None] - keys_L) <= window
    if causal:
        mask_BQL &= keys_L <= queries_BQ[..., None]
    return mask_BQL[:, None]


def _compute_probabilities(q_BQHK: Array, k_BLHK: Array, mask_B1QL: Array, rescore: Rescore | None) -> Array:
    scores_BHQL = jnp.einsum("bqhk,blhk->bhql", q_BQHK, k_BLHK, preferred_element_type=jnp.float32)
    scores_BHQL *= q_BQHK.shape[-1] ** -0.5
    # Each query attends to itself, so no row is all -inf.
    return jax.nn.softmax(jnp.where(mask_B1QL, rescore(scores_BHQL) if rescore else scores_BHQL, -jnp.inf))


def _attend_on_cpu(
    q_BQHK: Array, k_BLHK: Array, v_BLHK: Array, mask_B1QL: Array, dropout_spec: DropoutSpec | None
) -> Array:
    """An additive mask and a final division let XLA's CPU library fuse attention into one call."""
    q_BHQK = (q_BQHK * q_BQHK.shape[-1] ** -0.5).swapaxes(1, 2)
    scores_BHQL = q_BHQK @ k_BLHK.transpose(0, 2, 3, 1) + jnp.where(mask_B1QL, 0.0, -1e30)
    exp_BHQL = jnp.exp(scores_BHQL - jax.lax.stop_gradient(scores_BHQL.max(-1, keepdims=True)))
    return (dropout(exp_BHQL, dropout_spec) @ v_BLHK.swapaxes(1, 2) / exp_BHQL.sum(-1, keepdims=True)).swapaxes(1, 2)


def _is_cudnn_compatible(q_BQHK: Array, k_BLHK: Array) -> bool:
    _, query_count, _, head_dim = q_BQHK.shape
    return query_count % 2 == 0 and k_BLHK.shape[1] % 2 == 0 and head_dim % 8 == 0 and head_dim <= 128
