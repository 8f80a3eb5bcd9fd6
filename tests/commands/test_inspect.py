import json
import random

import pytest
from data import synthetic_store

from bertjax.commands.benchmarks.data import benchmark_data
from bertjax.commands.prepare import prepare
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.inspection import inspect_store, render_report
from bertjax.data.rows import Rows, sequences
from bertjax.data.store import Store, write_store
from bertjax.text.tokenizer import WordPiece

HOSTILE = ["\x1b[2J", "a\u202eb", "{tokens}", "\x9b\r"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    tokenizer = WordPiece([*synthetic_store.SPECIALS, *HOSTILE[:3], "##s", *(f"w{index}" for index in range(40))])
    documents = [[[1, 5, 6, 7, 8, 9 + index, 9, 10, 11, 12]] * 20 for index in [*range(39), 0]]
    return write_store(tmp_path_factory.mktemp("inspect") / "store", documents, tokenizer)


def test_inspect_reports_corpus_and_batch_statistics(store):
    result = json.loads(json.dumps(inspect_store([store], RowsConfig(), batch_size=10, steps=70, seed=4, examples=9)))
    assert [result[name] for name in ("documents", "sentences", "tokens", "duplicates")] == [40, 800, 8000, 1]
    assert (result["unknown_rate"], result["pieces_per_word"]) == pytest.approx((0.1, 10 / 9))
    assert (result["document_tokens"]["median"], result["sentence_tokens"]["max"]) == (200, 10)
    assert result["epochs"] == pytest.approx(700 * 123 / store.train.token_count, rel=0.05)
    assert result["next_share"] == pytest.approx(0.5, abs=0.02) and result["fill"] > 0.97
    assert result["sequences_per_step"] == pytest.approx(16, abs=1)
    expected_examples = sequences(Rows([store], RowsConfig()).batch(4, 0, 10))[:9]
    assert [
        {name: example[name] for name in expected_examples[0]} for example in result["examples"]
    ] == expected_examples


@pytest.mark.parametrize("pairs", ["nsp", "sop", "none"])
def test_report_escapes_control_characters_from_the_corpus(store, pairs):
    config = RowsConfig(pairs=pairs, max_length=512)
    result = inspect_store([store, store], config, batch_size=8, steps=100, seed=0, examples=3, weights=[3, 1])
    result["remarks"].append(HOSTILE[3])
    uncolored, colored = render_report(result, False), render_report(result, True)
    assert uncolored.replace("\n", "").isprintable() and "\\x1b[2J" in uncolored and "75.0% of rows" in uncolored
    assert "\x1b[1;33m[MASK]{" in colored and "\x1b[2J" not in colored


def test_data_benchmark_reports_fill_and_throughput(store):
    result = benchmark_data([store], RowsConfig(), batch_size=256, seconds=0)
    assert 0.97 < result["fill"] <= 1 and result["tokens_per_s"] > 0 and result["first_batch_s"] > 0


def test_whole_word_masking_of_chinese_is_reported_as_almost_ineffective(tmp_path):
    characters = [chr(0x4E00 + index) for index in range(300)]
    rng = random.Random(0)
    texts = ["".join(f"{''.join(rng.choices(characters, k=20))}。" for _ in range(4)) + "ab1型。" for _ in range(20)]
    (tmp_path / "corpus.txt").write_text("\n".join(texts), "utf-8")
    tokenizer = WordPiece([*synthetic_store.SPECIALS, *characters, "。", "型", "a", "##b", "##1"])
    prepare(tmp_path / "corpus.txt", tokenizer, tmp_path / "store", layout="lines")
    for unit, expected in (("word", True), ("token", False)):
        config = RowsConfig(masking=MaskingConfig(unit=unit))
        result = inspect_store([Store.open(tmp_path / "store")], config, batch_size=1, steps=1, seed=0)
        assert ("task.masking.unit=word has almost no effect" in " ".join(result["remarks"])) == expected


@pytest.mark.network
@pytest.mark.parametrize("length", [128, 512])
def test_wikipedia_masking_fractions_match_the_paper(data, tmp_path, length):
    prepare(data / "wikipedia_en" / "AC", "google-bert/bert-base-uncased", tmp_path / "store", workers=1)
    config = RowsConfig(max_length=length)
    result = inspect_store([Store.open(tmp_path / "store")], config, batch_size=256, steps=1, seed=0)
    fractions = [result[name] for name in ("target_rate", "mask_share", "random_share")]
    assert fractions == pytest.approx([0.15, 0.8, 0.1], abs=0.004)
    assert result["next_share"] == pytest.approx(0.5, abs=0.012)
    assert result["fill"] > 0.99 and result["text_used"] > 0.92 and not result["remarks"]
    assert result["own_token_floor"] == pytest.approx(6.65, abs=0.1)
