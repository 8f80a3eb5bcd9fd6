"""Reads single-text and text-pair examples: GLUE, SNLI and CLINC150."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.core.errors import DataError
from bertjax.data.labeled import labels
from bertjax.data.labeled.cells import Record, Table, format_cell, normalize_name, parse_number
from bertjax.data.labeled.columns import LABEL_COLUMNS, ColumnMapping, find_column_by_name, find_columns, format_columns
from bertjax.data.labeled.examples import TextExample
from bertjax.data.labeled.task_registry import OUT_OF_SCOPE_LABEL, TASKS
from bertjax.data.readers.options import InvalidRecordError
from bertjax.text.base import replace_lone_surrogates

_MISSING_LABELS = ("", "-", "-1")  # SNLI uses "-" for no annotator consensus; Hugging Face uses -1 for no label.
_OUT_OF_SCOPE_INTENT = "42"  # In Hugging Face's clinc_oos, whose JSON Lines export has no names.


@contextlib.contextmanager
def wrap_record_errors(table: Table, location: str) -> Iterator[None]:
    try:
        yield
    except InvalidRecordError as error:
        raise DataError(f"{table.source}, {location}: {error}.") from None


def get_text_cell(record: Record, column: str) -> str:
    if column not in record:
        raise InvalidRecordError(f"{column!r} is missing. Add it, or remove the record")
    if isinstance(record[column], list | dict):
        raise InvalidRecordError(f"{column!r} is not a text. Fix it, or name another column")
    return replace_lone_surrogates(format_cell(record[column]))


def read_text_examples(task: str, table: Table, **named_columns: str | None) -> list[TextExample]:
    """Read the examples of a published task, with its official labels."""
    spec = TASKS[task]
    if not table.has_header and not any(named_columns.values()) and (task, len(table.names)) == ("cola", 4):
        columns = ColumnMapping("4", labels=("2",))
    elif not table.has_header and not any(named_columns.values()) and spec.is_pair_task and len(table.names) == 3:
        columns = ColumnMapping("1", "2", ("3",))
    else:
        columns = find_columns(table, find_labels=not table.has_header, **named_columns)
        unassigned = [name for name in table.names if name not in columns[:2]]
        if not columns.labels and (
            label_column := find_column_by_name(table, LABEL_COLUMNS, "--label_column", unassigned)
        ):
            columns = columns._replace(labels=(label_column,))
    if spec.is_pair_task != bool(columns.pair):
        raise DataError(
            f"{table.source} has the columns {format_columns(table)}, "
            f"and {task} takes {'two texts' if spec.is_pair_task else 'one'}. "
            "Check --task, or give --text_column and --pair_column."
        )
    column = columns.labels[0] if columns.labels else ""
    classes = table.classes.get(column, ())
    if spec.labels and not all(map(spec.resolve_label, classes)):
        classes = ()
    rows: list[tuple[str, Any]] = []
    for location, record in table.records:
        with wrap_record_errors(table, location):
            if column and table.separator and column not in record:
                get_text_cell(record, column)
            example = make_text_example(record, columns, None)
            if example.text or example.pair:  # Otherwise it is a totals or comment row.
                rows.append((location, example._replace(label=labels.parse_label_cell(record.get(column), classes))))
    if rows and has_total_row([example for _, example in rows]):
        rows.pop()
    examples = []
    for location, example in rows:
        with wrap_record_errors(table, location):
            examples.append(example._replace(label=_parse_task_label(task, example.label, column)))
    return examples


def has_total_row(examples: Sequence[TextExample]) -> bool:
    """Whether the last row is a spreadsheet's sum of the others."""
    if normalize_name(examples[-1].text) not in ("total", "sum"):
        return False
    *numbers, total = [parse_number(str(example.label), decimal_comma=True) or 0 for example in examples]
    return any(numbers) and math.isclose(sum(numbers), total, rel_tol=1e-3)


def _parse_task_label(task: str, cell: labels.LabelCell, column: str) -> str | float | None:
    spec = TASKS[task]
    if isinstance(cell, tuple):
        raise InvalidRecordError(f"{task} takes one label for each example. For several, use --task classify")
    if cell.removesuffix(".0") in _MISSING_LABELS:
        return None
    if spec.problem == "regression":
        # Scores are at most 5, so a comma is a decimal separator.
        return labels.parse_regression_target(cell.replace(",", "."))
    if not spec.labels:
        return (
            OUT_OF_SCOPE_LABEL
            if (normalize_name(column), cell) == ("intent", _OUT_OF_SCOPE_INTENT)
            else labels.normalize_label(cell)
        )
    if (label := cell if cell in spec.labels else spec.resolve_label(cell)) is None:
        raise InvalidRecordError(
            f"the label {cell[:40]!r} is none of {task}'s, which are {', '.join(spec.labels)}. "
            "Fix it, or use --task classify for labels of your own"
        )
    return label


def make_text_example(record: Record, columns: ColumnMapping, label: Any) -> TextExample:
    pair = get_text_cell(record, columns.pair).strip() if columns.pair else None
    return TextExample(
        format_cell(record.get(columns.id or "")).strip(), get_text_cell(record, columns.text).strip(), pair, label
    )
