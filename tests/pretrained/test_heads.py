"""Import and export of each task head type, against transformers."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from pretrained.test_weights import without, write_model
from tiny_model import SMALL, SMALL_MODERN, SPECIALS, assert_close, build

import bertjax
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.types import Tokens
from bertjax.models.config import HeadConfig
from bertjax.pretrained.convert import to_transformers
from bertjax.pretrained.hf_config import to_hf_config
from bertjax.pretrained.task_heads import HF_CLASS_SUFFIXES, to_hf_head_config
from bertjax.runs.loading import open_model

IDS_BL = np.array([[2, 9, 17, 3, 30, 31, 3], [2, 50, 3, 8, 7, 60, 3]])
TYPES_BL = np.array([[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1]])
TOKENS = Tokens(IDS_BL, TYPES_BL, np.tile(np.arange(7), (2, 1)), np.ones_like(IDS_BL), np.zeros((2, 1), int))
LABELS = ("NA", "007", "<b>é|*", *"abcdefgh")  # More than ten, to detect lexicographic sorting of indices.
HEADS = {
    "single": HeadConfig(labels=LABELS),
    "multi": HeadConfig(labels=LABELS[:3], problem="multi"),
    "regression": HeadConfig(labels=("score",), problem="regression"),
    "tagging": HeadConfig(form="tagging", labels=("O", "B-X", "I-X")),
    "spans": HeadConfig(form="spans"),
    "choice": HeadConfig(form="choice"),
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def compute_bertjax_logits(model):
    loaded_model = open_model(model)
    return np.asarray(jax.jit(loaded_model.build_module().apply)({"params": loaded_model.params}, TOKENS))


def compute_reference_logits(folder):
    """Logits of the class that config.json names, which must load without missing weights."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, loading_info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not loading_info["missing_keys"]
    inputs = {"input_ids": IDS_BL} | ({} if name.startswith("Modern") else {"token_type_ids": TYPES_BL})
    with torch.no_grad():
        outputs = model(**{key: torch.tensor(ids[None] if "Choice" in name else ids) for key, ids in inputs.items()})
    return np.stack(outputs[:2], axis=-1) if "Answering" in name else outputs.logits.numpy()


