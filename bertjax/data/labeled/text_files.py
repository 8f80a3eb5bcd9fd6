"""Decodes a task's text file into lines or JSON values."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bertjax.core.log import log_info
from bertjax.data.readers.lines import LineReader, get_format_suffix, is_binary, validate_encoding
from bertjax.data.readers.options import MAX_RECORD_CHARACTERS, InvalidRecordError, ReadOptions
from bertjax.data.readers.records import parse_json_value, parse_json_values
from bertjax.data.readers.tables import CODE_FENCE_PATTERN

# A JSON value is loaded into memory in full. SQuAD's largest file has 42 million characters.
MAX_JSON_CHARACTERS = 500_000_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ESCAPED_BYTE_PATTERN = re.compile("[\udc80-\udcff]")
# Character sequences typical of other code pages misdecoded as Windows-1252.
_NON_CP1252_PATTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f\xa0…•—–]{6}|[ìùº][a-z]|[a-z][À-ÖØ-ÞŒŠŽŸ]|[^\W\d_][³¹¾¿±¥£][a-z]|[\ufffdðþýÐÞÝ¤¦¨¬¯¸ƒˆ˜‡‰]"
)


class DecodingLineReader(LineReader):
    """Falls back to Windows-1252, which Excel writes without a BOM, for non-UTF-8 text that looks Western."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str | None) -> None:
        ReadOptions(encoding=encoding)  # Raises on an unknown encoding.
        self._last_decoded_line = math.inf  # Lines up to this number are not decoded again after `unread_lines`.
        super().__init__(
            file, path, encoding, MAX_JSON_CHARACTERS if get_format_suffix(path) == ".json" else MAX_RECORD_CHARACTERS
        )
        if is_binary("".join(self.head)):
            raise InvalidRecordError("this is not a text file. Save it as CSV, TSV, JSON Lines, Parquet or .xlsx")
        # None until the first non-UTF-8 line is read.
        self._is_cp1252: bool | None = None if self._text.encoding.startswith("utf-8") and not encoding else False
        self._non_utf8_lines = [line for line in self.head if _ESCAPED_BYTE_PATTERN.search(line)]
        # Otherwise it is a UTF-8 file with some rows appended in another encoding.
        self._is_entirely_non_utf8 = 2 * len(self._non_utf8_lines) > sum(not line.isascii() for line in self.head)
        self._last_decoded_line = 0
        self.head = [next(self) for _ in self.head]
        self.unread_lines(self.head)

    def __next__(self) -> str:
        line = super().__next__()
        if self.line_number <= self._last_decoded_line:
            return line
        self._last_decoded_line = self.line_number
        if line.isascii() or not (self._is_entirely_non_utf8 or _ESCAPED_BYTE_PATTERN.search(line)):
            return line
        if self._is_cp1252 is None:
            is_implausible = [
                bool(_NON_CP1252_PATTERN.search(_decode_cp1252(raw_line)))
                for raw_line in self._non_utf8_lines or [line]
            ]
            self._is_cp1252 = 3 * sum(is_implausible) < len(is_implausible)
            if self._is_cp1252:
                log_info(
                    f"{self._path} is not UTF-8, so it is read as Windows-1252. For another encoding, give --encoding."
                )
        if self._is_cp1252 and (self._is_entirely_non_utf8 or _ESCAPED_BYTE_PATTERN.sub("", line).isascii()):
            line = _decode_cp1252(line, "surrogateescape")
        try:
            return validate_encoding(line)
        except InvalidRecordError as error:
            raise InvalidRecordError(f"line {self.line_number}: {error}") from None


def _decode_cp1252(line: str, errors: str = "replace") -> str:
    return line.encode(errors="surrogateescape").decode("cp1252", errors)


def is_json(lines: LineReader, suffix: str) -> bool:
    prefix = "".join(line[:200] for line in lines.head[:20] if not CODE_FENCE_PATTERN.fullmatch(line))
    return suffix in JSON_SUFFIXES or bool(re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', prefix))


def read_json_values(lines: LineReader) -> Iterator[tuple[str, Any]]:
    """Yield (location, value) pairs. JSON Lines is streamed; a file whose first value spans lines is read in full."""
    content_lines = ("\n" if CODE_FENCE_PATTERN.fullmatch(line) or line.startswith("//") else line for line in lines)
    is_first = True
    for line in content_lines:
        if line.isspace():
            continue
        try:
            value = parse_json_value(line)
        except InvalidRecordError as error:
            if not is_first:
                raise InvalidRecordError(f"line {lines.line_number}: {error}") from None
            text, size = ["\n" * (lines.line_number - 1), line], 0
            for next_line in content_lines:
                text.append(next_line)
                if (size := size + len(next_line)) > MAX_JSON_CHARACTERS:
                    raise InvalidRecordError(
                        f"a JSON file may have {MAX_JSON_CHARACTERS:,} characters. Use JSON Lines"
                    ) from None
            yield from ((f"value {number}", item) for number, item in enumerate(parse_json_values("".join(text)), 1))
            return
        is_first = False
        yield f"line {lines.line_number}", value
