"""Layer normalization, alone or fused with the preceding bias, dropout and residual connection."""

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.kernels.backend import Backend
from bertjax.models.kernels.dropout import DropoutSpec, dropout


def layer_norm(x: Array, scale_D: Array, offset_D: Array | None, *, epsilon: float, backend: Backend) -> Array:
    if fused := _try_fused_add_norm(x, None, None, scale_D, offset_D, None, epsilon, backend):
        return fused[1]
    x_float32 = x.astype(jnp.float32)
    centered = x_float32 - x_float32.mean(-1, keepdims=True)
    normalized = centered * jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + epsilon) * scale_D
    return (normalized if offset_D is None else normalized + offset_D).astype(x.dtype)


def add_norm(
    residual: Array,
    y: Array,
    bias_D: Array | None,
    scale_D: Array,
    offset_D: Array | None,
    *,
    epsilon: float,
    dropout_spec: DropoutSpec | None,
    backend: Backend,
) -> tuple[Array, Array]:
    """Returns `residual + dropout(y + bias_D)` and its layer norm."""
    if fused := _try_fused_add_norm(residual, y, bias_D, scale_D, offset_D, dropout_spec, epsilon, backend):
        return fused
    branch = y.astype(jnp.float32) if bias_D is None else y + bias_D
    total = (residual + dropout(branch, dropout_spec)).astype(residual.dtype)
    return total, layer_norm(total, scale_D, offset_D, epsilon=epsilon, backend=backend)


def _try_fused_add_norm(
    x: Array,
    y: Array | None,
    bias_D: Array,
    scale_D: Array,
    offset_D: Array,
    dropout_spec: DropoutSpec | None,
    epsilon: float,
    backend: Backend,
) -> tuple[Array, Array] | None:
    """`add_norm` with a fused kernel, or None if no kernel supports these arrays."""
    if not backend.has_fused_kernels(x):
        return None
    from bertjax.models.kernels.hopper import norm

    if not norm.supports_shape(x):
        return None
    x_ND, y_ND = jax.tree.map(lambda rows: rows.reshape(-1, len(scale_D)), (x, y))
    total_ND, normalized_ND = norm.add_norm(x_ND, y_ND, bias_D, scale_D, offset_D, dropout_spec, epsilon)
    return total_ND.reshape(x.shape), normalized_ND.reshape(x.shape)
