"""Matmuls of float32 arrays, optionally with bfloat16 inputs and float32 accumulation.

That is twice as fast on a CPU with bfloat16 instructions, where bfloat16 activations are slower than float32.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.kernels.device import get_target_device

MIN_BFLOAT16_HIDDEN_SIZE = 128  # The speedup shrinks with the hidden size, and this is the smallest benchmarked.


def uses_bfloat16_matmul(dtype: str, hidden_size: int) -> bool:
    """Whether `model.dtype` selects bfloat16 matmul inputs at `hidden_size` on the target device."""
    is_cpu = get_target_device().platform == "cpu"
    return dtype == "mixed" or (
        dtype == "auto" and hidden_size >= MIN_BFLOAT16_HIDDEN_SIZE and is_cpu and cpu_has_bfloat16()
    )


@functools.cache
def cpu_has_bfloat16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def differentiable_matmul(x_NI: Array, kernel_IO: Array, *, use_bfloat16: bool) -> Array:
    """`x_NI @ kernel_IO`. With `use_bfloat16`, the backward pass also uses bfloat16 inputs."""
    return _bfloat16_matmul(x_NI, kernel_IO) if use_bfloat16 else x_NI @ kernel_IO


def matmul(left: Array, right: Array, *, use_bfloat16: bool, transposed: bool = False) -> Array:
    """`left @ right`, or `left @ right.T` if `transposed`, for inference and custom VJPs."""
    if not use_bfloat16:
        return left @ (right.T if transposed else right)
    operands = (_pin_layout(operand.astype(jnp.bfloat16)) for operand in (left, right))
    subscripts = "ni,oi->no" if transposed else "ni,io->no"
    return _pin_layout(jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32))


def _pin_layout(x: Array) -> Array:
    """Stop XLA from fusing an adjacent transpose into the matmul, which then runs at half speed or fails."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


@jax.custom_vjp
def _bfloat16_matmul(x_NI: Array, kernel_IO: Array) -> Array:
    return matmul(x_NI, kernel_IO, use_bfloat16=True)


def _bfloat16_matmul_forward(x_NI: Array, kernel_IO: Array) -> tuple[Array, tuple[Array, Array]]:
    operands = x_NI.astype(jnp.bfloat16), kernel_IO.astype(jnp.bfloat16)
    return matmul(*operands, use_bfloat16=True), operands


def _bfloat16_matmul_backward(operands: tuple[Array, Array], gradient_NO: Array) -> tuple[Array, Array]:
    x_NI, kernel_IO = operands
    return matmul(gradient_NO, kernel_IO, use_bfloat16=True, transposed=True), matmul(
        x_NI.T, gradient_NO, use_bfloat16=True
    )


_bfloat16_matmul.defvjp(_bfloat16_matmul_forward, _bfloat16_matmul_backward)
