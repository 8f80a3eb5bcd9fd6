"""Published models against transformers, in float32. Run with -s to see the largest differences."""

import jax
import numpy as np
import pytest
from text.test_tokenizer import AWKWARD

import bertjax
from bertjax.core.types import Tokens
from bertjax.data.readers import read_documents
from bertjax.runs.loading import open_model

pytestmark = pytest.mark.network
LENGTH = 48
ODD = [*AWKWARD, "👩‍👩‍👧 🇫🇷 ❤️ \x07\x1b[0m\ufeff\ufffd", "pneumonoultramicroscopicsilicovolcanoconiosis" * 2]
QUICK_MODELS = [
    "google/bert_uncased_L-2_H-128_A-2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
]
LARGE = "google-bert/bert-large-uncased"
MODELS = [
    *QUICK_MODELS,
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "dslim/bert-base-NER",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",  # XLM-R's tokenizer on BERT's layers.
    LARGE,
]


def mark_slow_models(names):
    return [pytest.param(name, marks=[] if name in QUICK_MODELS else [pytest.mark.slow]) for name in names]


def get_tolerance(name, output_name):
    """The bounds that README.md and docs/interchange.md state."""
    if output_name == "prediction_logits":
        return 1e-3 if name == LARGE else 2e-4
    return 2e-4 if name == LARGE else 1e-4


@pytest.fixture(scope="module")
def texts(data):
    languages = [document.text for document in read_documents(data / "multilingual" / "udhr")]
    english = [document.text for document, _ in zip(read_documents(data / "wikipedia_en"), range(4), strict=False)]
    return {"all": ODD + english + languages, "some": ODD + english + languages[:: len(languages) // 8]}


@pytest.mark.parametrize("name", mark_slow_models(MODELS))
def test_ids_and_outputs_match_transformers(texts, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer, loaded_model = transformers.AutoTokenizer.from_pretrained(name), open_model(name)
    assert bertjax.load(name).tokenize(texts["all"]) == tokenizer(texts["all"])["input_ids"]

    second_texts = texts["some"][::-1] if loaded_model.head and loaded_model.head.problem == "regression" else None
    inputs = tokenizer(
        texts["some"], second_texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
    )
    ids_BL, mask_BL = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy()
    types_BL = np.asarray(inputs.get("token_type_ids", 0 * ids_BL))
    tokens = Tokens(ids_BL, types_BL, np.arange(LENGTH) * mask_BL, mask_BL, 0 * ids_BL[:, :1])
    module, mask_BL = loaded_model.build_module(), mask_BL > 0
    if loaded_model.head:
        model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    else:
        model_class = transformers.AutoModel if loaded_model.missing_modules else transformers.AutoModelForPreTraining

    def compute_outputs(module):
        return module.encoder(tokens).tokens_BLD, module(tokens)

    last_BLD, outputs = jax.jit(lambda params: module.apply({"params": params}, method=compute_outputs))(
        loaded_model.params
    )
    actual_outputs = {"last layer": last_BLD[mask_BL]}
    if loaded_model.head:
        actual_outputs["logits"] = outputs[mask_BL] if loaded_model.head.per_token else outputs[:, 0]
    elif loaded_model.missing_modules:
        actual_outputs["pooler_output"] = outputs.pooled_BSD[:, 0]
    else:
        actual_outputs["seq_relationship_logits"] = outputs.nsp_logits_BS2[:, 0]
        actual_outputs["prediction_logits"] = outputs.words.compute_logits()[mask_BL]

    with torch.no_grad():
        expected = model_class.from_pretrained(name, dtype=torch.float32)(**inputs, output_hidden_states=True)
    expected = {**expected, "last layer": expected.hidden_states[-1]}
    errors = {}
    for output_name, actual in actual_outputs.items():
        reference = expected[output_name].numpy()
        errors[output_name] = np.abs(actual - (reference[mask_BL] if reference.ndim == 3 else reference)).max()
    print(name, {output_name: f"{error:.2e}" for output_name, error in errors.items()})
    assert all(error < get_tolerance(name, output_name) for output_name, error in errors.items()), errors


@pytest.mark.parametrize("name", mark_slow_models(name for name in MODELS if name.startswith("sentence")))
def test_embeddings_match_sentence_transformers(texts, name):
    sample_texts = [text[:2000] for text in texts["some"]]
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(sample_texts)
    np.testing.assert_allclose(bertjax.load(name).embed(sample_texts), expected, atol=1e-5)
