"""The two matmuls of a feed-forward block, and the activation between them."""

import math
from typing import Literal

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.kernels.backend import Backend
from bertjax.models.kernels.dense import dense

Activation = Literal["gelu", "gelu_tanh", "relu"]


def apply_activation(x: Array, activation: Activation) -> Array:
    x_float32 = x.astype(jnp.float32)
    if activation == "gelu":  # jax.nn.gelu goes through erfc, which costs several times as much.
        return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 / math.sqrt(2)))).astype(x.dtype)
    return {"gelu_tanh": jax.nn.gelu, "relu": jax.nn.relu}[activation](x_float32).astype(x.dtype)


def feed_forward(
    x: Array,
    up_kernel_DF: Array,
    up_bias_F: Array | None,
    down_kernel_FD: Array,
    *,
    activation: Activation,
    gated: bool,
    backend: Backend,
) -> Array:
    """Omits the output bias, which `add_norm` adds. If `gated`, `up_kernel_DF` has twice as many columns."""
    if backend.has_fused_kernels(x):
        from bertjax.models.kernels.hopper import feed_forward as fused

        if fused.supports_shape(x, down_kernel_FD, backend.float8):
            options = fused.FeedForwardOptions(activation, gated, backend.float8)
            return fused.feed_forward(x, up_kernel_DF, up_bias_F, down_kernel_FD, options)

    def apply_nonlinearity(up: Array) -> Array:
        if not gated:
            return apply_activation(up, activation)
        gate, value = jnp.split(up, 2, axis=-1)
        return apply_activation(gate, activation) * value

    hidden = apply_nonlinearity(dense(x, up_kernel_DF, up_bias_F, backend=backend))
    return dense(hidden, down_kernel_FD, None, backend=backend)
