"""Cross-entropy over the vocabulary, whose logits are the largest array of a step."""

from functools import partial

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.kernels.backend import Backend
from bertjax.models.kernels.dense import dense
from bertjax.models.kernels.matmul import matmul

VOCAB_ALIGNMENT = 128  # GPU matmuls are several times slower on unaligned rows.
PADDING_LOGIT = -1e30  # The logit of the ids that pad the vocabulary.


def vocabulary_loss(
    hidden_ND: Array, embedding_VD: Array, bias_V: Array, targets_N: Array, *, backend: Backend
) -> Array:
    """The float32 loss of each row. The logits `hidden_ND @ embedding_VD.T + bias_V` use the activation dtype."""
    if hidden_ND.dtype == jnp.float32 and not backend.is_gpu:
        return _compute_loss_on_cpu(hidden_ND, embedding_VD, bias_V, targets_N, backend.use_bfloat16_matmul)
    padding = -len(embedding_VD) % VOCAB_ALIGNMENT if backend.is_gpu else 0
    embedding_VD = jnp.pad(embedding_VD.astype(hidden_ND.dtype), ((0, padding), (0, 0)))
    bias_V = jnp.pad(bias_V, (0, padding), constant_values=PADDING_LOGIT)
    if backend.has_fused_kernels(hidden_ND):
        from bertjax.models.kernels.hopper import loss as fused

        if fused.supports_shape(hidden_ND, embedding_VD):
            return fused.vocabulary_loss(hidden_ND, embedding_VD, bias_V, targets_N)
    return _cross_entropy(dense(hidden_ND, embedding_VD.T, bias_V, backend=backend.for_heads), targets_N)


@jax.custom_vjp
def _cross_entropy(logits_NV: Array, targets_N: Array) -> Array:
    return _cross_entropy_forward(logits_NV, targets_N)[0]


def _cross_entropy_forward(logits_NV: Array, targets_N: Array) -> tuple[Array, tuple[Array, ...]]:
    logsumexp_N = jax.nn.logsumexp(logits_NV.astype(jnp.float32), axis=-1)
    target_logit_N = jnp.take_along_axis(logits_NV, targets_N[..., None], axis=-1)[..., 0]
    return logsumexp_N - target_logit_N, (logits_NV, logsumexp_N, targets_N)


def _cross_entropy_backward(residuals: tuple[Array, ...], gradient_N: Array) -> tuple[Array, None]:
    logits_NV, logsumexp_N, targets_N = residuals
    error_NV = jnp.exp(logits_NV - logsumexp_N[..., None]) - jax.nn.one_hot(targets_N, logits_NV.shape[-1])
    return (error_NV * gradient_N[..., None]).astype(logits_NV.dtype), None


_cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)


def _compute_loss_on_cpu(
    hidden_ND: Array, embedding_VD: Array, bias_V: Array, targets_N: Array, use_bfloat16: bool
) -> Array:
    """Folds the bias into the matmul as a weight with input 1, which saves two passes over the logits."""

    def round_operand(x: Array) -> Array:
        return jax.lax.reduce_precision(x, 8, 7) if use_bfloat16 else x

    bias_high_V = jax.lax.stop_gradient(round_operand(bias_V))
    # Split into high and low parts: rounding a bias of -10 to bfloat16 has an error of up to 0.03.
    biases = [bias_high_V, bias_V - bias_high_V] if use_bfloat16 else [bias_V]
    inputs_ND = jnp.pad(hidden_ND, ((0, 0), (0, len(biases))), constant_values=1)
    weights_VD = jnp.column_stack([embedding_VD, *biases])
    target_logit_N = (round_operand(inputs_ND) * round_operand(weights_VD[targets_N])).sum(-1)
    return _matmul_logsumexp(inputs_ND, weights_VD, use_bfloat16) - target_logit_N


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul_logsumexp(inputs_ND: Array, weights_VD: Array, use_bfloat16: bool) -> Array:
    """logsumexp(inputs @ weights.T). The backward pass normalizes the small matmul operands, not the logits."""
    return _matmul_logsumexp_forward(inputs_ND, weights_VD, use_bfloat16)[0]


def _matmul_logsumexp_forward(
    inputs_ND: Array, weights_VD: Array, use_bfloat16: bool
) -> tuple[Array, tuple[Array, ...]]:
    logits_NV = matmul(inputs_ND, weights_VD, use_bfloat16=use_bfloat16, transposed=True)
    max_N = logits_NV.max(-1)
    exp_NV = jnp.exp(logits_NV - max_N[:, None])
    sum_N = exp_NV.sum(-1)
    return max_N + jnp.log(sum_N), (inputs_ND, weights_VD, exp_NV, sum_N)


def _matmul_logsumexp_backward(
    use_bfloat16: bool, residuals: tuple[Array, ...], gradient_N: Array
) -> tuple[Array, Array]:
    inputs_ND, weights_VD, exp_NV, sum_N = residuals
    scale_N1 = (gradient_N / sum_N)[:, None]
    dot = partial(matmul, use_bfloat16=use_bfloat16)
    return dot(exp_NV, weights_VD) * scale_N1, dot((inputs_ND * scale_N1).T, exp_NV).T


_matmul_logsumexp.defvjp(_matmul_logsumexp_forward, _matmul_logsumexp_backward)
