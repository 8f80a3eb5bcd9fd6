"""Splits raw text into the words that a tagger labels, and assigns the text's tokens to them."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from bertjax.text.base import Encoding, Tokenizer

# CoNLL-style words, over `_classify_character` classes: U.S. | 's | Jean-Paul, AT&T, O'Neill, 1,000.5 | other marks.
_WORD_PATTERN = re.compile(r"(?:[as]\.){2,}|'s\b|[as0]+(?:(?:[-&]|'(?!s\b)|(?<=0)[.,](?=0))[as0]+)*|\S")


class AlignedWords(NamedTuple):
    spans: list[tuple[int, int]]  # Each word's start and end, in characters.
    ids: list[list[int]]  # Each word's tokens.


def find_word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _WORD_PATTERN.finditer("".join(map(_classify_character, text)))]


def align_words(tokenizer: Tokenizer, texts: Sequence[str]) -> list[AlignedWords]:
    """Tokenize each text unsplit, and group its tokens by word. Words that share a token ("[E1]") are merged.

    Chinese and Japanese characters are first separated by spaces, as the words of a tagged sentence are.
    """
    spaced_texts = [text if text.isascii() else _separate_wide_characters(text) for text in texts]
    encodings = tokenizer.encode_labeled_with_offsets(spaced_texts)
    return [
        _assign_tokens(find_word_spans(text), find_word_spans(spaced_text), encoding)
        for text, spaced_text, encoding in zip(texts, spaced_texts, encodings, strict=True)
    ]


def _separate_wide_characters(text: str) -> str:
    classes = "".join(" " if character.isspace() else "#" if _is_wide(character) else "a" for character in text)
    boundaries = [match.start() for match in re.finditer(r"(?<=#)(?=\S)|(?<=\S)(?=#)", classes)]
    return " ".join(text[start:end] for start, end in itertools.pairwise([0, *boundaries, len(text)]))


def _assign_tokens(
    spans: list[tuple[int, int]], encoded_spans: list[tuple[int, int]], encoding: Encoding
) -> AlignedWords:
    """`encoded_spans` are the words of `spans` in the text of `encoding`."""
    aligned, last_index = AlignedWords([], []), -1
    starts, ends = [start for start, _ in encoded_spans], [end for _, end in encoded_spans]
    for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True) if spans else ():
        # A token of whitespace belongs to the next word.
        first_index = min(bisect.bisect_right(ends, start), len(spans) - 1)
        if first_index > last_index:
            aligned.spans.append(spans[first_index])
            aligned.ids.append([])
        last_index = max(last_index, first_index, bisect.bisect_left(starts, end) - 1)
        aligned.spans[-1] = (aligned.spans[-1][0], spans[last_index][1])
        aligned.ids[-1].append(token_id)
    return aligned


def _is_wide(character: str) -> bool:
    is_letter = unicodedata.category(character)[0] in "LM"
    return (
        is_letter and unicodedata.east_asian_width(character) == "W" and "HANGUL" not in unicodedata.name(character, "")
    )


def _classify_character(character: str) -> str:
    category = unicodedata.category(character)
    if _is_wide(character):
        return "#"  # Chinese and Japanese have no spaces, so each character is a word.
    if character == "s" or category == "Cc" or category[0] == "Z" or character in "\ufeff\u200b":
        return "s" if character == "s" else " "
    return (
        "a"
        if category[0] in "LM" or category == "Cf"
        else "0"
        if category[0] == "N"
        else character.replace("\u2019", "'")
    )
