"""Reads an optionally compressed file as numbered lines of bounded length."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from bertjax.core.errors import BertjaxError, DataError
from bertjax.data.readers.options import MAX_RECORD_CHARACTERS, InvalidRecordError, format_too_long_message

HEAD_CHARACTERS = 200_000
_BINARY_SIGNATURES = ("%PDF-", "{\\rtf", "version https://git-lfs")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08]")


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


class LineReader:
    """Yields lines with LF, CRLF and CR normalized to LF. The last line may have no terminator.

    Undecodable bytes become lone surrogates, so that `validate_encoding` can report the record that has them.

    Attributes:
        head: The first lines, for format and layout detection.
        line_number: The 1-based number of the last line returned.
    """

    def __init__(
        self,
        file: IO[bytes],
        path: Path,
        encoding: str | None,
        max_line_length: int = MAX_RECORD_CHARACTERS,
        *,
        aligned: bool = False,
    ) -> None:
        """If `aligned` (with another file's lines), a lone CR in an LF-terminated file does not end a line."""
        stream = io.BufferedReader(DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)(file), 2**16)
        newline = "\n" if aligned and b"\n" in stream.peek() else None
        self._text = io.TextIOWrapper(
            stream, encoding or json.detect_encoding(stream.peek()), "surrogateescape", newline
        )
        self._path, self._max_line_length, self.line_number = path, max_line_length, 0
        self._pending: list[str] = []
        self.head: list[str] = []
        size = 0
        while size < HEAD_CHARACTERS and (line := next(self, "")):
            self.head.append(line)
            size += len(line)
        self.is_head_complete = size < HEAD_CHARACTERS  # The head is the whole file.
        self.unread_lines(self.head)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._pending.pop() if self._pending else self._text.readline(self._max_line_length + 2)
        if not line:
            raise StopIteration
        self.line_number += 1
        if len(line) > self._max_line_length + 1:
            raise DataError(f"{self._path}, line {self.line_number}: {format_too_long_message(self._max_line_length)}.")
        return line.removeprefix("\ufeff") or "\n"  # Concatenated files contain byte-order marks.

    def unread_lines(self, lines: list[str]) -> None:
        self._pending += reversed(lines)
        self.line_number -= len(lines)


def get_format_suffix(path: Path) -> str:
    """The suffix of `path`, ignoring a compression suffix."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def is_binary(prefix: str) -> bool:
    """Tolerates a stray NUL in text. Random bytes have about one control code in thirty."""
    return (
        prefix.startswith(_BINARY_SIGNATURES)
        or len(_CONTROL_CHARACTER_PATTERN.findall(prefix[:2000])) > 3 + len(prefix[:2000]) / 100
    )


@contextlib.contextmanager
def wrap_read_errors(path: object) -> Iterator[None]:
    """Convert I/O, decompression and parsing errors to a `DataError` that names `path`."""
    try:
        yield
    except InvalidRecordError as record_error:
        raise DataError(f"{path}: {record_error}.") from None
    except BertjaxError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}. It may be damaged or cut short; copy it again.") from None


def validate_encoding(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRecordError(
            f"byte 0x{ord(text[error.start]) & 0xFF:02X} is not valid in the encoding (default: UTF-8). "
            "Save the file as UTF-8, or name its encoding, such as --encoding cp1252"
        ) from None
    return text
