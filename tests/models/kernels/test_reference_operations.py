"""The reference JAX operations, compared with independent implementations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.models import kernels as ops

PLAIN, SCATTERLESS = ops.Backend(), ops.Backend(is_gpu=True)
# Rows: three sequences and padding; one full sequence; only padding.
SEQUENCES = np.array([[1, 1, 1, 2, 3, 3, 3, 0, 0], [1] * 9, [0] * 9], np.int32)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_keep_mask(seed, *shape, rate=0.1):
    return np.asarray(jax.jit(ops.dropout)(np.ones(shape, np.float32), ops.DropoutSpec(rate, np.uint32(seed)))) > 0


def compute_attention_with_loops(x, kernels, biases, heads, slots, angles, window, factors):
    q, k, v = (np.reshape(x @ w + b, (*x.shape[:2], heads, -1)) for w, b in zip(kernels, biases, strict=True))
    half = q.shape[-1] // 2
    q, k = ((t[..., :half] + 1j * t[..., half:]) * np.exp(1j * angles[:, :, None]) for t in (q, k))
    context = np.zeros((*slots.shape, heads, 2 * half))
    for row, query, head in np.ndindex(context.shape[:3]):
        i = slots[row, query]
        keys = [j for j in range(x.shape[1]) if SEQUENCES[row, j] == SEQUENCES[row, i] and abs(i - j) <= window]
        weights = np.exp((k[row, keys, head] @ q[row, i, head].conj()).real / math.sqrt(2 * half))
        context[row, query, head] = weights / weights.sum() * factors[row, head, query, keys] @ v[row, keys, head]
    return context.reshape(*slots.shape, -1)


@pytest.mark.parametrize("everything", [False, True])
def test_attention_matches_loop_over_queries(everything):
    x, kernels, biases = sample_normal(0, 3, 9, 8), tuple(sample_normal(1, 3, 8, 8) / 3), tuple(sample_normal(2, 3, 8))
    positions, angles, window, options = np.tile(np.arange(9), (3, 1)), np.zeros((3, 9, 2)), 9, {"dropout_spec": None}
    dropout_scales = np.ones((3, 2, 9, 9))
    if everything:
        positions, angles, window = np.array([[6, 0, 3, 8, 0]] * 3), sample_normal(3, 3, 9, 2), 1
        dropout_scales = make_keep_mask(5, 3, 2, 5, 9, rate=0.25) / 0.75
        rotate = np.cos(np.tile(angles, 2)), np.sin(np.tile(angles, 2))
        options = {
            "slots_BQ": positions,
            "rotate": rotate,
            "dropout_spec": ops.DropoutSpec(0.25, np.uint32(5)),
            "window": window,
        }
    actual = jax.jit(lambda x: ops.self_attention(x, kernels, biases, SEQUENCES, heads=2, backend=PLAIN, **options))(x)
    expected = compute_attention_with_loops(x, kernels, biases, 2, positions, angles, window, dropout_scales)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_attention_weights_stay_within_a_sequence():
    compute_weights = jax.jit(
        lambda x: ops.compute_attention_weights(x, tuple(sample_normal(1, 3, 8, 8) / 3), None, SEQUENCES, heads=2)
    )
    weights = np.asarray(compute_weights(sample_normal(0, 3, 9, 8)))
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-6)
    np.testing.assert_array_equal(weights[:, 1] > 0, SEQUENCES[:, :, None] == SEQUENCES[:, None])


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_dropout_mask_elements_are_independent(seed):
    mask, other_mask = make_keep_mask(seed, 1024, 512), make_keep_mask(seed ^ 2, 1024, 512)
    z, z_other = (mask - 0.9) / 0.3, (other_mask - 0.9) / 0.3
    # Would reveal correlation from multiplying row and column keys.
    corners = z[::2, ::2] * z[1::2, ::2] * z[::2, 1::2] * z[1::2, 1::2]
    for values in (z, z[1:] * z[:-1], z[:, 1:] * z[:, :-1], z * z_other, z[1:] * z_other[:-1], corners):
        assert abs(values.mean()) * math.sqrt(values.size) < 4
    for rows in (z, z.T):  # Dropout rates vary by row and column only as expected, and no two are correlated.
        assert 0.85 < rows.mean(1).std() * math.sqrt(rows.shape[1]) < 1.15
        assert np.abs(np.triu(np.corrcoef(rows), 1)).max() < 0.35


def test_dropout_preserves_mean_in_bfloat16():
    x = jnp.asarray(1 + np.abs(sample_normal(0, 256, 256)), jnp.bfloat16)
    dropped = np.asarray(ops.dropout(x, ops.DropoutSpec(0.1, np.uint32(3))), np.float32)
    assert abs((dropped / np.asarray(x, np.float32))[dropped > 0].mean() * 0.9 - 1) < 3e-4


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("gelu", lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
        ("gelu_tanh", lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
        ("relu", lambda x: x * (x > 0)),
    ],
)
def test_feed_forward_matches_formula(activation, formula, gated):
    x, up, bias, down = (
        sample_normal(0, 2, 3, 4),
        sample_normal(1, 4, 6 + 6 * gated),
        sample_normal(2, 6 + 6 * gated),
        sample_normal(3, 6, 4),
    )
    up_output = x @ up + bias
    expected = (formula(up_output[..., :6]) * (up_output[..., 6:] if gated else 1)) @ down
    run = jax.jit(lambda x: ops.feed_forward(x, up, bias, down, activation=activation, gated=gated, backend=PLAIN))
    np.testing.assert_allclose(run(x), expected, atol=2e-5)


def test_add_norm_matches_formula():
    (residual, y), (bias, scale, offset) = sample_normal(0, 2, 3, 5, 16), sample_normal(1, 3, 16)
    total = residual + (y + bias) * make_keep_mask(7, 3, 5, 16) / 0.9
    normed = (total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + 0.1) * scale + offset
    dropout_spec = ops.DropoutSpec(0.1, np.uint32(7))
    actual = jax.jit(
        lambda y: ops.add_norm(residual, y, bias, scale, offset, epsilon=0.1, dropout_spec=dropout_spec, backend=PLAIN)
    )(y)
    np.testing.assert_allclose(actual, (total, normed), atol=1e-5)


@pytest.mark.parametrize(
    ("size", "ids"),
    [
        (2, np.arange(40) % 2),
        (3000, np.minimum(np.random.default_rng(0).zipf(1.3, 1001), 2999)),  # Runs that span several blocks.
        (3000, np.repeat([0, 7, 2999], [128, 256, 128])),  # Runs that end at block boundaries.
        (3000, np.full(256, 5)),
    ],
)
def test_embedding_gradient_sums_rows_by_id_without_scatter(size, ids):
    ids, embedding = np.random.default_rng(1).permutation(ids), sample_normal(0, size, 4)
    rows, expected = sample_normal(1, len(ids), 4), np.zeros((size, 4))
    np.add.at(expected, ids, rows)
    gradient = jax.jit(
        jax.grad(
            lambda embedding: (ops.gather_embeddings(embedding, ids, jnp.float32, backend=SCATTERLESS) * rows).sum()
        )
    )
    np.testing.assert_allclose(gradient(embedding), expected, atol=1e-4)
    assert "scatter" not in gradient.lower(embedding).as_text()


def test_repeated_positions_accumulate_gradients():
    x, positions, rows = sample_normal(0, 2, 5, 3), np.array([[4, 0, 0], [1, 3, 0]]), sample_normal(1, 2, 3, 3)
    gathered, backward = jax.vjp(lambda x: ops.gather_positions(x, positions), x)
    expected = np.zeros_like(x)
    np.add.at(expected, (np.arange(2)[:, None], positions), rows)
    np.testing.assert_array_equal(gathered, x[np.arange(2)[:, None], positions])
    np.testing.assert_allclose(backward(rows)[0], expected, atol=1e-6)


@pytest.mark.parametrize("backend", [PLAIN, SCATTERLESS])
def test_vocabulary_loss_matches_log_softmax_in_value_and_gradient(backend):
    arguments, targets, weights = (
        (sample_normal(0, 5, 8), sample_normal(1, 37, 8), sample_normal(2, 37)),
        np.arange(5) * 9,
        sample_normal(3, 5),
    )

    def compute_expected(hidden, embedding, bias):
        return -jax.nn.log_softmax(hidden @ embedding.T + bias)[np.arange(5), targets] @ weights

    def compute_actual(*arguments):
        return ops.vocabulary_loss(*arguments, targets, backend=backend) @ weights

    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*arguments) for f in (compute_actual, compute_expected)
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), actual, expected)
