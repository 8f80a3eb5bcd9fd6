"""Options, result types and size limits of the document readers."""

import dataclasses
import io
import typing
from collections.abc import Mapping
from typing import Literal, NamedTuple

from bertjax.core.config import format_suggestion, require
from bertjax.core.errors import ConfigError

FileFormat = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "wiki"]
TextLayout = Literal["auto", "sentences", "paragraphs", "book", "lines", "file"]
LineType = Literal["auto", "sentences", "wrapped"]

MAX_RECORD_CHARACTERS = 32_000_000  # Ten times the length of War and Peace.


def format_too_long_message(limit: int) -> str:
    return f"the record is longer than the limit of {limit:,} characters. Split it into several"


TOO_LONG_MESSAGE = format_too_long_message(MAX_RECORD_CHARACTERS)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """See `bertjax.commands.prepare.prepare` for each option."""

    format: FileFormat = "auto"
    layout: TextLayout = "auto"
    text_field: str | None = None
    encoding: str | None = None
    language: str = "en"
    skip_bad: bool = False

    def __post_init__(self) -> None:
        for name, annotation in (("format", FileFormat), ("layout", TextLayout)):
            value, choices = getattr(self, name), typing.get_args(annotation)
            require(value in choices, f"--{name} {value} is not known. {format_suggestion(str(value), choices)}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"--encoding {self.encoding} is not known. Try utf-8, cp1252 or shift_jis.") from None


class Document(NamedTuple):
    text: str
    line_type: LineType = "auto"  # How to interpret the line breaks in `text`.
    spans: Mapping[str, list[tuple[int, int]]] = {}  # By annotation type, (start, end) character offsets.


class InvalidRecordError(Exception):
    """A record cannot be parsed. The reader adds the location to the message."""
