"""Reads Excel .xlsx files. Formula cells yield their cached values."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import IO, Any

from bertjax.core.errors import ConfigError
from bertjax.core.log import log_info
from bertjax.data.labeled.cells import SAMPLE_RECORD_COUNT, Table, format_cell, make_unique_names
from bertjax.data.labeled.csv_dialect import count_known_names, detect_header, find_header_row
from bertjax.data.readers.options import InvalidRecordError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def load_visible_sheets(file: IO[bytes]) -> list[Any]:
    try:
        import openpyxl
    except ImportError:
        raise ConfigError("Reading a workbook needs openpyxl. Run `pip install 'bertjax[excel]'`.") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # The warnings concern styles and extensions, not cell values.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InvalidRecordError(
            f"this is not a whole .xlsx workbook ({error}). Save it again, with no password"
        ) from None
    return [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def read_workbook_table(source: str, file: IO[bytes], known_names: Collection[str], title: str | None = None) -> Table:
    """Read the sheet named `title`, or else the first sheet that best resembles a data table."""
    sheets = [sheet for sheet in load_visible_sheets(file) if title in (None, sheet.title)]
    sample_rows = {sheet: list(itertools.islice(_iterate_sheet_rows(sheet), SAMPLE_RECORD_COUNT)) for sheet in sheets}

    def rank_sheet(sheet: Any) -> tuple[int, bool]:
        rows, header_index = sample_rows[sheet], find_header_row(sample_rows[sheet], known_names)
        return 0 if header_index is None else min(2, count_known_names(rows[header_index], known_names)), sum(
            sum(map(bool, row)) > 1 for row in rows
        ) > 2

    sheet = max(sheets, key=rank_sheet)
    if tied_titles := [
        other.title for other in sheets if other is not sheet and rank_sheet(other) == rank_sheet(sheet)
    ]:
        log_info(f"Reading the sheet {sheet.title!r} of {source}, and not {', '.join(map(repr, tied_titles))}.")
    start, names = detect_header([[cell.strip() for cell in row] for row in sample_rows[sheet]], known_names)
    columns = make_unique_names(names)
    numbered_rows = itertools.islice(enumerate(_iterate_sheet_rows(sheet), 1), start, None)
    records = (
        (f"row {number}", dict(zip(columns, row, strict=False)))
        for number, row in numbered_rows
        if any(map(str.strip, row)) and row != names
    )
    return Table(f"{source}, sheet {sheet.title!r}" if title or len(sheets) > 1 else source, records, columns)


def _iterate_sheet_rows(sheet: Any) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers declare the dimensions as a single cell.
    try:
        for row in sheet.iter_rows():
            cells = [unescape(format_cell(cell.value)) for cell in row]
            for index, cell in enumerate(row):
                if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format or ""):
                    cells[index] = cells[index].zfill(len(cell.number_format))  # Stored as 7 and shown as 007.
            yield cells
    except (zipfile.BadZipFile, SyntaxError) as error:
        raise InvalidRecordError(f"the workbook is damaged ({error}). Save it again") from None
