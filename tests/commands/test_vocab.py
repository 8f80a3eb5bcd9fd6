import io
import subprocess
import sys

import pytest
from text.samples import SCRIPTS, made_up_documents

from bertjax.commands.prepare import prepare
from bertjax.commands.vocab import vocab
from bertjax.core.errors import ConfigError, DataError
from bertjax.text.tokenizer import load_tokenizer
from bertjax.text.vocab_training import sample_passages


@pytest.fixture(params=["wordpiece", "unigram", "bpe"])
def kind(request):
    if request.param != "wordpiece":
        pytest.importorskip("sentencepiece")
    return request.param


@pytest.fixture
def corpus(tmp_path):
    lines = [" ".join(sentences) for sentences in made_up_documents(200)] + SCRIPTS * 3 + ["Well, [SEP] z-q."]
    (tmp_path / "corpus.txt").write_text("\n".join(lines), "utf-8")
    return tmp_path / "corpus.txt"


def test_vocab_has_requested_size_and_is_deterministic(corpus, tmp_path, kind):
    size = 140 if kind == "unigram" else 300
    first, second = (vocab(corpus, size, tmp_path / name, kind=kind) for name in "ab")
    assert first["size"] == load_tokenizer(tmp_path / "a").size == size
    assert first["fingerprint"] == second["fingerprint"] == load_tokenizer(tmp_path / "b").fingerprint


def test_every_script_round_trips(corpus, tmp_path, kind, capsys):
    assert vocab(corpus, 30_000, tmp_path / "vocab", kind=kind)["size"] < 30_000
    assert "fewer than the requested --size 30000" in capsys.readouterr().err
    tokenizer = load_tokenizer(tmp_path / "vocab")
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(SCRIPTS)] == SCRIPTS
    assert tokenizer.encode(["THE CAFÉ"]) == tokenizer.encode(["the café"]) != tokenizer.encode(["the cafe"])


def test_tokenizer_supports_offsets_word_starts_specials_and_added_words(corpus, tmp_path, kind):
    vocab(corpus, 300, tmp_path / "vocab", kind=kind, cased=True)
    base_tokenizer = load_tokenizer(tmp_path / "vocab")
    base_tokenizer.with_words(["Zq-99"]).save(tmp_path / "more")
    tokenizer = load_tokenizer(tmp_path / "more")
    text = "The  [MASK], tiếng\nZq-99 sleepsbank"
    ((ids, offsets),) = tokenizer.encode_with_offsets([text], specials=True)
    substrings = [text[start:end] for start, end in offsets]
    assert "".join(substrings) == "".join(text.split())
    assert (substrings[ids.index(tokenizer.mask_id)], substrings[ids.index(base_tokenizer.size)]) == ("[MASK]", "Zq-99")
    assert substrings[ids.index(tokenizer.mask_id) + 1] == ","
    assert tokenizer.is_word_start[tokenizer.encode(["the riverbank sleeps"])[0]].sum() == 3
    assert tokenizer.sep_id not in tokenizer.encode(["a [SEP] b"])[0]
    assert set(range(tokenizer.size)) - set(tokenizer.regular_ids) == set(range(5))


def test_long_thai_phrases_are_not_unknown(tmp_path):
    (tmp_path / "thai.txt").write_text(f"{SCRIPTS[2] * 8} {SCRIPTS[2]}\n" * 5, "utf-8")
    assert vocab(tmp_path / "thai.txt", 60, tmp_path / "vocab")["unknown_rate"] == 0


def test_external_sentencepiece_model_preserves_ids(corpus, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        input=str(corpus),
        model_writer=(model := io.BytesIO()),
        vocab_size=420,
        byte_fallback=True,
        model_type="bpe",
        minloglevel=2,
    )
    (tmp_path / "m.model").write_bytes(model.getvalue())
    reference, tokenizer = (
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
        load_tokenizer(tmp_path / "m.model"),
    )
    texts = ["The cat 😀 sleeps.", *SCRIPTS]
    assert tokenizer.encode(texts) == tokenizer.encode(texts, specials=True) == reference.encode(texts)
    assert tokenizer.decode(tokenizer.encode(texts)[0]) == texts[0]
    assert (tokenizer.cls_id, tokenizer.sep_id, tokenizer.pad_id, tokenizer.mask_id) == (
        reference.bos_id(),
        reference.eos_id(),
        420,
        421,
    )


def test_store_opens_without_tokenization_libraries(corpus, tmp_path):
    pytest.importorskip("sentencepiece")
    prepare(corpus, vocab(corpus, 300, tmp_path / "vocab", kind="bpe")["vocab"], tmp_path / "store")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['sentencepiece', 'sentencex', 'pyarrow', 'loky', 'jax']))\n"
        "from bertjax.data.store import Store; print(Store.open(sys.argv[1]).tokenizer.size)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "store"], text=True).strip() == "300"


def test_passage_sample_is_bounded_and_covers_the_corpus():
    sample = sample_passages((f"{index:0100d}" for index in range(20_000)), 150_000)
    assert 90_000 < sum(map(len, sample)) <= 150_000
    assert 0.45 < sum(int(passage) >= 10_000 for passage in sample) / len(sample) < 0.55


def test_another_vocabulary_is_never_overwritten(corpus, tmp_path):
    first = vocab(corpus, 300, tmp_path / "vocab")
    assert vocab(corpus, 300, tmp_path / "vocab") == first
    with pytest.raises(DataError, match="another vocabulary"):
        vocab(corpus, 301, tmp_path / "vocab")
    assert load_tokenizer(tmp_path / "vocab").size == 300


def test_too_small_size_or_empty_corpus_raises(corpus, tmp_path, kind):
    with pytest.raises(ConfigError, match="too small to spell"):
        vocab(corpus, 15, tmp_path / "vocab", kind=kind)
    corpus.write_text("\n \x01\n")
    with pytest.raises(DataError, match="no text"):
        vocab(corpus, 100, tmp_path / "vocab", kind=kind)
