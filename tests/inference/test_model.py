import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bertjax
from bertjax.core.errors import BertjaxError

TEXTS = ["The bank of the river.", "", "playing [MASK] 🙂\x00", "a b " * 35, "x" * 500, *["who plays books?"] * 70]


@pytest.fixture(scope="module")
def base(published):
    return published("BertForPreTraining", num_hidden_layers=2)


@pytest.fixture(scope="module")
def bert(base):
    return bertjax.load(base[0])


def run_reference(made, *texts):
    _, model, tokenizer = made
    inputs = tokenizer(*([text] for text in texts), return_tensors="pt", truncation=True, max_length=80)
    return model(**inputs, output_hidden_states=True, output_attentions=True)


def test_features_and_embeddings_equal_transformers_in_order(base, bert):
    column = pytest.importorskip("pandas").Series(TEXTS, index=range(len(TEXTS), 0, -1))
    assert bert.tokenize(column) == base[2](TEXTS)["input_ids"]
    features, vectors = bert.features(column, layers="all"), bert.embed(iter(TEXTS))
    assert len(features) == len(vectors) == len(TEXTS)
    for index in (*range(6), -1):
        expected = np.concatenate(run_reference(base, TEXTS[index]).hidden_states)
        assert_allclose(features[index], expected, atol=1e-4)
        assert_allclose(vectors[index], expected[-1].mean(0), atol=1e-4)


def test_single_input_is_unwrapped_and_empty_input_gives_empty_result(base, bert):
    assert bert.tokenize(("a", "b")) == base[2]("a", "b")["input_ids"]
    assert_allclose(bert.features(("a b", "c")), run_reference(base, "a b", "c").hidden_states[-1][0], atol=1e-4)
    assert (bert.embed("a").shape, bert.embed(["a"]).shape, bert.embed([]).shape) == ((16,), (1, 16), (0, 16))
    assert bert.features([]) == bert.fill_mask([]) == []


def test_word_features_are_mean_of_token_features(bert):
    text = "Playing, Books"
    assert bert.words(text) == ["Playing", ",", "Books"]
    _, play, ing, comma, book, s, _ = bert.features(text)
    assert_allclose(bert.features(text, per="word"), [(play + ing) / 2, comma, (book + s) / 2], atol=1e-6)
    assert bert.features("", per="word").shape == (0, 16)


def test_similarity_is_cosine_similarity(bert):
    first_vector, second_vector = bert.embed(["a bank", "the river"])
    cosine = first_vector @ second_vector / np.linalg.norm(first_vector) / np.linalg.norm(second_vector)
    assert bert.similarity("a bank", "the river") == pytest.approx(cosine, abs=1e-5)
    assert_allclose(bert.similarity(["a bank", "the river"]), [[1, cosine], [cosine, 1]], atol=1e-5)


def test_long_text_is_never_truncated_silently(base, bert, capsys):
    words = list(np.random.default_rng(0).choice(list("abcdefgh"), 200))
    text = " ".join(words)
    assert_allclose(bert.embed(text), run_reference(base, text).hidden_states[-1][0].mean(0), atol=1e-4)
    assert "longer than 80 tokens" in capsys.readouterr().err

    rows = bert.features(text, layers="all")[-1]
    assert "windows" in capsys.readouterr().err
    assert len(rows) == len(bert.tokenize(text)) == 202
    first, second, last = (
        run_reference(base, " ".join(words[offset : offset + 78])).hidden_states[-1][0] for offset in (0, 39, 122)
    )
    assert_allclose(rows[:59], first[:59], atol=1e-4)
    assert_allclose(rows[59:98], second[20:59], atol=1e-4)
    assert_allclose(rows[-30:], last[-30:], atol=1e-4)
    for method in (bert.attention, bert.fill_mask):
        with pytest.raises(BertjaxError, match="203 tokens and the model takes 80"):
            method(text + " [MASK]")


def test_masks_next_sentences_and_attention_equal_transformers(base, bert):
    text = "the [MASK] of [MASK]"
    outputs = run_reference(base, text)
    for predictions, position in zip(bert.fill_mask(text, top_k=3), (2, 4), strict=True):
        probabilities, ids = outputs.prediction_logits[0, position].softmax(0).topk(3)
        assert [token for token, _ in predictions] == base[2].convert_ids_to_tokens(ids)
        assert_allclose([probability for _, probability in predictions], probabilities, atol=1e-5)
    assert_allclose(bert.attention(text), np.concatenate(outputs.attentions), atol=1e-5)
    assert bert.attention(text).tokens[:3] == ["[CLS]", "the", "[MASK]"]

    expected = [
        run_reference(base, "a bank", second).seq_relationship_logits[0].softmax(0)[0] for second in ("who?", "b")
    ]
    assert_allclose(bert.next_sentence(["a bank"] * 2, ["who?", "b"]), expected, atol=1e-5)
    assert bert.next_sentence("a bank", "b") == pytest.approx(expected[1].item(), abs=1e-5)


def test_lengths_share_few_executables_and_jax_config_is_restored(bert):
    before = dict(jax.config.values)
    for length in range(79):
        bert.embed("a " * length)
    assert len([shape for shape in bert._predictor._cache["embed"].executables if shape[0] == 1]) == 4
    assert jax.config.values == before


def test_assigned_parameters_are_used(base):
    bert = bertjax.load(base[0])
    before, params = bert.embed("a"), jax.tree.map(lambda leaf: leaf, bert.params)
    params["encoder"]["layer_1"]["feed_forward_norm"]["bias"] += 1
    bert.params = params
    assert_allclose(bert.embed("a"), before + 1, atol=1e-5)
    with pytest.raises(BertjaxError, match="differ in names or shapes"):
        bert.params = params["encoder"]


@pytest.mark.parametrize("dtype", ["mixed", "bfloat16"])
def test_reduced_precision_is_close_to_float32(base, bert, dtype):
    actual = bertjax.load(base[0], dtype=dtype).embed("the bank")
    assert actual.dtype == np.float32
    assert 2e-5 < np.abs(actual - bert.embed("the bank")).max() < 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bert: bert.embed(["a", float("nan")]), "Input 1 holds nan"),
        (lambda bert: bert.embed(None), "not NoneType"),
        (lambda bert: bert.embed({"a", "b"}), "not set"),
        (lambda bert: bert.features("a", layers=3), "from 0 .the embeddings. to 2"),
        (lambda bert: bert.features("a", per="letter"), "piece"),
        (lambda bert: bert.fill_mask("a"), "has no .MASK."),
        (lambda bert: bert.next_sentence("a"), "Give two texts"),
        (lambda bert: bert.predict("a"), "no task head"),
        (lambda bert: bertjax.load(bert.name, dtype="float16"), "bfloat16"),
        (lambda bert: bertjax.load(bert.name, max_length=81), "80 tokens at most"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(bert, call, message):
    with pytest.raises(BertjaxError, match=message):
        call(bert)


def test_import_does_not_load_jax():
    code = "import sys, bertjax; bertjax.predict, bertjax.bench; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_benchmark_embeddings_agree_across_three_libraries():
    for library in ("torch", "transformers", "onnxruntime"):
        pytest.importorskip(library)
    result = bertjax.bench("infer", sentences=50, onnx="Xenova/all-MiniLM-L6-v2")
    assert result["sentences"] == 50
    for library in ("transformers", "onnxruntime"):
        assert 0 < result[library]["largest_difference"] < 1e-4
