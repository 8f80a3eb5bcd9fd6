"""Streaming, row-by-row reading and writing of user-supplied tables."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, read_json
from bertjax.data.labeled.cells import Record, Table, make_unique_names, normalize_name, to_builtin_types
from bertjax.data.labeled.columns import KNOWN_COLUMNS, ColumnMapping, find_columns
from bertjax.data.labeled.csv_dialect import read_delimited_table
from bertjax.data.labeled.table_writer import open_table_writer
from bertjax.data.labeled.text_files import DecodingLineReader, is_json, read_json_values
from bertjax.data.labeled.workbooks import WORKBOOK_SUFFIXES, read_workbook_table
from bertjax.data.readers.lines import DECOMPRESSORS, get_format_suffix, wrap_read_errors
from bertjax.data.readers.options import InvalidRecordError

__all__ = ["ColumnMapping", "Table", "find_columns", "open_table_writer", "read_table"]

ARROW_SUFFIXES = (".parquet", ".pq", ".arrow")


def read_table(
    data: PathLike | Any, *, encoding: str | None = None, names: Iterable[str | None] = (), sheet: str | None = None
) -> Table:
    """Read a CSV, TSV, Excel, JSON, JSON Lines or Parquet file, one text per line, or a DataFrame.

    Args:
        names: User-specified column names, used to locate a header below title lines.
        sheet: The title of a workbook sheet. By default, the sheet that best resembles a data table.
    """
    if not isinstance(data, str | os.PathLike):
        return _read_dataframe(data)
    path = Path(data).expanduser()
    if not path.is_file():
        raise DataError(f"There is no file {path}. Check the path.")
    known_names = KNOWN_COLUMNS | {
        normalize_name(part) for name in names if name for part in [name, *name.split(",")] if not part.isdecimal()
    }

    def stream_table() -> Iterator[Any]:
        # A generator keeps the file open, and its errors wrapped, for as long as rows are being read.
        with wrap_read_errors(path), path.open("rb") as file:
            table = _read_file_table(path, file, encoding, known_names - {""}, sheet)
            records = table.records
            yield table
            yield from records

    stream = stream_table()
    table = next(stream)
    table.records = stream
    return table


def iterate_json_records(location: str, value: Any) -> Iterator[tuple[str, Record]]:
    """Yield the records of a JSON value: an object, an array's items, or the rows of any pandas `orient`."""
    if (
        isinstance(value, dict)
        and isinstance(value.get("data"), list)
        and not {*map(normalize_name, value)} & KNOWN_COLUMNS - {"index"}
    ):
        names, value = value.get("columns"), value["data"]
        if isinstance(names, list):
            value = [
                dict(zip(make_unique_names(names), row, strict=False)) if isinstance(row, list) else row
                for row in value
            ]
    elif isinstance(value, dict) and value and all(isinstance(entry, dict) for entry in value.values()):
        by_column = {*map(normalize_name, value)} & KNOWN_COLUMNS or not all(map(str.isdecimal, value))
        rows = next(iter(value.values()))
        value = [{name: value[name].get(row) for name in value} for row in rows] if by_column else [*value.values()]
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        item_location = f"record {number}" if isinstance(value, list) else location
        if not isinstance(item, dict | str):
            raise InvalidRecordError(
                f'{item_location} is not an object. Write each record like {{"text": "...", "label": "..."}}'
            )
        yield item_location, item if isinstance(item, dict) else {"text": item}


def _read_file_table(
    path: Path, file: IO[bytes], encoding: str | None, known_names: frozenset[str], sheet: str | None
) -> Table:
    source, suffix = str(path), get_format_suffix(path)
    if suffix in (*WORKBOOK_SUFFIXES, *ARROW_SUFFIXES) and path.suffix.lower() in DECOMPRESSORS:
        file = io.BytesIO(DECOMPRESSORS[path.suffix.lower()](file).read())  # These formats require a seekable file.
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook_table(source, file, known_names, sheet)
    if suffix in ARROW_SUFFIXES:
        return _read_arrow_table(source, file, suffix)
    lines = DecodingLineReader(file, path, encoding)
    if is_json(lines, suffix):
        table = Table(
            source,
            (entry for location, value in read_json_values(lines) for entry in iterate_json_records(location, value)),
        )
    else:
        table = read_delimited_table(source, lines, suffix, known_names)
    table.classes = _read_sibling_class_names(path)
    return table


def _read_arrow_table(source: str, file: IO[bytes], suffix: str) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if suffix == ".arrow":
        batches = pa.ipc.open_stream(file)
        schema = batches.schema
    else:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        schema, batches = parquet.schema_arrow, parquet.iter_batches(batch_size=256, use_threads=False)
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    rows = (row for batch in batches for row in batch.to_pylist())
    return Table(source, enumerate_records(rows), schema.names, _parse_class_names(info))


def _read_dataframe(frame: Any) -> Table:
    require(hasattr(frame, "itertuples"), f"The data is a {type(frame).__name__}. Give a path or a pandas DataFrame.")
    names = make_unique_names(frame.columns)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return Table(
        "The DataFrame", enumerate_records(dict(zip(names, to_builtin_types(row), strict=True)) for row in rows), names
    )


def enumerate_records(records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _parse_class_names(info: Mapping[str, Any]) -> dict[str, list[str]]:
    """Extract the names of `ClassLabel` columns, or lists of them, from Hugging Face's dataset info."""
    class_names = {}
    for name, feature in info["features"].items() if isinstance(info.get("features"), dict) else ():
        feature = feature[0] if feature and isinstance(feature, list) else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            class_names[name] = feature["names"]
    return class_names


def _read_sibling_class_names(path: Path) -> dict[str, list[str]]:
    info = path.with_name("dataset_info.json")
    return _parse_class_names(read_json(info)) if info.exists() else {}
