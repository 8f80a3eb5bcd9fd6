"""`LanguageModelDataset` and `ParallelCorpus`."""

import gzip
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_model import SPECIALS

from bertjax.core.errors import BertjaxError
from bertjax.data.language_model_dataset import LanguageModelDataset
from bertjax.data.parallel_corpus import ParallelCorpus
from bertjax.data.store import write_store
from bertjax.text.tokenizer import WordPiece

TOKENIZER = WordPiece(SPECIALS + [f"w{index}" for index in range(300)])
BOTH = ("next", "previous")


def write_sequential_store(folder, lengths, first=5):
    """A store in which no id repeats, and its text with a [SEP] after each document."""
    documents = np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    store = write_store(folder, [[document.tolist()] for document in documents], TOKENIZER, held_out=0)
    return store, [token for document in documents for token in (*document, TOKENIZER.sep_id)]


def get_targets(batch, direction):
    return batch.targets[direction][batch.weights[direction] > 0].tolist()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=9), st.integers(4, 30))
def test_epoch_predicts_each_token_once_per_direction(tmp_path_factory, lengths, length):
    store, text = write_sequential_store(tmp_path_factory.mktemp("store"), lengths)
    batches = list(LanguageModelDataset([store], length, BOTH).iterate_epoch(3, 1000))
    for direction in BOTH:
        assert [token for batch in batches for token in get_targets(batch, direction)] == text
    for batch in batches:
        ids_BL = batch.inputs.ids_BL
        np.testing.assert_array_equal(batch.targets["next"][:, :-1], ids_BL[:, 1:])
        np.testing.assert_array_equal(batch.targets["previous"][:, 1:], ids_BL[:, :-1])


def test_each_epoch_covers_all_text_in_a_different_order(tmp_path):
    store, text = write_sequential_store(tmp_path, [40, 7, 50])
    rows = LanguageModelDataset([store], 12, BOTH)
    first, second = (get_targets(rows.batch(0, start, 10), "next") for start in (0, 10))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(text)
    assert get_targets(rows.batch(0, 0, 10, slice(4, 6)), "next") == first[40:60]


def test_stores_mix_by_weight(tmp_path):
    stores = [
        write_sequential_store(tmp_path / "a", [100])[0],
        write_sequential_store(tmp_path / "b", [100], first=150)[0],
    ]
    ids_BL = LanguageModelDataset(stores, 8, BOTH, weights=[3, 1]).batch(0, 0, 40).inputs.ids_BL
    assert Counter(ids_BL.max(1) >= 150) == {False: 30, True: 10}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.de", "Eine Tür\n\nZwei\u2028Hunde\n".encode()),
        ("Train.DE", "\ufeffEine Tür \r\n\r\nZwei Hunde\r\n\r\n".encode()),
        ("train.de.txt", "Eine Tür\n\nZwei Hunde".encode("utf-16")),
        ("train.de.gz", gzip.compress("Eine Tür\n\nZwei Hunde\n".encode(), mtime=0)),
    ],
)
def test_lines_stay_aligned_across_encodings_and_compression(tmp_path, name, content):
    (tmp_path / "train.en").write_text("A door\nLost\nTwo dogs\n")
    (tmp_path / name).write_bytes(content)
    pairs = ParallelCorpus(tmp_path, None, None).read_split("train")
    assert pairs == (["A door", "Lost", "Two dogs"], ["Eine Tür", "", "Zwei Hunde"])
    assert ParallelCorpus(tmp_path, "de", None).read_split("train") == pairs[::-1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "not a folder of line-aligned files"),
        ({"train.fr": b"a", "train.de": b"b"}, "task.source=de"),
        ({"train.en": b"a\nb", "train.de": b"c"}, "has 2 lines"),
        ({"train.en": b"a\nb", "train.de": b"c\n\xfcber"}, "line 2: byte 0xFC"),
        ({"val.en": b"a", "val.de": b"b"}, "no train.en and train.de"),
        (dict.fromkeys(("train_a.en", "train_a.de", "train_b.en", "train_b.de"), b"a"), "several train splits"),
    ],
)
def test_misaligned_or_ambiguous_files_raise(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BertjaxError, match=message):
        ParallelCorpus(tmp_path, None, None).read_split("train")
