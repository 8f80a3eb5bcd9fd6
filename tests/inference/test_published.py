"""The API's inference path (packing, transposed kernels, threads) on published weights."""

import numpy as np
import pytest

import bertjax

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.network

BASE_MODELS = ["google-bert/bert-base-uncased", "dslim/bert-base-NER"]
TEXTS = [
    "Angela Merkel flew from Berlin to New York.",
    "",
    "Größe, naïve, 東京タワー, мир 🙂\x00\u200b " + "x" * 150,
    " ".join(f"Sentence number {index} sat on the bank of the river." for index in range(25)),
]


@pytest.mark.parametrize(
    "name", ["google/bert_uncased_L-2_H-128_A-2", *(pytest.param(name, marks=pytest.mark.slow) for name in BASE_MODELS)]
)
def test_features_match_transformers_batched_and_unbatched(name):
    bert, tokenizer = bertjax.load(name), transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    assert bert.tokenize(TEXTS) == tokenizer(TEXTS)["input_ids"]
    for text, actual in zip([*TEXTS, TEXTS[0]], [*bert.features(TEXTS), bert.features(TEXTS[0])], strict=True):
        expected = reference(**tokenizer([text], return_tensors="pt")).last_hidden_state[0].numpy()
        assert np.abs(actual - expected).max() < 1e-4


def test_cross_encoder_scores_match_transformers():
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("Where did Merkel fly?", text) for text in TEXTS]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(pairs, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[:, 0].tolist()
    assert [result["label"] for result in bertjax.load(name).predict(pairs)] == pytest.approx(expected, abs=1e-4)
