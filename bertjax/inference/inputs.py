"""Parses the inputs of the Python API: a single text, a list, or a pandas Series or DataFrame."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from bertjax.core.config import require
from bertjax.core.errors import ConfigError
from bertjax.data.labeled.examples import ChoiceExample, Example, QuestionExample, TextExample
from bertjax.data.labeled.tables import Table, enumerate_records, read_table
from bertjax.inference.predictor import TextOrPair
from bertjax.inference.table_examples import read_input_rows
from bertjax.models.config import HeadConfig


def is_single_input(texts: Any) -> bool:
    """A string, a tuple of two and a dict are each one input. Anything else holds several."""
    if isinstance(texts, tuple):
        return len(texts) == 2 and isinstance(texts[0], str)
    return isinstance(texts, str | dict)


def parse_texts(texts: Any) -> list[TextOrPair]:
    require(not hasattr(texts, "columns"), 'Give one column of the table, as in frame["text"].')
    return [_parse_text_or_pair(item, index) for index, item in enumerate(_to_list(texts))]


def parse_examples(head: HeadConfig, inputs: Any, text_column: str | None, pair_column: str | None) -> list[Example]:
    """The examples for `head`, from strings, tuples, dicts or a DataFrame."""
    if hasattr(inputs, "columns"):
        table = read_table(inputs)
    elif (items := _to_list(inputs)) and all(isinstance(item, Mapping) for item in items):
        table = Table("The input", enumerate_records(items))
    else:
        return [_parse_example(head, item, index) for index, item in enumerate(items)]
    rows = list(read_input_rows(head, table, text_column, pair_column)[1]) if table.sample else []
    for index, (record, example) in enumerate(rows):
        if "" in example[1:3] and None in record.values():
            _require_string(None, index)
    return [example for _, example in rows]


def _to_list(texts: Any) -> list[Any]:
    require(
        isinstance(texts, Iterable) and not isinstance(texts, bytes | Set),
        f"Give a string, a list of strings or a pandas column, not {type(texts).__name__}.",
    )
    return [texts] if is_single_input(texts) else list(texts)


def _parse_example(head: HeadConfig, item: Any, index: int) -> Example:
    if head.form == "choice":
        is_valid = _is_pair(item) and hasattr(item[1], "__len__") and not isinstance(item[1], str) and len(item[1])
        require(is_valid, f"Input {index} should be (context, [endings]) for a model that chooses an ending.")
        return ChoiceExample(
            str(index), _require_string(item[0], index), tuple(_require_string(ending, index) for ending in item[1])
        )
    text_or_pair = _parse_text_or_pair(item, index)
    if isinstance(text_or_pair, str):
        require(head.form != "spans", f"Input {index} should be (question, context) for a model that finds answers.")
        return TextExample(str(index), text_or_pair)
    require(head.form != "tagging", f"Input {index} is a pair, and a tagger reads one text. Give a list of strings.")
    return (
        QuestionExample(str(index), *text_or_pair) if head.form == "spans" else TextExample(str(index), *text_or_pair)
    )


def _is_pair(item: Any) -> bool:
    return not isinstance(item, str | bytes | Mapping | Set) and hasattr(item, "__len__") and len(item) == 2


def _parse_text_or_pair(item: Any, index: int) -> TextOrPair:
    return (
        (_require_string(item[0], index), _require_string(item[1], index))
        if _is_pair(item)
        else _require_string(item, index)
    )


def _require_string(value: Any, index: int) -> str:
    if not isinstance(value, str):
        raise ConfigError(
            f"Input {index} holds {value!r:.60}, which is not text. Give strings; in pandas, "
            'column.fillna("").astype(str) makes them.'
        )
    return value
