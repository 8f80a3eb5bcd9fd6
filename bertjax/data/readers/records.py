"""Parses JSON, and extracts the text and annotated spans from a record."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bertjax.data.readers.options import MAX_RECORD_CHARACTERS, TOO_LONG_MESSAGE, Document, InvalidRecordError
from bertjax.data.store.store_files import ANNOTATION_TYPES
from bertjax.text.base import replace_lone_surrogates

_FALLBACK_TEXT_FIELDS = (
    "content",
    "body",
    "document",
    "article",
    "sentence",
    "sentences",
    "passage",
    "paragraph",
    "texts",
)
_JSON_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_STRING_OR_COMMA = re.compile(r'"(?:[^"\\]++|\\.)*+"?|,(?=\s*+(?:[\]}]|\Z))', re.DOTALL)


def find_text_fields(names: Iterable[str], requested_name: str | None) -> list[str]:
    """The candidate text fields among `names`, ignoring case and surrounding whitespace."""
    names = list(names)
    for choices in [(requested_name.strip().lower(),)] if requested_name else [("text",), _FALLBACK_TEXT_FIELDS]:
        if matches := [name for name in names if name.strip().lower() in choices]:
            exact = [name for name in matches if name == (requested_name or "text")]
            return exact or matches
    return []


def resolve_text_field(names: Iterable[str], requested_name: str | None) -> str:
    names = list(names)
    matches = find_text_fields(names, requested_name) or ([] if requested_name else names)
    if len(matches) != 1:
        problem = (
            f"there is no field {requested_name}"
            if requested_name and not matches
            else "cannot tell which field holds the text"
        )
        formatted_names = ", ".join(repr(name[:40]) for name in names[:20])
        raise InvalidRecordError(f"{problem} among {formatted_names or 'none'}. Name it with --text_field")
    return matches[0]


class RecordParser:
    """Converts a file's records to documents. The first valid record determines the text field."""

    def __init__(self, text_field: str | None) -> None:
        self.text_field = text_field

    def parse_record(self, record: Any) -> Document:
        if not isinstance(record, Mapping):
            if isinstance(record, str):
                return _make_document(record, "text")
            raise InvalidRecordError(
                f'the record is a {type(record).__name__}. Write an object, such as {{"text": "..."}}'
            )
        field = self.text_field if self.text_field in record else resolve_text_field(record, self.text_field)
        document, self.text_field = _make_document(record[field], field), field
        spans = {
            annotation_type: _parse_spans(record[annotation_type], annotation_type, len(document.text))
            for annotation_type in ANNOTATION_TYPES
            if annotation_type in record
        }
        return document._replace(spans={annotation_type: ranges for annotation_type, ranges in spans.items() if ranges})


def _make_document(value: Any, field: str | None) -> Document:
    if value is None:
        return Document("")
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | bytes) for item in items):
        raise InvalidRecordError(
            f"the field {field} is not text or a list of texts. Fix it, or select another with --text_field"
        )
    try:
        text = "\n".join(item.decode() if isinstance(item, bytes) else item for item in items)
    except UnicodeDecodeError:
        raise InvalidRecordError(f"the field {field} is not UTF-8. Convert it") from None
    if len(text) > MAX_RECORD_CHARACTERS:
        raise InvalidRecordError(TOO_LONG_MESSAGE)
    return Document(replace_lone_surrogates(text))


def _parse_spans(value: Any, annotation_type: str, length: int) -> list[tuple[int, int]]:
    """Parse [start, end, ...] or {"start": ..., "end": ...} items. Ignore other schemas, such as a tweet's."""
    spans = []
    for item in value if isinstance(value, list) else []:
        edges = [item.get("start"), item.get("end")] if isinstance(item, Mapping) else item
        if isinstance(edges, list) and len(edges) > 1 and all(isinstance(edge, int) for edge in edges[:2]):
            if not 0 <= edges[0] < edges[1] <= length:
                raise InvalidRecordError(
                    f"{annotation_type} has the span {edges[:2]}, and the text has {length} characters. "
                    "Give [start, end] in characters, with the end excluded"
                )
            spans.append((edges[0], edges[1]))
    return spans


def parse_json_value(text: str) -> Any:
    try:
        return _decode_json(_JSON_DECODER.decode, text)
    except InvalidRecordError:
        return _decode_json(_JSON_DECODER.decode, _remove_trailing_commas(text))


def parse_json_values(text: str) -> Iterator[Any]:
    """Yield concatenated JSON values, regardless of indentation."""
    end, is_repaired = 0, False
    while (end := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _decode_json(_JSON_DECODER.raw_decode, text, end)
        except InvalidRecordError:
            if is_repaired:
                raise
            text, is_repaired = _remove_trailing_commas(text), True
        else:
            yield value


def _remove_trailing_commas(text: str) -> str:
    """Replace each trailing comma with a space, which preserves the offsets in error messages."""
    return _STRING_OR_COMMA.sub(lambda match: " " if match[0] == "," else match[0], text)


def _decode_json(decode: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return decode(*arguments)
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}" if error.doc.count("\n") > 1 else f"character {error.pos + 1}"
        raise InvalidRecordError(f"the JSON is not valid ({error.msg}: {location}). Fix the syntax") from None
    except (RecursionError, ValueError):
        raise InvalidRecordError(
            "the JSON nests too deeply, or has a number of thousands of digits. Simplify it"
        ) from None
