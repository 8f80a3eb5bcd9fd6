"""Readers for plain text in each layout, and for WikiExtractor's <doc> format."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator

from bertjax.data.readers.lines import LineReader
from bertjax.data.readers.options import (
    MAX_RECORD_CHARACTERS,
    TOO_LONG_MESSAGE,
    Document,
    InvalidRecordError,
    LineType,
    TextLayout,
)
from bertjax.text.sentences import is_hard_wrapped, split_sentences

LAYOUT_DESCRIPTIONS = {
    "sentences": "a sentence per line, and a blank line between documents",
    "paragraphs": "a paragraph per line, and a blank line between documents",
    "book": "hard-wrapped lines, and a document per file",
    "lines": "a document per line",
    "file": "a document per file",
}
LINE_TYPES: dict[str, LineType] = {"sentences": "sentences", "book": "wrapped"}
_MAX_ARTICLE_PARAGRAPHS = 100  # For an article without blank lines.
WIKI_START = re.compile(r"\s*<doc\s+\w+=.*>\s*")
MAX_DOCUMENT_CHARACTERS = 8_000_000  # A longer document is split at a line break, and the split is counted.


def detect_layout(lines: LineReader, is_only_file: bool, language: str) -> TextLayout:
    """Infer the layout from the first lines. Unless `is_only_file`, the file may be a single document."""
    head = [line.strip() for line in lines.head]
    blocks = [list(block) for has_text, block in itertools.groupby(head, bool) if has_text]
    if not blocks:
        return "paragraphs"
    if is_hard_wrapped(head):
        return "book"
    sample = [line[:2000].encode(errors="replace").decode() for line in head if line][:500]
    is_sentence_per_line = statistics.fmean(len(split_sentences(line, language)) == 1 for line in sample) >= 0.85
    if is_sentence_per_line and max(map(len, blocks)) > 1:
        return "sentences"
    may_be_one_document = not is_only_file and lines.is_head_complete
    if may_be_one_document and statistics.median(map(len, blocks)) < 2:
        return "file"
    if len(blocks) > 2 or (len(blocks) == 2 and len(blocks[0]) > 1):  # A single leading line is a title.
        return "paragraphs"
    return "file" if may_be_one_document and len(head) <= _MAX_ARTICLE_PARAGRAPHS else "lines"


def read_text(lines: Iterable[str], layout: TextLayout) -> Iterator[tuple[Document, bool]]:
    """Yield each document, and whether it was split at `MAX_DOCUMENT_CHARACTERS`."""
    template = Document("", LINE_TYPES.get(layout, "auto"))
    buffer: list[str] = []
    size = 0
    for line in lines:
        is_blank = line.isspace()
        ends_document = layout == "lines" or (is_blank and layout in ("sentences", "paragraphs"))
        if buffer and (ends_document or size + len(line) > MAX_DOCUMENT_CHARACTERS):
            yield template._replace(text="".join(buffer)), not ends_document
            buffer, size = [], 0
        if buffer or not is_blank:
            buffer.append(line)
            size += len(line)
    if buffer:
        yield template._replace(text="".join(buffer)), False


def read_wiki(lines: Iterable[str]) -> Iterator[Document | InvalidRecordError]:
    """Yield the articles between <doc ...> and </doc> lines, including the title on their first line."""
    unclosed_message = "a <doc> is not closed by </doc>. The file may be cut short; extract it again"
    buffer: list[str] | None = None
    size = 0
    for line in lines:
        if "<doc" in line and WIKI_START.fullmatch(line):
            if buffer is not None:
                yield InvalidRecordError(unclosed_message)
            buffer, size = [], 0
        elif buffer is None:
            if not line.isspace():
                yield InvalidRecordError("there is text outside any <doc>. For plain text, give --format text")
        elif line.strip() == "</doc>":
            yield Document("".join(buffer)) if size <= MAX_RECORD_CHARACTERS else InvalidRecordError(TOO_LONG_MESSAGE)
            buffer = None
        elif (size := size + len(line)) <= MAX_RECORD_CHARACTERS:
            buffer.append(line)
    if buffer is not None:
        yield InvalidRecordError(unclosed_message)
