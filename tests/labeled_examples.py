"""A tiny model in a Hugging Face directory, and tasks that it can learn in a few steps."""

import contextlib
import json
import signal
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from tiny_model import SMALL, SPECIALS

from bertjax.core.errors import Interrupted
from bertjax.models.heads import BertForPretraining, compute_parameter_shapes
from bertjax.models.task_head import EncoderWithTaskHead
from bertjax.pretrained.convert import to_transformers
from bertjax.pretrained.hf_config import to_hf_config
from bertjax.pretrained.task_heads import HF_CLASS_SUFFIXES, to_hf_head_config
from bertjax.tasks.finetuning.batches import LabeledDataset
from bertjax.text.wordpiece import WordPiece

FILLER, KEYS = [f"w{index}" for index in range(12)], ["red", "green", "blue"]
LABELS = dict(zip(KEYS, ["NA", "007", "b"], strict=True))
LEARN = {
    "train.steps": 60,
    "train.learning_rate": 1e-2,
    "train.batch_size": 16,
    "model.dropout": 0,
    "model.attention_dropout": 0,
}


@contextlib.contextmanager
def interrupt_at_step(step, dataset_type=LabeledDataset):
    """Expect the block's training to stop on a SIGINT, which is raised when the batch of `step` is built."""
    build_batch = dataset_type.batch

    def build_batch_and_interrupt(self, seed, start, size, *rest):
        if start == step * size:
            signal.raise_signal(signal.SIGINT)
        return build_batch(self, seed, start, size, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(dataset_type, "batch", build_batch_and_interrupt)
        yield


def write_model(folder, head=None):
    tokenizer = WordPiece([*SPECIALS, *FILLER, *KEYS])
    config, rng = (
        replace(SMALL, layers=1, width=16, vocab_size=tokenizer.size, max_positions=32),
        np.random.default_rng(0),
    )
    module = EncoderWithTaskHead(config.build(), head) if head else BertForPretraining(config.build())

    def sample_param(path, leaf):
        std = {"words": 1, "kernel": 0.2}.get(path[-1].key, 0.02)
        return (rng.normal(0, std, leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    params = flatten_dict(jax.tree.map_with_path(sample_param, compute_parameter_shapes(module)), sep="/")
    tokenizer.save(folder)
    head_config = (
        to_hf_head_config(head, "identity") | {"architectures": ["Bert" + HF_CLASS_SUFFIXES[head.form]]} if head else {}
    )
    (folder / "config.json").write_text(json.dumps(to_hf_config(config, head) | head_config))
    safetensors.numpy.save_file(to_transformers(config, params, head), folder / "model.safetensors")
    return folder


def sentences(count, seed=0, longest=8):
    """Yields each sentence's words, and the one word from `KEYS` among them."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        words, key = [*map(str, rng.choice(FILLER, rng.integers(3, longest)))], KEYS[index % 3]
        words.insert(rng.integers(len(words) + 1), key)
        yield words, key


def write_table(path, count, seed=0, labels=LABELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "text,label\n" + "".join(f"{' '.join(words)},{labels[key]}\n" for words, key in sentences(count, seed))
    )
    return path


def write_questions(path, count, seed=0):
    """The answer is the key, unless that is blue."""
    paragraphs = []
    for index, (words, key) in enumerate(sentences(count, seed, longest=40)):
        context = " ".join(words)
        answers = [{"text": key, "answer_start": context.index(key)}] * (key != "blue")
        question = {"id": f"q{index}", "question": "w0", "answers": answers, "is_impossible": not answers}
        paragraphs.append({"context": context, "qas": [question]})
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "t", "paragraphs": paragraphs}]}))
