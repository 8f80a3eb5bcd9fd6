"""bertjax's model against transformers', with weights from each library."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from tiny_model import SMALL, SMALL_MODERN, build, packed_batch

import bertjax
from bertjax.data.rows import unpack_batch
from bertjax.pretrained.convert import to_transformers
from bertjax.pretrained.hf_config import to_hf_config
from bertjax.tasks.pretraining import compute_pretraining_losses

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BASE = "google-bert/bert-base-uncased"
TINY = "google/bert_uncased_L-2_H-128_A-2"


def assert_same_outputs_and_gradients(model, params, reference, packed, tolerance):
    """bertjax gets the packed batch, and transformers the same sequences unpacked."""
    config, unpacked = model.encoder.config, unpack_batch(packed)

    def compute_loss(params):
        outputs = model.apply({"params": params}, packed.inputs)
        terms = compute_pretraining_losses(outputs, packed)
        total = sum((terms[name] * weights).sum() / weights.sum() for name, weights in packed.weights.items())
        return total, (outputs.words.compute_logits(), outputs.nsp_logits_BS2)

    (total, (logits_BMV, next_BS2)), gradient = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(params)

    rows, masked_indices = np.nonzero(unpacked.weights["mlm"])
    positions = unpacked.inputs.slots_BM[rows, masked_indices]
    labels = np.full(unpacked.inputs.ids_BL.shape, -100)
    labels[rows, positions] = unpacked.targets["mlm"][rows, masked_indices]
    inputs = {"input_ids": unpacked.inputs.ids_BL, "attention_mask": unpacked.inputs.sequences_BL > 0, "labels": labels}
    if config.pooler:
        inputs |= {"token_type_ids": unpacked.inputs.types_BL, "next_sentence_label": unpacked.targets["nsp"][:, 0]}
    outputs = reference.eval()(**{name: torch.tensor(value).long() for name, value in inputs.items()})
    outputs.loss.backward()

    expected = outputs[1].detach().numpy()[rows, positions]
    np.testing.assert_allclose(np.asarray(logits_BMV)[packed.weights["mlm"] > 0], expected, atol=tolerance, rtol=0)
    if config.pooler:
        actual = np.asarray(next_BS2)[packed.weights["nsp"] > 0]
        np.testing.assert_allclose(actual, outputs.seq_relationship_logits.detach(), atol=tolerance, rtol=0)
    assert float(total) == pytest.approx(outputs.loss.item(), rel=1e-5)
    actual = to_transformers(config, flatten_dict(jax.device_get(gradient), sep="/"))
    expected_gradients = {
        name: weight.grad.numpy() for name, weight in reference.named_parameters(remove_duplicate=False)
    }
    assert len(actual) >= len(list(reference.parameters()))
    for name, value in actual.items():
        assert (
            np.linalg.norm(value - expected_gradients[name])
            <= tolerance * np.linalg.norm(expected_gradients[name]) + 1e-5
        ), name


@pytest.mark.slow
@pytest.mark.network
def test_published_base_matches_logits_and_gradients():
    bert = bertjax.load(BASE)
    reference = transformers.BertForPreTraining.from_pretrained(BASE)
    assert_same_outputs_and_gradients(bert.module, bert.params, reference, packed_batch(bert.config, rows=3), 1e-3)


@pytest.mark.parametrize(
    "config",
    [SMALL, replace(SMALL, activation="relu", norm_epsilon=1e-2), SMALL_MODERN, replace(SMALL_MODERN, window=None)],
    ids=["bert", "relu", "modern-local", "modern"],
)
def test_transformers_builds_equivalent_model_from_hf_config(config):
    model, params = build(config)
    entries = to_hf_config(config) | {f"{name}_token_id": None for name in ("pad", "bos", "eos", "cls", "sep")}
    model_class = transformers.AutoModelForPreTraining if config.pooler else transformers.AutoModelForMaskedLM
    reference = model_class.from_config(transformers.AutoConfig.for_model(**entries))
    tensors = to_transformers(config, flatten_dict(params, sep="/"))
    loaded = reference.load_state_dict({name: torch.tensor(value) for name, value in tensors.items()}, strict=False)
    assert not loaded.unexpected_keys
    assert all("decoder" in name for name in loaded.missing_keys)
    assert_same_outputs_and_gradients(model, params, reference, packed_batch(config), 1e-4)


@pytest.mark.network
def test_fill_mask_matches_transformers():
    text = "I went to the [MASK] to borrow a [MASK]."
    expected = transformers.pipeline("fill-mask", TINY, device="cpu")(text, top_k=3)
    for actual, expected_row in zip(bertjax.load(TINY).fill_mask(text, top_k=3), expected, strict=True):
        assert actual == [
            (prediction["token_str"], pytest.approx(prediction["score"], abs=1e-4)) for prediction in expected_row
        ]
