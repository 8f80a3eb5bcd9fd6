"""Converts the rows of a user-supplied table to model inputs."""

import itertools
from collections.abc import Iterator

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.data.labeled.cells import SAMPLE_RECORD_COUNT, Record, Table, normalize_name
from bertjax.data.labeled.columns import (
    PASSAGES,
    QUERIES,
    find_column_by_name,
    find_columns,
    format_columns,
    resolve_column,
)
from bertjax.data.labeled.examples import Example, QuestionExample, TextExample
from bertjax.data.labeled.model_columns import ColumnSelector
from bertjax.data.labeled.multiple_choice import read_choices
from bertjax.data.labeled.question_answering import read_questions
from bertjax.data.labeled.text_classification import get_text_cell, wrap_record_errors
from bertjax.models.config import HeadConfig

ExampleRows = Iterator[tuple[Record, Example]]


def read_input_rows(
    head: HeadConfig | None, table: Table, text_column: str | None, pair_column: str | None
) -> tuple[list[str], ExampleRows]:
    """The table's columns, and each row with its example. With no head, the examples are texts to embed."""
    task_type = head.form if head else None
    if task_type == "choice":
        arguments = ColumnSelector(text_column=text_column, head=head).resolve_arguments(table)
        return table.names, _read_choice_rows(table, arguments["text_column"])
    if task_type == "spans" and "paragraphs" in map(normalize_name, table.names):  # SQuAD's own layout.
        questions = read_questions(table, allow_unanswerable=True)
        return ["id", "question"], (
            ({"id": question.id, "question": question.question}, question) for question in questions
        )

    first, second = _find_input_columns(head, table, text_column, pair_column)
    if len(table.names) > 1:
        log_info(f"Reading {' and '.join(repr(name) for name in (first, second) if name)} of {table.source}.")
    is_headerless = len(table.names) == 1 and not table.has_header

    def iterate_rows() -> ExampleRows:
        for location, record in table.records:
            # A short row of a CSV file has empty cells, but a JSON record without the field is an error.
            cells = dict.fromkeys(table.names) | dict(record) if table.separator else record
            with wrap_record_errors(table, location):
                text, pair = get_text_cell(cells, first), get_text_cell(cells, second) if second else None
            example = (
                QuestionExample(location, text, pair or "")
                if task_type == "spans"
                else TextExample(location, text, pair)
            )
            yield {"text": text} if is_headerless else record, example

    return ["text"] if is_headerless else table.names, iterate_rows()


def _find_input_columns(
    head: HeadConfig | None, table: Table, text: str | None, pair: str | None
) -> tuple[str, str | None]:
    if head and head.form == "spans":
        first = (
            resolve_column(table, text, "--text_column")
            if text
            else find_column_by_name(table, QUERIES, "--text_column")
        )
        second = (
            resolve_column(table, pair, "--pair_column")
            if pair
            else find_column_by_name(table, PASSAGES, "--pair_column")
        )
        if first and second:
            return first, second
        raise DataError(
            f"{table.source} has the columns {format_columns(table)}. Name the question's with --text_column, "
            "and the context's with --pair_column."
        )
    # A tagger's recorded column may hold lists of words, which are not an input here.
    if head and not any(isinstance(record.get(head.columns.text), list) for record in table.sample[:1]):
        first, second, *_ = ColumnSelector(text_column=text, pair_column=pair, head=head).select_columns(table)
    else:
        first, second, *_ = find_columns(table, text_column=text, pair_column=pair)
    require(
        not second or (head and head.form == "classification"),
        f"{table.source} holds pairs, {first!r} and {second!r}, and this takes one text. Name it with --text_column.",
    )
    return first, second


def _read_choice_rows(table: Table, text_column: str | None) -> ExampleRows:
    while records := list(itertools.islice(table.records, SAMPLE_RECORD_COUNT)):
        examples = read_choices(Table(table.source, records, table.names), text_column, None)
        if len(examples) < len(records):
            blank_records = (
                entry
                for entry in records
                if not read_choices(Table(table.source, [entry], table.names), text_column, None)
            )
            raise DataError(f"{table.source}, {next(blank_records)[0]} has no context and no endings. Remove it.")
        yield from zip((record for _, record in records), examples, strict=True)
