import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from bertjax.commands.finetuning.embedding_initialization import compute_word_weights
from bertjax.data.sequence_packing import Encoded, PackingLayout, pack_sequences
from bertjax.models.baselines import config
from bertjax.models.baselines.mlp import BagOfWords
from bertjax.models.baselines.rnn import BidirectionalLayer, RecurrentLayer, RnnState
from bertjax.text.tokenizer import load_tokenizer
from bertjax.text.word_level import train_word_tokenizer

SMALL = {"vocab_size": 30, "embedding_width": 6}
ENCODERS = {
    "mlp": config.MlpConfig(layers=2, **SMALL),
    "textcnn": config.TextCnnConfig(maps=4, **SMALL),
    "rnn": config.RecurrentConfig(cell="rnn", width=5, bidirectional=False, layers=2, pooling="attention", **SMALL),
    "lstm": config.RecurrentConfig(width=5, **SMALL),
    "gru": config.RecurrentConfig(cell="gru", width=5, pooling="last", **SMALL),
    "esim": config.EsimConfig(width=5, **SMALL),
}


def make_tokens(sequences, rows, length, pad_id=0):
    zeros = np.zeros(len(sequences), int)
    return pack_sequences(sequences, PackingLayout(np.arange(len(sequences)), zeros, zeros), (rows, length, 1), pad_id)


def make_random_params(module, *inputs):
    """Random parameters with nonzero biases: a zero bias would hide a leak from padding."""
    shapes, rng = jax.eval_shape(module.init, jax.random.key(0), *inputs), np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("name", ENCODERS)
def test_outputs_are_invariant_to_padding_and_other_rows(name):
    module, sequence = ENCODERS[name].build(), Encoded([2, 7, 8, 3, 9, 7, 3], 4)
    unpadded, padded = make_tokens([sequence], 1, 7), make_tokens([Encoded(range(12)), sequence], 3, 12, pad_id=11)
    params = make_random_params(module, unpadded)
    expected, actual = jax.device_get([jax.jit(module.apply)(params, tokens) for tokens in (unpadded, padded)])
    assert np.ptp(expected.pooled_BSD) > 0.1
    np.testing.assert_allclose(actual.pooled_BSD[1], expected.pooled_BSD[0], atol=1e-5)
    np.testing.assert_allclose(actual.tokens_BLD[1, :7], expected.tokens_BLD[0], atol=1e-5)
    assert np.isfinite(actual.pooled_BSD[2]).all()


@pytest.mark.parametrize("align", [True, False])
def test_premise_depends_on_hypothesis_only_through_alignment(align):
    module = config.EsimConfig(width=5, align=align, **SMALL).build()
    tokens = make_tokens([Encoded([2, 7, 8, 3, 9, 3], 4), Encoded([2, 7, 8, 3, 20, 3], 4)], 2, 6)
    first, second = np.asarray(jax.jit(module.apply)(make_random_params(module, tokens), tokens).tokens_BLD)[:, :4]
    assert (np.abs(first - second).max() > 1e-4) == align


