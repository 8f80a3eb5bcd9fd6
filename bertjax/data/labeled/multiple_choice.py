"""Reads multiple-choice examples in the SWAG, CODAH and HellaSwag layouts."""

import re

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import Table, format_cell, normalize_name, parse_nested, parse_number
from bertjax.data.labeled.columns import find_column_by_name, find_id_column, format_columns, resolve_column
from bertjax.data.labeled.examples import ChoiceExample
from bertjax.data.labeled.text_classification import get_text_cell, wrap_record_errors
from bertjax.data.readers.options import InvalidRecordError

# "propmt" is misspelled in Hugging Face's CODAH dataset.
_CONTEXT_COLUMNS = (
    "sent1",
    "startphrase",
    "context",
    "ctx",
    "prompt questionpropmt questionprompt",
    "question",
    "text",
)
_ENDING_COLUMNS = ("endings", "choices options candidateanswers")
_ANSWER_COLUMNS = ("label", "correctansweridx", "answer")
_NUMBERED_ENDING_PATTERN = re.compile(r"(?:ending|choice|option)(\d+|[a-z])")


def read_choices(table: Table, text_column: str | None, label_column: str | None) -> list[ChoiceExample]:
    """As in the BERT paper, SWAG's `sent1` is the context and `sent2` is prepended to each ending."""
    context_column, answer_column, ending_columns, is_one_based = _find_choice_columns(table)
    context_column = resolve_column(table, text_column, "--text_column") if text_column else context_column
    answer_column = resolve_column(table, label_column, "--label_column") if label_column else answer_column
    if not context_column or not ending_columns:
        raise DataError(
            f"{table.source} has the columns {format_columns(table)}. Multiple choice needs `context`, "
            "`ending0`, `ending1` and so on, and `label`; or SWAG's or CODAH's own columns."
        )
    prefix_column = (
        find_column_by_name(table, ["sent2"], "one column called sent2")
        if normalize_name(context_column) == "sent1"
        else None
    )
    id_column = find_id_column(table) or ""
    examples, label_cells = [], []
    for location, record in table.records:
        with wrap_record_errors(table, location):
            texts = (
                parse_nested(record.get(ending_columns[0]))
                if len(ending_columns) == 1
                else [get_text_cell(record, column) for column in ending_columns]
            )
            texts = [format_cell(text).strip() for text in texts] if isinstance(texts, list) else []
            while texts and not texts[-1]:
                texts.pop()
            if not texts and not format_cell(record.get(context_column)).strip():
                continue  # A totals or comment row.
            if len(texts) < 2:
                raise InvalidRecordError("there are fewer than two endings. Add them, or remove the record")
            prefix = get_text_cell(record, prefix_column).strip() if prefix_column else ""
            label_cells.append((location, format_cell(record.get(answer_column or "")).strip()))
            texts = [f"{prefix} {text}".strip() for text in texts]
            examples.append(
                ChoiceExample(
                    format_cell(record.get(id_column)), get_text_cell(record, context_column).strip(), tuple(texts)
                )
            )
    # 1-based ending columns may have either 0-based or 1-based labels.
    is_one_based = is_one_based and not any(parse_number(cell) == 0 for _, cell in label_cells)
    for index, (location, cell) in enumerate(label_cells):
        with wrap_record_errors(table, location):
            examples[index] = examples[index]._replace(
                label=parse_choice_index(cell, len(examples[index].endings), is_one_based)
            )
    return examples


def parse_choice_index(cell: str, choice_count: int, first_number: int = 0) -> int | None:
    """Convert a number or a letter to the 0-based index of an ending."""
    number = parse_number(cell)
    if not cell or number == -1:
        return None
    index = (
        ord(cell.upper()) - ord("A")
        if re.fullmatch("[A-Za-z]", cell)
        else -1
        if number is None
        else number - first_number
    )
    if index not in range(choice_count):
        raise InvalidRecordError(
            f"{cell[:40]!r} names none of the {choice_count} endings. Number them from {first_number:d}"
        )
    return int(index)


def _find_choice_columns(table: Table) -> tuple[str | None, str | None, list[str], bool]:
    """Return the context, label and ending columns, and whether the ending columns are 1-based."""
    if not table.has_header:
        names = table.names  # The CODAH layout, whose leading category column is optional.
        return (names[-6], names[-1], names[-5:-1], False) if len(names) in (6, 7) else (None, None, [], False)
    columns_by_suffix = {
        match[1].zfill(3): name
        for name in table.names
        if (match := _NUMBERED_ENDING_PATTERN.fullmatch(normalize_name(name)))
    }
    list_column = find_column_by_name(table, _ENDING_COLUMNS, "one column of endings")
    ending_columns = (
        [list_column] if list_column else [columns_by_suffix[suffix] for suffix in sorted(columns_by_suffix)]
    )
    context_column, answer_column = (
        find_column_by_name(table, _CONTEXT_COLUMNS, "--text_column"),
        find_column_by_name(table, _ANSWER_COLUMNS, "--label_column"),
    )
    return context_column, answer_column, ending_columns, min(columns_by_suffix, default="") == "001"
