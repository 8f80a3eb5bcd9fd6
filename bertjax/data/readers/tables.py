"""Reads CSV and TSV in the dialects that spreadsheets, data frames and scripts write."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from bertjax.data.readers.lines import LineReader
from bertjax.data.readers.options import MAX_RECORD_CHARACTERS, InvalidRecordError
from bertjax.data.readers.records import find_text_fields, resolve_text_field

SEPARATORS = ",\t;|"
MAX_TITLE_LINES = 30
CODE_FENCE_PATTERN = re.compile(r"```\w*\s*")  # Present when a table is copied from Markdown.


class CsvHeader(NamedTuple):
    separator: str
    names: list[str]
    text_column: int
    line_count: int  # Lines before the first record; 0 if the file has no header.


def find_header(head: list[str], separator: str, requested_name: str | None) -> CsvHeader:
    """Find the first row that names the text column, using the separator that yields the most columns."""
    head = head[:MAX_TITLE_LINES]
    tables = {candidate: [split_cells(line, candidate) for line in head] for candidate in separator + SEPARATORS}
    headers = [
        header for candidate, rows in tables.items() if (header := _find_named_header(rows, candidate, requested_name))
    ]
    if headers:
        best = max(headers, key=lambda header: len(header.names))
        resolve_text_field(best.names, requested_name)
        return best
    first_rows = {candidate: next((row for row in rows if any(row)), []) for candidate, rows in tables.items()}
    if len(first_rows[separator]) < 2:
        separator = max(first_rows, key=lambda candidate: len(first_rows[candidate]))
    names = first_rows[separator]
    if requested_name and requested_name.isdecimal() and 0 < int(requested_name) <= len(names):
        return CsvHeader(separator, names, int(requested_name) - 1, 0)
    raise InvalidRecordError(
        f"no column is named {requested_name or 'text'}; the first row is {[name[:40] for name in names[:20]]}. "
        "Give --text_field the column's name, or its number from 1 if there is no header"
    )


def read_text_column(lines: LineReader, header: CsvHeader) -> Iterator[tuple[int, str | InvalidRecordError]]:
    """Yield each row's first line number and its text."""
    for line_number, cells in read_csv_rows(lines, header):
        yield line_number, cells if isinstance(cells, InvalidRecordError) else cells[header.text_column]


def read_csv_rows(lines: LineReader, header: CsvHeader) -> Iterator[tuple[int, list[str] | InvalidRecordError]]:
    """Yield each row's first line number and its cells, which include `header.text_column`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    column_count = len(header.names)
    is_unquoted = header.separator == "\t" and _is_unquoted(lines.head)
    for line in itertools.islice(lines, header.line_count, None):
        line_number = lines.line_number
        if CODE_FENCE_PATTERN.fullmatch(line):
            continue
        try:
            cells = line.removesuffix("\n").split("\t") if is_unquoted else _parse_row(line, lines, header)
        except csv.Error as error:
            yield (
                line_number,
                InvalidRecordError(f'the row is not valid CSV ({error}). Write a " inside a quoted cell as ""'),
            )
            continue
        if not any(map(str.strip, cells)) or (header.line_count and [cell.strip() for cell in cells] == header.names):
            continue  # Concatenated files repeat their header.
        if column_count == 1:
            yield line_number, [header.separator.join(cells)]
        elif len(cells) <= header.text_column or any(map(str.strip, cells[column_count:])):
            hint = f"Quote cells that hold {header.separator!r} or a line break"
            yield (
                line_number,
                InvalidRecordError(f"the row has {len(cells)} cells, and the first has {column_count}. {hint}"),
            )
        else:
            yield line_number, cells


def _is_unquoted(head: list[str]) -> bool:
    """Whether the TSV has more cells with unescaped inner quotes than quoted cells with escaped ones."""
    cells = [cell.strip() for line in head if '"' in line for cell in line.split("\t")]
    unescaped_count = sum('"' in cell.replace('""', "")[1:-1] for cell in cells)
    return unescaped_count > sum(cell.startswith('"') and '""' in cell for cell in cells)


def _parse_row(line: str, lines: LineReader, header: CsvHeader) -> list[str]:
    """Parse the row that starts with `line`, consuming more lines while a quoted cell is open."""
    unquoted_cells = line.removesuffix("\n").split(header.separator)
    if '"' not in line:
        return unquoted_cells
    extra_lines: list[str] = []

    def iterate_row_lines() -> Iterator[str]:
        yield line
        for next_line in lines:
            extra_lines.append(next_line)
            yield next_line

    # TSV is often written without quoting, so a leading quotation mark may be literal.
    may_be_unquoted = header.separator == "\t" or len(header.names) == 1
    try:
        cells = next(csv.reader(iterate_row_lines(), delimiter=header.separator, strict=True, skipinitialspace=True))
    except csv.Error:
        lines.unread_lines(extra_lines)
        if may_be_unquoted:
            return unquoted_cells
        raise
    column_counts = {row_line.count("\t") + 1 for row_line in [line, *extra_lines] if not row_line.isspace()}
    if (
        may_be_unquoted
        and column_counts == {len(header.names)} != {1}
        and (extra_lines or len(cells) != len(unquoted_cells))
    ):
        lines.unread_lines(extra_lines)
        return unquoted_cells
    return cells


def _find_named_header(rows: list[list[str]], separator: str, requested_name: str | None) -> CsvHeader | None:
    max_cell_count = 0
    for index, row in enumerate(rows):
        cell_count = sum(map(bool, row))
        # Below a row with as many cells, a cell that contains "text" is data, not a column name.
        if (max_cell_count <= 1 or cell_count > max_cell_count) and (matches := find_text_fields(row, requested_name)):
            return CsvHeader(separator, row, row.index(matches[0]), index + 1)
        max_cell_count = max(max_cell_count, cell_count)
    return None


def split_cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])]
