"""Locates each split: in files, in workbook sheets, in CLINC150's single file, or in TFDS."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bertjax.core.errors import DataError
from bertjax.core.files import is_remote
from bertjax.data.labeled.cells import Record, Table, to_builtin_types
from bertjax.data.labeled.split_discovery import find_split_files, infer_split_name
from bertjax.data.labeled.tables import enumerate_records, read_table
from bertjax.data.labeled.task_registry import OUT_OF_SCOPE_LABEL
from bertjax.data.labeled.text_files import DecodingLineReader, read_json_values
from bertjax.data.labeled.workbooks import WORKBOOK_SUFFIXES, load_visible_sheets
from bertjax.data.readers import tfds
from bertjax.data.readers.lines import get_format_suffix
from bertjax.data.readers.options import InvalidRecordError

TableSource = Path | Callable[[], Table]  # A file of a split, or a factory that returns a table.


def find_split_sources(
    task: str, data: str, encoding: str | None, names: Iterable[str | None]
) -> Mapping[str, Sequence[TableSource]]:
    """`names` are the user-specified column names."""
    path = Path(data).expanduser()
    if data.startswith(tfds.PREFIX) or (path / "features.json").exists():
        directory, splits = tfds.list_splits(data)
        return _group_by_split((name, functools.partial(_read_tfds_table, directory, name)) for name in splits)
    if is_remote(data):
        raise DataError(f"Task files are read from local disk, and {data} is remote. Copy it or mount it first.")
    if not data or not path.exists():
        raise DataError(f"There is no file or folder {data!r}. Check --data.")
    files = find_split_files(task, path) if path.is_dir() else {infer_split_name(path.name) or "train": [path]}
    first_file = next(iter(files.values()))[0]
    if task == "clinc150" and len(files) == 1 and get_format_suffix(first_file) == ".json":
        return _read_clinc_sources(first_file, encoding) or files
    if len(files) == 1 and first_file.suffix.lower() in WORKBOOK_SUFFIXES:
        with first_file.open("rb") as file:
            titles = [sheet.title for sheet in load_visible_sheets(file) if infer_split_name(sheet.title)]
        if len(titles) > 1:
            return _group_by_split(
                (title, functools.partial(read_table, first_file, names=names, sheet=title)) for title in titles
            )
    return files


def _group_by_split(named_sources: Iterable[tuple[str, TableSource]]) -> dict[str, list[TableSource]]:
    """CLINC150 stores out-of-scope queries separately, under names such as oos_val. They are ordered last."""
    sources_by_split: dict[str, list[TableSource]] = {}
    for name, source in sorted(named_sources, key=lambda item: OUT_OF_SCOPE_LABEL in item[0]):
        sources_by_split.setdefault(infer_split_name(name) or name, []).append(source)
    return sources_by_split


def _read_tfds_table(directory: Path, split: str) -> Table:
    records: Iterable[Record] = map(to_builtin_types, tfds.read_examples(directory, split)[1])
    if split.endswith(f"_{OUT_OF_SCOPE_LABEL}"):
        records = ({**record, "intent_name": OUT_OF_SCOPE_LABEL} for record in records)
    return Table(f"{directory}, split {split}", enumerate_records(records), classes=tfds.read_class_names(directory))


def _read_clinc_sources(path: Path, encoding: str | None) -> dict[str, list[TableSource]]:
    """Read the official JSON file, which has a list of [text, intent] pairs per split."""
    with path.open("rb") as file:
        _, value = next(read_json_values(DecodingLineReader(file, path, encoding)), ("", None))
    named_sources = []
    for name, rows in value.items() if isinstance(value, dict) else ():
        if infer_split_name(name):
            if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == 2 for row in rows):
                raise InvalidRecordError(f"{name} should be a list of [text, intent] pairs. Fix it")
            records = list(enumerate_records({"text": text, "label": intent} for text, intent in rows))
            named_sources.append((name, functools.partial(Table, f"{path}, {name}", records)))
    return _group_by_split(named_sources)
