"""Weights in shards, in PyTorch's pickles and in Google's checkpoints."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrained.test_weights import QUERY, write_model
from tiny_model import SMALL, assert_close, build

from bertjax.core.errors import DataError
from bertjax.pretrained.tensor_files import read_tensors
from bertjax.pretrained.tf_checkpoint import read_tf_checkpoint
from bertjax.runs.loading import open_model

# Saved by TensorFlow 2.22's tf.compat.v1.train.Saver, under the names of Google's BERT, with Adam's slots and a step.
GOOGLE = Path(__file__).with_name("google_release")
INDEX, DATA = "bert_model.ckpt.index", "bert_model.ckpt.data-00000-of-00001"


def make_expected_tensor(name, *shape):
    return (zlib.crc32(name.encode()) % 1000 + np.arange(np.prod(shape)).reshape(shape)) / 1024


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        ("encoder/embeddings/words", "bert/embeddings/word_embeddings", (10, 4)),
        ("encoder/embeddings/norm/scale", "bert/embeddings/LayerNorm/gamma", (4,)),
        ("encoder/layer_1/attention/key/kernel", "bert/encoder/layer_1/attention/self/key/kernel", (4, 4)),
        ("encoder/layer_0/feed_forward/up/kernel", "bert/encoder/layer_0/intermediate/dense/kernel", (4, 6)),
        ("encoder/layer_1/feed_forward_norm/bias", "bert/encoder/layer_1/output/LayerNorm/beta", (4,)),
        ("mlm/bias", "cls/predictions/output_bias", (10,)),
        ("nsp/kernel", "cls/seq_relationship/output_weights", (2, 4)),
    ],
)
def test_google_release_directory_loads(ours, theirs, shape):
    loaded_model, expected = open_model(GOOGLE), make_expected_tensor(theirs, *shape)
    assert (loaded_model.missing_modules, loaded_model.config.activation, loaded_model.tokenizer.cased) == (
        [],
        "gelu",
        False,
    )
    actual = flatten_dict(loaded_model.params, sep="/")[ours]
    np.testing.assert_array_equal(actual, expected.T if ours == "nsp/kernel" else expected)


@pytest.mark.parametrize("name", [INDEX, DATA])
def test_truncated_tf_checkpoint_raises(tmp_path, name):
    file = shutil.copytree(GOOGLE, tmp_path / "copy") / name
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(DataError, match="damaged"):
        _ = open_model(file.parent).params


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(0, (GOOGLE / INDEX).stat().st_size - 1), st.integers(1, 255))
def test_corrupt_index_byte_is_detected_or_has_no_effect(tmp_path_factory, at, flip):
    directory = shutil.copytree(GOOGLE, tmp_path_factory.getbasetemp() / "flipped", dirs_exist_ok=True)
    content = bytearray((directory / INDEX).read_bytes())
    content[at] ^= flip
    (directory / INDEX).write_bytes(content)
    try:
        tensors = read_tf_checkpoint(directory / INDEX)
    except DataError:
        return
    np.testing.assert_equal(tensors, read_tf_checkpoint(GOOGLE / INDEX))


def extract_model_tensors(folder):
    tensors = safetensors.numpy.load_file(write_model(folder) / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return tensors


def save_pickle(tensors, path, **options):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.tensor(value) for name, value in tensors.items()}, path, **options)


@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", safetensors.numpy.save_file), ("pytorch_model.bin", save_pickle)]
)
def test_shards_are_merged_and_missing_shard_is_named(tmp_path, name, save):
    tensors = extract_model_tensors(tmp_path)
    weight_map = {key: name.replace(".", f"-0000{1 + (key < QUERY)}-of-00002.") for key in tensors}
    for shard in set(weight_map.values()):
        save({key: tensors[key] for key in tensors if weight_map[key] == shard}, tmp_path / shard)
    (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_close(open_model(tmp_path).params, build(SMALL)[1], 0)
    (tmp_path / weight_map[QUERY]).unlink()
    with pytest.raises(DataError, match=f"lacks {weight_map[QUERY]}"):
        _ = open_model(tmp_path).params


@pytest.mark.parametrize("zipped", [True, False])
def test_zip_and_legacy_pytorch_formats_load(tmp_path, zipped):
    save_pickle(extract_model_tensors(tmp_path), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_close(open_model(tmp_path).params, build(SMALL)[1], 0)


def test_legacy_format_restores_views_and_dtypes(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "pytorch_model.bin"
    matrix = torch.arange(24.0).reshape(4, 6)
    expected = torch.nn.Linear(2, 3).state_dict(keep_vars=True)  # An OrderedDict of parameters, with metadata.
    expected |= {"transposed": matrix.T, "slice": matrix[1:, 2::2], "ids": torch.arange(5).expand(1, -1)}
    expected |= {"half": matrix.half(), "bfloat": matrix.bfloat16(), "scalar": matrix[1, 1]}
    torch.save(expected, path, _use_new_zipfile_serialization=False)
    np.testing.assert_equal(
        read_tensors(str(tmp_path)), {name: tensor.detach().float().numpy() for name, tensor in expected.items()}
    )
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match="damaged"):
        read_tensors(str(tmp_path))


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_pickle_is_not_executed(tmp_path, zipped):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    extract_model_tensors(tmp_path)
    pytest.importorskip("torch").save(
        {QUERY: Touch()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    with pytest.raises(DataError, match="more than tensors"):
        _ = open_model(tmp_path).params
    assert not (tmp_path / "ran").exists()


def test_missing_weights_error_lists_expected_files(tmp_path):
    extract_model_tensors(tmp_path)
    with pytest.raises(DataError, match=r"holds no weights.*pytorch_model\.bin"):
        _ = open_model(tmp_path).params
