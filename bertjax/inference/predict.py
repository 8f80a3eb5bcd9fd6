"""Labels, tags, answers or embeddings for a table of any size, processed in chunks."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.files import open_atomically
from bertjax.core.log import create_progress_bar
from bertjax.data.labeled.cells import Record, Table, make_unused_name
from bertjax.data.labeled.model_columns import ColumnSelector
from bertjax.data.labeled.tables import open_table_writer
from bertjax.data.readers.lines import get_format_suffix
from bertjax.inference.engine import make_progress_callback
from bertjax.inference.predictor import Predictor
from bertjax.inference.table_examples import ExampleRows, read_input_rows
from bertjax.models.config import HeadConfig

MAX_CHUNK_ROWS, MAX_CHUNK_CHARACTERS = 8192, 4_000_000  # Limits on the chunk in memory.
RowWriter = Callable[[Record, Any], object]  # Takes a row and its result.


def predict_table(
    predictor: Predictor,
    table: Table,
    output_path: Path,
    *,
    embed: bool,
    text_column: str | None,
    pair_column: str | None,
) -> dict[str, Any]:
    start_time, row_count, head = time.perf_counter(), 0, None if embed else predictor.head
    if embed and (task_head := predictor.loaded_model.head) and not task_head.pairs:
        text_column = ColumnSelector(text_column=text_column, head=task_head).resolve_arguments(table)["text_column"]
    names, rows = read_input_rows(head, table, text_column, pair_column)
    writer = (
        _open_array_writer(output_path)
        if output_path.suffix.lower() == ".npy"
        else _open_row_writer(output_path, names, head)
    )
    with writer as write, create_progress_bar(unit=" rows", unit_scale=True, desc="Predicting") as bar:
        for records, examples in _iterate_chunks(rows):
            on_progress = make_progress_callback(bar, len(records))
            if head:
                results: Any = predictor.predict_examples(examples, on_progress)
            else:
                results = predictor.embed_texts([example.text for example in examples], on_progress)
            for record, result in zip(records, results, strict=True):
                write(record, result)
            row_count += len(records)
        if not row_count:
            raise DataError(f"{table.source} has no rows. Check that it is the right file.")
    seconds = time.perf_counter() - start_time
    return {"out": str(output_path), "examples": row_count, "seconds": seconds, "examples_per_s": row_count / seconds}


def _iterate_chunks(rows: ExampleRows) -> Iterator[tuple[list[Record], list[Any]]]:
    records, examples, character_count = [], [], 0
    for record, example in rows:
        records.append(record)
        examples.append(example)
        character_count += sum(len(value) for value in (*record.values(), *example) if isinstance(value, str))
        if len(records) == MAX_CHUNK_ROWS or character_count > MAX_CHUNK_CHARACTERS:
            yield records, examples
            records, examples, character_count = [], [], 0
    if records:
        yield records, examples


def _get_output_columns(head: HeadConfig | None, flat: bool) -> dict[str, Callable[[Any], Any]]:
    """The output columns, each with a getter on a result. With `flat`, each label has a probability column."""

    def make_getters(**names: str) -> dict[str, Callable[[Any], Any]]:
        return {name: lambda result, key=key: result[key] for name, key in names.items()}  # type: ignore[misc]

    if head is None:
        return {"embedding": lambda vector: [float(number) for number in vector.astype(str)]}  # Shortest float32 repr.
    if head.form == "tagging":
        return make_getters(entities="entities")
    if head.form == "spans":
        return make_getters(prediction="answer", start="start", end="end", score="score")
    if head.form == "choice":
        return make_getters(prediction="label", ending="text", score="score", probabilities="probabilities")
    fields = make_getters(prediction="label", **({"score": "score"} if head.problem == "single" else {}))
    if head.problem == "regression":
        return fields
    probability_getters = {
        f"probability_{name}": lambda result, name=name: result["probabilities"][name] for name in head.labels
    }
    return fields | (probability_getters if flat else make_getters(probabilities="probabilities"))  # type: ignore[operator]


@contextlib.contextmanager
def _open_row_writer(output_path: Path, names: Sequence[str], head: HeadConfig | None) -> Iterator[RowWriter]:
    """Writes each input row followed by the output columns, renamed if they collide with an input column."""
    is_flat = get_format_suffix(output_path) in (".csv", ".tsv")
    fields = {make_unused_name(name, names): getter for name, getter in _get_output_columns(head, is_flat).items()}
    with open_table_writer(output_path, [*names, *fields]) as write:
        yield lambda record, result: write({**record, **{name: getter(result) for name, getter in fields.items()}})


@contextlib.contextmanager
def _open_array_writer(output_path: Path) -> Iterator[RowWriter]:
    shape = [0, 0]

    def write_header() -> None:
        # NumPy pads the header so that the first axis can grow.
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)})

    def write_vector(_: Record, vector: np.ndarray) -> None:
        shape[:] = shape[0] + 1, len(vector)
        if shape[0] == 1:
            write_header()
        file.write(vector.astype("<f4").tobytes())

    output_path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(output_path) as file:
        yield write_vector
        file.seek(0)
        write_header()
