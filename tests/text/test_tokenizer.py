import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.samples import PIECES, small_tokenizer

from bertjax.core.errors import ConfigError, DataError
from bertjax.core.hub import resolve_model_directory
from bertjax.text import word_cache
from bertjax.text.tokenizer import WordPiece, load_tokenizer

AWKWARD = [
    "",
    " ",
    "The Café's cat\x0cdog\x00 runs\u200bover 中文 😀 ΟΔΟΣ İ",
    "x" * 101 + " a\u2028b\xa0c\td\n",
    "COVID-19, anti-covid-19s and riverbank [MASK]. [SEP]",
]
TEXTS = st.lists(
    st.text(st.sampled_from("ab c-9.É中\x0b\x0c\n\u0301\xa0[]") | st.characters(), max_size=30), max_size=6
)


def tokenize_text(tokenizer, text, **options):
    return [tokenizer.tokens[index] for index in tokenizer.encode([text], **options)[0]]


def write_vocab(folder, tokens=PIECES, **files):
    (folder / "vocab.txt").write_bytes("".join(f"{token}\n" for token in tokens).encode())
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def test_special_tokens_are_plain_text_by_default():
    assert tokenize_text(small_tokenizer(), "[SEP]") == ["[", "s", "##e", "##p", "]"]
    assert tokenize_text(small_tokenizer(), "The [MASK].", specials=True) == ["the", "[MASK]", "."]


def test_offsets_index_the_original_text():
    text = "😀 The  Cats"
    (encoding,) = small_tokenizer().encode_with_offsets([text])
    assert [text[start:end] for start, end in encoding.offsets] == ["😀", "The", "Cat", "s"]


def test_regular_ids_and_word_starts():
    tokenizer = small_tokenizer()
    assert tokenizer.regular_ids.tolist() == list(range(6, len(PIECES)))
    assert tokenizer.is_word_start[tokenizer.encode(["cats run"])[0]].tolist() == [True, False, True, False, False]
    assert tokenizer.decode(tokenizer.encode(["Cats run."])[0]) == "cats run."


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(TEXTS)
def test_cached_encode_flat_matches_encode(texts):
    tokenizer = WordPiece([*PIECES, "a", " "]).with_words(["a-b"])  # A repeated entry leaves a gap among the ids.
    for _ in range(2):  # The second time, from the cache.
        ids, lengths = tokenizer.encode_flat([text.encode(errors="replace").decode() for text in texts])
        expected = tokenizer.encode(text.encode(errors="replace").decode() for text in texts)
        assert (ids.tolist(), lengths.tolist()) == ([i for row in expected for i in row], list(map(len, expected)))


def test_word_cache_is_cleared_when_full(monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CACHED_WORDS", 2)
    tokenizer = small_tokenizer()
    for text in ("the cat sleeps", "dogs run", "the bank"):
        assert tokenizer.encode_flat([text])[0].tolist() == tokenizer.encode([text])[0]


def test_added_words_are_appended_as_single_tokens():
    original = small_tokenizer()
    extended = original.with_words(["COVID-19", "Riverbank", "cat", "riverbank", ""])
    assert extended.tokens == [*original.tokens, "covid-19", "riverbank"]
    assert tokenize_text(extended, "Covid-19, riverbanks") == ["covid-19", ",", "riverbank", "##s"]
    with pytest.raises(ConfigError, match="one word"):
        original.with_words(["new york"])


@pytest.mark.parametrize("options", [{}, {"cased": True}, {"strip_accents": False}, {"max_word": 1000}])
def test_saved_tokenizer_round_trips_in_bertjax_and_transformers(tmp_path, options):
    tokenizer = small_tokenizer(**options).with_words(["covid-19", "riverbank"])
    tokenizer.save(tmp_path)
    assert load_tokenizer(tmp_path).fingerprint == tokenizer.fingerprint
    assert (tokenizer.fingerprint == small_tokenizer().with_words(["covid-19", "riverbank"]).fingerprint) == (
        not options
    )
    assert pickle.loads(pickle.dumps(tokenizer)).encode(AWKWARD) == tokenizer.encode(AWKWARD)
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    actual_ids = tokenizer.encode(AWKWARD, specials=True)
    assert reference(AWKWARD)["input_ids"] == [[tokenizer.cls_id, *ids, tokenizer.sep_id] for ids in actual_ids]


def test_directory_saved_by_transformers_preserves_added_tokens(tmp_path):
    transformers = pytest.importorskip("transformers")
    reference = transformers.BertTokenizer({token: index for index, token in enumerate(PIECES)}, do_lower_case=False)
    reference.add_tokens(["COVID", "and river"])
    reference.save_pretrained(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(AWKWARD, specials=True) == reference(AWKWARD, add_special_tokens=False)["input_ids"]
    assert tokenizer.encode_flat(AWKWARD[-1:])[0].tolist() == tokenizer.encode(AWKWARD[-1:])[0]
    for file in {*tmp_path.iterdir()} - {tmp_path / "tokenizer.json"}:
        file.unlink()
    assert load_tokenizer(tmp_path).encode(AWKWARD) == tokenizer.encode(AWKWARD)


def test_id_is_line_number_regardless_of_line_content(tmp_path):
    tokens = [*PIECES[:9], "\u2028", "\x85", "", " ", "a", *PIECES[9:]]
    original = (write_vocab(tmp_path, tokens) / "vocab.txt").read_bytes()
    load_tokenizer(tmp_path).save(tmp_path / "again")
    assert (tmp_path / "again" / "vocab.txt").read_bytes() == original
    (tmp_path / "windows.txt").write_bytes(b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n"))
    assert load_tokenizer(tmp_path / "windows.txt").tokens == tokens


def test_casing_comes_from_settings_or_is_inferred_from_tokens(tmp_path):
    assert not load_tokenizer(write_vocab(tmp_path)).cased
    assert load_tokenizer(tmp_path, cased=True).cased
    assert load_tokenizer(write_vocab(tmp_path, [*PIECES, "The"])).cased
    write_vocab(tmp_path, [*PIECES, "The"], tokenizer_config={"do_lower_case": True})
    assert not load_tokenizer(tmp_path / "vocab.txt").cased
    with pytest.raises(ConfigError, match="uncased by its own settings"):
        load_tokenizer(tmp_path, cased=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokens": PIECES[1:]}, r"lacks \[PAD\]"),
        ({"tokenizer_config": {"bertjax_version": 2}}, "newer bertjax"),
        ({"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "class of .* is BertJapanese"),
        ({"tokenizer": {"model": {"type": "BPE"}}, "config": {"model_type": "bert"}}, "other steps than"),
        ({"added_tokens": {"word": "x", "other": 1}}, "Cannot read the vocabulary"),
        ({"added_tokens": {"word": 10**10}}, "gap"),
    ],
)
def test_invalid_vocabulary_is_rejected(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_tokenizer(write_vocab(tmp_path, **files))


@pytest.mark.parametrize("name", ["runs/a/b", "./model", "/no/model", "vocab.txt", "corpus/vocab.txt"])
def test_missing_path_is_not_treated_as_hub_name(name):
    with pytest.raises(DataError, match="There is no file or folder"):
        resolve_model_directory(name, [])


def test_command_modules_do_not_import_numpy_or_tokenizers():
    check = (
        "import sys, bertjax.commands.prepare, bertjax.commands.vocab; print({'numpy', 'tokenizers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
