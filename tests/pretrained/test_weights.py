import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from tiny_model import SMALL, SMALL_MODERN, SPECIALS, assert_close, build

from bertjax.core.errors import BertjaxError, DataError
from bertjax.pretrained.convert import to_transformers
from bertjax.pretrained.hf_config import to_hf_config
from bertjax.runs.loading import open_model

QUERY = "bert.encoder.layer.1.attention.self.query.weight"
WORDS = "bert.embeddings.word_embeddings.weight"


def write_model(folder, change=dict, config=SMALL, pieces=100, **entries):
    tensors = change(to_transformers(config, flatten_dict(build(config)[1], sep="/")))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(to_hf_config(config) | entries))
    (folder / "vocab.txt").write_text("\n".join(SPECIALS + [f"w{index}" for index in range(pieces)]))
    return folder


def without(*prefixes):
    return lambda tensors: {name: value for name, value in tensors.items() if not name.startswith(prefixes)}


def make_renamer(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [
        make_renamer("LayerNorm.weight", "LayerNorm.gamma"),
        make_renamer("LayerNorm.bias", "LayerNorm.beta"),
        make_renamer("bert.", ""),
        make_renamer("cls.predictions.bias", "cls.predictions.decoder.bias"),
        lambda tensors: tensors | {"cls.predictions.decoder.weight": tensors[WORDS]},
        lambda tensors: tensors | {"bert.embeddings.position_ids": np.arange(64), "classifier.bias": np.ones(2)},
    ],
)
def test_tensor_name_variants_load_identical_weights(tmp_path, change):
    assert_close(open_model(write_model(tmp_path, change)).params, build(SMALL)[1], 0)


@pytest.mark.parametrize("config", [SMALL, SMALL_MODERN, replace(SMALL_MODERN, window=None, global_every=3)])
def test_architecture_round_trips(tmp_path, config):
    loaded_model = open_model(write_model(tmp_path, config=config))
    expected = replace(config, feed_forward_width=128, dropout=0.1, attention_dropout=0.1, dtype="auto")
    assert (loaded_model.config, loaded_model.missing_modules) == (expected, [])
    assert_close(loaded_model.params, build(config)[1], 0)


def test_bfloat16_files_are_read(tmp_path):
    directory = write_model(tmp_path, lambda tensors: {name: v.astype(jnp.bfloat16) for name, v in tensors.items()})
    assert_close(open_model(directory).params, build(SMALL)[1], 4e-3)


def test_absent_optional_modules_are_listed(tmp_path):
    loaded_model = open_model(write_model(tmp_path, without("bert.pooler", "cls.seq_relationship")))
    assert loaded_model.missing_modules == ["pooler", "next-sentence head"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"change": without(QUERY)}, f"lacks {QUERY}"),
        ({"change": without("cls.predictions.transform.dense.bias")}, "lacks cls.predictions.transform.dense.bias"),
        ({"change": lambda tensors: tensors | {QUERY: tensors[QUERY][:5]}}, f"{QUERY} has shape"),
        ({"change": lambda tensors: tensors | {QUERY: tensors[QUERY] * np.nan}}, "not finite"),
        ({"change": lambda tensors: tensors | {"cls.predictions.decoder.weight": -tensors[WORDS]}}, "tied"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"model_type": "roberta"}, "type roberta"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "silu"}, "silu"),
        ({"pieces": 300}, "only 200 rows"),
    ],
)
def test_invalid_checkpoint_error_names_the_cause(tmp_path, options, said):
    with pytest.raises(DataError, match=said):
        _ = open_model(write_model(tmp_path, **options)).params


def test_truncated_safetensors_file_raises(tmp_path):
    file = write_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DataError, match="damaged"):
        _ = open_model(tmp_path).params


@pytest.mark.parametrize("config", [replace(SMALL, gated=True), replace(SMALL_MODERN, biases=True)])
def test_architecture_unsupported_by_transformers_is_rejected(config):
    with pytest.raises(BertjaxError, match="no architecture"):
        to_hf_config(config)
