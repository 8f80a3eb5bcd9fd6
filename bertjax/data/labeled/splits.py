"""Loads a task's data from any supported source as named splits of examples."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike
from bertjax.core.log import log_info
from bertjax.data.labeled import token_classification
from bertjax.data.labeled.cells import Table
from bertjax.data.labeled.conll import TaggedWords, read_conll
from bertjax.data.labeled.custom_tables import CustomTableReader
from bertjax.data.labeled.examples import Example, TextExample
from bertjax.data.labeled.labels import collect_label_names, sort_labels
from bertjax.data.labeled.model_columns import ColumnSelector, record_columns
from bertjax.data.labeled.multiple_choice import read_choices
from bertjax.data.labeled.question_answering import read_questions
from bertjax.data.labeled.split_discovery import infer_split_name
from bertjax.data.labeled.split_sources import TableSource, find_split_sources
from bertjax.data.labeled.tables import read_table
from bertjax.data.labeled.tags import OUTSIDE_TAG
from bertjax.data.labeled.task_registry import ProblemType, find_task, parse_problem_type
from bertjax.data.labeled.text_classification import read_text_examples
from bertjax.data.labeled.validation_split import split_stratified
from bertjax.data.readers.lines import wrap_read_errors
from bertjax.models.config import ColumnsConfig, HeadConfig

__all__ = ["DatasetSplits", "read_splits", "split_stratified"]

_SPLIT_ORDER = ("train", "dev", "dev_mismatched", "test", "test_mismatched")


class DatasetSplits:
    """`splits[name]` is a lazily read list of examples, either all labeled or all unlabeled.

    Attributes:
        names: The available splits, in the order train, dev, dev_mismatched, test, test_mismatched.
            A single file's split is inferred from its name, and defaults to train.
    """

    def __init__(
        self,
        task: str,
        source: str,
        sources: Mapping[str, Sequence[TableSource]],
        selector: ColumnSelector,
        problem: ProblemType | None,
        encoding: str | None,
    ) -> None:
        self.task, self.source, self.spec = task, source, find_task(task)
        self.names = tuple(sorted(sources, key=lambda name: (*_SPLIT_ORDER, name).index(name)))
        self._sources, self.selector, self.encoding = sources, selector, encoding
        self._custom_reader = CustomTableReader(problem, selector)
        self._columns: ColumnsConfig | None = None
        self._cached_examples: dict[str, list[Any]] = {}

    def __contains__(self, name: str) -> bool:
        return self._resolve_split_name(name) in self.names

    def __getitem__(self, name: str) -> list[Example]:
        name = self._resolve_split_name(name)
        if name not in self.names:
            raise DataError(f"{self.source} has no {name} split, only {', '.join(self.names)}. Check --data.")
        if name not in self._cached_examples:
            if self.task == "classify" and name != self.names[0]:
                self[self.names[0]]
            self._cached_examples[name] = self._filter_examples(name, self._read_examples(self._sources[name]))
        return self._cached_examples[name]

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The task's fixed labels, or else the first split's. Regression, spans and choices have none."""
        if self.spec.labels or self.spec.task_type in ("spans", "choice") or self.problem == "regression":
            return self.spec.labels
        names = collect_label_names(self[self.names[0]])
        if self.spec.task_type != "tagging":
            return sort_labels(names)
        names |= {f"I{name[1:]}" for name in names if name.startswith("B-")}
        return tuple(sorted(names, key=lambda tag: (tag != OUTSIDE_TAG, tag.partition("-")[2], tag)))

    @property
    def problem(self) -> ProblemType | None:
        """The classification problem type. None for other task types."""
        if self.task != "classify":
            return self.spec.problem
        if self._custom_reader.problem is None:
            self[self.names[0]]
        return self._custom_reader.problem or "single_label"

    @property
    def columns(self) -> ColumnsConfig:
        """The columns of the first split. For a published task, only user-specified columns are recorded."""
        self[self.names[0]]
        return self._columns or self._custom_reader.columns

    @property
    def files(self) -> list[Path]:
        """The paths that the examples are read from."""
        sources = (source for sources in self._sources.values() for source in sources)
        return [Path(self.source).expanduser(), *(source for source in sources if isinstance(source, Path))]

    def compute_fingerprint(self, name: str) -> str:
        """Hash the parsed examples, independently of file names and formats."""
        digest = hashlib.sha256()
        for example in self[name]:
            digest.update(ascii(example[1:]).encode())
        return digest.hexdigest()

    def _resolve_split_name(self, name: str) -> str:
        return name if name in self.names else infer_split_name(name) or name

    def _read_examples(self, sources: Sequence[TableSource]) -> Sequence[Example]:
        if self.spec.task_type == "tagging":
            return token_classification.make_tagging_examples(
                [item for source in sources for item in self._read_tagged(source)]
            )
        tables = (table for table in map(self._open_table, sources) if table.sample)
        if self.task == "classify":
            return self._custom_reader.read_examples(tables)
        if self.spec.task_type == "spans":
            return [item for table in tables for item in read_questions(table, self.task == "squad2")]
        examples: list[Example] = []
        for table in tables:
            text, pair, label = self._resolve_columns(table)
            if self.spec.task_type == "choice":
                examples += read_choices(table, text, label)
            else:
                examples += read_text_examples(self.task, table, text_column=text, pair_column=pair, label_column=label)
        return examples

    def _read_tagged(self, source: TableSource) -> list[TaggedWords]:
        if isinstance(source, Path) and not token_classification.is_table(source, self.encoding):
            label = self.selector.conll_label_column
            self._columns = self._columns or ColumnsConfig(labels=(label,) if label else ())
            return read_conll(source, self.encoding, label)
        text, _, label = self._resolve_columns(table := self._open_table(source))
        return token_classification.read_tagged_table(table, text, label)

    def _resolve_columns(self, table: Table) -> tuple[str | None, str | None, str | None]:
        text, pair, label = self.selector.resolve_arguments(table).values()
        self._columns = self._columns or record_columns(table, text, pair, (label,) if label else ())
        return text, pair, label

    def _open_table(self, source: TableSource) -> Table:
        return (
            source()
            if callable(source)
            else read_table(source, encoding=self.encoding, names=self.selector.header_hints)
        )

    def _filter_examples(self, name: str, examples: Sequence[Example]) -> list[Example]:
        """Make ids unique, and drop rows that have no label or no text."""
        if len({example.id for example in examples} - {""}) < len(examples):
            examples = [example._replace(id=str(index)) for index, example in enumerate(examples)]
        retained = list(examples)
        if any(example.label is not None for example in retained):
            retained = [example for example in retained if example.label is not None]
        if self.task == "classify":
            retained = [
                example for example in retained if isinstance(example, TextExample) and (example.text or example.pair)
            ]
        if not retained:
            raise DataError(f"{self.source} has no examples in its {name} split. Check --data and its text column.")
        if len(retained) < len(examples):
            log_info(
                f"Skipped {len(examples) - len(retained):,} of {name}'s {len(examples):,} rows, for no label or text."
            )
        return retained


