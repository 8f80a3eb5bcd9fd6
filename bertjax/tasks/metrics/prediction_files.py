"""Reads prediction files from any tool, and writes GLUE and SQuAD submissions."""

import bisect
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike
from bertjax.core.log import log_info
from bertjax.data.labeled import labels, token_classification
from bertjax.data.labeled.cells import Table, format_cell, normalize_name, parse_nested, to_builtin_types
from bertjax.data.labeled.columns import find_column_by_name, format_columns
from bertjax.data.labeled.conll import DOCUMENT_START, read_conll
from bertjax.data.labeled.examples import Example, Prediction, TaggingExample
from bertjax.data.labeled.multiple_choice import parse_choice_index
from bertjax.data.labeled.table_writer import open_table_writer, open_text_writer, unescape_formula
from bertjax.data.labeled.tables import enumerate_records, read_table
from bertjax.data.labeled.tags import OUTSIDE_TAG, is_iob1, to_iob2
from bertjax.data.labeled.task_registry import find_task
from bertjax.data.labeled.text_classification import wrap_record_errors
from bertjax.data.labeled.text_files import DecodingLineReader, read_json_values
from bertjax.data.readers.lines import get_format_suffix, wrap_read_errors
from bertjax.data.readers.options import InvalidRecordError
from bertjax.tasks.metrics.matching import match_prediction_rows
from bertjax.tasks.metrics.task_metrics import get_problem_type

# `predict` copies the input columns, including gold labels, and prefixes "new" to a name that collides.
_PREDICTION_COLUMNS = (
    "newprediction newentities",
    "prediction predictions",
    "predicted pred ypred predictedlabel predictedlabels predictedtags predictiontext entities output guess",
)
_FALLBACK_COLUMNS = ("answer choice tags nertags", "label labels", "score")
_KNOWN_COLUMNS = " ".join([*_PREDICTION_COLUMNS, *_FALLBACK_COLUMNS]).split()


def read_predictions(path: PathLike, task: str, examples: Sequence[Example]) -> list[Prediction]:
    """Read one prediction per example, matched by id if the file has the examples' ids, else by text or by order.

    The file is a JSON object from id to prediction, a table with a `prediction` column, a prediction on each line,
    or CoNLL's columns with the predicted tag last.
    """
    table = _read_prediction_table(Path(path).expanduser(), task)
    prediction_like_names = " ".join(normalize_name(name) for name in table.names if "pred" in normalize_name(name))
    column = find_column_by_name(
        table, [*_PREDICTION_COLUMNS, prediction_like_names, *_FALLBACK_COLUMNS], "one column called prediction"
    )
    if not column and (len(table.names) == 1 or (len(table.names) == 2 and not table.has_header)):
        column = table.names[-1]
    if not column:
        detail = f"has the columns {format_columns(table)}" if table.sample else "is empty"
        raise DataError(f"{table.source} {detail}. Put the predictions in a column called prediction.")
    if len(table.names) > 2:
        log_info(f"Reading predictions from the column {column!r} of {table.source}.")
    parser = _PredictionParser(task, examples)
    predictions: list[Any] = []
    for example, (location, record) in zip(examples, match_prediction_rows(table, column, examples), strict=True):
        with wrap_record_errors(table, location):
            if column not in record and not table.separator:
                raise InvalidRecordError(f"{column!r} is missing. Add it")
            value = record.get(column)
            if normalize_name(column).endswith("entities") and isinstance(example, TaggingExample):
                value = _entities_to_tags(example.words, parse_nested(value))
            predictions.append(
                parser(example, unescape_formula(value) if table.separator and isinstance(value, str) else value)
            )
    if parser.problem == "multi_label":
        predictions = [*labels.decode_multi_hot(predictions)]
    if parser.spec.task_type == "tagging" and is_iob1(predictions):
        predictions = [*map(to_iob2, predictions)]
    parser.validate_labels(table.source, predictions)
    return predictions


def resolve_submission_path(path: PathLike, task: str, split: str = "") -> Path:
    """Return `path`, or the official submission file name within it if it is a directory."""
    spec, path = find_task(task), Path(path).expanduser()
    if path.suffix and not path.is_dir():
        return path
    name = "MNLI-m" + "m" * split.endswith("_mismatched") if task == "mnli" else spec.glue_name or "predictions"
    return path / (f"{name}.json" if spec.task_type == "spans" else f"{name}.tsv")


