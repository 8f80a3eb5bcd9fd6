"""The MinHash index against exact set arithmetic, and the validation split that `prepare` builds with it."""

import json
import random

import numpy as np
import pytest
from text.samples import stored_documents

from bertjax.commands.prepare import prepare
from bertjax.data import near_duplicates
from bertjax.data.near_duplicates import NearDuplicateIndex, choose_shingle_length, hash_shingles
from bertjax.data.store import Store, write_store, writer
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.tokenizer import WordPiece

WORDS = [f"w{index}" for index in range(3000)]
TOKENIZER = WordPiece([*SPECIAL_TOKENS.values(), ".", *WORDS])


def make_documents(rng, count, length):
    return list(rng.integers(6, TOKENIZER.size, (count, length)))


def replace_tokens(rng, ids, fraction):
    return np.where(rng.random(len(ids)) < fraction, rng.integers(6, TOKENIZER.size, len(ids)), ids)


def make_batch(documents):
    return np.concatenate(documents), np.array([len(ids) for ids in documents])


def list_shingles(ids):
    return {tuple(ids[start : start + 5]) for start in range(max(len(ids) - 4, 1))}


def compute_max_containment(store):
    """Exact: the largest fraction of a held-out document's shingles that one training document has."""
    held_out, train = ([*map(list_shingles, stored_documents(store, [name]))] for name in ("held_out", "train"))
    return max(len(query & other) / len(query) for query in held_out for other in train)


def write_documents(path, documents, **options):
    return write_store(path, [[list(ids)] for ids in documents], TOKENIZER, **options)


def test_shingle_hashes_equal_integer_arithmetic_across_blocks(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_BLOCK_SIZE", 16)
    ids = np.random.default_rng(0).integers(0, 250_000, 50)
    expected = [
        sum((token + 1) * near_duplicates._MULTIPLIER**power for power, token in enumerate(window, 1)) % 2**64
        for window in (ids[start : start + 7].tolist() for start in range(50))
    ]
    assert hash_shingles(ids, 7).tolist() == expected


@pytest.mark.parametrize(("length", "tolerance"), [(3, 0), (12, 0), (60, 0), (1000, 0.2)])
def test_matches_agree_with_exact_containment(length, tolerance):
    rng = np.random.default_rng(length)
    queries = make_documents(rng, 200, length)
    corpus = [
        replace_tokens(rng, ids, fraction) for ids, fraction in zip(queries, np.linspace(0, 0.35, 200), strict=True)
    ]
    (matches,) = NearDuplicateIndex(queries, 5).match_batches([make_batch(corpus)])
    assert np.array_equal(matches.query_indices, matches.document_indices)
    shingles = [(list_shingles(a.tolist()), list_shingles(b.tolist())) for a, b in zip(queries, corpus, strict=True)]
    containment = np.array([len(a & b) / len(a) for a, b in shingles])
    is_match = np.isin(np.arange(200), matches.query_indices)
    assert containment[is_match].min() >= 0.5 - tolerance
    assert containment[~is_match].max() < 0.5 + tolerance


def test_excerpts_and_resegmented_text_are_contained_and_a_shared_footer_is_not():
    rng = np.random.default_rng(0)
    corpus, footer = make_documents(rng, 3, 400), make_documents(rng, 1, 20)[0]
    unrelated = [np.append(ids, footer) for ids in make_documents(rng, 2 * near_duplicates.MAX_POSTINGS, 40)]
    index = NearDuplicateIndex([corpus[0][100:130], corpus[1], *unrelated], 5)
    batches = [make_batch([corpus[0], np.append(corpus[2], np.tile(footer, 9))]), make_batch(np.split(corpus[1], 40))]
    assert np.flatnonzero(index.find_contained_queries(batches)).tolist() == [0, 1]


def test_documents_that_are_mostly_boilerplate_count_as_contained():
    rng = np.random.default_rng(0)
    template = make_documents(rng, 1, 40)[0]
    queries = [np.append(template, ids) for ids in make_documents(rng, 2 * near_duplicates.MAX_POSTINGS, 5)]
    assert NearDuplicateIndex(queries, 5).find_contained_queries([make_batch([template])]).all()


def test_four_letter_alphabet_gets_long_shingles_and_full_validation_split(tmp_path):
    assert (choose_shingle_length(np.ones(4)), choose_shingle_length(np.ones(30_000))) == (25, 5)
    documents = np.random.default_rng(0).integers(6, 10, (40, 2000))
    assert write_documents(tmp_path, documents, held_out=0.25).held_out.document_count == 10


@pytest.mark.parametrize("drop_duplicates", [False, True])
@pytest.mark.parametrize("copy_count", [2, 10])
def test_copies_that_differ_by_a_date_line_are_held_out_together(tmp_path, copy_count, drop_duplicates):
    rng = random.Random(0)
    bodies = [" ".join(rng.choices(WORDS, k=35)) for _ in range(20)]
    records = [{"text": f"w{day}.\n{body}"} for day in (*range(copy_count), 0) for body in bodies]
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = prepare(tmp_path / "corpus.jsonl", TOKENIZER, tmp_path / "store", drop_duplicates=drop_duplicates)
    assert compute_max_containment(Store.open(tmp_path / "store")) < 0.1
    stored_copies = copy_count + (not drop_duplicates)
    assert (result["documents"], result["held_out_documents"]) == (20 * stored_copies, 2 * stored_copies)


@pytest.mark.parametrize("seed", range(4))
def test_chains_and_large_clusters_never_cross_splits_for_any_chunking(tmp_path, seed):
    rng = np.random.default_rng(seed)
    text, template = make_documents(rng, 1, 700)[0], make_documents(rng, 1, 50)[0]
    documents = [text[start : start + 50] for start in range(0, 650, 10)]  # Only neighbors are similar.
    documents += [np.append(template, ids) for ids in make_documents(rng, 150, 3)]
    documents += [replace_tokens(rng, ids, 0.02) for ids in make_documents(rng, 60, 50) for _ in range(2)]
    documents += make_documents(rng, 60, 50)
    store = write_documents(tmp_path / "whole", documents, held_out=0.1)
    assert compute_max_containment(store) < 0.5
    assert 0.05 < store.held_out.token_count / store.counts["tokens"] < 0.11
    chunks = [
        TokenizedChunk.from_lists([[list(ids)] for ids in documents[start : start + 17]], {})
        for start in range(0, 395, 17)
    ]
    writer.assemble_store(tmp_path / "parts", chunks.copy, TOKENIZER, held_out=0.1)
    assert Store.open(tmp_path / "parts").fingerprint == store.fingerprint


def test_single_cluster_gives_empty_validation_split(tmp_path, capsys):
    (tmp_path / "corpus.txt").write_text("".join(f"{' '.join(WORDS[:30])} {word}\n" for word in WORDS[:9]))
    assert prepare(tmp_path / "corpus.txt", TOKENIZER, tmp_path / "store", layout="lines")["held_out_documents"] == 0
    assert "every candidate document has near duplicates" in capsys.readouterr().err
