"""FP8 matmuls, compared with NumPy in float64."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.data.rows import make_synthetic_batch
from bertjax.models import kernels
from bertjax.models.heads import BertForPretraining
from bertjax.models.kernels import float8
from bertjax.recipes.lookup import find_recipe
from bertjax.tasks.pretraining import compute_pretraining_losses

RANDOM = np.random.default_rng(0)
X, KERNEL, GRADIENT = (RANDOM.standard_normal(shape, np.float32) for shape in ((37, 64), (64, 48), (37, 48)))
KERNEL *= 0.02


@jax.jit
def run_forward_backward(x, kernel, gradient):
    y, backward = jax.vjp(float8.matmul, x, kernel)
    return y, *backward(gradient)


def round_to_dtype(x, dtype, scale=1):
    return (x * scale).astype(dtype).astype(np.float64) / scale


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(-60, 30))
def test_only_operands_are_quantized_at_any_gradient_scale(power):
    y, d_x, d_kernel = run_forward_backward(X, KERNEL, GRADIENT * 2.0**power)
    kernel = round_to_dtype(KERNEL, jnp.float8_e4m3fn, 32)
    np.testing.assert_allclose(y, round_to_dtype(X, jnp.float8_e4m3fn) @ kernel, atol=1e-5)
    np.testing.assert_allclose(d_x / 2.0**power, round_to_dtype(GRADIENT, jnp.float8_e5m2, 256) @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(d_kernel / 2.0**power, X.T @ GRADIENT, atol=1e-4)


def test_outliers_saturate_and_zero_gradient_stays_zero():
    y, d_x, _ = run_forward_backward(np.full_like(X, 1e4), np.full_like(KERNEL, -100), 0 * GRADIENT)
    np.testing.assert_array_equal(y, 64 * 448 * -14)
    np.testing.assert_array_equal(d_x, 0)


@pytest.mark.parametrize("recipe", ["bert_tiny", "bert_tiny_modern"])
def test_train_step_lowers_for_cuda_with_fp8_in_layers_but_not_heads(recipe):
    experiment = find_recipe(recipe).set({"model.dtype": "float8", "model.vocab_size": 100})
    batch, model = (
        make_synthetic_batch(experiment.task.get_first_stage_config(), 100, 2, 0),
        BertForPretraining(experiment.model.build()),
    )

    def compute_loss(params, key):
        outputs = model.apply(params, batch.inputs, train=True, rngs={"dropout": key})
        return sum(term.sum() for term in compute_pretraining_losses(outputs, batch).values())

    with mock.patch.object(kernels, "select_backend", return_value=kernels.Backend(is_gpu=True)):
        params = jax.eval_shape(model.init, jax.random.key(0), batch.inputs)
        stablehlo = (
            jax.jit(jax.grad(compute_loss))
            .trace(params, jax.random.key(0))
            .lower(lowering_platforms=("cuda",))
            .as_text()
        )
    operands = re.findall(
        r"dot_general .*\[1\] x \[1\].*\(tensor<\d+x\d+x(f8\w+)>, tensor<\d+x\d+xf8E4M3FN>\)", stablehlo
    )
    assert sorted(operands) == ["f8E4M3FN"] * 12 + ["f8E5M2"] * 12  # Two layers of six matrices.
