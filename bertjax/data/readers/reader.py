"""Detects a file's format, dispatches to its parser, and counts inferred layouts and skipped records."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from bertjax.core.errors import DataError
from bertjax.data.readers import plain, tables, tfds
from bertjax.data.readers.lines import LineReader, get_format_suffix, is_binary, validate_encoding, wrap_read_errors
from bertjax.data.readers.options import MAX_RECORD_CHARACTERS, Document, InvalidRecordError, ReadOptions
from bertjax.data.readers.records import RecordParser, parse_json_value, parse_json_values, resolve_text_field
from bertjax.data.readers.sources import Paths, SourceFile, find_sources
from bertjax.data.store.store_files import ANNOTATION_TYPES

_ASSUMED_LAYOUT_PREFIX = "assumed "  # Prefix of the `counts` keys for inferred layouts.
_FORMAT_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class DocumentReader:
    """Iterates over one source's documents.

    Attributes:
        counts: Counts of records `skipped`, documents `cut`, and files whose layout was assumed.
        first_error: The location and error message of the first skipped record.
        get_bytes_read: Returns the number of source bytes read so far.
    """

    def __init__(self, source: SourceFile, options: ReadOptions) -> None:
        self.source, self.options = source, options
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_error: str | None = None
        self.get_bytes_read: Callable[[], int] = lambda: 0
        self._record_parser = RecordParser(options.text_field)

    def __iter__(self) -> Iterator[Document]:
        line_type = plain.LINE_TYPES.get(self.options.layout)
        with wrap_read_errors(self.source.path):
            for document in self._read_source():
                yield document._replace(line_type=line_type) if line_type else document
        self.get_bytes_read = lambda: self.source.size

    def _read_source(self) -> Iterator[Document]:
        path = self.source.path
        if self.source.split:
            yield from self._read_records(*tfds.read_examples(path, self.source.split))
            return
        suffix = get_format_suffix(path)
        file_format = _FORMAT_BY_SUFFIX.get(suffix, "auto") if self.options.format == "auto" else self.options.format
        with path.open("rb") as file:
            if file_format == "parquet":
                yield from self._read_parquet(file)
                return
            self.get_bytes_read = file.tell
            lines = LineReader(file, path, self.options.encoding)
            prefix = "".join(lines.head).lstrip()
            if self.options.format == "auto" and is_binary(prefix):
                raise InvalidRecordError(
                    "this is not a text file. Convert it, name a compressed file .gz, .bz2, .xz or .zst, "
                    "or exclude it with a glob, such as --text 'corpus/**/*.txt'"
                )
            if prefix or not lines.is_head_complete:
                yield from self._read_text_file(
                    lines, _detect_format(prefix, suffix) if file_format == "auto" else file_format
                )

    def _read_text_file(self, lines: LineReader, file_format: str) -> Iterator[Document]:
        if file_format == "jsonl":
            for line in lines:
                if not line.isspace():
                    yield from self._try_parse(lines.line_number, self._parse_json_line, line)
        elif file_format == "json":
            yield from self._read_json_file(lines)
        elif file_format == "wiki":
            for article in plain.read_wiki(self._iterate_valid_lines(lines)):
                yield from (
                    [article]
                    if isinstance(article, Document)
                    else self._handle_invalid_record(lines.line_number, article)
                )
        elif file_format in ("csv", "tsv"):
            header = tables.find_header(lines.head, "," if file_format == "csv" else "\t", self.options.text_field)
            for line_number, cell in tables.read_text_column(lines, header):
                yield from (
                    self._try_parse(line_number, self._parse_cell, cell)
                    if isinstance(cell, str)
                    else self._handle_invalid_record(line_number, cell)
                )
        else:
            layout = self.options.layout
            if layout == "auto":
                layout = plain.detect_layout(lines, self.source.is_only_file, self.options.language)
                self.counts[_ASSUMED_LAYOUT_PREFIX + layout] += 1
            for document, was_split in plain.read_text(self._iterate_valid_lines(lines), layout):
                self.counts["cut"] += was_split
                yield document

    def _parse_json_line(self, line: str) -> Document:
        return self._record_parser.parse_record(parse_json_value(validate_encoding(line)))

    def _parse_cell(self, text: str) -> Document:
        return self._record_parser.parse_record(validate_encoding(text))

    def _read_json_file(self, lines: LineReader) -> Iterator[Document]:
        """Read a JSON array of records, or concatenated multi-line records."""
        text = bytearray()
        for line in self._iterate_valid_lines(lines):
            text += line.encode()
            if len(text) > MAX_RECORD_CHARACTERS:
                raise InvalidRecordError(
                    f"a JSON file may have {MAX_RECORD_CHARACTERS:,} bytes. Use JSON Lines, which has no such limit"
                )
        values = parse_json_values(text.decode())
        records = [record for value in values for record in (value if isinstance(value, list) else [value])]
        yield from self._read_records(len(records), records)

    def _read_parquet(self, file: IO[bytes]) -> Iterator[Document]:
        import pyarrow.parquet as pq

        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = [
            resolve_text_field(names, self.options.text_field),
            *(annotation_type for annotation_type in ANNOTATION_TYPES if annotation_type in names),
        ]
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        yield from self._read_records(table.metadata.num_rows, (row for batch in batches for row in batch.to_pylist()))

    def _read_records(self, record_count: int, records: Iterable[Any]) -> Iterator[Document]:
        number = 0
        self.get_bytes_read = lambda: self.source.size * number // max(record_count, 1)
        for number, record in enumerate(records, 1):
            yield from self._try_parse(number, self._record_parser.parse_record, record, "record")

    def _iterate_valid_lines(self, lines: LineReader) -> Iterator[str]:
        for line in lines:
            yield from (line,) if line.isascii() else self._try_parse(lines.line_number, validate_encoding, line)

    def _try_parse(self, number: int, parse: Callable[[Any], Any], record: Any, unit: str = "line") -> list[Any]:
        try:
            return [parse(record)]
        except InvalidRecordError as error:
            return self._handle_invalid_record(number, error, unit)

    def _handle_invalid_record(self, number: int, error: InvalidRecordError, unit: str = "line") -> list[Any]:
        message = f"{self.source.path}, {unit} {number}: {error}."
        if not self.options.skip_bad:
            raise DataError(f"{message} Or give --skip_bad to skip and count invalid records.")
        self.counts["skipped"] += 1
        self.first_error = self.first_error or message
        return []


def read_documents(paths: Paths, options: ReadOptions | None = None) -> Iterator[Document]:
    """Yield every document of every file, in order."""
    for source in find_sources(paths):
        yield from DocumentReader(source, options or ReadOptions())


def format_reader_warnings(reader_counts: collections.Counter[str], first_error: str | None) -> Iterator[str]:
    """Yield warnings about inferred layouts, split documents and skipped records."""
    for layout, description in plain.LAYOUT_DESCRIPTIONS.items():
        if file_count := reader_counts[_ASSUMED_LAYOUT_PREFIX + layout]:
            others = ", ".join(name for name in plain.LAYOUT_DESCRIPTIONS if name != layout)
            yield (
                f"Assumed that {file_count:,} text file(s) have {description}. "
                f"If not, give --layout as one of {others}."
            )
    if reader_counts["cut"]:
        yield (
            f"Cut documents in {reader_counts['cut']:,} place(s), for running past "
            f"{plain.MAX_DOCUMENT_CHARACTERS:,} characters."
        )
    if reader_counts["skipped"]:
        yield f"Skipped {reader_counts['skipped']:,} bad record(s). The first is {first_error}"


def _detect_format(prefix: str, suffix: str) -> str:
    first_line = prefix.partition("\n")[0].strip()
    if suffix in _JSON_SUFFIXES:
        return "json" if first_line.startswith("[") or first_line == "{" else "jsonl"
    if plain.WIKI_START.fullmatch(first_line):
        return "wiki"
    return "jsonl" if re.match(r'\{\s*"[^"]*"\s*:', first_line) else "text"
