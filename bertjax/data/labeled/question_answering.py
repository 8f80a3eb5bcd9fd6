"""Reads extractive question answering data: SQuAD's nested JSON, or one record per question."""

import re
from collections.abc import Iterator
from typing import Any

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import Record, Table, format_cell, normalize_name, parse_nested, parse_number
from bertjax.data.labeled.columns import format_columns
from bertjax.data.labeled.examples import Answer, QuestionExample
from bertjax.data.labeled.text_classification import get_text_cell, wrap_record_errors
from bertjax.data.readers.options import InvalidRecordError
from bertjax.text.base import replace_lone_surrogates


def read_questions(table: Table, allow_unanswerable: bool) -> list[QuestionExample]:
    if not {*map(normalize_name, table.names)} & {"paragraphs", "qas", "question"}:
        raise DataError(
            f"{table.source} has the fields {format_columns(table)}. Give SQuAD's JSON, "
            "or records with `context`, `question` and `answers`."
        )
    names = {name: normalize_name(name) for name in table.names}
    questions = []
    for location, record in table.records:
        with wrap_record_errors(table, location):
            flat_records = list(_flatten_squad_record({names.get(name, name): value for name, value in record.items()}))
        for flat_record in flat_records:
            id = format_cell(flat_record.get("id")).strip()
            with wrap_record_errors(table, f"question {id}" if id else location):
                context = get_text_cell(flat_record, "context")
                questions.append(
                    QuestionExample(
                        id,
                        get_text_cell(flat_record, "question").strip(),
                        context,
                        _parse_answers(flat_record, context),
                    )
                )
    if allow_unanswerable:
        return questions
    if not any(question.label for question in questions):
        return [question._replace(label=None) for question in questions]
    if unanswered := next((question for question in questions if question.label == ()), None):
        raise DataError(f"{table.source}: {unanswered.question!r} has no answer. For such data, use --task squad2.")
    return questions


def _flatten_squad_record(record: Any) -> Iterator[Record]:
    if not isinstance(record, dict) or not isinstance(record.get("paragraphs", record.get("qas", [])), list):
        raise InvalidRecordError(
            "this is not SQuAD's layout, where `paragraphs` and `qas` are lists of objects. Fix it"
        )
    if "paragraphs" in record or "qas" in record:
        inherited = {"context": record["context"]} if "context" in record else {}
        for child in record["paragraphs" if "paragraphs" in record else "qas"]:
            yield from ({**inherited, **item} for item in _flatten_squad_record(child))
    else:
        yield record


def _parse_answers(record: Record, context: str) -> tuple[Answer, ...] | None:
    if format_cell(record.get("is_impossible", record.get("isimpossible"))).lower() in ("true", "1"):
        return ()
    name = next((name for name in ("answers", "answer", "answertext", "answerstext") if name in record), None)
    if name is None:
        return None
    # An answer such as "[1]" that occurs in the context is a string, not a list.
    value = record[name] if isinstance(record[name], str) and record[name] in context else parse_nested(record[name])
    if not isinstance(value, dict | list) or name == "answerstext":
        value = {
            "text": value,
            "answer_start": parse_nested(record.get("answerstart", record.get("answersanswerstart"))),
        }
    if isinstance(value, dict):  # Hugging Face and TFDS store one list per field.
        texts, starts = (
            item if isinstance(item, list) else [item] for item in map(value.get, ("text", "answer_start"))
        )
        value = [
            {"text": text, "answer_start": start}
            for text, start in zip(texts, starts + [None] * len(texts), strict=False)
        ]
    answers = [item if isinstance(item, dict) else {"text": item} for item in value]
    return tuple(_align_answer(item, context) for item in answers if get_text_cell(item, "text").strip())


def _align_answer(answer: Record, context: str) -> Answer:
    """Use the occurrence nearest to `answer_start`, which may be stale or counted in bytes or UTF-16 units."""
    text, stated_start = (
        replace_lone_surrogates(format_cell(answer["text"])),
        int(parse_number(format_cell(answer.get("answer_start"))) or 0),
    )
    if stated_start >= 0 and context.startswith(text, stated_start):
        return Answer(text, stated_start)
    for flags in (re.NOFLAG, re.IGNORECASE):
        if matches := list(re.finditer(r"\s+".join(map(re.escape, text.split())), context, flags)):
            nearest = min(matches, key=lambda match: abs(match.start() - stated_start))
            return Answer(nearest[0], nearest.start())
    raise InvalidRecordError(f"the answer {text[:60]!r} is not in its context. Copy it from there")
