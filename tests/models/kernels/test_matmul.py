from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bertjax.models import kernels
from bertjax.models.kernels import matmul

SIZES = st.sampled_from([1, 2, 3, 17, 128, 300])


def sample_normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def round_to_bfloat16(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(SIZES, SIZES, SIZES)
@example(1, 300, 300)
@example(300, 1, 300)
@example(300, 300, 1)
@example(300, 128, 300)
def test_only_operands_are_rounded_for_any_shape_and_transposition(rows, inputs, outputs):
    x_IN, kernel_OI, gradient_ON = sample_normal((inputs, rows), (outputs, inputs), (outputs, rows))

    @jax.jit
    def run_forward_backward(x_IN, kernel_OI, gradient_ON):
        y_ON, backward = jax.vjp(
            lambda x, kernel: kernels.differentiable_matmul(x.T, kernel.T, use_bfloat16=True).T, x_IN, kernel_OI
        )
        return y_ON, *backward(gradient_ON)

    x, kernel, gradient = map(round_to_bfloat16, (x_IN, kernel_OI, gradient_ON))
    expected = kernel @ x, kernel.T @ gradient, gradient @ x.T
    for actual, reference in zip(run_forward_backward(x_IN, kernel_OI, gradient_ON), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-4)


def test_bfloat16_loss_preserves_precision_of_large_bias():
    hidden_ND, embedding_VD, bias_V = sample_normal((40, 128), (500, 128), 500)
    arrays, targets_N = (hidden_ND, 0.02 * embedding_VD, bias_V - 10), np.arange(40) * 7

    def compute_loss(backend, *arrays):
        loss_N = kernels.vocabulary_loss(*arrays, targets_N, backend=backend)
        return loss_N.sum(), loss_N

    (actual, actual_N), (expected, expected_N) = (
        jax.jit(
            jax.grad(partial(compute_loss, kernels.Backend(use_bfloat16_matmul=use_bfloat16)), (0, 1, 2), has_aux=True)
        )(*arrays)
        for use_bfloat16 in (True, False)
    )
    assert 0 < np.abs(actual_N - expected_N).max() < 3e-3
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_gradient - expected_gradient) < 5e-3 * np.linalg.norm(expected_gradient)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_auto_uses_bfloat16_matmul_only_where_faster(monkeypatch, has_instructions):
    monkeypatch.setattr(matmul, "cpu_has_bfloat16", lambda: has_instructions)
    cases = [("auto", 768), ("auto", 64), ("float32", 768), ("bfloat16", 768), ("mixed", 64)]
    assert [kernels.uses_bfloat16_matmul(*case) for case in cases] == [has_instructions, False, False, False, True]
