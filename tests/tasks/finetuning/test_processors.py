"""Each processor's encoding and decoding, with logits derived from the targets instead of a model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.data.labeled.examples import Answer, ChoiceExample, QuestionExample, TaggingExample, TextExample
from bertjax.data.labeled.splits import read_splits
from bertjax.models.config import HeadConfig
from bertjax.tasks.finetuning.prediction import make_processor, predict_with_head
from bertjax.tasks.finetuning.processor import collect_sequences
from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.input_options import InputOptions
from bertjax.text.tokenizer import load_tokenizer
from bertjax.text.wordpiece import WordPiece

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TOKENIZER = WordPiece([*SPECIAL_TOKENS.values(), *LETTERS, *(f"##{letter}" for letter in LETTERS), *".,'-"])
SPANS = HeadConfig(form="spans")
TAGS = HeadConfig(form="tagging", labels=("O", "B-X", "I-X"))
WORDS = st.text(LETTERS, min_size=1, max_size=3)
quick = settings(max_examples=60, deadline=None, derandomize=True)


def predict_with_oracle_logits(form, examples):
    """Return the results of a model whose logits match the targets exactly."""
    encoded_examples, logits = form.encode_examples(examples), []
    for encoded_example, target in zip(encoded_examples, form.encode_targets(examples, encoded_examples), strict=True):
        assert len(encoded_example.sequences[0].ids) <= form.max_length
        logits.append(np.zeros((len(encoded_example.sequences[0].ids), form.head.output_count), np.float32))
        if form.head.form == "spans":
            logits[-1][target, (0, 1)] = 10
        else:
            logits[-1][np.flatnonzero(target >= 0), target[target >= 0]] = 10
    return json.loads(json.dumps(form.decode_results(examples, encoded_examples, logits), allow_nan=False))


@quick
@given(st.integers(0, 20), st.integers(0, 20), st.integers(5, 30))
def test_legacy_pair_truncation_matches_original_bert(first, second, length):
    tokenizer = TOKENIZER.with_options(InputOptions(is_legacy=True))
    (encoded_example,) = make_processor(HeadConfig(), tokenizer, length).encode_examples(
        [TextExample("0", "a " * first, "b " * second)]
    )
    while first + second > length - 3:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    ids, start = encoded_example.sequences[0]
    assert [TOKENIZER.tokens[index] for index in ids] == ["[CLS]", *"a" * first, "[SEP]", *"b" * second, "[SEP]"]
    assert start == first + 2


def test_truncation_is_logged(capsys):
    make_processor(HeadConfig(), TOKENIZER, 8).encode_examples([TextExample("0", "a " * 6), TextExample("1", "a " * 7)])
    assert "1 of 2 texts" in capsys.readouterr().err


@quick
@given(st.lists(WORDS, min_size=1, max_size=60), st.integers(32, 48), st.sampled_from([1, 7, 128]), st.data())
def test_answer_at_any_position_round_trips_to_its_character_span(words, length, stride, data):
    first = data.draw(st.integers(0, len(words) - 1))
    prefix, text = "  ".join(words[:first]) + "\n", " ".join(words[first : first + 2]).upper() + "e\u0301"
    context = f"{prefix}{text}, {' '.join(words[first + 2 :])}"
    question = QuestionExample("0", "a b c", context, (Answer(text, len(prefix)),))
    (result,) = predict_with_oracle_logits(make_processor(replace(SPANS, stride=stride), TOKENIZER, length), [question])
    assert (result["answer"], result["start"], result["end"]) == (text, len(prefix), len(prefix) + len(text))


def test_null_threshold_controls_abstention():
    questions = [QuestionExample("0", "a", "b c " * 30, ()), QuestionExample("1", "a", "b c " * 30, (Answer("c", 62),))]

    def get_answered_flags(threshold):
        processor = make_processor(replace(SPANS, null_threshold=threshold), TOKENIZER, 24)
        return [bool(result["answer"]) for result in predict_with_oracle_logits(processor, questions)]

    assert get_answered_flags(0.0) == [False, True]
    assert get_answered_flags(None) == get_answered_flags(21.0) == [True, True]
    assert get_answered_flags(-21.0) == [False, False]
    assert (
        predict_with_oracle_logits(make_processor(SPANS, TOKENIZER, 24), [QuestionExample("0", "a", " ", ())])[0][
            "answer"
        ]
        == ""
    )


@quick
@given(
    st.lists(
        st.lists(st.tuples(WORDS | st.sampled_from(["\u200b", "a" * 50]), st.sampled_from(TAGS.labels)), max_size=25),
        max_size=6,
    ),
    st.integers(5, 40),
    st.booleans(),
)
def test_tags_round_trip_for_any_sentence_length(tagged, length, context):
    sentences = [
        TaggingExample(str(index), tuple(word for word, _ in pairs), index // 3, tuple(tag for _, tag in pairs))
        for index, pairs in enumerate(tagged)
    ]
    results = predict_with_oracle_logits(make_processor(replace(TAGS, context=context), TOKENIZER, length), sentences)
    assert [tuple(result["tags"]) for result in results] == [sentence.label for sentence in sentences]


def test_context_does_not_cross_document_boundaries():
    sentences = [TaggingExample("0", ("a",), 0), TaggingExample("1", ("b",), 0), TaggingExample("2", ("c",), 1)]
    for context, expected in [(True, ["a b", "c"]), (False, ["a", "b", "c"])]:
        encoded_examples = make_processor(replace(TAGS, context=context), TOKENIZER, 16).encode_examples(sentences)
        assert [TOKENIZER.decode(sequence.ids[1:-1]) for sequence in collect_sequences(encoded_examples)] == expected


def test_entity_offsets_index_the_raw_text():
    def compute_logits(sequences):  # Words that begin with x are inside an entity.
        return [np.eye(3)[2 * (np.array(sequence.ids) == TOKENIZER.ids["x"])] for sequence in sequences]

    text = "The U.S. met  Xa\tXb-c's  aide, (Xé) 1,000.5 東京."
    result, empty = predict_with_head(
        TAGS, TOKENIZER, 12, [TextExample("0", text), TextExample("1", "")], compute_logits
    )
    assert result["words"] == [
        "The",
        "U.S.",
        "met",
        "Xa",
        "Xb-c",
        "'s",
        "aide",
        ",",
        "(",
        "Xé",
        ")",
        "1,000.5",
        *"東京.",
    ]
    assert [entity["text"] for entity in result["entities"]] == ["Xa\tXb-c", "Xé"]
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for entity in result["entities"])
    assert empty["entities"] == []


def test_classification_results_include_probabilities():
    def predict_one(**head):
        logits = [np.log(np.float32([3, 0.25, 1.75]))]
        return predict_with_head(
            HeadConfig(labels=("NA", "007", "c"), **head), TOKENIZER, 8, [TextExample("0", "a")], lambda _: logits
        )[0]

    assert predict_one()["label"] == "NA"
    assert predict_one()["probabilities"] == pytest.approx({"NA": 0.6, "007": 0.05, "c": 0.35})
    assert predict_one(problem="multi")["label"] == ["NA", "c"]
    assert predict_one(problem="multi")["probabilities"]["007"] == pytest.approx(0.2)

    choices = [ChoiceExample("0", "a", ("b", "c c c", "d d")), ChoiceExample("1", "a", ("b b", "c"))]
    choice_results = predict_with_head(
        HeadConfig(form="choice"),
        TOKENIZER,
        16,
        choices,
        lambda sequences: [[len(sequence.ids)] for sequence in sequences],
    )
    assert [(result["label"], result["text"]) for result in choice_results] == [(1, "c c c"), (0, "b b")]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("file", "vocabulary"),
    [
        ("squad/dev-v1.1", "uncased"),
        *((f"xquad/xquad.{code}", "multilingual-cased") for code in ["ar", "de", "en", "hi", "zh"]),
    ],
)
def test_published_answers_round_trip_through_windows(data, file, vocabulary):
    splits = read_splits("squad", data / f"{file}.json.gz")
    questions = splits[splits.names[0]]
    results = predict_with_oracle_logits(
        make_processor(SPANS, load_tokenizer(f"google-bert/bert-base-{vocabulary}"), 384), questions
    )
    matches = [
        result["answer"] == question.label[0].text.strip() for question, result in zip(questions, results, strict=True)
    ]
    print(file, np.mean(matches))
    assert np.mean(matches) > 0.99
