import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data import synthetic_store
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.core.errors import ConfigError, DataError
from bertjax.data import rows as rows_module
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.rows import Rows, sequences, unpack_batch
from bertjax.data.store import write_store


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return synthetic_store.write(
        tmp_path_factory.mktemp("rows") / "store", synthetic_store.shape(100, (2, 45)), held_out=0.1
    )


def flatten_batch(batch):
    return np.concatenate([*batch.inputs, *batch.targets.values(), *batch.weights.values()], axis=1)


def write_small_store(path, shape, **options):
    return synthetic_store.write(path, shape, size=3000, **options)


@pytest.mark.parametrize("unit", ["token", "span"])
def test_host_slices_form_one_epoch_without_repeated_rows(text, unit):
    config = RowsConfig(masking=MaskingConfig(unit=unit))
    steps = range(len(Rows([text.store], config)) // 64)

    def build_epoch(host_count):
        host_shards = [
            (Rows([text.store], config), slice(host * 64 // host_count, (host + 1) * 64 // host_count))
            for host in range(host_count)
        ]
        return [rows.batch(3, step * 64, 64, row_slice) for step in steps for rows, row_slice in host_shards]

    expected = np.concatenate([flatten_batch(batch) for batch in build_epoch(1)])
    for host_count in (2, 8):
        np.testing.assert_array_equal(
            np.concatenate([flatten_batch(batch) for batch in build_epoch(host_count)]), expected
        )
    first_ids = [
        synthetic_store.restored(example)[1]
        for example in sequences(Rows([text.store], config).batch(3, 0, len(expected)))
    ]
    mid_document_ids = [first for first in first_ids if text.document[first] != first]
    assert len(set(mid_document_ids)) > 0.99 * len(mid_document_ids)


def test_row_depends_only_on_seed_and_position(text):
    rows, start = Rows([text.store], RowsConfig()), 2048 * 10**9 - 20
    expected = flatten_batch(rows.batch(0, start, 40))
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda offset: flatten_batch(rows.batch(0, start + offset, 5)), range(35, -1, -5)))
    np.testing.assert_array_equal(np.concatenate(batches[::-1]), expected)
    assert (flatten_batch(rows.batch(1, start, 40)) != expected).any(axis=1).all()


def test_batches_match_digest_for_current_version(tmp_path):
    store = write_small_store(
        tmp_path / "store", [[5 + (7 * i + j) % 30 for j in range(2 + i)] for i in range(12)]
    ).store
    digest = hashlib.sha256(
        flatten_batch(Rows([store], RowsConfig()).batch(0, 0, 64)).astype("<i4").tobytes()
    ).hexdigest()
    assert (rows_module.VERSION, digest[:12]) == (1, "f974973f09e6")


@pytest.mark.parametrize("length", [128, 512])
@pytest.mark.parametrize("pairs", ["nsp", "sop", "none"])
def test_rows_have_under_two_percent_padding(text, length, pairs):
    rows = Rows([text.store], RowsConfig(max_length=length, pairs=pairs))
    assert rows.count_tokens(rows.batch(0, 0, 256)) > 0.98 * 256 * length


def test_windows_shift_between_epochs_to_cover_all_text(text):
    rows = Rows([text.store], RowsConfig())
    epochs = [synthetic_store.segments(rows.batch(0, epoch * len(rows), len(rows))) for epoch in range(8)]
    first, second = ({a[0] for (a, _), _ in epoch} for epoch in epochs[:2])
    assert len(first & second) < 0.4 * len(first)
    covered_ids = np.unique(
        np.concatenate([segment for epoch in epochs for segments, _ in epoch for segment in segments])
    )
    assert len(covered_ids) > 0.999 * text.store.train.token_count
    assert np.isin(covered_ids, text.store.train.read_tokens(np.arange(text.store.train.token_count))).all()


def test_short_and_long_documents_are_sampled_equally(tmp_path):
    text = synthetic_store.write(tmp_path / "store", [[4, 4]] * 2500 + [[20] * 100] * 10)
    rows = Rows([text.store], RowsConfig())
    ids = np.concatenate(
        [np.concatenate(segments) for segments, _ in synthetic_store.segments(rows.batch(0, 0, 3 * len(rows)))]
    )
    assert np.mean(ids < 20_005) == pytest.approx(0.5, abs=0.03)
    assert "task.sequences_per_row=" in " ".join(rows.collect_warnings())


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    shape=st.lists(st.lists(st.sampled_from([1, 1, 2, 5, 17, 90]), min_size=1, max_size=4), min_size=1, max_size=6),
    length=st.sampled_from([8, 9, 16, 33, 128]),
    pairs=st.sampled_from(["nsp", "sop", "none"]),
    unit=st.sampled_from(["token", "word", "span", "phrase"]),
    rate=st.sampled_from([0.01, 0.15, 0.5, 1.0]),
    short_share=st.sampled_from([0.1, 1.0]),
)
def test_any_corpus_gives_well_formed_rows(shape, length, pairs, unit, rate, short_share):
    masking = MaskingConfig(unit=unit, rate=rate)
    config = RowsConfig(max_length=length, pairs=pairs, short_share=short_share, masking=masking)
    with tempfile.TemporaryDirectory() as directory:
        text = write_small_store(Path(directory, "store"), [*shape, [3, 2]], held_out=0.3, shard_tokens=64)
        batch = Rows([text.store], config, split="all").batch(0, 0, 24)
    tokens = batch.inputs
    assert (tokens.ids_BL[tokens.sequences_BL == 0] == synthetic_store.PAD).all()
    for sequence_ids, positions, starts in zip(tokens.sequences_BL, tokens.positions_BL, tokens.starts_BS, strict=True):
        lengths = np.bincount(sequence_ids)[1:]
        assert positions[: lengths.sum()].tolist() == [
            position for sequence_length in lengths for position in range(sequence_length)
        ]
        assert starts[: len(lengths)].tolist() == (np.cumsum(lengths) - lengths).tolist()
    for example, (segments, is_next) in zip(sequences(batch), synthetic_store.segments(batch), strict=True):
        size = len(example["input_ids"])
        assert (
            example["input_ids"][0] == synthetic_store.CLS
            and len(segments) == config.segment_count
            and all(map(len, segments))
        )
        assert example["token_type_ids"] == [0] * (len(segments[0]) + 2) + [1] * (size - len(segments[0]) - 2)
        assert len(example["masked_ids"]) == min(max(1, round(rate * size)), size - config.special_token_count)
        assert all(len(set(text.document[segment])) == 1 and (np.diff(segment) == 1).all() for segment in segments)
        if pairs == "nsp":
            assert is_next == (text.document[segments[0][0]] == text.document[segments[1][0]])
        if pairs == "sop":
            assert is_next == (segments[0][0] < segments[1][0])


