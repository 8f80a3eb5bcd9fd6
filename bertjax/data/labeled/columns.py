"""Detects the text, pair, label and id columns of a table."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import SAMPLE_RECORD_COUNT, Table, format_cell, normalize_name, parse_number

ID_COLUMNS = ("idx", "index", "id", "rowid", "uid", "guid")
# Names as `normalize_name` returns them. Each string is a priority level, tried only if no earlier one matches.
TEXT_COLUMNS = (
    "text",
    "sentence texts content body message review comment tweet utterance query sms document commenttext reviewtext",
)
LABEL_COLUMNS = (
    "goldlabel",
    "label",
    "labels",
    "intentname",
    "isduplicate",
    "class target category intent sentiment tag tags categories topic emotion y",
    "score rating stars similarity quality",
)
_PAIR_COLUMNS = [
    pair.split()
    for pair in (
        *("sentence1 sentence2", "premise hypothesis", "question1 question2", "1string 2string", "question sentence"),
        *("text1 text2", "texta textb", "sentencea sentenceb", "text textpair", "text pair"),
    )
]
QUERIES, PASSAGES = ("question", "query"), ("context", "passage paragraph document doc", "text")
_OTHER_TASK_COLUMNS = "context question answers startphrase sent1 ending0 tokens words word token nertags prediction"
KNOWN_COLUMNS = frozenset(" ".join([*ID_COLUMNS, *TEXT_COLUMNS, *LABEL_COLUMNS, _OTHER_TASK_COLUMNS]).split()).union(
    *_PAIR_COLUMNS
)
_BINARY_VALUES = {"0", "1", "0.0", "1.0", "true", "false", ""}


class ColumnMapping(NamedTuple):
    text: str
    pair: str | None = None
    labels: tuple[str, ...] = ()  # One label column, or one binary indicator column per label.
    id: str | None = None


def find_columns(
    table: Table,
    *,
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    find_labels: bool = False,
) -> ColumnMapping:
    """Resolve columns from the arguments, then by conventional name, then by content if that is unambiguous.

    Args:
        find_labels: Whether to detect label columns. `labels` is empty if no column is a candidate.
    """
    pair = resolve_column(table, pair_column, "--pair_column") if pair_column else None
    text = resolve_column(table, text_column, "--text_column") if text_column else None
    labels: tuple[str, ...] = ()
    if label_column:
        label_names = (
            [label_column]
            if normalize_name(label_column) in map(normalize_name, table.names)
            else label_column.split(",")
        )
        labels = tuple(resolve_column(table, name, "--label_column") for name in label_names)
    unassigned = {normalize_name(name): name for name in table.names if name not in (text, pair, *labels)}
    for first_name, second_name in _PAIR_COLUMNS if not text else []:
        if first_name in unassigned and (second_name in unassigned or normalize_name(pair or "") == second_name):
            text, pair = unassigned[first_name], pair or unassigned[second_name]
            break
    id = find_id_column(table)
    candidates = [name for name in table.names if name not in (pair, id, *labels)]
    text = text or _detect_text_column(table, candidates)
    if find_labels and not labels:
        labels = _detect_label_columns(table, [name for name in candidates if name != text])
    if len({text, pair, *labels}) < 2 + len(labels):
        raise DataError(
            f"{table.source}: one column is named for two roles. Use distinct columns from {format_columns(table)}."
        )
    return ColumnMapping(text, pair, labels, id if id not in (text, pair, *labels) else None)


def find_named_pair(names: Iterable[str]) -> tuple[str, ...]:
    """Return the two of `names` that are conventional column names for a text pair, or an empty tuple."""
    by_normalized_name = {normalize_name(name): name for name in names}
    return next(
        (
            tuple(by_normalized_name[name] for name in pair)
            for pair in _PAIR_COLUMNS
            if {*pair} <= by_normalized_name.keys()
        ),
        (),
    )


def find_query_pair(table: Table, pair_column: str | None, label_column: str | None) -> tuple[str | None, str | None]:
    """Return the query and passage columns if the table has no other pair; otherwise None and `pair_column`."""
    passage = resolve_column(table, pair_column, "--pair_column") if pair_column else None
    names = [
        name for name in table.names if name != passage and normalize_name(name) != normalize_name(label_column or "")
    ]
    query = None if find_named_pair(table.names) else find_column_by_name(table, QUERIES, "--text_column", names)
    passage = passage or (find_column_by_name(table, PASSAGES, "--pair_column", names) if query else None)
    return (query if passage else None), passage


def find_longer_text_column(table: Table, columns: ColumnMapping) -> str | None:
    """Find an unused free-text column longer than `columns.text`, unless that is in a pair or is named `text`."""
    if columns.pair or normalize_name(columns.text) == TEXT_COLUMNS[0]:
        return None
    text_length = sum(map(len, _get_sample_cells(table, columns.text)))
    for name in table.names:
        cells = [] if name in (columns.text, columns.id, *columns.labels) else _get_sample_cells(table, name)
        prose_cells = [cell for cell in cells if sum(word.isalpha() for word in cell.split()) >= 3]
        if sum(map(len, prose_cells)) > text_length and not _is_label_like(cells):
            return name
    return None


def resolve_column(table: Table, name: str, flag: str) -> str:
    matches = [column for column in table.names if column == name] or [
        column for column in table.names if normalize_name(column) == normalize_name(name)
    ]
    if not matches and name.isdecimal():
        matches = table.names[int(name) - 1 : int(name)]
    if len(matches) != 1:
        raise DataError(f"{table.source} has no column {name!r}. Give {flag} one of {format_columns(table)}.")
    return matches[0]


def find_column_by_name(
    table: Table, ranked_names: Iterable[str], flag: str, candidates: list[str] | None = None
) -> str | None:
    """Find the column that matches the earliest priority level of `ranked_names`."""
    for rank in ranked_names:
        matches = [
            name for name in (table.names if candidates is None else candidates) if normalize_name(name) in rank.split()
        ]
        if len(matches) > 1:
            raise _make_ambiguous_column_error(table, matches, flag)
        if matches:
            return matches[0]
    return None


def find_id_column(table: Table) -> str | None:
    return next((name for name in table.names if normalize_name(name) in ID_COLUMNS), None)


def format_columns(table: Table) -> str:
    if table.has_header:
        return ", ".join(repr(name[:40]) for name in table.names[:30])
    first_record = table.sample[0] if table.sample else {}
    return ", ".join(f"{name} ({format_cell(first_record.get(name))[:30]!r})" for name in table.names[:30])


def _detect_text_column(table: Table, names: list[str]) -> str:
    if match := find_column_by_name(table, TEXT_COLUMNS, "--text_column", names):
        return match
    if len(names) == 1 and normalize_name(names[0]) not in " ".join(LABEL_COLUMNS).split():
        return names[0]
    lengths = {}
    for name in names:
        cells = _get_sample_cells(table, name)
        if normalize_name(name) not in " ".join(LABEL_COLUMNS).split() and any(
            parse_number(cell) is None for cell in cells
        ):
            # Weight by the distinct fraction: labels can be long too, but they repeat.
            lengths[name] = statistics.fmean(map(len, cells)) * len(set(cells)) / len(cells)
    long_columns = [name for name in lengths if lengths[name] > max(lengths.values()) / 3]
    multiword_columns = [
        name
        for name in long_columns
        if any(" " in cell or not cell.isascii() for cell in _get_sample_cells(table, name))
    ]
    if len(multiword_columns or long_columns) != 1:
        raise _make_ambiguous_column_error(table, long_columns, "--text_column (and a second text with --pair_column)")
    return (multiword_columns or long_columns)[0]


def _detect_label_columns(table: Table, names: list[str]) -> tuple[str, ...]:
    if match := find_column_by_name(table, LABEL_COLUMNS, "--label_column", names):
        return (match,)
    columns = {name: cells for name in names if (cells := _get_sample_cells(table, name))}
    candidates = [name for name, cells in columns.items() if len(set(cells)) > 1 and _is_label_like(cells)]
    # The sample may have only zeros for a rare label, or a single label if the file is sorted by label.
    binary_columns = [name for name, cells in columns.items() if {cell.lower() for cell in cells} <= _BINARY_VALUES]
    if len(candidates) > 1 and {*candidates} <= {*binary_columns} and table.has_header:
        return tuple(binary_columns)
    if not candidates and len(table.sample) == SAMPLE_RECORD_COUNT:
        candidates = [name for name, cells in columns.items() if len(set(cells)) == 1]
    if len(candidates) > 1:
        raise _make_ambiguous_column_error(table, candidates, "--label_column")
    return tuple(candidates)


def _is_label_like(cells: list[str]) -> bool:
    """Class labels repeat and regression targets have fractional parts. Ids, dates and comments do neither."""
    if len(set(cells)) <= max(0.7 * len(cells), 2):
        return True
    numbers = [parse_number(cell, decimal_comma=True) for cell in cells]
    return None not in numbers and any(number % 1 for number in numbers if number)


def _get_sample_cells(table: Table, name: str) -> list[str]:
    """Return the column's non-empty sample cells, or none if at most 10% are filled."""
    cells = [cell for record in table.sample if (cell := format_cell(record.get(name)).strip())]
    return cells if len(cells) > len(table.sample) / 10 else []


def _make_ambiguous_column_error(table: Table, names: list[str], flag: str) -> DataError:
    detail = f"it could be {' or '.join(map(repr, names[:10]))}" if names else "none looks like it"
    return DataError(
        f"{table.source}: cannot tell which column is meant; {detail}. Name it with {flag}. "
        f"The columns are {format_columns(table)}."
    )
