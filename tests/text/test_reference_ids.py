"""Every encoding path matches the ids of transformers' `AutoTokenizer`, or the tokenizer is rejected."""

import json
import random

import numpy as np
import pytest
from text.checkpoints import (
    FRAGMENTS,
    GENERIC_SETTINGS,
    MARKERS,
    TRAINING_TEXTS,
    flatten_line_breaks,
    get_declarations,
    make_byte_level_json,
    make_gpt_json,
    make_wordpiece_json,
    write_tokenizer,
)
from text.samples import PIECES, SCRIPTS
from text.test_tokenizer import AWKWARD

from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import ChoiceExample, QuestionExample, TaggingExample, TextExample
from bertjax.data.readers import Document, ReadOptions, read_documents
from bertjax.data.store import tokenization
from bertjax.models.config import HeadConfig
from bertjax.tasks.finetuning.prediction import make_processor
from bertjax.tasks.finetuning.processor import collect_sequences
from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.export import export_tokenizer
from bertjax.text.tokenizer import load_tokenizer
from bertjax.text.tokenizer_classes import CLASS_BY_MODEL_TYPE, FAMILIES
from bertjax.text.vocab_training import train_sentencepiece

transformers = pytest.importorskip("transformers")
load_reference = transformers.AutoTokenizer.from_pretrained

TAGGING = HeadConfig(form="tagging", labels=("O", "B-X"))
UNLIMITED = 100_000
_random = random.Random(0)
TEXTS = [*AWKWARD, *SCRIPTS, *("".join(_random.choices(FRAGMENTS, k=_random.randint(1, 14))) for _ in range(200))]
PUBLISHED = [
    "google/bert_uncased_L-2_H-128_A-2",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "dslim/bert-base-NER",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "answerdotai/ModernBERT-base",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]


def encode_examples(tokenizer, examples, head=None, max_length=UNLIMITED):
    return collect_sequences(make_processor(head or HeadConfig(), tokenizer, max_length).encode_examples(examples))


def get_ids(sequences):
    return [sequence.ids for sequence in sequences]


def tokenize_documents(tokenizer, documents):
    """The worker of `prepare`."""
    return tokenization.tokenize_task(
        tokenization.TokenizationTask("0", 0, documents=documents), tokenizer, ReadOptions(), {}
    ).chunk


def assert_same_inputs(tokenizer, reference, texts=TEXTS):
    """Single texts and pairs, untruncated and truncated, with their token types."""
    assert tokenizer.encode(texts, specials=True) == reference(texts, add_special_tokens=False)["input_ids"]
    texts = texts[: len(TEXTS)]
    for max_length in (UNLIMITED, 15, 16):
        actual = encode_examples(tokenizer, [TextExample("0", text) for text in texts], max_length=max_length)
        assert get_ids(actual) == reference(texts, truncation=True, max_length=max_length)["input_ids"]
        actual = encode_examples(
            tokenizer, [TextExample("0", *pair) for pair in zip(texts, texts[::-1], strict=True)], max_length=max_length
        )
        expected = reference(texts, texts[::-1], truncation=True, max_length=max_length)
        assert get_ids(actual) == expected["input_ids"]
        token_types = [[int(index >= second) for index in range(len(ids))] for ids, second in actual]
        if "token_type_ids" in expected:
            assert token_types == expected["token_type_ids"]
        elif reference.name_or_path not in PUBLISHED:
            assert not any(map(any, token_types))


def assert_same_corpus_ids(tokenizer, reference, texts=TEXTS):
    texts = [text for text in texts if not any(token.lower() in text.lower() for token in tokenizer.specials.values())]
    expected = reference([*map(flatten_line_breaks, texts)], add_special_tokens=False)["input_ids"]
    chunk = tokenize_documents(tokenizer, [Document(text) for text in texts])
    ids = iter(chunk.ids.tolist())
    assert [[next(ids) for _ in range(length)] for length in chunk.documents] == [row for row in expected if row]


@pytest.fixture(scope="module", params=get_declarations())
def directory(request, tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), **get_declarations()[request.param])


def test_texts_pairs_and_documents_match_transformers(directory):
    tokenizer, reference = load_tokenizer(directory), load_reference(directory)
    assert tokenizer.size == len(reference)
    assert_same_inputs(tokenizer, reference)
    assert_same_corpus_ids(tokenizer, reference)
    special_token_text = " ".join(tokenizer.specials.values())
    assert not {tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id} & {
        *tokenize_documents(tokenizer, [Document(special_token_text)]).ids
    }


