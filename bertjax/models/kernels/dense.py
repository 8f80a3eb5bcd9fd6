"""The matmul and bias of a dense layer."""

from typing import NamedTuple

import jax

from bertjax.core.types import Array
from bertjax.models.kernels import float8
from bertjax.models.kernels.backend import Backend
from bertjax.models.kernels.matmul import differentiable_matmul, matmul

SMALL_BATCH_ROWS = 48


class TransposedKernel(NamedTuple):
    """A kernel stored as [outputs, inputs], for CPU inference."""

    kernel_OI: Array


def dense(x: Array, kernel_IO: Array | TransposedKernel, bias_O: Array | None, *, backend: Backend) -> Array:
    # Flattened, because XLA fuses a bias or residual into a GPU matmul only if no reshape separates them.
    x_NI = x.reshape(-1, x.shape[-1])
    if not isinstance(kernel_IO, TransposedKernel):
        operands = x_NI, kernel_IO.astype(x.dtype)
        y_NO = (
            float8.matmul(*operands)
            if backend.float8
            else differentiable_matmul(*operands, use_bfloat16=backend.use_bfloat16_matmul)
        )
    elif backend.use_bfloat16_matmul:
        y_NO = matmul(x_NI, kernel_IO.kernel_OI, use_bfloat16=True, transposed=True)
    elif len(x_NI) > SMALL_BATCH_ROWS:
        y_NO = x_NI @ kernel_IO.kernel_OI.astype(x.dtype).T
    else:
        # CPU matmuls repack the right operand, so make it the small one. The barriers stop XLA from undoing the swap.
        barrier = jax.lax.optimization_barrier
        y_NO = barrier(kernel_IO.kernel_OI.astype(x.dtype) @ barrier(x_NI.T)).T
    if bias_O is not None:
        y_NO += bias_O.astype(x.dtype)
    return y_NO.reshape(*x.shape[:-1], -1)
