"""Splits a document into sentences whose total length equals the document's, so character offsets are preserved."""

import itertools
import re
from collections.abc import Sequence

_WINDOW_CHARACTERS = 6000  # Segmentation window size: sentencex is quadratic in a paragraph's length.
_SENTENCE_TERMINATORS = tuple(".!?…:。！？।؟")
_FULL_STOP = re.compile(r"[.!?।؟](?!\w)|[。！？]")
_CLOSING_CHARACTERS = "\"'”’»)]」』_* "
_WIDE_SPACE = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
_SOFT_BREAK = re.compile(r"(?<=\S)([^\S\n]*)\n(?=[^\S\n]*\S)")
_LINE_BREAK = re.compile(r"(?<!\s)[^\S\r\n]*+[\r\n]\s*")


def split_document(text: str, lines: str = "auto", language: str = "en") -> list[str]:
    """`lines` says what a line is: "sentences", "wrapped" (part of a paragraph), or "auto" (that, or a paragraph)."""
    if "\r" in text:
        text = text.replace("\r\n", " \n").replace("\r", "\n")
    rows = text.split("\n")
    if lines == "wrapped" or (lines == "auto" and is_hard_wrapped([row.strip() for row in rows[:2000]])):
        rows = _SOFT_BREAK.sub(r"\1 ", text).split("\n")
    rows = [f"{row} " for row in rows[:-1]] + rows[-1:]
    return rows if lines == "sentences" else [sentence for row in rows for sentence in split_sentences(row, language)]


def move_whitespace_forward(text: str, sentences: Sequence[str]) -> list[str]:
    """The `sentences` of `text`, each with the whitespace before it, where byte-level BPE expects it.

    Line breaks are layout: each becomes one space, together with the whitespace around it. Joined, the result is
    `text` with that change, and stripped.
    """
    shifted_sentences, start, offset = [], len(text) - len(text.lstrip()), 0
    for sentence in sentences:
        if length := len(sentence.rstrip()):
            span_text, start = text[start : offset + length], offset + length
            shifted_sentences.append(
                _LINE_BREAK.sub(" ", span_text) if "\n" in span_text or "\r" in span_text else span_text
            )
        offset += len(sentence)
    return shifted_sentences


def split_sentences(paragraph: str, language: str = "en") -> list[str]:
    if not paragraph.strip():
        return [paragraph]
    sentences, start = [], 0
    while len(paragraph) - start > _WINDOW_CHARACTERS:
        # The window may truncate its last sentence, so the next window starts at that sentence.
        complete_sentences = _segment_text(paragraph[start : start + _WINDOW_CHARACTERS], language)[:-1]
        if sum(map(len, complete_sentences)) < _WINDOW_CHARACTERS // 100:
            complete_sentences = [
                paragraph[start : paragraph.find(" ", start + _WINDOW_CHARACTERS) + 1 or len(paragraph)]
            ]
        sentences += complete_sentences
        start += sum(map(len, complete_sentences))
    return sentences + _segment_text(paragraph[start:], language)


def _segment_text(text: str, language: str) -> list[str]:
    import sentencex

    # sentencex 1.0 panics on a multi-byte space before a period, as in "W\u00a0.", so substitute ASCII spaces.
    normalized_text = text if text.isascii() else _WIDE_SPACE.sub(" ", text)
    offsets = itertools.accumulate(map(len, sentencex.segment(language, normalized_text)[:-1]), initial=0)
    return [text[start:end] for start, end in itertools.pairwise([*offsets, len(text)])]


def is_hard_wrapped(lines: Sequence[str]) -> bool:
    """Whether most of the stripped `lines` break mid-sentence because the next word would exceed a common margin."""
    pairs = [(line, next_line) for line, next_line in itertools.pairwise(lines) if line and next_line]
    if len(pairs) < 2:
        return False
    margin = sorted(len(line) for line, _ in pairs)[len(pairs) * 9 // 10]
    nonempty_lines = [line for line in lines if line]
    if not 20 <= margin <= 200 or sum(len(line) > 2 * margin for line in nonempty_lines) > 0.05 * len(nonempty_lines):
        return False
    # Equal-length lines without periods are records, such as transcripts or sequences, and not prose.
    if sum(bool(_FULL_STOP.search(line)) for line in nonempty_lines) < 0.05 * len(nonempty_lines):
        return False
    wrapped_count = sum(
        len(line) + len(next_line[:20].partition(" ")[0]) >= 0.85 * margin
        and not line.rstrip(_CLOSING_CHARACTERS).endswith(_SENTENCE_TERMINATORS)
        for line, next_line in pairs
    )
    return wrapped_count >= 0.5 * len(pairs)