def test_choices_questions_and_tagging_match_transformers(directory):
    tokenizer, reference = load_tokenizer(directory), load_reference(directory)
    question = f"the [E1] cat {tokenizer.specials['mask']}"
    expected = reference([question] * len(TEXTS), TEXTS)["input_ids"]
    choices = [ChoiceExample("0", question, (text,)) for text in TEXTS]
    assert get_ids(encode_examples(tokenizer, choices, HeadConfig(form="choice"))) == expected
    questions = [QuestionExample("0", question, text, ()) for text in TEXTS]
    assert get_ids(encode_examples(tokenizer, questions, HeadConfig(form="spans"))) == expected

    texts = [f"The {text}".replace("中", "").replace("文", "") for text in TEXTS]
    assert (
        get_ids(encode_examples(tokenizer, [TextExample("0", text) for text in texts], TAGGING))
        == reference(texts)["input_ids"]
    )
    words = ("The", "[E1]", "cats", "[/E1]", ",", tokenizer.specials["sep"], "covid", "中", "文")
    (encoded_example,) = make_processor(TAGGING, tokenizer, UNLIMITED).encode_examples([TaggingExample("0", words, 0)])
    expected = reference(" ".join(words)) if tokenizer.word_prefix else reference(words, is_split_into_words=True)
    assert encoded_example.sequences[0].ids == expected["input_ids"]
    assert len({*encoded_example.origin.positions_W}) == len(words)


def test_saved_and_exported_tokenizers_match_transformers(directory, tmp_path):
    tokenizer = load_tokenizer(directory)
    tokenizer.save(tmp_path / "saved")
    reloaded = load_tokenizer(tmp_path / "saved")
    assert (reloaded.fingerprint, reloaded.options) == (tokenizer.fingerprint, tokenizer.options)
    export_tokenizer(reloaded, tmp_path / "export", max_length=UNLIMITED, has_token_types=True, has_task_head=True)
    (tmp_path / "export" / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert_same_inputs(tokenizer, reference := load_reference(tmp_path / "export"))
    assert_same_inputs(load_tokenizer(tmp_path / "export"), reference, TEXTS[:60])


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "gpt"])
def test_export_that_transformers_extends_and_saves_in_place(tmp_path, kind):
    if kind == "bpe":
        tokenizer = train_sentencepiece(TRAINING_TEXTS, 200, model_type=kind, cased=True)
    else:
        files = {"tokenizer": make_gpt_json(), "config": {"model_type": "openai-gpt"}} if kind == "gpt" else {}
        tokenizer = load_tokenizer(write_tokenizer(tmp_path / "source", **files))
    export_tokenizer(tokenizer, tmp_path, max_length=UNLIMITED, has_token_types=True, has_task_head=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    reference = load_reference(tmp_path)
    assert_same_inputs(tokenizer, reference)
    assert_same_corpus_ids(tokenizer, reference)
    reference.add_special_tokens({"extra_special_tokens": MARKERS})
    reference.save_pretrained(tmp_path)
    if kind == "gpt":
        with pytest.raises(DataError, match=r"adds '\[E1\]' to GPT's"):
            load_tokenizer(tmp_path)
    else:
        assert_same_inputs(load_tokenizer(tmp_path), load_reference(tmp_path))


@pytest.mark.parametrize(
    "config",
    [
        *({"tokenizer_class": f"{name}Tokenizer"} for name in FAMILIES["Bert"]),
        *({"model_type": model_type} for model_type, name in CLASS_BY_MODEL_TYPE.items() if name == "Bert"),
    ],
    ids=str,
)
def test_bert_family_classes_match_transformers(tmp_path, config):
    write_tokenizer(tmp_path, config=config)
    assert (
        get_ids(encode_examples(load_tokenizer(tmp_path), [TextExample("0", text, "b") for text in AWKWARD]))
        == load_reference(tmp_path)(AWKWARD, ["b"] * len(AWKWARD))["input_ids"]
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "is BertJapanese"),
        ({"tokenizer_config": {"tokenizer_class": "BertweetTokenizer"}}, "is Bertweet"),
        ({"config": {"model_type": "roformer"}}, "model_type=roformer"),
        ({"tokenizer_config": {"auto_map": {"AutoTokenizer": ["module.Custom", None]}}}, "auto_map"),
        ({"config": {"model_type": "xlm-roberta"}}, "has no tokenizer.json"),
        ({"tokens": [*PIECES, "The"]}, "do_lower_case is not set"),
        ({"tokenizer": make_wordpiece_json(lowercase=False)}, "do_lower_case is not set"),
        ({"tokenizer": make_byte_level_json([*SPECIAL_TOKENS.values()])}, "other steps than its tokenizer class, Bert"),
        ({"added_tokens": {"[E1]": 5}}, r"'\[E1\]' the id \d+, but its declared id is 5"),
        (
            {"tokenizer": make_wordpiece_json() | {"post_processor": None}, "tokenizer_config": GENERIC_SETTINGS},
            "post_processor",
        ),
    ],
)
def test_unsupported_tokenizer_error_names_the_cause(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_tokenizer(write_tokenizer(tmp_path, **files))


def test_sentencepiece_model_of_a_checkpoint_is_not_read_with_its_own_ids(tmp_path):
    model = train_sentencepiece(TRAINING_TEXTS, 200, model_type="bpe", cased=True)
    (tmp_path / "sentencepiece.bpe.model").write_bytes(model.model)
    assert load_tokenizer(tmp_path).fingerprint == model.fingerprint
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "tokenizer_class": "XLMRobertaTokenizer"}))
    with pytest.raises(DataError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path / "sentencepiece.bpe.model").fingerprint == model.fingerprint


