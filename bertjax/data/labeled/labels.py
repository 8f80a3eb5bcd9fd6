"""Infers the problem type of a label column and parses its cells."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import format_cell, normalize_name, parse_nested, parse_number
from bertjax.data.labeled.task_registry import ProblemType
from bertjax.data.readers.options import InvalidRecordError

LabelCell = str | tuple[str, ...]
_MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_CLASS_COLUMN_PATTERN = re.compile("label|class|categor|intent|topic|tag|code|id$")
_LABEL_SEPARATORS = "|;,"
_MAX_INTEGER_CLASSES = 20  # Above this many distinct values, integers that rarely repeat are regression targets.


def parse_label_cell(value: Any, classes: Sequence[str] = ()) -> LabelCell:
    """Parse a stripped label or a tuple of labels. With `classes`, an integer maps to its name and -1 to ""."""
    value = parse_nested(value)
    if isinstance(value, list):
        return tuple(name for item in value if (name := _parse_label_name(item, classes)))
    return _parse_label_name(value, classes)


def _parse_label_name(value: Any, classes: Sequence[str]) -> str:
    text = unicodedata.normalize("NFC", format_cell(value)).strip()
    if classes and re.fullmatch(r"-1|\d{1,9}", text) and not (isinstance(value, str) and text in classes):
        if int(text) >= len(classes):
            raise InvalidRecordError(f"the label is {text}, and the data set names only {len(classes)} classes. Fix it")
        return "" if text == "-1" else str(classes[int(text)])
    return text


def infer_problem_type(cells: Sequence[LabelCell], source: str, column: str, decimal_comma: bool) -> ProblemType:
    if any(isinstance(cell, tuple) for cell in cells):
        return "single_label" if all(isinstance(cell, tuple) and len(cell) == 1 for cell in cells) else "multi_label"
    texts = [cell for cell in cells if isinstance(cell, str) and cell.lower() not in _MISSING_VALUES]
    numbers = {text: number for text in set(texts) if (number := parse_number(text, True)) is not None}
    is_label_list = any(text.count(",") > 1 for text in texts) and detect_label_separator(cells)
    # A few non-numeric cells are treated as typos, and are later reported with their locations.
    if sum(text in numbers for text in texts) > 0.8 * len(texts) and not is_label_list:
        if not decimal_comma and (ambiguous_label := next((text for text in texts if "," in text), None)):
            raise DataError(
                f"{source}: the label {ambiguous_label!r} could be one number or two labels. "
                "Give --problem regression or --problem multi_label."
            )
        values = set(numbers.values())
        are_codes = any(re.match(r"0\d", text) for text in numbers)
        has_many_values = len(values) > max(_MAX_INTEGER_CLASSES, len(texts) / 5) and not _CLASS_COLUMN_PATTERN.search(
            normalize_name(column)
        )
        if not are_codes and len(values) > 2 and (has_many_values or any(value % 1 for value in values)):
            return "regression"
        return "single_label"
    return "multi_label" if detect_label_separator(cells) else "single_label"


def detect_label_separator(cells: Iterable[LabelCell]) -> str | None:
    """Detect the multi-label delimiter. It counts as one only if the parts also occur in other combinations."""
    distinct = {cell for cell in cells if isinstance(cell, str)}
    for separator in _LABEL_SEPARATORS:
        parts = {part for cell in distinct if separator in cell for part in _split_cell(cell, separator)}
        part_counts = collections.Counter(part for cell in distinct for part in _split_cell(cell, separator))
        if sum(part_counts[part] > 1 for part in parts) > max(1, len(parts) / 2):
            return separator
    return None


def decode_multi_hot(cells: Sequence[LabelCell]) -> Sequence[LabelCell]:
    """If every cell is a multi-hot vector such as [0, 1, 1], convert each to the indices of its ones."""
    distinct = set(cells)
    if len({len(cell) for cell in distinct}) > 1 or any(
        isinstance(vector, str) or len(vector) < 2 or {*vector} - {"0", "1"} for vector in distinct
    ):
        return cells
    return [tuple(str(index) for index, indicator in enumerate(cell) if indicator == "1") for cell in cells]


def resolve_label_separator(cells: Sequence[LabelCell]) -> str | None:
    """Return the label delimiter of a column that is known to be multi-label."""
    texts = "".join({cell for cell in cells if isinstance(cell, str)})
    return detect_label_separator(cells) or next(
        (separator for separator in _LABEL_SEPARATORS if separator in texts), None
    )


def split_labels(cells: Sequence[LabelCell], separator: str | None) -> list[tuple[str, ...]]:
    """Split each cell into a tuple of labels."""
    return [cell if isinstance(cell, tuple) else _split_cell(cell, separator or "|") for cell in cells]


def parse_regression_target(cell: LabelCell) -> float | None:
    if isinstance(cell, str) and cell.lower() in _MISSING_VALUES:
        return None
    if not isinstance(cell, str) or (number := parse_number(cell, decimal_comma=True)) is None:
        raise InvalidRecordError(
            f"the label {cell!r:.60} is not a number. Fix it, or give classes --problem single_label"
        )
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise InvalidRecordError(f"the comma in {cell} could mark thousands or decimals. Write the number without it")
    return number


def normalize_label(label: str) -> str:
    """Equal for `Spam`, `spam` and `spam.`, and for `1` and `1.0`. `007` and `7` differ, and so do `a` and `A`."""
    label = " ".join(unicodedata.normalize("NFKC", label).replace("−", "-").split())
    if len(label) < 2:
        return label
    return re.sub(r"^(-?\d+)(?:\.0+|,00?)$|(?<=\w\w)\.$", r"\1", label.casefold())


def find_canonical_labels(labels: Iterable[str]) -> dict[str, str]:
    """Map each `normalize_label` key to the most frequent variant of that label."""
    return {normalize_label(label): label for label, _ in reversed(collections.Counter(labels).most_common())}


def collect_label_names(examples: Iterable[Any]) -> set[str]:
    """Collect the class names of single-label, multi-label or tagging examples."""
    labels = (example.label for example in examples if example.label is not None)
    return {name for label in labels for name in (label if isinstance(label, tuple) else [label])}


def sort_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort the distinct labels: numbers by value, then names lexicographically."""
    return tuple(sorted(set(labels), key=lambda label: (parse_number(label) is None, parse_number(label) or 0, label)))


def _split_cell(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part for raw_part in cell.split(separator) if (part := raw_part.strip())))