def read_splits(
    task: str,
    data: PathLike | Any,
    *,
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    problem: str | None = None,
    encoding: str | None = None,
    head: HeadConfig | None = None,
    is_ancestor: bool = False,
) -> DatasetSplits:
    """Find the splits in a directory, a file, `tfds:NAME` or a DataFrame.

    Args:
        text_column: A column name or 1-based index, as is `pair_column`. Detected by default.
        label_column: A column name or index, or a comma-separated list of binary indicator columns.
        problem: For `classify`: single_label, multi_label or regression. Inferred from the labels by default.
        encoding: The encoding of text files that are not UTF-8, UTF-16 or Windows-1252.
        head: The head config of a model whose recorded columns are the defaults.
        is_ancestor: Whether that model is the `--init` of a new run.
    """
    spec, problem_type = find_task(task), parse_problem_type(problem) if problem and problem != "auto" else None
    if problem_type and task != "classify" and problem_type != spec.problem:
        raise DataError(f"{task} is not a {problem_type} task. Omit --problem, or use --task classify.")
    text, pair, label = (None if name is None else str(name) for name in (text_column, pair_column, label_column))
    if head and (
        head.form != spec.task_type or (is_ancestor and task != "classify" and head.pairs != spec.is_pair_task)
    ):
        head = None
    selector = ColumnSelector(
        text_column=text, pair_column=pair, label_column=label, head=head, is_ancestor=is_ancestor
    )
    if not isinstance(data, str | os.PathLike):
        return DatasetSplits(
            task, "The DataFrame", {"train": [lambda: read_table(data)]}, selector, problem_type, encoding
        )
    with wrap_read_errors(data):
        sources = find_split_sources(task, os.fspath(data), encoding, selector.header_hints)
        return DatasetSplits(task, str(data), sources, selector, problem_type, encoding)
