"""Reads examples from user-supplied tables, preserving their label names."""

from collections.abc import Iterable, Sequence
from typing import Any

from bertjax.core.log import log_info
from bertjax.data.labeled import labels
from bertjax.data.labeled.cells import Table, normalize_name
from bertjax.data.labeled.columns import LABEL_COLUMNS, ColumnMapping, find_column_by_name, find_columns
from bertjax.data.labeled.examples import TextExample
from bertjax.data.labeled.model_columns import ColumnSelector, record_columns
from bertjax.data.labeled.task_registry import ProblemType
from bertjax.data.labeled.text_classification import has_total_row, make_text_example, wrap_record_errors
from bertjax.data.readers.options import InvalidRecordError
from bertjax.models.config import ColumnsConfig

_TRUE_VALUES, _FALSE_VALUES = ("1", "true", "yes", "x"), ("0", "false", "no", "")


class CustomTableReader:
    """Reads user-supplied tables. The first determines the columns, problem type and canonical labels."""

    def __init__(self, problem: ProblemType | None, selector: ColumnSelector) -> None:
        self.problem, self._selector = problem, selector
        self.columns = ColumnsConfig()  # The columns of the first table.
        self._column_options: dict[str, str | None] = {}
        self._first_columns: ColumnMapping | None = None
        self._first_names: set[str] = set()
        self._label_separator: str | None = None
        self._canonical_labels: dict[str, str] = {}

    def read_examples(self, tables: Iterable[Table]) -> list[TextExample]:
        is_first = self._first_columns is None
        rows = [row for table in tables for row in self._read_rows(table)]
        cells: Any = ["" if example.label is None else example.label for _, _, example in rows]
        if (
            not self._first_columns
            or set(cells) <= {""}
            or (set(cells) == {"-1"} and "-1" not in self._canonical_labels)
        ):
            return [example._replace(label=None) for _, _, example in rows]
        cells, table, column = labels.decode_multi_hot(cells), rows[0][0], ", ".join(self._first_columns.labels)
        self.problem = self.problem or labels.infer_problem_type(cells, table.source, column, table.separator == ";")
        if is_first:
            text_columns = " and ".join(repr(name) for name in self._first_columns[:2] if name)
            log_info(
                f"Reading text from the column {text_columns} and labels from {column!r}, as a {self.problem} problem."
            )
        if self.problem == "multi_label":
            self._label_separator = self._label_separator or labels.resolve_label_separator(cells)
            cells = labels.split_labels(cells, self._label_separator)
        if self.problem != "regression":
            self._update_canonical_labels(
                [name for cell in cells for name in (cell if isinstance(cell, tuple) else [cell])]
            )
        examples = []
        for (table, location, example), cell in zip(rows, cells, strict=True):
            with wrap_record_errors(table, location):
                examples.append(example._replace(label=self._parse_label(cell)))
        return examples

    def _update_canonical_labels(self, names: list[str]) -> None:
        self._canonical_labels = labels.find_canonical_labels(names) | self._canonical_labels
        for name in sorted(set(names)):
            if name != (canonical_label := self._canonical_labels[labels.normalize_label(name)]):
                log_info(f"Reading the label {name!r} as {canonical_label!r}.")

    def _parse_label(self, cell: labels.LabelCell) -> str | tuple[str, ...] | float | None:
        if self.problem == "regression":
            return labels.parse_regression_target(cell)
        if isinstance(cell, str):
            return self._canonical_labels[labels.normalize_label(cell)] or None
        names = labels.sort_labels(self._canonical_labels[labels.normalize_label(name)] for name in cell)
        if self.problem == "single_label" and len(names) > 1:
            raise InvalidRecordError(f"there are {len(names)} labels. Keep one, or give --problem multi_label")
        return names if self.problem == "multi_label" else next(iter(names), None)

    def _read_rows(self, table: Table) -> list[tuple[Table, str, Any]]:
        columns, rows = self._resolve_columns(table), []
        for location, record in table.records:
            with wrap_record_errors(table, location):
                example = make_text_example({columns.text: None, columns.pair or "": None, **record}, columns, None)
                if example.text or example.pair:
                    cells = [
                        labels.parse_label_cell(record.get(name), table.classes.get(name, ()))
                        for name in columns.labels
                    ]
                    label: Any = (
                        _decode_indicator_columns(columns.labels, cells) if len(cells) > 1 else next(iter(cells), None)
                    )
                    example = example._replace(label=label)
            rows.append((table, location, example))
        if has_total_row([example for _, _, example in rows]):
            rows[-1] = (table, rows[-1][1], TextExample("", ""))
        return rows

    def _resolve_columns(self, table: Table) -> ColumnMapping:
        names = {*map(normalize_name, table.names)}
        if self._first_columns is None:
            self._first_columns, self._first_names = self._selector.select_columns(table, labelled=True), names
            self._column_options = self._selector.resolve_arguments(table)
            self.columns = record_columns(
                table, self._first_columns.text, self._first_columns.pair, self._first_columns.labels
            )
            return self._first_columns
        text, pair, first_labels, _ = self._first_columns
        if not table.has_header:
            return find_columns(
                table, find_labels=True, **(self._column_options if len(names) > 1 + bool(pair) else {})
            )
        # A test split may have no label column; no other column of the first table may substitute for it.
        new_names = [name for name in table.names if normalize_name(name) not in self._first_names]
        has_labels = first_labels and {*map(normalize_name, first_labels)} <= names
        label = (
            ",".join(first_labels)
            if has_labels
            else find_column_by_name(table, LABEL_COLUMNS, "--label_column", new_names)
        )
        if normalize_name(text) not in names:
            return find_columns(table, label_column=label)
        return find_columns(table, text_column=text, pair_column=pair, label_column=label)


def _decode_indicator_columns(names: Sequence[str], cells: Sequence[labels.LabelCell]) -> tuple[str, ...]:
    indicators = [str(cell).lower().removesuffix(".0") for cell in cells]
    for name, indicator in zip(names, indicators, strict=True):
        if indicator not in _TRUE_VALUES + _FALSE_VALUES:
            raise InvalidRecordError(f"{name!r} is {indicator[:40]!r}. With a column for each label, write 0 or 1")
    return tuple(name for name, indicator in zip(names, indicators, strict=True) if indicator in _TRUE_VALUES)
