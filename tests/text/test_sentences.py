import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.samples import made_up_documents, small_tokenizer

from bertjax.text.sentences import split_document

FRAGMENTS = [
    "Cat",
    "dog",
    " ",
    " ",
    ". ",
    ".",
    "?",
    "!",
    "\n",
    "\r\n",
    '"',
    "(",
    ")",
    "。",
    "中",
    "é",
    "\x0c",
    "[1]",
    "😀",
]


def split_normalized(text, *arguments):
    return [" ".join(sentence.split()) for sentence in split_document(text, *arguments) if sentence.strip()]


def test_abbreviations_do_not_end_sentences_and_headings_are_separate():
    assert split_normalized("History\nDr. Smith paid 3.50 dollars. He left.") == [
        "History",
        "Dr. Smith paid 3.50 dollars.",
        "He left.",
    ]


@pytest.mark.parametrize("width", [40, 72, 120])
def test_hard_wrapping_does_not_change_sentences(width):
    paragraphs = made_up_documents(5, sentences=12)
    wrapped = "\n\n".join(textwrap.fill(" ".join(sentences), width) for sentences in paragraphs)
    assert (
        split_normalized(wrapped)
        == split_normalized(wrapped.replace("\n", "\r\n"))
        == [sentence for rows in paragraphs for sentence in rows]
    )


def test_equal_length_lines_are_joined_only_in_prose():
    assert len(split_normalized("w10 w11 w12 w13 w14 w15 w16\n" * 9)) == 9
    list_items = ["The first item of the list", "The second item of the list", "The third item of the list"]
    assert split_normalized("\n".join(list_items) + "\n\n" + "A paragraph on one line. " * 9)[:3] == list_items


def test_only_line_feeds_and_returns_end_a_line():
    assert len(split_normalized("a\u2028b\x0cc\x85d\re", "sentences")) == 2


@pytest.mark.parametrize("space", ["\xa0", "\u2003", "\u3000", "\x85"])
def test_multibyte_space_before_period_is_preserved(space):
    assert "".join(split_document(f"It gave 5 W{space}. Then it fell.")) == f"It gave 5 W{space}. Then it fell."


def test_windowed_splitting_preserves_sentence_boundaries():
    (sentences,) = made_up_documents(1, sentences=1000)
    assert split_normalized(" ".join(sentences)) == sentences


def test_splitting_one_long_line_takes_linear_time():
    start = time.process_time()
    assert len(split_document("你好朋友们大家好。" * 100_000)) == 100_000
    assert time.process_time() - start < 10  # Without windowing it takes minutes.


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=40).map("".join),
    st.sampled_from(["auto", "wrapped"]),
)
def test_splitting_preserves_offsets_and_ids(text, lines):
    sentences, tokenizer = split_document(text, lines), small_tokenizer()
    assert "".join(sentences) == text.replace("\r", " ").replace("\n", " ")
    assert [index for row in tokenizer.encode(sentences) for index in row] == tokenizer.encode([text])[0]