def test_unpack_batch_preserves_sequences_and_targets(text):
    packed = Rows([text.store], RowsConfig()).batch(0, 0, 50)
    unpacked = unpack_batch(packed)
    assert len(unpacked.inputs.ids_BL) == packed.weights["nsp"].sum() > 50 and unpacked.inputs.sequences_BL.max() == 1

    def extract_contents(batch):
        tokens, is_valid = batch.inputs, batch.inputs.sequences_BL > 0
        masked_positions = np.take_along_axis(tokens.positions_BL, tokens.slots_BM, axis=1)[batch.weights["mlm"] > 0]
        terms = [batch.targets[term][batch.weights[term] > 0] for term in ("mlm", "nsp")]
        return np.concatenate(
            [
                tokens.ids_BL[is_valid],
                tokens.types_BL[is_valid],
                tokens.positions_BL[is_valid],
                masked_positions,
                *terms,
            ]
        )

    np.testing.assert_array_equal(extract_contents(unpacked), extract_contents(packed))


@pytest.mark.parametrize("most", [10, 10**6])
def test_one_pass_gives_the_same_rows_at_any_batch_size(text, most):
    rows = Rows([text.store], RowsConfig(), split="held_out")
    examples, other_examples = (
        [examples for batch in rows.one_pass(0, size, most) for examples in sequences(batch)] for size in (7, 64)
    )
    assert examples == other_examples == sequences(rows.batch(0, 0, min(most, len(rows))))
    assert sum(batch.weights["nsp"].sum() for batch in rows.one_pass(0, 64, most)) == len(examples)


