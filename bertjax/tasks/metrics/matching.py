"""Matches the rows of a prediction file to examples."""

from collections.abc import Sequence

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import Record, Table, format_cell, normalize_name
from bertjax.data.labeled.columns import TEXT_COLUMNS, find_id_column
from bertjax.data.labeled.examples import Example, QuestionExample, TaggingExample, TextExample
from bertjax.data.labeled.table_writer import unescape_formula

_INPUT_COLUMNS = ("sentence1 premise question1 1string text1 texta question", *TEXT_COLUMNS)


def match_prediction_rows(table: Table, column: str, examples: Sequence[Example]) -> list[tuple[str, Record]]:
    """Match by id, then by text, then by order. `column` is the prediction column."""
    rows = list(table.records)
    other_columns = [name for name in table.names if name != column]
    id_column = find_id_column(table) if table.has_header else next(iter(other_columns), None)
    ids = [_read_cell(record, id_column) if id_column else str(number) for number, (_, record) in enumerate(rows)]
    if all(id.endswith(".0") for id in ids):  # Integer ids that were converted to floats.
        ids = [id.removesuffix(".0") for id in ids]
    rows_by_id, expected_ids = dict(zip(ids, rows, strict=True)), [example.id for example in examples]
    missing_ids = [id for id in expected_ids if id not in rows_by_id]
    is_complete = len(rows_by_id) == len(rows) and not missing_ids

    expected_texts = [_get_input_text(example) for example in examples]
    input_columns = (
        [name for rank in _INPUT_COLUMNS for name in other_columns if normalize_name(name) in rank.split()]
        if all(expected_texts)
        else []
    )
    for name in input_columns:
        texts = [_read_cell(record, name) for _, record in rows]
        if (
            is_complete
            and (id_column or texts != expected_texts)
            and [_read_cell(rows_by_id[id][1], name) for id in expected_ids] == expected_texts
        ):
            return [rows_by_id[id] for id in expected_ids]
        if texts == expected_texts:
            return rows
        rows_by_text = dict(zip(texts, rows, strict=True))
        # Several pairs may have the same first text.
        is_unambiguous = len(rows_by_text) == len(rows) or all(
            getattr(example, "pair", "") is None for example in examples
        )
        if is_unambiguous and all(text in rows_by_text for text in expected_texts):
            return [rows_by_text[text] for text in expected_texts]
        if not id_column and sorted(texts) == sorted(expected_texts):
            raise DataError(f"{table.source} is in another order than the examples. Sort it, or add their ids.")

    if input_columns and not {*expected_texts} & {
        _read_cell(record, name) for name in input_columns for _, record in rows
    }:
        raise DataError(f"{table.source} has other texts than the examples. Check --data and --split.")

    def validate_order(matched_rows: list[tuple[str, Record]]) -> list[tuple[str, Record]]:
        """Reject misordered rows: the ids may be row numbers assigned after the table was sorted."""
        known_texts = {*expected_texts}
        columns = ([_read_cell(record, name) for _, record in matched_rows] for name in input_columns)
        texts = max(columns, key=lambda texts: sum(text in known_texts for text in texts), default=expected_texts)
        for (location, _), text, expected_text in zip(matched_rows, texts, expected_texts, strict=True):
            if text != expected_text and text in known_texts:
                raise DataError(
                    f"{table.source}, {location} is another example's. Restore the order, or add their ids."
                )
        return matched_rows

    # Row-number ids would also match the longer file of another split.
    if id_column and is_complete and (len(rows) == len(examples) or not _are_row_numbers(expected_ids)):
        return validate_order([rows_by_id[id] for id in expected_ids])
    if len(rows) == len(examples) and _are_row_numbers(ids):
        return validate_order(rows)
    detail = f", and none for the id {missing_ids[0]}" if id_column and missing_ids else ""
    detail = ", and an id comes twice" if len(rows_by_id) < len(rows) else detail
    raise DataError(
        f"{table.source} has {len(rows):,} predictions for {len(examples):,} examples{detail}. "
        "Give one for each example, and check --data and --split."
    )


def _are_row_numbers(ids: list[str]) -> bool:
    return any(ids == [str(number) for number in range(first, first + len(ids))] for first in (0, 1))


def _get_input_text(example: Example) -> str:
    if isinstance(example, TaggingExample):
        return " ".join(example.words)
    return (
        example.text
        if isinstance(example, TextExample)
        else example.question
        if isinstance(example, QuestionExample)
        else ""
    )


def _read_cell(record: Record, column: str) -> str:
    return unescape_formula(format_cell(record.get(column))).strip()
