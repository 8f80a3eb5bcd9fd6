"""Small models, corpora and runs for the tests."""

import json
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from bertjax.data.config import RowsConfig
from bertjax.data.rows import make_synthetic_batch
from bertjax.models.bert import Bert
from bertjax.models.config import MODERNBERT_FIELDS, ModelConfig
from bertjax.models.heads import BertForPretraining, compute_parameter_shapes

SMALL = ModelConfig(
    vocab_size=200, layers=2, width=32, heads=2, max_positions=64, dropout=0, attention_dropout=0, dtype="float32"
)
SMALL_MODERN = replace(SMALL, **MODERNBERT_FIELDS, layers=3, window=4, global_every=2)
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
# A run that compiles and trains in a few seconds, with dropout on.
QUICK = {
    **{"model.layers": 1, "model.width": 16, "model.heads": 2, "model.max_positions": 64, "task.max_length": 32},
    **{"train.batch_size": 8, "train.steps": 6, "train.log_every": 1, "task.eval_tokens": 512},
}


def build(config, seed=0):
    """A model whose parameters are all large and distinct: zero biases and unit scales would hide bugs."""
    model, rng = BertForPretraining(Bert(config)), np.random.default_rng(seed)

    def sample_param(path, leaf):
        return (rng.normal(0, 0.2, leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    return model, jax.tree.map_with_path(sample_param, compute_parameter_shapes(model))


def packed_batch(config=SMALL, rows=8, length=48):
    pairs = "nsp" if config.pooler else "none"
    return make_synthetic_batch(RowsConfig(max_length=length, pairs=pairs), config.vocab_size, rows, 0, lengths="mixed")


def assert_close(actual, expected, tolerance):
    actual, expected = flatten_dict(actual, sep="/"), flatten_dict(expected, sep="/")
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def write_topics(folder, documents=60, words=60, seed=0):
    """Write a corpus in which each document samples from 4 of `words` word types, and its vocabulary."""
    rng = np.random.default_rng(seed)
    names = [f"w{index}" for index in range(words)]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "topics.txt").open("w") as file:
        for _ in range(documents):
            topic = rng.choice(names, 4, replace=False)
            file.writelines(" ".join(rng.choice(topic, rng.integers(6, 14))) + "\n" for _ in range(30))
            file.write("\n")
    (folder / "vocab.txt").write_text("\n".join(SPECIALS + names) + "\n")
    return {"text": folder / "topics.txt", "vocab": folder / "vocab.txt", "layout": "sentences"}


def command(name, *, set=(), **options):
    flags = [f"--{flag}={value}" for flag, value in options.items()]
    flags += [f"--set={path}={value}" for path, value in dict(set).items()]
    return [sys.executable, "-m", "bertjax", *name.split(), *flags, "--json"]


def run_command(name, **options):
    result = subprocess.run(command(name, **options), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
