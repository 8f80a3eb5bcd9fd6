"""Splash attention in interpret mode, compared with the reference implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.core.errors import ConfigError
from bertjax.models.attention import compute_rotary_tables
from bertjax.models.kernels import Backend, DropoutSpec, self_attention

SPLASH = Backend("splash", interpret=True)
HEADS, WIDTH = 2, 128


def make_inputs(length, dtype=jnp.float32):
    """One row of three sequences and padding, and one full row."""
    rng = np.random.default_rng(0)
    sequences = np.ones((2, length), np.int32)
    sequences[0] = np.array([1, 2, 3, 0])[np.searchsorted([1, length // 3, length - 9], np.arange(length), "right")]
    kernels = tuple(rng.normal(0, 0.15, (3, WIDTH, WIDTH)).astype(np.float32))
    biases = tuple(rng.normal(0, 0.5, (3, WIDTH)).astype(np.float32))
    return rng.normal(size=(2, length, WIDTH)).astype(dtype), kernels, biases, sequences


def compute_output_and_gradients(backend, length, dtype=jnp.float32, **options):
    x, kernels, biases, sequences = make_inputs(length, dtype)

    def run_forward_backward(x, kernels, biases):
        context, backward = jax.vjp(
            lambda *arguments: self_attention(
                *arguments, sequences, heads=HEADS, dropout_spec=None, backend=backend, **options
            ),
            *(x, kernels, biases),
        )
        d_x, d_kernels, d_biases = backward(x[::-1])
        return context, d_x, *d_kernels, jnp.stack(d_biases)  # Stacked, because the key bias has zero gradient.

    traced = jax.jit(run_forward_backward).trace(x, kernels, biases)
    assert ("pallas_call" in str(traced.jaxpr)) == (backend == SPLASH)
    return [np.float32(array) for array in traced.lower().compile()(x, kernels, biases)]


@pytest.mark.parametrize(
    ("length", "window", "dtype", "tolerance"),
    [
        (100, None, jnp.float32, 1e-5),
        (384, 20, jnp.float32, 1e-5),
        (128, None, jnp.float32, 1e-5),
        (512, None, jnp.float32, 1e-5),
        (512, None, jnp.bfloat16, 2e-2),
    ],
)
def test_outputs_and_gradients_match_reference_attention(length, window, dtype, tolerance):
    options = {"window": window, "rotate": compute_rotary_tables(np.arange(length)[None], 64)} if window else {}
    expected = compute_output_and_gradients(Backend(), length, **options)
    actual = compute_output_and_gradients(SPLASH, length, dtype, **options)
    errors = [
        np.linalg.norm(result - reference) / np.linalg.norm(reference)
        for result, reference in zip(actual, expected, strict=True)
    ]
    assert np.max(errors) < tolerance


@pytest.mark.parametrize("slots", [None, np.zeros((2, 4), np.int32)])
def test_attention_dropout_raises(slots):
    with pytest.raises(ConfigError, match=r"model\.attention_dropout=0"):
        self_attention(
            *make_inputs(16), heads=HEADS, dropout_spec=DropoutSpec(0.1, np.uint32(0)), backend=SPLASH, slots_BQ=slots
        )
