"""GPT against transformers."""

import json

import jax
import numpy as np
import pytest

import bertjax
from bertjax.data.sequence_packing import Encoded, PackingLayout, pack_sequences
from bertjax.text.tokenizer import load_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

NAME = "openai-community/openai-gpt"
TEXTS = ["The café isn't open on Sundays, she said.", "Unbelievably, 12,345 zebras—北京!\nNo [SEP] here."]


def assert_matches_transformers(source, tokens):
    model, reference = bertjax.load(source), transformers.OpenAIGPTLMHeadModel.from_pretrained(source).eval()
    (ids,) = model.tokenizer.encode(TEXTS[:1])
    inputs = pack_sequences([Encoded(ids)], PackingLayout(*np.zeros((3, 1), int)), (1, 32, 1), model.tokenizer.pad_id)
    (vocabulary_logits,) = jax.jit(model.module.apply)({"params": model.params}, inputs).logits
    logits = np.asarray(vocabulary_logits.compute_logits())[0, : len(ids), : reference.config.vocab_size]
    with torch.no_grad():
        error = np.abs(logits - reference(torch.tensor([ids])).logits[0].numpy()).max()
        for _ in range(tokens):  # Greedy decoding without a KV cache.
            ids.append(1 + int(reference(torch.tensor([ids])).logits[0, -1, 1:].argmax()))
    print(f"The logits differ by at most {error:.1e}.")
    assert error < 1e-3
    assert model.generate(TEXTS[0], tokens, temperature=0) == model.tokenizer.decode(ids)
    return model


@pytest.mark.network
def test_tokenizer_matches_transformers_and_round_trips(tmp_path):
    tokenizer = load_tokenizer(NAME)
    assert tokenizer.encode(TEXTS) == transformers.AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]
    assert tokenizer.encode_flat(TEXTS)[0].tolist() == [token for ids in tokenizer.encode(TEXTS) for token in ids]
    tokenizer.save(tmp_path)
    assert load_tokenizer(tmp_path).fingerprint == tokenizer.fingerprint


@pytest.mark.network
def test_small_gpt_matches_transformers_logits_and_text(tmp_path):
    torch.manual_seed(0)
    model = transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(n_layer=2, n_embd=16, n_head=2))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5)
    model.save_pretrained(tmp_path)
    load_tokenizer(NAME).save(tmp_path)
    assert assert_matches_transformers(tmp_path, 6).words("Unbelievably, zebras") == ["Unbelievably", ",", "zebras"]

    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_layer": 1}))
    with pytest.raises(bertjax.BertjaxError, match=r"holds h\.1"):
        bertjax.load(tmp_path)


@pytest.mark.slow
@pytest.mark.network
def test_published_gpt_matches_transformers_logits_and_text():
    assert_matches_transformers(NAME, 12)
