import json

import numpy as np
import pytest
import tokenizers

from bertjax.commands.prepare import prepare
from bertjax.core.errors import DataError
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.phrase_lists import PhraseList
from bertjax.data.phrase_matcher import PhraseMatcher
from bertjax.data.rows import Rows, sequences
from bertjax.data.store import Store, tokenization
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.text.base import SPECIAL_TOKENS, concatenate_ids
from bertjax.text.tokenizer import SentencePiece, WordPiece, load_tokenizer

WORDS = [f"w{index}" for index in range(20)]
TOKENIZER = WordPiece([*SPECIAL_TOKENS.values(), "new", "york", "city", "##er", ".", *WORDS])


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def decode_spans(store, kind):
    split = Store.open(store).train
    spans = zip(split.get_spans(kind).starts, split.get_spans(kind).ends, strict=True)
    return [TOKENIZER.decode(split.read_tokens(np.arange(*span))) for span in spans]


@pytest.fixture
def corpus(tmp_path):
    rng = np.random.default_rng(0)
    lines = [" ".join([*rng.choice(WORDS, 9), "New York City", *rng.choice(WORDS, 9)]) for _ in range(80)]
    return write_file(tmp_path / "corpus.jsonl", "".join(json.dumps({"text": f"{line}."}) + "\n" for line in lines))


def find_spans_naively(sentences, phrases, breaks, annotated):
    spans, occupied, first = list(annotated), {index for span in annotated for index in range(*span)}, 0
    for ids in sentences:
        edges = [index for index in range(len(ids) + 1) if index in (0, len(ids)) or breaks[ids[index]]]
        for start in edges:
            for end in reversed(edges):
                if ids[start:end] in phrases and occupied.isdisjoint(indices := range(first + start, first + end)):
                    spans.append((first + start, first + end))
                    occupied.update(indices)
        first += len(ids)
    return sorted(spans)


@pytest.mark.parametrize("seed", range(3))
def test_matches_equal_a_naive_search(seed):
    rng, word_boundaries = np.random.default_rng(seed), np.array([True, True, True, False])
    for _ in range(100):
        phrases = [rng.integers(4, size=rng.integers(1, 5)).tolist() for _ in range(rng.integers(1, 30))]
        sentences = [rng.integers(4, size=rng.integers(15)).tolist() for _ in range(rng.integers(6))]
        spans = [(start, start + rng.integers(1, 4)) for start in rng.integers(40, size=rng.integers(4))]
        chunk = TokenizedChunk.from_lists([sentences], {"phrases": [spans]})
        actual = (
            PhraseMatcher(*concatenate_ids(phrases), word_boundaries).annotate_chunk(chunk, "phrases").spans["phrases"]
        )
        annotated = list(map(tuple, chunk.spans["phrases"]))
        assert list(map(tuple, actual)) == find_spans_naively(sentences, phrases, word_boundaries, annotated)


def test_phrase_lists_match_whole_words_and_annotations_take_precedence(tmp_path, capsys):
    records = [{"text": "New Yorker Ж york. New York City."}, {"text": "New York City", "phrases": [[9, 13]]}]
    text = write_file(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    phrases = write_file(tmp_path / "phrases", "\ufeff new \t york \r\n\r\nNew York City\r\nЯ york")
    prepare(text, TOKENIZER, tmp_path / "store", phrases=phrases, entities=write_file(tmp_path / "names", "york city"))
    assert decode_spans(tmp_path / "store", "phrases") == ["new york city", "new york", "city"]
    assert decode_spans(tmp_path / "store", "entities") == ["york city"] * 2
    assert "Left out 1 of the 3 phrases" in capsys.readouterr().err


def test_punctuation_is_a_sentencepiece_word_boundary():
    tokens = [*SPECIAL_TOKENS.values(), "▁york", "er", ",", "<0xE2>"]
    tokenizer = SentencePiece(b"", tokens, cased=False, specials=SPECIAL_TOKENS, reserved=[])
    assert tokenizer.compute_word_boundaries()[-4:].tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "Cannot read"),
        ("\ufeff \r\n", "is empty"),
        (b"caf\xe9", "not UTF-8"),
        (b"a\0", "not UTF-8"),
        ("Ж", "none of"),
    ],
)
def test_invalid_phrase_list_raises(corpus, tmp_path, content, problem):
    if content is not None:
        write_file(tmp_path / "list", content)
    with pytest.raises(DataError, match=problem):
        prepare(corpus, TOKENIZER, tmp_path / "store", entities=tmp_path / "list")


