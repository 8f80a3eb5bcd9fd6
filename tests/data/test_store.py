import json
import os
import pickle
import shutil
import tempfile
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.samples import PIECES, small_tokenizer, stored_documents

from bertjax.core.errors import DataError
from bertjax.data import validation_split
from bertjax.data.store import Store, checksums, write_store, writer
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.text.tokenizer import WordPiece

DOCUMENTS = st.lists(st.lists(st.lists(st.integers(6, 9), max_size=4), max_size=3), min_size=1, max_size=14)


def make_random_documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [[rng.integers(6, len(PIECES), length).tolist()] for length in lengths]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(DOCUMENTS.filter(lambda documents: any(map(any, documents))), st.integers(3, 40))
def test_store_round_trips_documents(documents, shard_tokens):
    spans = [[(1, 3)] for _ in documents]
    with tempfile.TemporaryDirectory() as directory:
        store = write_store(
            directory, documents, small_tokenizer(), shard_tokens=shard_tokens, spans={"entities": spans}
        )
        validation_ids = {tuple(ids) for ids in stored_documents(store, ["held_out"])}
        by_ids = [(tuple(np.concatenate(rows).astype(int)), rows) for rows in documents if any(rows)]
        distinct_count = len({ids for ids, _ in by_ids})
        assert 2 <= len(validation_ids) <= distinct_count - 2 if distinct_count >= 4 else not validation_ids
        assert (store.counts["duplicates"], store.counts["empty"]) == (
            len(by_ids) - distinct_count,
            len(documents) - len(by_ids),
        )
        for split, is_validation in ((store.train, False), (store.held_out, True)):
            expected = [
                [row for row in rows if row] for ids, rows in by_ids if (ids in validation_ids) == is_validation
            ]
            sentences = [row for rows in expected for row in rows]
            offsets = np.arange(split.token_count)
            assert split.read_tokens(offsets[::-1, None])[::-1, 0].tolist() == [i for row in sentences for i in row]
            assert split.find_sentence_index(offsets).tolist() == [n for n, row in enumerate(sentences) for _ in row]
            assert split.find_document_index(offsets).tolist() == [
                n for n, rows in enumerate(expected) for row in rows for _ in row
            ]
            starts, ends = split.get_sentence_bounds(np.arange(split.sentence_count))
            assert (ends - starts).tolist() == list(map(len, sentences))
            lengths = [sum(map(len, rows)) for rows in expected]
            positions = [(position, length >= 3) for length in lengths for position in range(length)]
            assert (split.get_spans("entities").find_span_index(offsets) >= 0).tolist() == [
                has_span and p in (1, 2) for p, has_span in positions
            ]
            assert split.get_spans("entities").is_continuation(offsets).tolist() == [
                has_span and p == 2 for p, has_span in positions
            ]
            assert not split.get_spans("phrases").is_continuation(offsets).any()
        assert np.array_equal(
            store.token_counts,
            np.bincount(store.train.read_tokens(np.arange(store.train.token_count)), minlength=len(PIECES)),
        )


@pytest.mark.parametrize("drop", [False, True])
def test_store_is_independent_of_chunking(tmp_path, drop):
    documents = make_random_documents([20] * 50) * 3
    for name, size in (("whole", 150), ("cut", 7)):
        chunks = [TokenizedChunk.from_lists(documents[first : first + size], {}) for first in range(0, 150, size)]
        writer.assemble_store(tmp_path / name, chunks.copy, small_tokenizer(), drop_duplicates=drop, shard_tokens=size)
    single_chunk, multi_chunk = Store.open(tmp_path / "whole"), Store.open(tmp_path / "cut")
    assert (single_chunk.fingerprint, single_chunk.counts) == (multi_chunk.fingerprint, multi_chunk.counts)
    assert sorted(stored_documents(multi_chunk)) == sorted(ids for (ids,) in documents[: 50 if drop else 150])
    assert write_store(tmp_path / "other", documents[1:], small_tokenizer()).fingerprint != single_chunk.fingerprint


def test_validation_split_is_one_percent_up_to_a_cap(tmp_path, monkeypatch):
    documents = make_random_documents([20] * 2000)
    assert write_store(tmp_path / "a", documents, small_tokenizer()).held_out.token_count == 400
    monkeypatch.setattr(validation_split, "MAX_VALIDATION_TOKENS", 100)
    assert write_store(tmp_path / "b", documents, small_tokenizer()).held_out.token_count == 100


@pytest.mark.parametrize("seed", range(5))
def test_validation_split_excludes_very_long_and_very_short_documents(tmp_path, seed):
    store = write_store(tmp_path, make_random_documents([5000, 4000, 3000, 1, 2, 50, 60], seed), small_tokenizer())
    assert store.held_out.token_count == 110


