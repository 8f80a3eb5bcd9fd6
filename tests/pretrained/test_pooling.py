"""sentence-transformers' pooling files, against that library."""

import json

import jax
import numpy as np
import pytest
from pretrained.test_weights import without, write_model

import bertjax
from bertjax.core.errors import DataError
from bertjax.core.types import Tokens
from bertjax.pretrained.pooling import POOLING_MODES, Pooling
from bertjax.runs.loading import open_model

TEXTS = ["w1 w2 w3", "", "w5 " * 9, "w7"]


def write_modules(folder, *kinds, **pooling):
    modules = [{"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"} for i, kind in enumerate(kinds)]
    (write_model(folder) / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


def test_packing_does_not_affect_any_pooling_mode():
    x_BLD = np.random.default_rng(0).normal(size=(1, 8, 3)).astype(np.float32)
    sequences, positions = np.array([[1, 1, 1, 2, 2, 2, 2, 0]]), np.array([[0, 1, 2, 0, 1, 2, 3, 0]])
    tokens = Tokens(None, None, positions, sequences, np.array([[0, 3, 0]]))
    (pooled_SD,) = jax.jit(Pooling(POOLING_MODES).__call__)(x_BLD, tokens)
    for vector, x in zip(pooled_SD, (x_BLD[0, :3], x_BLD[0, 3:7]), strict=False):
        weighted = np.average(x, axis=0, weights=np.arange(len(x)) + 1)
        expected = [x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]]
        np.testing.assert_allclose(vector, np.concatenate(expected), atol=1e-6)
    assert np.isfinite(pooled_SD).all()


def test_legacy_mode_flags_are_parsed(tmp_path):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    directory = write_modules(tmp_path, "Transformer", "Pooling", "Normalize", **flags)
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    loaded_model = open_model(directory)
    assert (loaded_model.pooling.modes, loaded_model.pooling.normalize, loaded_model.max_length) == (
        ("cls", "mean"),
        True,
        20,
    )


@pytest.mark.parametrize(("kind", "mode", "said"), [("LSTM", "mean", "LSTM"), ("Normalize", "median", "median")])
def test_unsupported_module_or_mode_is_named(tmp_path, kind, mode, said):
    with pytest.raises(DataError, match=said):
        _ = open_model(write_modules(tmp_path, "Transformer", "Pooling", kind, pooling_mode=mode)).pooling


@pytest.mark.parametrize("modes", [POOLING_MODES, ("mean", "cls")])
def test_embeddings_match_sentence_transformers_before_and_after_export(tmp_path, modes):
    library, torch = pytest.importorskip("sentence_transformers"), pytest.importorskip("torch")
    module_classes = library.sentence_transformer.modules
    torch.manual_seed(0)
    modules = [
        module_classes.Transformer(str(write_model(tmp_path, without("cls."))), max_seq_length=8),
        module_classes.Pooling(32, modes),
        module_classes.Dense(32 * len(modes), 10),
        module_classes.Dense(10, 6, bias=False, activation_function=torch.nn.Identity()),
        module_classes.Normalize(),
    ]
    source, out = str(tmp_path / "source"), str(tmp_path / "out")
    library.SentenceTransformer(modules=modules).save(source, create_model_card=False)
    bertjax.export(source, out=out)
    expected = library.SentenceTransformer(source).encode(TEXTS)
    np.testing.assert_array_equal(library.SentenceTransformer(out).encode(TEXTS), expected)
    for directory in (source, out):
        np.testing.assert_allclose(bertjax.load(directory).embed(TEXTS), expected, atol=1e-5)
