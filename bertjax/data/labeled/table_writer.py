"""Writes a table row by row, escaping cells that a spreadsheet would evaluate as formulas."""

import contextlib
import csv
import gzip
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, open_atomically
from bertjax.data.labeled.cells import parse_number, to_builtin_types
from bertjax.data.readers.lines import get_format_suffix

_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}
_FORMULA_PATTERN = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r])")


@contextlib.contextmanager
def open_table_writer(path: PathLike, names: Sequence[str]) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """Yield a function that writes one row. The suffix selects the format, and the file is written atomically.

    In CSV and TSV, lists and dictionaries are JSON, and formula-like strings are prefixed with an apostrophe.
    """
    path = Path(path).expanduser()
    is_supported = get_format_suffix(path) in _SEPARATOR_BY_SUFFIX and path.suffix.lower() in (
        *_SEPARATOR_BY_SUFFIX,
        ".gz",
    )
    require(
        is_supported, f"Cannot tell the format of {path}. End its name in .csv, .tsv or .jsonl, optionally with .gz."
    )
    with open_text_writer(path) as file:
        if separator := _SEPARATOR_BY_SUFFIX[get_format_suffix(path)]:
            writer = csv.writer(file, delimiter=separator, lineterminator="\n")
            writer.writerow(map(_escape_formula, names))
            yield lambda row: writer.writerow([_escape_formula(row.get(name)) for name in names])
        else:
            yield lambda row: file.write(json.dumps(to_builtin_types(row), ensure_ascii=False, default=str) + "\n")


def unescape_formula(cell: str) -> str:
    """Invert the formula escaping of `open_table_writer`."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def _escape_formula(value: Any) -> Any:
    value = to_builtin_types(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str):
        value = re.sub("\r\n?", "\n", value)  # The writer would not quote a CR, and it would end the row.
    is_formula = isinstance(value, str) and _FORMULA_PATTERN.match(value) and parse_number(value) is None
    return f"'{value}" if is_formula else value


@contextlib.contextmanager
def open_text_writer(path: Path) -> Iterator[IO[str]]:
    """Open `path` for an atomic text write, gzip-compressed if its name ends in .gz."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(path) as file:
            opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(file.name, "wt", encoding="utf-8", errors="backslashreplace", newline="") as text_file:
                yield text_file
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