def test_unsupported_pair_template_rejects_only_pairs(tmp_path):
    tokenizer_json = make_wordpiece_json(pair="[CLS] $B [SEP] $A:1 [SEP]:1")
    load_tokenizer(write_tokenizer(tmp_path, tokenizer=tokenizer_json, tokenizer_config=GENERIC_SETTINGS)).save(
        tmp_path / "saved"
    )
    for tokenizer in map(load_tokenizer, (tmp_path, tmp_path / "saved")):
        assert (
            get_ids(encode_examples(tokenizer, [TextExample("0", "a")])) == load_reference(tmp_path)(["a"])["input_ids"]
        )
        with pytest.raises(DataError, match="post_processor does not make a pair"):
            encode_examples(tokenizer, [TextExample("0", "a", "b")])


@pytest.mark.parametrize("name", ["tokenizer_json", "modernbert", "roberta"])
def test_legacy_finetuning_run_keeps_its_encoding_and_exports_it(tmp_path, name):
    load_tokenizer(write_tokenizer(tmp_path / "source", **get_declarations()[name])).save(tmp_path / "vocab")
    settings_path = tmp_path / "vocab" / "tokenizer_config.json"
    settings = json.loads(settings_path.read_text())
    del settings["split_special_tokens"]
    settings_path.write_text(json.dumps(settings))
    assert not load_tokenizer(tmp_path).options.is_legacy  # As a store's or a pre-training run's vocabulary.
    (tmp_path / "config.json").write_text(json.dumps({"task": {"head": {}}}))

    tokenizer, texts = load_tokenizer(tmp_path), ["the [E1] cat [SEP]", "a </s> [MASK]"]
    (actual,) = encode_examples(tokenizer, [TextExample("0", *texts)])
    assert actual.ids.count(tokenizer.sep_id) == 2
    assert tokenizer.ids.get("[E1]") not in actual.ids
    assert tokenizer.encode([tokenizer.specials["mask"]], specials=True) == [[tokenizer.mask_id]]
    export_tokenizer(tokenizer, tmp_path / "export", max_length=UNLIMITED, has_token_types=True, has_task_head=True)
    expected = load_reference(tmp_path / "export")(*texts)
    assert (actual.ids, actual.second) == (expected["input_ids"], expected["token_type_ids"].index(1))
    assert encode_examples(load_tokenizer(tmp_path / "export"), [TextExample("0", *texts)]) == [actual]


@pytest.mark.parametrize("name", ["bare", "roberta", "xlm_roberta", "generic_unigram"])
@pytest.mark.parametrize("first_sentence", ["The cat runs.  \r\n\n", "中文。"])
def test_sentences_and_annotations_keep_their_tokens(tmp_path, name, first_sentence):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, **get_declarations()[name]))
    text = f" {first_sentence}The river bank sleeps.\n"
    chunk = tokenize_documents(
        tokenizer, [Document(text, spans={"entities": [(text.index("river"), text.index(" sleeps"))]})]
    )
    tokens = [tokenizer.tokens[token_id].lstrip("▁Ġ") for token_id in chunk.ids]
    ((start, end),) = chunk.spans["entities"]
    assert tokens[start:end] == ["river", "bank"]
    assert len(chunk.sentences) == 2
    assert "".join(tokens[chunk.sentences[0] : start]).lower() == "the"


def test_tagging_preserves_markers_and_separates_chinese_characters(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, **get_declarations()["modernbert"]))
    processor, words = make_processor(TAGGING, tokenizer, 64), ("[E1]", "cat", "[/E1]", "中", "文")
    (result,) = processor.run_prediction(
        [TextExample("0", "[E1] cat [/E1] 中文")], lambda sequences: [np.zeros((64, 2))]
    )
    assert tuple(result["words"]) == words
    assert encode_examples(tokenizer, [TextExample("0", "中文")], TAGGING) == encode_examples(
        tokenizer, [TaggingExample("0", words[3:], 0)], TAGGING
    )


@pytest.fixture(scope="module")
def real_texts(data):
    """The start of a document in each language."""
    return [document.text[:600] for document in read_documents(data / "multilingual" / "udhr")]


@pytest.mark.network
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers(real_texts, name):
    tokenizer, reference = load_tokenizer(name), load_reference(name)
    assert_same_inputs(tokenizer, reference, TEXTS + real_texts)
    assert_same_corpus_ids(tokenizer, reference, TEXTS + real_texts)


@pytest.mark.network
def test_published_gpt_tokenizer(real_texts):
    name = "openai-community/openai-gpt"
    assert_same_corpus_ids(load_tokenizer(name), load_reference(name), TEXTS + real_texts)
