"""The command that verifies and benchmarks the kernels."""

import jax.numpy as jnp
import pytest

from bertjax.commands.benchmarks import kernels as bench
from bertjax.commands.benchmarks.step import StepBenchmark
from bertjax.core.errors import ConfigError
from bertjax.models.kernels import Backend
from bertjax.recipes.lookup import find_recipe


@pytest.mark.slow
def test_every_operation_passes_on_this_device():
    report = bench.benchmark_kernels(rows=2, length=16, width=64)
    assert report["passed"]
    assert all(0 < result["ms"] < 1e4 and result["error"] > 0 for result in report["kernels"].values())


@pytest.mark.parametrize("fault", [1.05, jnp.nan])
def test_incorrect_gradient_exceeds_tolerance(fault):
    def run_operation(backend, x, scale):
        return x * (scale + (scale - scale.astype(int)) * (fault - 1) * backend.is_gpu)

    case = bench.KernelCase(run_operation, jnp.arange(4.0), jnp.float32(2))
    assert not bench.check_kernel(case, Backend(is_gpu=True))["error"] < bench.TOLERANCE


def test_hidden_size_not_divisible_by_head_size_raises():
    with pytest.raises(ConfigError, match="multiple of 64"):
        bench.benchmark_kernels(width=100)


@pytest.mark.parametrize(
    "start_bench", [bench.benchmark_kernels, lambda: StepBenchmark(find_recipe("bert_tiny"), "full")]
)
def test_benchmark_raises_on_cpu_fallback(start_bench, monkeypatch):
    monkeypatch.setattr("bertjax.training.backend._get_expected_platform", lambda: "gpu")
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    with pytest.raises(ConfigError, match="did not initialize the gpu backend"):
        start_bench()