def test_ids_above_16_bits_round_trip_and_out_of_range_ids_raise(tmp_path):
    tokenizer = WordPiece([*PIECES, *(f"w{index}" for index in range(70_000))])
    assert stored_documents(write_store(tmp_path / "a", [[[7, 70_001]]], tokenizer)) == [[7, 70_001]]
    with pytest.raises(DataError, match="Token ids must lie"):
        write_store(tmp_path / "b", [[[7, 70_001]]], small_tokenizer())


def test_pickled_split_omits_its_arrays(tmp_path):
    split = write_store(tmp_path, make_random_documents([50_000]), small_tokenizer()).train
    assert len(pickle.dumps(split)) < 5000
    assert pickle.loads(pickle.dumps(split)).token_count == 50_000


def increment_store_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train.tokens.00000.bin", lambda path: path.write_bytes(path.read_bytes()[:-2]), "tokens.00000.bin has"),
        ("train.sentences.bin", lambda path: path.unlink(), "train.sentences.bin is missing"),
        ("store.json", lambda path: path.unlink(), "There is no store"),
        ("store.json", lambda path: path.rename(path.with_name(".bertjax-unfinished")), "half-written"),
        ("store.json", lambda path: path.write_text("{"), "store.json is damaged"),
        ("store.json", increment_store_version, "newer bertjax"),
        ("vocab/vocab.txt", lambda path: path.write_bytes(path.read_bytes().replace(b"cat", b"cow")), "was changed"),
    ],
)
def test_corrupt_store_error_names_the_file(tmp_path, name, damage, message):
    write_store(tmp_path, make_random_documents([9] * 5), small_tokenizer())
    damage(tmp_path / name)
    with pytest.raises(DataError, match=message):
        Store.open(tmp_path)


def flip_bit(path):
    """Flip one bit, preserving the file's size and modification time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("has_checksums", [True, False])
def test_one_flipped_bit_in_any_array_raises(tmp_path, has_checksums):
    spans = {"entities": [[(1, 3)]] * 9}
    write_store(tmp_path, make_random_documents([9] * 9), small_tokenizer(), spans=spans, shard_tokens=40)
    if not has_checksums:
        manifest = json.loads((tmp_path / "store.json").read_text())
        manifest.pop("checksums", None)
        (tmp_path / "store.json").write_text(json.dumps(manifest))
    paths = sorted(tmp_path.glob("*.bin"))
    assert len(paths) == 12
    for path in paths:
        flip_bit(path)
        with pytest.raises(DataError, match=f"is damaged: {path.name if has_checksums else ''}"):
            Store.open(tmp_path)
        flip_bit(path)
        assert Store.open(tmp_path).counts["tokens"] == 81


@pytest.mark.parametrize("is_writable", [True, False])
def test_large_store_is_verified_once_per_copy_and_after_a_write(tmp_path, monkeypatch, is_writable):
    monkeypatch.setattr(checksums, "MAX_ALWAYS_VERIFIED_BYTES", 0)
    monkeypatch.setenv("BERTJAX_CACHE", str(tmp_path / "cache"))
    read_blocks, read_paths = checksums._read_blocks, []
    monkeypatch.setattr(checksums, "_read_blocks", lambda path: read_paths.append(path) or read_blocks(path))
    write_store(tmp_path / "original", make_random_documents([9] * 9), small_tokenizer())
    assert all(path.parent != tmp_path / "original" for path in read_paths)
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copy)
    if not is_writable:  # Permissions do not stop root.
        (copy / checksums.STAMP_FILE).unlink()
        (copy / checksums.STAMP_FILE).mkdir()
    read_paths.clear()
    for _ in range(2):
        Store.open(copy)
        assert sorted(read_paths) == sorted(copy.glob("*.bin"))
    time.sleep(0.02)  # File times have the resolution of the kernel's tick.
    flip_bit(copy / "train.tokens.00000.bin")
    with pytest.raises(DataError, match="does not match its checksum"):
        Store.open(copy)


@pytest.mark.parametrize("shard_tokens", [7, 1000])
def test_iterate_batches_and_select_documents_preserve_documents(tmp_path, shard_tokens):
    documents, spans = make_random_documents([3, 30, 4, 4, 12, 5]), {"entities": [[(1, 3)]] * 6}
    store = write_store(tmp_path, documents, small_tokenizer(), held_out=0, shard_tokens=shard_tokens, spans=spans)
    selection = pickle.loads(pickle.dumps(store.train.select_documents(np.arange(6) % 2 == 1)))
    for split, expected in ((store.train, documents), (selection, documents[1::2]), (store.held_out, [])):
        batches = [np.split(ids, np.cumsum(lengths)[:-1]) for ids, lengths in split.iterate_batches(10)]
        assert [[ids.tolist()] for batch in batches for ids in batch] == expected
    assert selection.get_spans("entities").starts.tolist() == [1, 31, 35]
