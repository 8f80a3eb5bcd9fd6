"""ELMo, ULMFiT, GPT and the Transformer: causality, packing, cached decoding and beam search."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bertjax.data.sequence_packing import Encoded, PackingLayout, pack_sequences
from bertjax.models.baselines.beam_search import beam_search
from bertjax.models.baselines.decoder import make_empty_cache
from bertjax.models.baselines.elmo import compute_character_ids
from bertjax.models.baselines.gpt import CachedGpt
from bertjax.models.baselines.language_config import ElmoConfig, GptConfig, TransformerConfig, UlmfitConfig
from bertjax.models.baselines.language_head import LanguageModel, TranslationInputs, TranslationModule
from bertjax.tasks.translation import smoothed_cross_entropy

BLOCKS = {"vocab_size": 30, "layers": 2, "width": 16, "heads": 2, "max_positions": 32, "dtype": "float32"}
CONFIGS = {
    "gpt": GptConfig(**BLOCKS),
    "elmo": ElmoConfig(vocab_size=30, characters=6, filters=(4, 4), highways=1, cells=12, width=16),
    "ulmfit": UlmfitConfig(vocab_size=30, layers=2, cells=12, width=8, classifier_width=6),
}
TEXTS = [[5, 9, 7, 11, 20, 6, 8], [12, 13, 14], [21, 22, 9, 5]]


def make_tokens(texts, pad_id=0, alone=False):
    """Three rows of 16 positions, with `texts` packed into the first row or, if `alone`, one per row."""
    lengths = np.array([len(text) for text in texts])
    if alone:
        layout = PackingLayout(np.arange(len(texts)), 0 * lengths, 0 * lengths)
    else:
        layout = PackingLayout(0 * lengths, np.arange(len(texts)), np.cumsum(lengths) - lengths)
    return pack_sequences([Encoded(text) for text in texts], layout, (3, 16, 3), pad_id)


def make_random_params(module, inputs):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), inputs)["params"]
    return jax.device_put(jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes))


@pytest.fixture(scope="module", params=CONFIGS)
def language_model(request):
    config = CONFIGS[request.param]
    model = LanguageModel(config.build())
    params = make_random_params(model, make_tokens(TEXTS))
    if request.param == "elmo":
        params["encoder"]["embeddings"]["spelling"] = jax.device_put(
            compute_character_ids([f"w{index}" for index in range(30)], config)
        )

    def compute_outputs(module, tokens):
        return [logits.compute_logits() for logits in module(tokens).logits], module.encoder(tokens).pooled_BSD

    run = jax.jit(lambda tokens: model.apply({"params": params}, tokens, method=compute_outputs))
    return lambda tokens: jax.device_get(run(tokens))


def test_logits_do_not_depend_on_tokens_in_predicted_direction(language_model):
    before, _ = language_model(make_tokens(TEXTS[:1]))
    for changed_index in range(7):
        after, _ = language_model(make_tokens([[*TEXTS[0][:changed_index], 29, *TEXTS[0][changed_index + 1 :]]]))
        for old, new, depends_on in zip(before, after, (np.greater_equal, np.less_equal), strict=False):
            np.testing.assert_array_equal((old != new).any(-1)[0, :7], depends_on(np.arange(7), changed_index))


def test_outputs_are_invariant_to_padding_and_packing(language_model):
    packed, pooled = language_model(make_tokens(TEXTS))
    unpacked, pooled_unpacked = language_model(make_tokens(TEXTS, pad_id=17, alone=True))
    np.testing.assert_allclose(pooled[0], pooled_unpacked[:, 0], atol=1e-5)
    assert np.isfinite(pooled).all()
    for packed_logits, unpacked_logits in zip(packed, unpacked, strict=True):
        expected = np.concatenate([row[: len(text)] for row, text in zip(unpacked_logits, TEXTS, strict=True)])
        np.testing.assert_allclose(packed_logits[0, :14], expected, atol=1e-5)


def test_gpt_cached_decoding_matches_uncached_logits():
    model, cached, tokens = LanguageModel(CONFIGS["gpt"].build()), CachedGpt(CONFIGS["gpt"]), make_tokens(TEXTS[:1])
    params = make_random_params(model, tokens)
    expected = jax.jit(lambda: model.apply({"params": params}, tokens).logits[0].compute_logits())()[0]
    decode, variables = jax.jit(cached.apply), {"params": params["encoder"]}
    logits, cache = decode(variables, np.array([[*TEXTS[0][:3], 1, 1]]), 0, make_empty_cache(cached, 1, 8), 2)
    for position in range(3, 7):
        np.testing.assert_allclose(logits[0], expected[position - 1], atol=1e-5)
        logits, cache = decode(variables, np.array([TEXTS[0][position : position + 1]]), position, cache, 0)


def test_gpt_pools_last_token_of_each_sequence():
    model, tokens = CONFIGS["gpt"].build(), make_tokens(TEXTS)
    features = jax.device_get(jax.jit(model.apply)({"params": make_random_params(model, tokens)}, tokens))
    np.testing.assert_array_equal(features.pooled_BSD[0], features.tokens_BLD[0, [6, 9, 13]])


@pytest.fixture(scope="module")
def transformer():
    model = TransformerConfig(**BLOCKS).build()
    pairs = TranslationInputs(make_tokens(TEXTS), make_tokens(TEXTS[::-1]))
    params = make_random_params(TranslationModule(model), pairs)
    return model, {"params": params["encoder"]}, jax.jit(TranslationModule(model).apply)({"params": params}, pairs)


def test_packed_transformer_matches_incremental_decoding_of_each_pair(transformer):
    model, variables, vocabulary_logits = transformer
    source, target = make_tokens(TEXTS, pad_id=17, alone=True), make_tokens(TEXTS[::-1], alone=True)
    memories = jax.jit(lambda: model.apply(variables, source, method="encode_source"))()
    decode_step = jax.jit(
        lambda *arguments: model.apply(variables, *arguments, memories, source.sequences_BL > 0, method="decode_step")
    )
    cache, step_logits = make_empty_cache(model, 3, 8), []
    for position in range(7):
        logits, cache = decode_step(target.ids_BL[:, position], position, cache)
        step_logits.append(logits)
    unpacked = [row[: len(text)] for row, text in zip(np.stack(step_logits, axis=1), TEXTS[::-1], strict=True)]
    np.testing.assert_allclose(vocabulary_logits.compute_logits()[0, :14], np.concatenate(unpacked), atol=1e-4)


def test_label_smoothing_matches_optax(transformer):
    vocabulary_logits, targets = (
        transformer[2].replace(bias_V=jnp.linspace(-1, 2, 30)),
        np.arange(48).reshape(3, 16) % 30,
    )
    expected = optax.softmax_cross_entropy(
        vocabulary_logits.compute_logits(), optax.smooth_labels(np.eye(30)[targets], 0.1)
    )
    np.testing.assert_allclose(jax.jit(smoothed_cross_entropy)(vocabulary_logits, targets, 0.1), expected, atol=1e-4)


def test_transformer_matches_pytorch_layers(transformer):
    torch = pytest.importorskip("torch")
    _, variables, vocabulary_logits = transformer
    params = jax.device_get(variables["params"])

    def load_torch_layer(layer_class, layer_params):
        state = {}
        for torch_name, name in (("self_attn", "attention"), ("multihead_attn", "source_attention")):
            if weights := layer_params.get(name):
                projections = [weights[item] for item in ("query", "key", "value")]
                state[f"{torch_name}.in_proj_weight"] = np.concatenate([item["kernel"].T for item in projections])
                state[f"{torch_name}.in_proj_bias"] = np.concatenate([item["bias"] for item in projections])
                state[f"{torch_name}.out_proj.weight"] = weights["out"]["kernel"].T
                state[f"{torch_name}.out_proj.bias"] = weights["out"]["bias"]
        for index, weights in enumerate((layer_params["feed_forward"][name] for name in ("up", "down")), 1):
            state |= {f"linear{index}.weight": weights["kernel"].T, f"linear{index}.bias": weights["bias"]}
        norms = [
            layer_params[name]
            for name in ("attention_norm", "source_norm", "feed_forward_norm")
            if name in layer_params
        ]
        for index, weights in enumerate(norms, 1):
            state |= {f"norm{index}.weight": weights["scale"], f"norm{index}.bias": weights["bias"]}
        layer = layer_class(16, 2, 64, dropout=0)
        layer.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
        return layer

    def embed_tokens(ids):
        angles = np.arange(len(ids))[:, None] / 10_000 ** (np.arange(16) // 2 / 8)
        sinusoids = np.where(np.arange(16) % 2, np.cos(angles), np.sin(angles))
        return torch.tensor(4 * params["embeddings"]["words"][ids] + sinusoids).float()

    source, target = embed_tokens(TEXTS[0]), embed_tokens(TEXTS[2])
    for index in (0, 1):
        source = load_torch_layer(torch.nn.TransformerEncoderLayer, params[f"layer_{index}"])(source)
    for index in (2, 3):
        layer = load_torch_layer(torch.nn.TransformerDecoderLayer, params[f"layer_{index}"])
        target = layer(target, source, tgt_mask=torch.nn.Transformer.generate_square_subsequent_mask(4))
    np.testing.assert_allclose(vocabulary_logits.hidden_BMD[0, :4], target.detach(), atol=1e-4)


def test_beam_search_with_large_beam_matches_exhaustive_search():
    """Each token depends on the previous two, the earlier of which is in the cache. Token 0 ends an output."""
    log_probs = np.array(jax.nn.log_softmax(2 * np.random.default_rng(0).normal(size=(20, 3, 3, 3))))
    limits, beam_size = 2 + np.arange(20) % 4, 27
    beam_log_probs = jnp.repeat(log_probs, beam_size, axis=0)

    def decode_step(ids, position, previous_ids):
        return beam_log_probs[jnp.arange(len(ids)), previous_ids, ids], ids

    def compute_score(row, tokens):
        path = [0, 1, *tokens, 0]
        return log_probs[row, path[:-2], path[1:-1], path[2:]].sum() / ((6 + len(tokens)) / 6) ** 2

    best_ids, scores = beam_search(
        decode_step,
        jnp.zeros(20 * beam_size, int),
        limits,
        beam_size=beam_size,
        max_length=5,
        length_penalty=2,
        start_id=1,
        end_id=0,
    )
    for row, (ids, limit) in enumerate(zip(np.asarray(best_ids), limits, strict=True)):
        outputs = [tokens for length in range(1, limit) for tokens in itertools.product((1, 2), repeat=length)]
        expected = max(outputs, key=lambda tokens, row=row: compute_score(row, tokens))
        assert tuple(ids[ids > 0]) == expected
        assert scores[row] == pytest.approx(compute_score(row, expected), abs=1e-5)
