"""Reads the CoNLL column format."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import normalize_name
from bertjax.data.labeled.tags import is_unprefixed_tag
from bertjax.data.labeled.text_files import DecodingLineReader
from bertjax.data.readers.lines import wrap_read_errors
from bertjax.data.readers.tables import CODE_FENCE_PATTERN

DOCUMENT_START = "-DOCSTART-"
TaggedWords = tuple[Sequence[str], Sequence[str] | None]  # Words and their tags.


def read_conll(path: Path, encoding: str | None, label_column: str | None = None) -> list[TaggedWords]:
    """Read one word per line with its tag last (or first), and a blank line after each sentence.

    Args:
        label_column: The 1-based index of the tag column, to override the default.
    """
    with wrap_read_errors(path), path.open("rb") as file:
        blocks = list(_iterate_blocks(DecodingLineReader(file, path, encoding)))
    rows = [cells for block in blocks for _, cells in block if cells[0] != DOCUMENT_START]
    if not rows:
        return []
    column_count = collections.Counter(map(len, rows)).most_common(1)[0][0]
    # CoNLL-U and related formats have the word index in the first column.
    word_column = int(
        column_count > 2 and all(block[0][1][0] in ("0", "1", "1-2", "1-3", DOCUMENT_START) for block in blocks)
    )
    is_conllu = bool(word_column) and column_count == 10
    if label_column and not (label_column.isdecimal() and 0 < int(label_column) <= column_count):
        raise DataError(
            f"{path} has {column_count} columns with no names. Give --label_column a number from 1 to {column_count}."
        )
    tag_column = int(label_column) - 1 if label_column else 3 if is_conllu else column_count - 1
    if column_count == 2 and not label_column and _count_tags(rows, 0) > max(len(rows) / 2, _count_tags(rows, 1)):
        word_column, tag_column = 1, 0
    if normalize_name(rows[0][word_column]) in ("word", "token") and normalize_name(rows[0][tag_column]) in (
        "tag",
        "label",
        "ner",
        "nertag",
    ):
        del blocks[0][0]
    sentences: list[TaggedWords] = []
    for block in blocks:
        for line_number, cells in block:
            if len(cells) != column_count and cells[0] != DOCUMENT_START:
                raise DataError(
                    f"{path}, line {line_number}: there are {len(cells)} columns, and most lines have {column_count}. "
                    "Give each line a word and its tag, with a tab between them if the word has a space."
                )
        word_rows = [cells for _, cells in block if not is_conllu or cells[0].isdecimal()]
        if word_rows and word_rows[0][0] == DOCUMENT_START:
            sentences.append(([DOCUMENT_START], None))
        elif word_rows:
            sentences.append(
                (
                    [cells[word_column] for cells in word_rows],
                    [cells[tag_column] for cells in word_rows] if column_count > 1 else None,
                )
            )
    return sentences


def _iterate_blocks(lines: DecodingLineReader) -> Iterator[list[tuple[int, list[str]]]]:
    content_lines = [line.strip() for line in lines.head if line.strip() and not line.startswith(("#", DOCUMENT_START))]
    has_tabs = sum("\t" in line for line in content_lines) > len(content_lines) / 2
    block: list[tuple[int, list[str]]] = []
    for line in lines:
        separator_pattern = " *\t[ \t]*" if has_tabs and "\t" in line.strip() else "[ \t]+"
        cells = re.split(separator_pattern, line.strip(" \t\n"))  # Not `str.split`: a no-break space can be a word.
        # Spreadsheets quote a cell that contains a comma or a quotation mark.
        if has_tabs and re.fullmatch(r'"(.*(""|,).*)"', cells[0]):
            cells[0] = cells[0][1:-1].replace('""', '"')
        if not block and (CODE_FENCE_PATTERN.fullmatch(line) or re.match(r"# (\S+ ?[=:]|newdoc|newpar|id )", line)):
            continue
        if line.isspace() or CODE_FENCE_PATTERN.fullmatch(line) or cells[0] == DOCUMENT_START:
            yield from [block] if block else []
            yield from [[(lines.line_number, cells)]] if cells[0] == DOCUMENT_START else []
            block = []
        else:
            block.append((lines.line_number, cells))
    yield from [block] if block else []


def _count_tags(rows: list[list[str]], column: int) -> int:
    return sum(len(cells) > column and not is_unprefixed_tag(cells[column]) for cells in rows)
