"""Converting SentencePiece vocabularies to tokenizer.json, and loading such files."""

import json
import pickle

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrained.test_weights import write_model
from text.samples import SCRIPTS, WORDS, made_up_documents
from text.test_tokenizer import AWKWARD

import bertjax
from bertjax.core.errors import ConfigError
from bertjax.data.readers import read_documents
from bertjax.text.sentencepiece_json import has_tied_scores, to_tokenizer_json
from bertjax.text.tokenizer import HfTokenizer, load_tokenizer
from bertjax.text.vocab_training import train_sentencepiece

pytest.importorskip("sentencepiece")
PASSAGES = [" ".join(document) for document in made_up_documents(60)] + [*SCRIPTS, "ΟΔΟΣ οδός σα"] * 3
PARTS = st.sampled_from([*WORDS, " ", "  ", "\n", "\xa0", "\u2028", "\x85", "The", "Σ", "Ο", "İ", "'", "😀", "[MASK]"])


@pytest.fixture(scope="module", params=[("unigram", False), ("bpe", False), ("unigram", True)], ids=str)
def both(request):
    kind, cased = request.param
    tokenizer = train_sentencepiece(PASSAGES, 190, model_type=kind, cased=cased)
    return tokenizer, tokenizers.Tokenizer.from_str(to_tokenizer_json(tokenizer))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(PARTS | st.characters(max_codepoint=0x17F), max_size=12).map("".join))
def test_tokenizer_json_matches_sentencepiece_ids(both, text):
    tokenizer, reference = both
    assert [reference.encode(text, add_special_tokens=False).ids] == tokenizer.encode([text], specials=True)


def test_export_preserves_vocabulary_in_bertjax_and_transformers(both, tmp_path):
    tokenizer, out = both[0], tmp_path / "out"
    (write_model(tmp_path) / "vocab.txt").unlink()
    tokenizer.save(tmp_path)
    bertjax.export(tmp_path, out=out)
    assert load_tokenizer(out).fingerprint == tokenizer.fingerprint
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(out)
    expected = [
        [tokenizer.cls_id, *ids, tokenizer.sep_id] for ids in tokenizer.encode(AWKWARD + SCRIPTS, specials=True)
    ]
    assert reference(AWKWARD + SCRIPTS)["input_ids"] == expected
    assert reference("the", "cat")["token_type_ids"][-1] == 1


def test_tokenizer_json_rejects_added_words(both):
    with pytest.raises(ConfigError, match="added"):
        to_tokenizer_json(both[0].with_words(["riverbanks"]))


def test_tokenizer_json_takes_precedence_over_sentencepiece_model(both, tmp_path):
    tokenizer, reference = both
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "spiece.model").write_bytes(train_sentencepiece(PASSAGES, 150, model_type="bpe", cased=True).model)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "bert", "tokenizer_class": "PreTrainedTokenizerFast"})
    )
    loaded, text = load_tokenizer(tmp_path), "the  river [MASK] cat"
    assert isinstance(loaded, HfTokenizer)
    assert loaded.encode_with_offsets([text], specials=True) == tokenizer.encode_with_offsets([text], specials=True)
    assert loaded.mask_id not in loaded.encode([text])[0]
    assert loaded.is_word_start.tolist() == tokenizer.is_word_start.tolist()
    loaded.save(tmp_path / "again")
    assert load_tokenizer(tmp_path / "again").fingerprint == loaded.fingerprint
    assert pickle.loads(pickle.dumps(loaded)).encode(AWKWARD) == loaded.encode(AWKWARD)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_tokenizer_json_matches_sentencepiece_on_real_text(data, kind):
    sources = ((data / "wikipedia_en", 150), (data / "multilingual" / "udhr", 150))
    texts = [
        document.text
        for path, max_count in sources
        for document, _ in zip(read_documents(path), range(max_count), strict=False)
    ]
    lines = [line for text in texts for line in text.split("\n") if line][:20_000]
    tokenizer = train_sentencepiece([line[:2000] for line in lines[::2]], 8000, model_type=kind, cased=False)
    reference = tokenizers.Tokenizer.from_str(to_tokenizer_json(tokenizer)).encode_batch_fast(
        lines, add_special_tokens=False
    )
    differing = [(a, b.ids) for a, b in zip(tokenizer.encode(lines), reference, strict=True) if a != b.ids]
    print(kind, len(differing), "of", len(lines), "lines differ")
    assert len(differing) <= (len(lines) // 200 if kind == "unigram" else 0)
    proto = pytest.importorskip("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(tokenizer.model)
    assert all(has_tied_scores(proto, a, b) for a, b in differing)
    assert not has_tied_scores(proto, *tokenizer.encode(["the river", "river the"]))