def write_submission(path: PathLike, task: str, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Path:
    """Write SQuAD's JSON object from id to answer or, for other tasks, GLUE's TSV of `index` and `prediction`.

    A suffix of .json, .tsv, .csv or .jsonl chooses the format.
    """
    spec, path = find_task(task), resolve_submission_path(path, task)
    rows: list[tuple[str, Any]] = [(example.id, item) for example, item in zip(examples, predictions, strict=True)]
    if spec.glue_name and all(id.isdecimal() for id, _ in rows):
        rows.sort(key=lambda row: int(row[0]))  # TFDS shuffles them.
    if task == "stsb":
        rows = [(id, round(min(max(float(value), 0.0), 5.0), 3)) for id, value in rows]  # GLUE requires [0, 5].
    if get_format_suffix(path) == ".json":
        with open_text_writer(path) as file:
            json.dump(to_builtin_types(dict(rows)), file, indent=1)
    else:
        with open_table_writer(path, ["index", "prediction"]) as write_row:
            for id, prediction in rows:
                write_row({"index": id, "prediction": prediction})
    return path


def _read_prediction_table(path: Path, task: str) -> Table:
    if not path.is_file():
        raise DataError(f"There is no file {path}. Check --predictions.")
    if find_task(task).task_type == "tagging" and not token_classification.is_table(path, None):
        tagged = read_conll(path, None)
        tags = (list(tags or words) for words, tags in tagged if list(words) != [DOCUMENT_START])
        return Table(str(path), enumerate_records({"prediction": item} for item in tags))
    if get_format_suffix(path) == ".json":
        with wrap_read_errors(path), path.open("rb") as file:
            values = [value for _, value in itertools.islice(read_json_values(DecodingLineReader(file, path, None)), 2)]
        value = values[0] if len(values) == 1 else None
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            return Table(str(path), enumerate_records({"prediction": item} for item in value))
        if isinstance(value, dict) and not {*map(normalize_name, value)} & {"data", *_KNOWN_COLUMNS}:
            rows = ((id, item if isinstance(item, dict) else {"prediction": item}) for id, item in value.items())
            return Table(str(path), ((f"id {id}", {"id": id, **row}) for id, row in rows))
    return read_table(path, names=_KNOWN_COLUMNS)


def _entities_to_tags(words: Sequence[str], entities: Any) -> list[str]:
    """Convert entities, with offsets into the space-joined `words`, to tags on every word that they overlap."""
    text, tags = " ".join(words), [OUTSIDE_TAG] * len(words)
    starts = list(itertools.accumulate((len(word) + 1 for word in words[:-1]), initial=0))
    try:
        for entity in entities:
            start, end, label = entity["start"], entity["end"], entity["label"]
            if not 0 <= start < end <= len(text) or entity.get("text", text[start:end]) != text[start:end]:
                raise InvalidRecordError(
                    f"{entity} is not in this sentence. Count offsets in its words joined by spaces"
                )
            first, stop = bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, end)
            tags[first:stop] = [f"B-{label}"] + [f"I-{label}"] * (stop - first - 1)
    except (KeyError, TypeError):
        raise InvalidRecordError(
            'the entities are not a list of {"label": ..., "start": ..., "end": ...}. Fix them'
        ) from None
    return tags


class _PredictionParser:
    """Parses a cell into the prediction type that the task's metrics require."""

    def __init__(self, task: str, examples: Sequence[Any]) -> None:
        self.task, self.spec, self.problem = task, find_task(task), get_problem_type(task, examples)
        golds = [
            example.label
            for example in examples
            if isinstance(example.label, str | tuple) and self.spec.task_type != "spans"
        ]
        self.canonical_labels = labels.find_canonical_labels(name for gold in golds for name in _to_label_tuple(gold))

    def __call__(self, example: Any, value: Any) -> Prediction:
        if self.spec.task_type == "spans":
            return format_cell(value.get("text") if isinstance(value, dict) else value)
        if self.spec.task_type == "tagging":
            tags = value if isinstance(value := parse_nested(value), list) else format_cell(value).split()
            if len(tags) != len(example.words):
                raise InvalidRecordError(f"there are {len(tags)} tags for {len(example.words)} words. Tag each word")
            return tuple(self._canonicalize_label(format_cell(tag)) for tag in tags)
        cell = labels.parse_label_cell(value)
        if self.problem == "multi_label":
            is_single_label = isinstance(cell, str) and labels.normalize_label(cell) in self.canonical_labels
            return tuple(
                map(
                    self._canonicalize_label,
                    _to_label_tuple(cell)
                    if is_single_label
                    else labels.split_labels([cell], labels.resolve_label_separator([cell]))[0],
                )
            )
        prediction: Prediction | None = None
        if self.problem == "regression":
            prediction = labels.parse_regression_target(cell)
        elif isinstance(cell, str) and self.spec.task_type == "choice":
            endings = example.endings
            prediction = (
                endings.index(cell)
                if cell in endings and not cell.isdecimal()
                else parse_choice_index(cell, len(endings))
            )
        elif isinstance(cell, str) and cell:
            prediction = self.spec.resolve_label(cell) if self.spec.labels else self._canonicalize_label(cell)
        if prediction is None:
            expected = f"one of {', '.join(self.spec.labels)}" if self.spec.labels else "one value"
            raise InvalidRecordError(f"{cell!r:.60} is not a prediction for {self.task}. Give {expected}")
        return prediction

    def validate_labels(self, source: str, predictions: Sequence[Any]) -> None:
        """Reject labels from another naming scheme, such as LABEL_0, which would silently score 0."""
        if self.canonical_labels and not self.spec.labels:
            names = {name for prediction in predictions for name in _to_label_tuple(prediction)}
            if names and names.isdisjoint(self.canonical_labels.values()):
                raise DataError(
                    f"{source} has labels such as {min(names)!r}, and the data's are such as "
                    f"{min(self.canonical_labels.values())!r}. Write the data's own names."
                )

    def _canonicalize_label(self, name: str) -> str:
        return self.canonical_labels.get(labels.normalize_label(name), name)


def _to_label_tuple(label: Any) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (label,)
