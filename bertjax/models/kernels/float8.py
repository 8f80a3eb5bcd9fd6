"""FP8 matmuls for a dense layer's forward pass and input gradient.

The weight gradient stays in the activation dtype: Hopper's FP8 matmuls need both operands contiguous along the
contracted axis, and transposing them costs what FP8 saves. Every scale is a power of two and none persists between
steps, so the checkpoint format is unchanged.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bertjax.core.types import Array

FORWARD_DTYPE, GRADIENT_DTYPE = jnp.float8_e4m3fn, jnp.float8_e5m2
# Weights near 0.02 keep full precision, and only those above 14 saturate. Activations are unscaled.
WEIGHT_SCALE = 32.0
_MAX_GRADIENT_EXPONENT = 10  # A scaled gradient is below 2**10, so it can grow 56x within a block before it saturates.


def quantize_fp8(x: Array, dtype: DTypeLike) -> Array:
    """Cast `x` to `dtype`, saturating at its largest finite value."""
    max_value = float(jnp.finfo(dtype).max)
    return jnp.minimum(jnp.maximum(x, -max_value), max_value).astype(dtype)


def quantize_weights(kernel: Array) -> Array:
    return quantize_fp8(kernel * WEIGHT_SCALE, FORWARD_DTYPE)


def quantize_gradient(gradient: Array) -> tuple[Array, Array]:
    """The scaled gradient in FP8, and the factor that dequantizes it."""
    exponent = jnp.maximum(jnp.frexp(jnp.abs(gradient).max().astype(jnp.float32))[1] - _MAX_GRADIENT_EXPONENT, -100)
    scale = jnp.ldexp(jnp.float32(1), exponent).astype(gradient.dtype)
    return quantize_fp8(gradient / scale, GRADIENT_DTYPE), scale


def matmul_quantized(quantized_NI: Array, kernel_OI: Array, dtype: DTypeLike) -> Array:
    """`quantized_NI @ kernel_OI.T`, where `quantized_NI` is already FP8."""
    dimension_numbers = (((1,), (1,)), ((), ()))
    return (
        jax.lax.dot_general(quantized_NI, quantize_weights(kernel_OI), dimension_numbers, preferred_element_type=dtype)
        / WEIGHT_SCALE
    )


def _matmul_forward(x_NI: Array, kernel_IO: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul_quantized(quantize_fp8(x_NI, FORWARD_DTYPE), kernel_IO.T, x_NI.dtype), (x_NI, kernel_IO)


def _matmul_backward(operands: tuple[Array, Array], gradient_NO: Array) -> tuple[Array, Array]:
    (x_NI, kernel_IO), (quantized_NO, scale) = operands, quantize_gradient(gradient_NO)
    return matmul_quantized(quantized_NO, kernel_IO, x_NI.dtype) * scale, x_NI.T @ gradient_NO


matmul = jax.custom_vjp(lambda x_NI, kernel_IO: _matmul_forward(x_NI, kernel_IO)[0])
matmul.defvjp(_matmul_forward, _matmul_backward)