@pytest.mark.parametrize("pairs", ["nsp", "sop", "none"])
def test_validation_split_of_two_short_documents_gives_a_batch(tmp_path, pairs):
    store = write_store(
        tmp_path / "store", [[[5 + i, 6, 7], [8, 9]] for i in range(20)], synthetic_store.tokenizer(3000), held_out=0.01
    )
    assert store.held_out.document_count == 2
    (batch,) = Rows([store], RowsConfig(pairs=pairs), split="held_out").one_pass(0, 16, 100)
    assert len(sequences(batch)) == 2


def test_stores_mix_by_weight_or_by_size_by_default(tmp_path):
    texts = [
        write_small_store(tmp_path / "a", [[10] * 20] * 9),
        write_small_store(tmp_path / "b", [[10] * 20] * 3, first=2000),
    ]
    stores = [text.store for text in texts]
    for weights, fraction in [(None, 0.25), ([1, 3], 0.75), ([0.5, 0.5], 0.5)]:
        rows = Rows(stores, RowsConfig(), weights=weights)
        samples = synthetic_store.segments(rows.batch(0, 0, 600))
        assert np.mean([a[0] >= 2000 for (a, _), _ in samples]) == pytest.approx(fraction, abs=0.05)
        assert rows.token_counts[2000:].sum() / rows.token_counts.sum() == pytest.approx(fraction, abs=0.03)


def test_fingerprint_depends_on_text_config_and_weights(text, tmp_path):
    stores = [text.store, synthetic_store.write(tmp_path / "other", [[99, 99]] * 2).store]
    variants = [
        Rows(stores[:1], RowsConfig()),
        Rows(stores[1:], RowsConfig()),
        Rows(stores[:1], RowsConfig(), split="all"),
        Rows(stores[:1], RowsConfig(masking=MaskingConfig(rate=0.2))),
        Rows(stores, RowsConfig()),
        Rows(stores, RowsConfig(), weights=[1, 2]),
    ]
    assert len({rows.fingerprint for rows in variants}) == len(variants)
    assert Rows(stores, RowsConfig(), weights=[2, 4]).fingerprint == variants[-1].fingerprint


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([[[7] * 99, [8] * 99]], "single document"),
        ([[[7], [8]], [[9], [7]]], "has 4 tokens"),
        ([[[7] * 99], [[8] * 99]], "one sentence in each"),
        ([[[1] * 99, [7]], [[1] * 99, [8]]], r"99% of the tokens .* are \[UNK\]"),
    ],
)
def test_unusable_corpus_raises(tmp_path, documents, message):
    store = write_store(tmp_path / "store", documents, synthetic_store.tokenizer(3000), held_out=0)
    with pytest.raises(DataError, match=message):
        Rows([store], RowsConfig())
    if "sentence" in message or "document" in message:
        assert Rows([store], RowsConfig(pairs="none")).batch(0, 0, 2).weights["mlm"].any()


def test_incompatible_stores_or_invalid_weights_raise(text, tmp_path):
    with pytest.raises(DataError, match="different vocabularies"):
        Rows([text.store, write_small_store(tmp_path / "other", [[99, 99]] * 2).store], RowsConfig())
    for weights in ([1], [1, 0], [1, float("nan")]):
        with pytest.raises(ConfigError, match="weights"):
            Rows([text.store] * 2, RowsConfig(), weights=weights)


def test_ineffective_config_fields_give_warnings(text, tmp_path):
    def format_warnings(store, **masking):
        return " ".join(Rows([store], RowsConfig(masking=MaskingConfig(**masking))).collect_warnings())

    assert format_warnings(text.store) == format_warnings(text.store, unit="word") == ""
    assert "has no entities" in format_warnings(text.store, unit="entity")
    assert "span_words has no effect" in format_warnings(text.store, span_words=2)
    tokenizer = synthetic_store.tokenizer(3000)
    words = tokenizer.regular_ids[tokenizer.is_word_start[tokenizer.regular_ids]].tolist()
    skewed_store = write_store(tmp_path / "store", [[words[:500], words], [words[:99]]], tokenizer, held_out=0)
    for expected in ("every word is one token", "One document is", "1.50 sentences"):
        assert expected in format_warnings(skewed_store, unit="word")
