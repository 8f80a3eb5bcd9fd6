from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from tiny_model import SMALL, SMALL_MODERN, assert_close, build, packed_batch

from bertjax.data.config import RowsConfig
from bertjax.data.rows import make_synthetic_batch, unpack_batch
from bertjax.models.bert import Bert
from bertjax.models.heads import BertForPretraining, compute_parameter_shapes
from bertjax.recipes.lookup import RECIPES
from bertjax.tasks.pretraining import compute_pretraining_losses


def count_parameters(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def compute_loss_and_gradient(model, params, batch):
    def compute_loss(params):
        terms = compute_pretraining_losses(model.apply({"params": params}, batch.inputs), batch)
        return sum((terms[name] * weights).sum() / weights.sum() for name, weights in batch.weights.items())

    value, gradient = jax.jit(jax.value_and_grad(compute_loss))(params)
    return gradient | {"loss": value}


@pytest.mark.parametrize(
    ("size", "encoder", "with_heads"),
    [
        ("base", 109_482_240, 110_106_428),
        ("large", 335_141_888, 336_226_108),
        ("tiny", 4_385_920, None),
        ("mini", 11_170_560, None),
        ("small", 28_763_648, None),
        ("medium", 41_373_184, None),
    ],
)
def test_parameter_counts_match_published_values(size, encoder, with_heads):
    shapes = compute_parameter_shapes(BertForPretraining(Bert(RECIPES[f"bert_{size}"].model)))
    assert count_parameters(shapes["encoder"]) == encoder
    assert with_heads in (None, count_parameters(shapes))


@pytest.mark.parametrize("config", [SMALL, SMALL_MODERN], ids=["bert", "modern"])
def test_packing_preserves_loss_and_gradient(config):
    model, params = build(config)
    packed = packed_batch(config)
    unpacked = unpack_batch(packed)
    assert len(unpacked.inputs.ids_BL) > len(packed.inputs.ids_BL)
    assert_close(
        compute_loss_and_gradient(model, params, packed), compute_loss_and_gradient(model, params, unpacked), 1e-5
    )


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("kernels", ["auto", "cudnn"])
@pytest.mark.parametrize("recipe", ["bert_mini", "bert_mini_modern"])
def test_fused_kernels_match_reference_implementation(recipe, kernels):
    config = replace(RECIPES[recipe].model, layers=3, vocab_size=5000, window=None if recipe == "bert_mini" else 16)
    batch = packed_batch(config, rows=32, length=128)
    reference, fused = (BertForPretraining(Bert(replace(config, kernels=name))) for name in ("plain", kernels))
    params = jax.jit(reference.init)(jax.random.key(0), batch.inputs)["params"]
    expected, actual = (flatten_dict(compute_loss_and_gradient(model, params, batch)) for model in (reference, fused))
    for name, value in expected.items():
        # The key bias does not affect the output, so its gradient is rounding noise.
        if name[-2:] != ("key", "bias"):
            assert np.linalg.norm(actual[name] - value) <= 0.05 * np.linalg.norm(value) + 1e-4, name


def test_gradient_checkpointing_preserves_gradients_with_dropout():
    config, batch = replace(SMALL, dropout=0.2, attention_dropout=0.2), packed_batch()

    def compute_gradient(config):
        model, params = build(config)

        def compute_loss(params):
            outputs = model.apply({"params": params}, batch.inputs, train=True, rngs={"dropout": jax.random.key(1)})
            return compute_pretraining_losses(outputs, batch)["mlm"].mean()

        return jax.jit(jax.grad(compute_loss))(params)

    assert_close(compute_gradient(replace(config, remat=True)), compute_gradient(config), 1e-6)


@pytest.mark.parametrize("config", [SMALL, SMALL_MODERN], ids=["bert", "modern"])
def test_last_layer_at_masked_positions_matches_full_layer(config):
    encoder, params, tokens = Bert(config), {"params": build(config)[1]["encoder"]}, packed_batch(config).inputs
    partial_output, full_output = (
        jax.jit(encoder.apply)(params, inputs) for inputs in (tokens, tokens._replace(slots_BM=None))
    )
    expected_BMD = np.take_along_axis(np.asarray(full_output.tokens_BLD), tokens.slots_BM[..., None], axis=1)
    np.testing.assert_allclose(partial_output.tokens_BLD, expected_BMD, atol=1e-5)
    np.testing.assert_allclose(partial_output.pooled_BSD, full_output.pooled_BSD, atol=1e-5)


@pytest.mark.parametrize("site", ["dropout", "attention_dropout"])
def test_dropout_applies_only_in_training_and_depends_on_rng_key(site):
    model, params = build(replace(SMALL, **{site: 0.1}))
    apply = jax.jit(model.apply, static_argnames="train")

    def compute_hidden(train, seed):
        outputs = apply({"params": params}, packed_batch().inputs, train=train, rngs={"dropout": jax.random.key(seed)})
        return np.asarray(outputs.words.hidden_BMD)

    assert np.array_equal(compute_hidden(True, 0), compute_hidden(True, 0))
    assert not np.allclose(compute_hidden(True, 0), compute_hidden(True, 1))
    assert np.array_equal(compute_hidden(False, 0), compute_hidden(False, 1))


@pytest.mark.parametrize("recipe", ["bert_tiny_fast", "bert_tiny_modern", "bert_small_modern"])
def test_neighbor_initialization_makes_two_heads_attend_to_adjacent_tokens(recipe):
    model = Bert(replace(RECIPES[recipe].model, vocab_size=200, layers=1))
    tokens = make_synthetic_batch(RowsConfig(), 200, 1, 0).inputs._replace(slots_BM=None)

    @jax.jit
    def compute_first_layer_weights():
        variables = {"params": model.init(jax.random.key(0), tokens)["params"]}
        return jax.tree.leaves(model.apply(variables, tokens, mutable="intermediates")[1])[0]

    weights_HLL = compute_first_layer_weights()[0]
    assert np.diag(weights_HLL[0], -1).mean() > 0.5
    assert np.diag(weights_HLL[1], 1).mean() > 0.5


def test_truncated_normal_and_sinusoidal_initialization():
    config = replace(SMALL, vocab_size=4000, layers=1, position_start="sinusoidal")
    params = jax.jit(Bert(config).init)(jax.random.key(0), packed_batch().inputs)["params"]["embeddings"]
    assert np.abs(params["words"]).max() <= 0.04
    assert np.std(params["words"]) == pytest.approx(0.0176, rel=0.02)
    assert np.std(params["positions"]) == pytest.approx(0.02, rel=1e-3)
    similarity = np.asarray(params["positions"] @ params["positions"][20])
    assert set(np.argsort(-similarity)[:3]) == {19, 20, 21}
