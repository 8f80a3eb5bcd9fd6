"""Verifies and benchmarks every kernel against its reference implementation."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.types import Array, PyTree
from bertjax.models import kernels as ops
from bertjax.training.backend import initialize_backend

TOLERANCE = 0.02  # Relative L2 error. bfloat16 rounding alone contributes about 0.005.
FLOAT8_TOLERANCE = 0.04  # A value that bfloat16 moves across an FP8 boundary changes by up to a quarter.
HEAD_DIM = 64


class KernelCase(NamedTuple):
    """`function(backend, activations, parameters)` and its test inputs."""

    function: Callable[..., PyTree]
    activations: PyTree
    parameters: PyTree
    tolerance: float = TOLERANCE


def benchmark_kernels(rows: int = 512, length: int = 128, width: int = 768, dropout: float = 0.1) -> dict[str, Any]:
    """For each operation, report its error against float32, its determinism and its forward-backward time."""
    require(
        min(rows, length, width) > 0 and width % HEAD_DIM == 0,
        f"--rows {rows}, --length {length} and --width {width} must be positive, and --width a multiple of {HEAD_DIM}.",
    )
    initialize_backend()
    backend = ops.select_backend("auto", jnp.bfloat16)
    cases: dict[str, Callable[..., KernelCase]] = {
        "attention": partial(make_attention_case, dropout_rate=dropout),
        "attention_at_slots": partial(make_attention_case, dropout_rate=dropout, slots=max(1, length * 3 // 16)),
        "feed_forward": make_feed_forward_case,
        "add_norm": partial(make_norm_case, dropout_rate=dropout),
        "embed": make_embedding_case,
        "vocabulary_loss": make_loss_case,
        "feed_forward_float8": lambda *shape: with_float8(make_feed_forward_case(*shape)),
    }
    results, passed = {}, True
    for name, make_case in cases.items():
        log_info(f"Checking {name}")
        case = make_case(rows, length, width)
        run = make_forward_backward(case, backend)
        comparison = compare_with_reference(case, run)
        results[name] = comparison | {
            "ms": time_kernel_ms(run),
            "plain_ms": time_kernel_ms(make_forward_backward(case, ops.Backend())),
        }
        log_info(f"  Relative error {comparison['error']:.4f}, {results[name]['ms']} ms")
        passed = passed and comparison["error"] < case.tolerance and comparison["repeats"]
    return {
        "device": jax.local_devices()[0].device_kind,
        "backend": backend.describe_kernels(),
        "passed": passed,
        "kernels": results,
    }


def make_forward_backward(case: KernelCase, backend: ops.Backend, dtype: Any = jnp.bfloat16) -> Callable[[], PyTree]:
    """Return a function that computes the outputs and all gradients, for fixed random cotangents."""

    def run_forward_backward(activations: PyTree, parameters: PyTree, cotangents: PyTree) -> PyTree:
        outputs, vjp_function = jax.vjp(partial(case.function, backend), activations, parameters)
        return outputs, vjp_function(cotangents)

    activations = jax.tree.map(lambda x: x.astype(dtype), case.activations)
    shapes = jax.eval_shape(partial(case.function, backend), activations, case.parameters)
    cotangents = jax.tree.map(lambda x: _sample_normal(99, *x.shape).astype(x.dtype), shapes)
    compiled = jax.jit(run_forward_backward, compiler_options=ops.get_compiler_options(jax.default_backend()))
    return partial(compiled, activations, case.parameters, cotangents)


def check_kernel(case: KernelCase, backend: ops.Backend) -> dict[str, Any]:
    return compare_with_reference(case, make_forward_backward(case, backend))


def compare_with_reference(case: KernelCase, run: Callable[[], PyTree]) -> dict[str, Any]:
    """Return the maximum relative error of `run` against the float32 reference, and whether it is deterministic."""
    actual, repeated, expected = (
        jax.tree.leaves(jax.block_until_ready(f()))
        for f in (run, run, make_forward_backward(case, ops.Backend(), jnp.float32))
    )
    errors = [float(_compute_relative_error(x, y)) for x, y in zip(actual, expected, strict=True)]
    return {"error": float(np.max(errors)), "repeats": all(map(jnp.array_equal, actual, repeated))}


@jax.jit
def _compute_relative_error(actual: Array, expected: Array) -> Array:
    return jnp.linalg.norm((actual - expected).ravel()) / jnp.linalg.norm(expected.ravel())


def time_kernel_ms(run: Callable[[], PyTree], call_count: int = 10) -> float:
    round_seconds = []
    jax.block_until_ready(run())
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(call_count):
            result = run()
        jax.block_until_ready(result)
        round_seconds.append((time.perf_counter() - start) / call_count)
    return round(1e3 * statistics.median(round_seconds), 3)


def make_packed_rows(rows: int, length: int) -> np.ndarray:
    """Return sequence ids: one to four sequences per row, padding in every third row, and an all-padding last row."""
    rng = np.random.default_rng(0)
    starts_BS = np.where(rng.random((rows, 3)) < 0.4, rng.integers(1, length + 1, (rows, 3)), length)
    sequences_BL = 1 + (np.arange(length)[:, None] >= starts_BS[:, None]).sum(-1)
    sequences_BL[::3, length - length // 7 :] = 0
    sequences_BL[max(1, rows - 1) :] = 0
    return sequences_BL.astype(np.int32)


def make_attention_case(
    rows: int,
    length: int,
    width: int,
    dropout_rate: float = 0.0,
    slots: int = 0,
    rotary: bool = False,
    bias: bool = True,
    window: int | None = None,
) -> KernelCase:
    sequences_BL = make_packed_rows(rows, length)
    slots_BQ = np.random.default_rng(1).integers(0, length, (rows, slots), np.int32) if slots else None
    angles_LK = np.tile(np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, HEAD_DIM // 2), 2).astype(np.float32)

    def run_attention(backend: ops.Backend, x_BLD: Array, parameters: PyTree) -> Array:
        kernels, biases_3D = parameters  # The biases share an array, since the keys' gradient alone is zero.
        rotate = tuple(jnp.broadcast_to(f(angles_LK), (rows, length, HEAD_DIM)) for f in (jnp.cos, jnp.sin))
        options: Any = {"slots_BQ": slots_BQ, "rotate": rotate if rotary else None, "window": window}
        return ops.self_attention(
            x_BLD,
            kernels,
            None if biases_3D is None else tuple(biases_3D),
            sequences_BL,
            heads=width // HEAD_DIM,
            dropout_spec=_make_dropout_spec(dropout_rate),
            backend=backend,
            **options,
        )

    kernels = tuple(_sample_weights(seed, width, width) for seed in range(3))
    return KernelCase(
        run_attention,
        _sample_normal(3, rows, length, width),
        (kernels, 0.3 * _sample_normal(4, 3, width) if bias else None),
    )


def make_feed_forward_case(
    rows: int, length: int, width: int, activation: ops.Activation = "gelu_tanh", gated: bool = False, bias: bool = True
) -> KernelCase:
    def run_feed_forward(backend: ops.Backend, x_BLD: Array, parameters: PyTree) -> Array:
        return ops.feed_forward(x_BLD, *parameters, activation=activation, gated=gated, backend=backend)

    up_size = 4 * width * (1 + gated)
    parameters = (
        _sample_weights(0, width, up_size),
        _sample_normal(1, up_size) if bias else None,
        _sample_weights(2, 4 * width, width),
    )
    return KernelCase(run_feed_forward, _sample_normal(3, rows, length, width), parameters)


def make_norm_case(rows: int, length: int, width: int, dropout_rate: float = 0.0, kind: str = "post") -> KernelCase:
    """`kind` is "post" or "pre" for `add_norm` as those blocks use it, or "alone" for `layer_norm`."""

    def run_norm(backend: ops.Backend, activations: PyTree, parameters: PyTree) -> PyTree:
        if kind == "alone":
            return ops.layer_norm(activations[0], *parameters[1:], epsilon=1e-12, backend=backend)
        residual, normed = ops.add_norm(
            *activations, *parameters, epsilon=1e-12, dropout_spec=_make_dropout_spec(dropout_rate), backend=backend
        )
        return normed if kind == "post" else (residual, normed)

    activations = [1 + _sample_normal(seed, rows, length, width) for seed in range(1 if kind == "alone" else 2)]
    bias_D, offset_D = (
        _sample_normal(2, width) if kind == "post" else None,
        None if kind == "pre" else _sample_normal(3, width),
    )
    return KernelCase(run_norm, activations, (bias_D, _sample_normal(4, width), offset_D))


def make_embedding_case(rows: int, length: int, width: int, vocabulary: int = 30522) -> KernelCase:
    ids_BL = (np.random.default_rng(0).zipf(1.2, (rows, length)) % vocabulary).astype(np.int32)

    def run_embedding(backend: ops.Backend, x_D: Array, embedding_VD: Array) -> Array:
        return ops.gather_embeddings(embedding_VD, ids_BL, x_D.dtype, backend=backend) + x_D

    return KernelCase(run_embedding, _sample_normal(0, width), _sample_normal(1, vocabulary, width))


def make_loss_case(rows: int, length: int, width: int, vocabulary: int = 30522) -> KernelCase:
    targets_N = np.random.default_rng(0).integers(0, vocabulary, rows * max(1, length * 5 // 32), np.int32)

    def run_loss(backend: ops.Backend, hidden_ND: Array, parameters: PyTree) -> Array:
        return ops.vocabulary_loss(hidden_ND, parameters[0].T, parameters[1], targets_N, backend=backend)

    return KernelCase(
        run_loss,
        _sample_normal(0, len(targets_N), width),
        (_sample_weights(1, width, vocabulary), _sample_normal(2, vocabulary)),
    )


def with_float8(case: KernelCase) -> KernelCase:
    def run_in_float8(backend: ops.Backend, *arguments: PyTree) -> PyTree:
        return case.function(replace(backend, float8=True), *arguments)

    return case._replace(function=run_in_float8, tolerance=FLOAT8_TOLERANCE)


def _make_dropout_spec(dropout_rate: float) -> ops.DropoutSpec | None:
    return ops.DropoutSpec(dropout_rate, jnp.uint32(0x9E3779B9)) if dropout_rate else None


def _sample_normal(seed: int, *shape: int) -> Array:
    """float32 values that bfloat16 represents exactly, so that both precisions get the same input."""
    return jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16).astype(jnp.float32)


def _sample_weights(seed: int, input_size: int, output_size: int) -> Array:
    return _sample_normal(seed, input_size, output_size) * 2.0 ** -round(np.log2(input_size) / 2)
