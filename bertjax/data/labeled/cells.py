"""A format-independent table of records, and parsers for its cell values."""

import ast
import contextlib
import datetime
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]
SAMPLE_RECORD_COUNT = 1000  # Records sampled to detect the header and the column roles.
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.I)


class Table:
    """A single-pass stream of records. Iteration yields each row as a dictionary of strings.

    Attributes:
        source: The file or dataset name, for error messages.
        names: The column names. An unnamed column is named by its 1-based index.
        sample: The first `SAMPLE_RECORD_COUNT` records.
        records: (location, record) pairs with unconverted cells. A location is a string such as "line 7".
        classes: The class names of each integer-coded column, if the file provides them.
        separator: The cell delimiter of a text file.
    """

    def __init__(
        self,
        source: str,
        records: Iterable[tuple[str, Record]],
        names: Iterable[str] | None = None,
        classes: Mapping[str, list[str]] | None = None,
        separator: str | None = None,
    ) -> None:
        records = iter(records)
        sample_records = list(itertools.islice(records, SAMPLE_RECORD_COUNT))
        self.source, self.classes, self.separator = source, classes or {}, separator
        self.sample = [record for _, record in sample_records]
        self.names = list(names or dict.fromkeys(name for record in self.sample for name in record))
        self.records: Iterator[tuple[str, Record]] = itertools.chain(sample_records, records)

    def __iter__(self) -> Iterator[dict[str, str]]:
        for _, record in self.records:
            yield {name: format_cell(value) for name, value in (dict.fromkeys(self.names) | dict(record)).items()}

    @property
    def has_header(self) -> bool:
        return self.names != make_unique_names([""] * len(self.names))


def make_unique_names(names: Iterable[Any]) -> list[str]:
    unique: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = format_cell(name).strip() or str(number)
        unique[f"{name} ({number})" if name in unique else name] = None
    return list(unique)


def make_unused_name(name: str, names: Sequence[str]) -> str:
    """Prefix `name` with "new_" until it does not collide with any of `names`."""
    while normalize_name(name) in map(normalize_name, names):
        name = f"new_{name}"
    return name


def normalize_name(name: str) -> str:
    """Casefold `name` and strip whitespace, punctuation and the suffix that `make_unique_names` adds."""
    return re.sub(r" \(\d+\)$|[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def format_cell(value: Any) -> str:
    """Format `value` as a spreadsheet displays it. A missing value becomes the empty string."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():  # Spreadsheets and DataFrames store integers as floats.
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


def parse_number(text: str, decimal_comma: bool = False) -> float | None:
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    text = text.replace(",", ".") if decimal_comma else text
    if text.endswith((")", "-")):  # Accounting notation for negative numbers.
        text = re.sub(r"^\((\d+\.\d+)\)$|^(\d+\.\d+)-$", r"-\1\2", text)
    return float(text) if len(text) < 100 and _NUMBER_PATTERN.fullmatch(text) else None


def parse_nested(value: Any) -> Any:
    """Parse a list or dictionary printed by JSON, Python or NumPy. Any other `value` is returned unchanged."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        tokens = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=\w+|[\w.-]+|\S""", value)
        literal_tokens = [""]
        for token in tokens:
            if token not in ("array", "(", ")") and not re.match(r",\s*dtype", token):
                # NumPy prints no commas between items, and Python would concatenate adjacent string literals.
                literal_tokens += ["," * (literal_tokens[-1] not in "[{,:" and token not in "]},:"), token]
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval("".join(literal_tokens))
    return value


def to_builtin_types(value: Any) -> Any:
    """Recursively convert arrays to lists and bytes to strings."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: to_builtin_types(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [to_builtin_types(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
