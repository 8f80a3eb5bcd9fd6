"""Detects the delimiter and the optional header row of CSV, TSV and similar files."""

import collections
import csv
import re
from collections.abc import Collection, Iterator

from bertjax.data.labeled.cells import (
    SAMPLE_RECORD_COUNT,
    Record,
    Table,
    make_unique_names,
    normalize_name,
    parse_number,
)
from bertjax.data.readers.lines import LineReader
from bertjax.data.readers.options import InvalidRecordError
from bertjax.data.readers.tables import (
    CODE_FENCE_PATTERN,
    MAX_TITLE_LINES,
    SEPARATORS,
    CsvHeader,
    read_csv_rows,
    split_cells,
)

Grid = list[list[str]]
_MAX_COLUMN_NAME_LENGTH = 60
_PREAMBLE = re.compile(r"# |sep=.$|```")


def read_delimited_table(source: str, lines: LineReader, suffix: str, known_names: Collection[str]) -> Table:
    """`known_names` are the normalized column names that identify a header row."""
    head = ["\n" if CODE_FENCE_PATTERN.fullmatch(line) else line for line in lines.head[:SAMPLE_RECORD_COUNT]]
    is_table = suffix in (".csv", ".tsv")
    default_separator = "," if suffix == ".csv" else "\t"
    grids = {candidate: _parse_grid(head, candidate) for candidate in default_separator + SEPARATORS}

    def rank_separator(separator: str) -> tuple[int, bool, bool]:
        rows = grids[separator]
        header_index = find_header_row(rows, known_names)
        widths = collections.Counter(len(row) for row in rows if any(row))
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        # Prose contains commas, so a delimiter that the suffix does not imply must split 90% of lines consistently.
        is_consistent = width > 1 and count >= widths.total() * (0.6 if separator in (default_separator, "\t") else 0.9)
        is_prose = separator in ",;" and all(f"{separator} " in line for line in head if separator in line)
        names = (
            count_known_names(rows[header_index], known_names)
            if header_index is not None and (is_consistent or is_table or len(rows[header_index]) == 1)
            else 0
        )
        return names, is_consistent and (names > 0 or not is_prose or separator == default_separator), not is_prose

    separator = max(grids, key=lambda candidate: (*rank_separator(candidate)[:2], all(rank_separator(candidate)[1:])))
    rows = grids[separator]
    if not any(rank_separator(separator)[:2]):
        rows = [[line.strip()] for line in head]
    start, names = detect_header(rows, known_names)
    if names == [""] and not is_table:  # One text per line; quotation marks are literal.
        text_lines = (line for line in lines if not line.isspace() and not CODE_FENCE_PATTERN.fullmatch(line))
        return Table(
            source, ((f"line {lines.line_number}", {"1": line.removesuffix("\n")}) for line in text_lines), ["1"]
        )

    def iterate_records() -> Iterator[tuple[str, Record]]:
        columns = make_unique_names(names)
        for line_number, cells in read_csv_rows(lines, CsvHeader(separator, names, 0, start)):
            if isinstance(cells, InvalidRecordError):
                raise InvalidRecordError(f"line {line_number}: {cells}")
            yield f"line {line_number}", dict(zip(columns, cells, strict=False))

    return Table(source, iterate_records(), make_unique_names(names), separator=separator)


def _parse_grid(head: list[str], separator: str) -> Grid:
    """Parse one row per line. Continuation lines of a multiline cell become empty rows."""
    if separator == "\t" and not any('\t"' in line or line.startswith('"') for line in head):
        return [[cell.strip() for cell in line.split("\t")] for line in head]
    rows: Grid = []
    while len(rows) < len(head):
        remaining_lines = (head[index] for index in range(len(rows), min(len(rows) + 100, len(head))))
        reader = csv.reader(remaining_lines, delimiter=separator, strict=True, skipinitialspace=True)
        try:
            rows += [[cell.strip() for cell in next(reader)], *[[]] * (reader.line_num - 1)]
        except csv.Error:
            line = head[len(rows)]
            rows.append(
                [cell.strip() for cell in line.split("\t")] if separator == "\t" else split_cells(line, separator)
            )
    return rows


def detect_header(rows: Grid, known_names: Collection[str]) -> tuple[int, list[str]]:
    """Return the index of the first data row and the column names, which are empty strings without a header."""
    if (row_index := find_header_row(rows, known_names)) is not None:
        return row_index + 1, rows[row_index]
    filled_counts = [sum(map(bool, row)) for row in rows]
    if not any(filled_counts):
        return 0, [""]
    is_multicolumn = sum(count > 1 for count in filled_counts) > sum(map(bool, filled_counts)) / 2
    body_indices = [index for index, count in enumerate(filled_counts) if count > is_multicolumn]
    row_index = next(
        (index for index in body_indices if not (is_multicolumn and _PREAMBLE.match(rows[index][0]))), body_indices[0]
    )
    width = max(
        len(rows[row_index]), collections.Counter(len(rows[index]) for index in body_indices).most_common(1)[0][0]
    )
    if is_multicolumn and [cell for cell in rows[row_index] if cell] == [*map(str, range(filled_counts[row_index]))]:
        return row_index + 1, [""] * width  # The header that pandas writes for unnamed columns.
    is_header = (
        is_multicolumn
        and _is_distinct_from_body(rows, row_index)
        and all(_is_plausible_column_name(cell) for cell in rows[row_index] if cell)
    )
    used_width = max(column for index in body_indices for column, cell in enumerate(rows[index], 1) if cell)
    return (row_index + 1, rows[row_index]) if is_header else (row_index, [""] * min(width, used_width))


def find_header_row(rows: Grid, known_names: Collection[str]) -> int | None:
    """Find the row with the most `known_names`. Below equally wide rows, a cell such as "text" is data."""
    header_index, max_count = None, 0
    preceding_widths: list[int] = []
    for index, row in enumerate(rows[:MAX_TITLE_LINES]):
        count, filled_count = count_known_names(row, known_names), sum(map(bool, row))
        wide_row_count = sum(width >= filled_count for width in preceding_widths)
        if count > 1:
            is_candidate = wide_row_count <= 1
        elif filled_count == 1:
            is_candidate = not wide_row_count or (wide_row_count == 1 and not any(rows[index - 1]))
        else:
            is_short = filled_count > 2 or max(map(len, row), default=0) <= _MAX_COLUMN_NAME_LENGTH
            is_candidate = not wide_row_count and is_short and _is_distinct_from_body(rows, index)
        if is_candidate and count > max_count:
            header_index, max_count = index, count
        if filled_count and not _PREAMBLE.match(row[0]):
            preceding_widths.append(filled_count)
    return header_index


def _is_distinct_from_body(rows: Grid, row_index: int) -> bool:
    """Whether no cell of `rows[row_index]` recurs in its column, as a label would."""
    body_rows = (row for row in rows[row_index + 1 :] if row != rows[row_index])
    return not any(cell and cell == name for row in body_rows for cell, name in zip(row, rows[row_index], strict=False))


def _is_plausible_column_name(cell: str) -> bool:
    return (
        len(cell) <= _MAX_COLUMN_NAME_LENGTH
        and len(cell.split()) <= 5
        and parse_number(cell, True) is None
        and cell[-1] not in ".!"
    )


def count_known_names(row: list[str], known_names: Collection[str]) -> int:
    return len(
        {
            normalize_name(cell)
            for cell in row
            if len(cell) <= 2 * _MAX_COLUMN_NAME_LENGTH and not cell.endswith((".", "!"))
        }
        & {*known_names}
    )
