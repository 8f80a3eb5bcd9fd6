"""Selects the implementation of each operation from the target device's capabilities."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from bertjax.core.config import require
from bertjax.core.types import Array
from bertjax.models.kernels.device import get_target_device
from bertjax.models.kernels.matmul import uses_bfloat16_matmul

KernelSet = Literal["plain", "cudnn", "pallas", "splash"]


@dataclass(frozen=True)
class Backend:
    """The default is the reference JAX implementation, which runs on any device."""

    kernels: KernelSet = "plain"
    is_gpu: bool = False  # GPU scatter-add is nondeterministic, so gradients avoid it.
    use_bfloat16_matmul: bool = False  # Cast float32 matmul inputs to bfloat16. See `matmul.py`.
    float8: bool = False  # See `float8.py`.
    interpret: bool = False  # Run the splash kernel in interpret mode, on any device.

    def with_matmul_precision(self, dtype: str, hidden_size: int) -> "Backend":
        """This backend with the matmul precision that `model.dtype` selects at `hidden_size`."""
        return replace(self, use_bfloat16_matmul=uses_bfloat16_matmul(dtype, hidden_size), float8=dtype == "float8")

    @property
    def for_heads(self) -> "Backend":
        """This backend without FP8, which is too imprecise for logits."""
        return replace(self, float8=False)

    def has_fused_kernels(self, x: Array) -> bool:
        return self.kernels == "pallas" and x.dtype == jnp.bfloat16

    def describe_kernels(self) -> str:
        if self.use_bfloat16_matmul:
            return "plain JAX and bfloat16 products"
        return {
            "plain": "plain JAX",
            "cudnn": "cuDNN attention where it has no dropout, otherwise plain JAX",
            "pallas": "Pallas kernels for Hopper",
            "splash": "splash attention, otherwise plain JAX",
        }[self.kernels] + " and FP8 products" * self.float8


def select_backend(kernels: KernelSet | Literal["auto"], dtype: DTypeLike) -> Backend:
    """The backend named by `kernels`, or the fastest for "auto". Raises if the target device does not support it."""
    device = get_target_device()
    fastest_first: tuple[KernelSet, ...] = ("pallas", "cudnn", "plain")  # Not splash: it is untested on TPU hardware.
    if kernels == "auto":
        kernels = next(name for name in fastest_first if not _get_unsupported_reason(name, device, dtype))
    reason = _get_unsupported_reason(kernels, device, dtype)
    require(not reason, f"model.kernels={kernels} {reason}. Try --set model.kernels=auto.")
    return Backend(kernels, is_gpu=device.platform == "gpu")


def _get_unsupported_reason(kernels: KernelSet, device: Any, dtype: DTypeLike) -> str | None:
    """Why `device` cannot run `kernels` with `dtype`, or None if it can."""
    if kernels == "plain":
        return None
    if kernels == "splash":
        is_supported_tpu = device.platform == "tpu" and device.device_kind not in ("TPU v2", "TPU v3")
        return None if is_supported_tpu else f"needs a TPU from v4 on, and this device is {device.device_kind}"
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    major_version = int(device.compute_capability.split(".")[0]) if is_nvidia else 0
    if kernels == "cudnn" and major_version < 8:
        return f"needs an NVIDIA GPU from Ampere on, and this device is {device.device_kind}"
    if kernels == "pallas" and major_version != 9:
        return f"needs a Hopper GPU (H100 or H200), and this device is {device.device_kind}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"needs bfloat16 activations, not {jnp.dtype(dtype).name}"
    return None


def get_compiler_options(platform: str) -> dict[str, Any]:
    """Compiler options for `jax.jit` of the training step."""
    if platform not in ("gpu", "cuda"):
        return {}
    return {"xla_gpu_enable_triton_gemm": False}  # cuBLAS is faster at these shapes.