@pytest.mark.parametrize(
    ("cell", "reverse", "projection"),
    [("rnn", False, None), ("gru", True, None), ("lstm", False, 3), ("lstm", True, None)],
)
def test_cells_match_pytorch(cell, reverse, projection):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    reference = getattr(torch.nn, cell.upper())(4, 5, bidirectional=True, **({"proj_size": 3} if projection else {}))
    direction, width, lengths = int(reverse), projection or 5, [6, 2, 4]
    reference_params = {
        name[: name.index("_l0")]: p for name, p in reference.named_parameters() if ("reverse" in name) == reverse
    }
    x_LBD, output_2BD, memory_2BH = torch.randn(6, 3, 4), torch.randn(2, 3, width), torch.randn(2, 3, 5)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x_LBD, lengths, enforce_sorted=False)
    y, final_state = reference(packed, (output_2BD, memory_2BH) if cell == "lstm" else output_2BD)
    y_LBD = torch.nn.utils.rnn.pad_packed_sequence(y)[0][..., direction * width : (direction + 1) * width]
    y_LBD.square().sum().backward()

    weights = {name: value.detach().numpy().T for name, value in reference_params.items()}
    params = {"input": weights["weight_ih"], "recurrent": weights["weight_hh"], "bias": weights["bias_ih"]}
    params |= {"recurrent_bias": weights["bias_hh"]} if cell == "gru" else {"bias": params["bias"] + weights["bias_hh"]}
    params |= {"projection": weights["weight_hr"]} if projection else {}
    initial_state = RnnState(output_2BD[direction].numpy(), memory_2BH[direction].numpy()[:, : 5 * (cell == "lstm")])

    def compute_loss(params):
        inputs = x_LBD.numpy().swapaxes(0, 1), np.arange(6) < np.array(lengths)[:, None], initial_state
        y_BLD, state = RecurrentLayer(cell, 5, reverse, projection).apply({"params": params}, *inputs)
        return (y_BLD**2).sum(), (y_BLD, state)

    grads, (y_BLD, state) = jax.device_get(jax.jit(jax.grad(compute_loss, has_aux=True))(params))
    np.testing.assert_allclose(y_BLD.swapaxes(0, 1), y_LBD.detach(), atol=1e-5)
    for actual, counterpart in zip(state, final_state if cell == "lstm" else [final_state], strict=False):
        np.testing.assert_allclose(actual, counterpart[direction].detach(), atol=1e-5)
    names = {"input": "weight_ih", "recurrent": "weight_hh", "projection": "weight_hr"}
    for name, gradient in grads.items():
        counterpart = (names | {"bias": "bias_ih", "recurrent_bias": "bias_hh"})[name]
        np.testing.assert_allclose(gradient.T, reference_params[counterpart].grad, atol=1e-5)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_custom_vjp_handles_state_resets_and_padding(cell):
    sequences_BL = np.array([[1, 1, 2, 2, 2, 3, 0, 0], [1, 1, 0, 1, 0, 0, 0, 0], [0] * 8])
    x_BLD, module = np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32), BidirectionalLayer(cell, 5)
    params = make_random_params(module, x_BLD, sequences_BL)
    run = jax.jit(lambda params, x_BLD: module.apply(params, x_BLD, sequences_BL))
    check_grads(run, (params, x_BLD), order=1, modes=["rev"], eps=3e-3, atol=2e-3, rtol=2e-3)
    error = np.abs(
        jax.jit(BidirectionalLayer(cell, 5, "mixed").apply)(params, x_BLD, sequences_BL) - run(params, x_BLD)
    ).max()
    assert 0 < error < 0.02


@pytest.mark.filterwarnings("ignore:Using padding")
def test_textcnn_matches_pytorch():
    torch = pytest.importorskip("torch")
    module, tokens = ENCODERS["textcnn"].build(), make_tokens([Encoded([2, 7, 8, 9, 10, 3])], 1, 9)
    variables = make_random_params(module, tokens)
    params = jax.tree.map(torch.tensor, variables["params"])
    x_1DL = params["embeddings"]["words"][tokens.ids_BL[0, :6].tolist()].T[None]
    maps = [
        torch.conv1d(x_1DL, conv["kernel"].permute(2, 1, 0), conv["bias"], padding="same").relu().amax(-1)
        for conv in params["layer_0"].values()
    ]
    np.testing.assert_allclose(jax.jit(module.apply)(variables, tokens).pooled_BSD[0], torch.cat(maps, 1), atol=1e-5)


@pytest.mark.parametrize("weighting", ["tfidf", "counts"])
def test_bags_match_scikit_learn(weighting):
    text = pytest.importorskip("sklearn.feature_extraction.text")
    texts, unseen = ["the cat sat on the mat", "the dog", "cat and dog and bird"], ["zebra the the bird", "zebra"]
    tokenizer = train_word_tokenizer(texts, 100)
    reference = (text.TfidfVectorizer if weighting == "tfidf" else text.CountVectorizer)(
        vocabulary=tokenizer.tokens[5:]
    )
    model_config = config.MlpConfig(vocab_size=tokenizer.size, weighting=weighting)
    tokens = make_tokens([Encoded([2, *ids, 3]) for ids in tokenizer.encode(texts + unseen)], 5, 9)
    bags_BPV, _ = jax.jit(BagOfWords(model_config).apply)(
        {"params": {"weights": compute_word_weights(model_config, tokenizer, texts)}}, tokens
    )
    np.testing.assert_allclose(bags_BPV[:, 0, 5:], reference.fit(texts).transform(texts + unseen).toarray(), atol=1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text("abAé#' ", max_size=12), max_size=6))
def test_word_tokenizer_round_trips_its_training_text(texts):
    texts = [*texts, "b"]
    tokenizer = train_word_tokenizer(texts, 1000)
    assert tokenizer.fingerprint == train_word_tokenizer(texts[::-1], 1000).fingerprint
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert "".join(tokenizer.tokens[index] for index in ids) == text.lower().replace(" ", "")


def test_rare_and_unseen_words_are_unknown_after_reload(tmp_path):
    train_word_tokenizer(["Play play, playing s s"], 100, min_count=2).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert [tokenizer.tokens[index] for index in tokenizer.encode(["PLAY plays playing"])[0]] == [
        "play",
        *["[UNK]"] * 2,
    ]
