"""Synthetic corpora in which no id occurs twice, so that each token of a batch identifies its corpus offset."""

import functools
from typing import NamedTuple

import numpy as np

from bertjax.data.rows import sequences
from bertjax.data.store import Store, write_store
from bertjax.text.tokenizer import WordPiece

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK = range(5)
SIZE = 60_000


@functools.cache
def tokenizer(size=SIZE):
    """About one id in four continues a word."""
    is_continuation = np.random.default_rng(0).random(size) < 0.25
    return WordPiece(SPECIALS + [f"##{index}" if is_continuation[index] else f"w{index}" for index in range(5, size)])


class Text(NamedTuple):
    store: Store
    document: np.ndarray  # By id.
    opens: np.ndarray  # By id: whether it starts a sentence.


def write(path, shape, *, first=5, size=SIZE, **options):
    """`shape` lists each document's sentence lengths."""
    document_ids, is_sentence_start, documents = np.full(size + 1, -1), np.zeros(size + 1, bool), []
    for lengths in shape:
        edges = first + np.cumsum([0, *lengths])
        documents.append([list(range(start, start + length)) for start, length in zip(edges, lengths, strict=False)])
        document_ids[first : edges[-1]], is_sentence_start[edges], first = first, True, edges[-1]
    return Text(
        write_store(path, documents, tokenizer(size), **{"held_out": 0.0} | options), document_ids, is_sentence_start
    )


def shape(documents, sentences, *, seed=0):
    """The sentence lengths of `documents` documents. `sentences` is the (min, max) count, of about 20 tokens each."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(*sentences, documents, endpoint=True)
    return [(3 + rng.gamma(3, 6, count)).astype(int).tolist() for count in counts]


def restored(example):
    ids = np.array(example["input_ids"])
    ids[example["masked_positions"]] = example["masked_ids"]
    return ids


def segments(batch):
    """For each sequence: its segments' ids before masking, and its `is_next` label."""
    results = []
    for example in sequences(batch):
        ids = restored(example)[1:]
        results.append(
            ([segment[:-1] for segment in np.split(ids, np.flatnonzero(ids == SEP) + 1)[:-1]], example.get("is_next"))
        )
    return results