def test_store_origin_identifies_phrase_list_by_content(corpus, tmp_path, capsys):
    first, other = write_file(tmp_path / "first", "new york\nw1 w2\n"), write_file(tmp_path / "other", "city new")
    same = write_file(tmp_path / "same", "\ufeffw1  w2\r\n\r\nnew york \r\nw1 w2")
    assert PhraseList.from_file("phrases", same).text == "new york\nw1 w2"
    output_directory, plain = tmp_path / "store", tmp_path / "plain"
    fingerprint = prepare(corpus, TOKENIZER, output_directory, phrases=first)["fingerprint"]
    assert prepare(corpus, TOKENIZER, output_directory, phrases=same)["fingerprint"] == fingerprint
    unmatched = prepare(corpus, TOKENIZER, tmp_path / "unmatched", phrases=other)["fingerprint"]
    assert "None of the phrases" in capsys.readouterr().err
    assert prepare(corpus, TOKENIZER, plain)["fingerprint"] == unmatched != fingerprint
    for store, phrases, determiner in (
        (output_directory, other, "another"),
        (output_directory, None, "a"),
        (plain, first, "no"),
    ):
        with pytest.raises(DataError, match=f"made with {determiner} list of --phrases"):
            prepare(corpus, TOKENIZER, store, phrases=phrases)


def test_shards_and_workers_match_single_process_and_never_mix_lists(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization, "TASK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenization, "MAX_SMALL_FILE_BYTES", 400)
    phrases, output_directory = write_file(tmp_path / "list", "new york"), tmp_path / "shared"
    unsharded = prepare(corpus, TOKENIZER, tmp_path / "alone", phrases=phrases)
    prepare(corpus, TOKENIZER, output_directory, phrases=write_file(tmp_path / "other", "city"), shard="0/2")
    assert not prepare(corpus, TOKENIZER, output_directory, phrases=phrases, shard="1/2")["finished"]
    sharded = prepare(corpus, TOKENIZER, output_directory, phrases=phrases, shard="0/2", workers=2)
    assert (sharded["fingerprint"], sharded["phrases"]) == (unsharded["fingerprint"], 80)


def test_listed_phrase_is_masked_whole(corpus, tmp_path):
    prepare(corpus, TOKENIZER, tmp_path / "store", phrases=write_file(tmp_path / "list", "New York City"))
    masking = MaskingConfig(unit="phrase", rate=0.3)
    rows = Rows([Store.open(tmp_path / "store")], RowsConfig(max_length=64, pairs="none", masking=masking))
    phrase, targets = TOKENIZER.encode(["new york city"])[0], []
    for example in sequences(rows.batch(0, 0, 16)):
        ids = np.array(example["input_ids"])
        ids[example["masked_positions"]] = example["masked_ids"]
        if np.isin(ids, phrase).sum() == 3:
            targets.append(np.isin(example["masked_ids"], phrase).sum())
    assert set(targets) <= {0, 3} and targets.count(3) > len(targets) / 2


def test_vocabulary_and_phrase_list_accept_any_pathlike(corpus, tmp_path):
    class Place:
        def __init__(self, path):
            self.path = path

        def __fspath__(self):
            return str(self.path)

    TOKENIZER.save(tmp_path / "vocab")
    tokenizer = load_tokenizer(Place(tmp_path / "vocab"))
    assert (
        prepare(corpus, tokenizer, tmp_path / "a", phrases=Place(write_file(tmp_path / "list", "city")))["phrases"]
        == 80
    )


def test_byte_level_bpe_matches_phrase_at_start_and_after_space(tmp_path):
    text = "New York is larger than New Jersey, and New York is older."
    pipeline = tokenizers.ByteLevelBPETokenizer()
    pipeline.train_from_iterator([text] * 2, show_progress=False, special_tokens=list(SPECIAL_TOKENS.values()))
    pipeline.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    pipeline.save(str(tmp_path / "tokenizer.json"))
    write_file(tmp_path / "config.json", '{"model_type": "modernbert"}')
    corpus, names = write_file(tmp_path / "corpus.txt", text), write_file(tmp_path / "names.txt", "New York")
    prepare(corpus, tmp_path / "tokenizer.json", tmp_path / "store", entities=names)
    store = Store.open(tmp_path / "store")
    spans = zip(store.train.get_spans("entities").starts, store.train.get_spans("entities").ends, strict=True)
    assert [pipeline.decode(store.train.read_tokens(np.arange(*span)).tolist()) for span in spans] == [
        "New York",
        " New York",
    ]
