"""Each Hopper kernel against its reference implementation: on an H100 or H200, or else in the Pallas interpreter."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.commands.benchmarks import kernels as bench
from bertjax.models import kernels as ops
from bertjax.models.kernels.hopper import common

PALLAS = ops.Backend("pallas", is_gpu=True)
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", "") == "9.0"
# Rows are packed, some end in padding, and the last is all padding. Values are (case factory, expected kernel count).
CASES = {
    "attention": (partial(bench.make_attention_case, 3, 128, 64, 0.1), 2),
    "attention, odd length": (partial(bench.make_attention_case, 3, 301, 64, 0.1), 2),
    "attention at slots": (partial(bench.make_attention_case, 2, 200, 128, 0.1, slots=25), 2),
    "attention, window": (partial(bench.make_attention_case, 2, 384, 64, rotary=True, window=20), 2),
    "attention, rotary": (partial(bench.make_attention_case, 2, 256, 128, rotary=True, bias=False), 3),
    "feed-forward": (partial(bench.make_feed_forward_case, 4, 128, 128), 2),
    "feed-forward, wide tiles": (partial(bench.make_feed_forward_case, 2, 128, 192), 2),
    "feed-forward, gated": (partial(bench.make_feed_forward_case, 2, 128, 64, "gelu", gated=True), 2),
    "feed-forward, relu": (partial(bench.make_feed_forward_case, 2, 128, 64, "relu", bias=False), 2),
    "feed-forward, FP8": (lambda: bench.with_float8(bench.make_feed_forward_case(4, 128, 128)), 2),
    "feed-forward, FP8, wide tiles": (
        lambda: bench.with_float8(bench.make_feed_forward_case(2, 128, 384, bias=False)),
        2,
    ),
    "feed-forward, FP8, gated": (lambda: bench.with_float8(bench.make_feed_forward_case(2, 128, 128, gated=True)), 2),
    "attention, FP8": (lambda: bench.with_float8(bench.make_attention_case(3, 128, 64, 0.1)), 2),
    "post-norm": (partial(bench.make_norm_case, 4, 21, 256, 0.1), 2),
    "pre-norm": (partial(bench.make_norm_case, 4, 21, 384, kind="pre"), 2),
    "norm alone": (partial(bench.make_norm_case, 4, 3, 128, kind="alone"), 2),
    "loss": (partial(bench.make_loss_case, 3, 128, 64, vocabulary=301), 1),
}


@pytest.fixture
def device(monkeypatch):
    """Without a Hopper GPU, use the interpreter and emulate the three instructions that it lacks."""
    if ON_HOPPER:
        return contextlib.nullcontext()
    original_store, original_matmul, original_load = plgpu.copy_smem_to_gmem, common.matmul, common.load_registers

    def store_or_add(source, target, reduction_op=None):
        if reduction_op is None:
            return original_store(source, target)
        target[...] += source[...]

    def matmul_from_registers(a, b):
        if not isinstance(a, jax.Array):
            return original_matmul(a, b)
        values = b[...]
        plgpu.commit_smem()  # Unlike a tensor-core read, this read needs a fence.
        return jnp.dot(a, values, preferred_element_type=jnp.float32)

    def load_reshaped(ref, layout):
        if type(getattr(ref, "transforms", [None])[-1]).__name__ != "ReshapeTransform":
            return original_load(ref, layout)
        return dataclasses.replace(ref, transforms=ref.transforms[:-1])[...].reshape(ref.shape)

    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", store_or_add)
    monkeypatch.setattr(common, "matmul", matmul_from_registers)
    monkeypatch.setattr(common, "load_registers", load_reshaped)
    monkeypatch.setattr(common, "get_sm_count", lambda: 2)  # So that each block runs several iterations.
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))


@pytest.mark.parametrize("name", CASES)
def test_kernels_lower_for_cuda(name):
    make_case, expected_count = CASES[name]
    run = bench.make_forward_backward(make_case(), PALLAS)
    assert (
        run.func.trace(*run.args).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == expected_count
    )


# The interpreter takes up to 20 s for a case, so only one case of each kernel is not marked slow.
QUICK_CASES = {"attention", "attention, rotary", "feed-forward, relu", "post-norm", "loss"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if ON_HOPPER or name in QUICK_CASES else pytest.mark.slow) for name in CASES]
)
def test_kernels_match_reference_implementation(name, device, capfd):
    with device:
        result = bench.check_kernel(case := CASES[name][0](), PALLAS)
    assert result["error"] < case.tolerance
    assert result["repeats"]
    stdout = capfd.readouterr().out
    assert "RACE" not in stdout, stdout[:2000]


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_fused_gelu_and_derivative_error_is_below_bfloat16_precision(activation):
    from bertjax.models.kernels.hopper.feed_forward import _compute_activation_and_derivative

    x = jnp.linspace(-40, 40, 8001)
    expected = jax.jvp(partial(ops.apply_activation, activation=activation), (x,), (jnp.ones_like(x),))
    np.testing.assert_allclose(_compute_activation_and_derivative(x, activation), expected, atol=2e-4)


def test_loss_is_exact_up_to_100_nats_and_finite_beyond(device):
    hidden, embedding, targets = jnp.zeros((4, 64), jnp.bfloat16), jnp.zeros((4, 64)), jnp.arange(4)

    def compute_loss(bias):
        losses = ops.vocabulary_loss(hidden, embedding, bias, targets, backend=PALLAS)
        return losses[:3].sum(), losses  # The last row is padding, which must not affect the others.

    with device:
        gradient, losses = jax.jit(jax.grad(compute_loss, has_aux=True))(jnp.array([0.0, -30, -100, -500]))
    np.testing.assert_allclose(losses[:3], [0, 30, 100], atol=1e-3)
    assert 100 < losses[3] <= 500
    np.testing.assert_allclose(gradient, [2, -1, -1, 0], atol=0.02)


@pytest.mark.parametrize("make", [bench.make_feed_forward_case, bench.make_norm_case])
def test_unsupported_shapes_fall_back_to_reference_implementation(make):
    run = bench.make_forward_backward(make(1, 7, 64), PALLAS)
    assert "mosaic_gpu" not in run.func.trace(*run.args).lower(lowering_platforms=("cuda",)).as_text()