def assert_same_logits(model, folder, tolerance=1e-5):
    actual = compute_bertjax_logits(model)
    np.testing.assert_allclose(actual, compute_reference_logits(folder).reshape(actual.shape), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", HEADS)
def test_head_round_trip_is_bitwise_identical(transformers, tmp_path, name):
    head, source, out = HEADS[name], tmp_path / "source", tmp_path / "out"
    entries = {"id2label": dict(enumerate(head.labels))} if head.labels else {}
    entries |= {"problem_type": "multi_label_classification"} if name == "multi" else {}
    dimensions = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    transformers.set_seed(0)
    config = transformers.BertConfig(vocab_size=65, **dimensions, **entries)
    reference = getattr(transformers, "Bert" + HF_CLASS_SUFFIXES[head.form])(config)
    for weight in reference.parameters():
        weight.data.normal_(0, 0.3)
    reference.save_pretrained(source)
    (source / "vocab.txt").write_text("\n".join(SPECIALS + [f"w{index}" for index in range(60)]))

    bertjax.export(source, out=out)
    loaded_model, reloaded_model = open_model(source), open_model(out)
    assert loaded_model.head == reloaded_model.head == head
    assert (
        loaded_model.output_activation
        == reloaded_model.output_activation
        == ("sigmoid" if name == "regression" else "identity")
    )
    assert ("pooler" in loaded_model.missing_modules) == head.per_token
    np.testing.assert_equal(
        *(safetensors.numpy.load_file(directory / "model.safetensors") for directory in (source, out))
    )
    assert transformers.AutoConfig.from_pretrained(out).id2label == config.id2label
    assert_same_logits(source, out)


def write_task_model(folder, config, head, **entries):
    kernel_DC = np.random.default_rng(1).normal(0, 0.3, (config.width, head.output_count)).astype(np.float32)
    params = {"encoder": build(config)[1]["encoder"], "head": {"kernel": kernel_DC, "bias": kernel_DC[0]}}
    tensors = to_transformers(config, flatten_dict(params, sep="/"), head)
    hf_config = (
        to_hf_config(config, head)
        | to_hf_head_config(head, "identity")
        | {"architectures": ["X" + HF_CLASS_SUFFIXES[head.form]]}
    )
    write_model(folder, lambda _: tensors, config, **hf_config | entries)
    return params


@pytest.mark.parametrize("name", ["single", "tagging", "spans", "choice"])
def test_modernbert_identity_transform_preserves_logits(transformers, tmp_path, name):
    config, head = replace(SMALL_MODERN, layers=1), replace(HEADS[name], stride=64, null_threshold=1.5)
    params = write_task_model(tmp_path, config, head)
    bertjax.export(tmp_path, out=tmp_path / "out")
    assert open_model(tmp_path / "out").head == head
    assert_close(open_model(tmp_path / "out").params, params, 0)
    assert_same_logits(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("entries", "squash"),
    [
        ({}, "identity"),
        ({"problem_type": None, "sentence_transformers": None}, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, "sigmoid"),
    ],
)
def test_single_output_head_preserves_activation(tmp_path, entries, squash):
    write_task_model(tmp_path, SMALL, HEADS["regression"], **entries)
    assert open_model(tmp_path).output_activation == squash


def test_model_card_escapes_labels_and_omits_local_paths(tmp_path):
    write_task_model(tmp_path, SMALL, HEADS["single"])
    bertjax.export(tmp_path, out=tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert r"NA, 007, &lt;b&gt;é\|\*" in card
    assert str(tmp_path) not in card
    assert pytest.importorskip("huggingface_hub").ModelCard(card).data.pipeline_tag == "text-classification"


def test_encoder_only_export_omits_head(tmp_path):
    params = write_task_model(tmp_path, SMALL, HEADS["tagging"])
    assert bertjax.export(tmp_path, out=tmp_path / "out", encoder_only=True)["architecture"] == "BertModel"
    assert_close(open_model(tmp_path / "out").params, {"encoder": params["encoder"]}, 0)


def test_head_unsupported_by_transformers_is_rejected():
    for config, features in ((SMALL, "mix"), (SMALL, "last"), (replace(SMALL, pooler=False), "published")):
        with pytest.raises(ConfigError, match="--encoder_only"):
            to_hf_config(config, replace(HEADS["single"], features=features))


def test_missing_or_mismatched_head_tensor_is_named(tmp_path):
    write_model(tmp_path, architectures=["BertForSequenceClassification"])
    with pytest.raises(DataError, match=r"lacks classifier\.weight"):
        _ = open_model(tmp_path).params
    write_task_model(tmp_path, SMALL, HEADS["single"], id2label={0: "a", 1: "b"})
    with pytest.raises(DataError, match=r"classifier\.weight has shape"):
        _ = open_model(tmp_path).params
    write_task_model(tmp_path, SMALL, HEADS["single"], id2label={1: "a", 2: "b"})
    with pytest.raises(DataError, match="id2label"):
        open_model(tmp_path)
    write_task_model(tmp_path, replace(SMALL, pooler=False), HEADS["tagging"])
    entries = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(entries))
    with pytest.raises(DataError, match=r"lacks bert\.pooler"):
        _ = open_model(tmp_path).params


def test_headless_model_retains_pooler(tmp_path):
    loaded_model = open_model(write_model(tmp_path, without("cls.")))
    assert (loaded_model.missing_modules, loaded_model.get_inference_config().pooler) == (
        ["masked-word head", "next-sentence head"],
        True,
    )
    features = jax.eval_shape(loaded_model.build_module().apply, {"params": loaded_model.params}, TOKENS)
    assert features.pooled_BSD.shape == (2, 1, SMALL.width)
