"""Selects a table's columns from the user's arguments, then from those that a model recorded, then by detection."""

from dataclasses import dataclass

from bertjax.core.errors import DataError
from bertjax.data.labeled.cells import Table, normalize_name
from bertjax.data.labeled.columns import (
    ColumnMapping,
    find_columns,
    find_longer_text_column,
    find_named_pair,
    find_query_pair,
    format_columns,
    resolve_column,
)
from bertjax.models.config import ColumnsConfig, HeadConfig


@dataclass(frozen=True, kw_only=True)
class ColumnSelector:
    """The column arguments of a command, with the head of the model that it uses.

    Attributes:
        head: The head config of the model being evaluated, applied or resumed, if any.
        is_ancestor: `head` belongs to the `--init` of a new run, whose data may have an unrelated layout.
    """

    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    head: HeadConfig | None = None
    is_ancestor: bool = False

    @property
    def header_hints(self) -> list[str | None]:
        """Column names that help `read_table` to recognize a header."""
        recorded = self.head.columns if self.head else ColumnsConfig()
        return [self.text_column, self.pair_column, self.label_column, recorded.text, recorded.pair, *recorded.labels]

    @property
    def conll_label_column(self) -> str | None:
        """A column number has no meaning in an unrelated file, so an ancestor's is not used."""
        if self.label_column or not self.head or self.is_ancestor or self.head.columns.header:
            return self.label_column
        return next(iter(self.head.columns.labels), None)

    def resolve_arguments(self, table: Table) -> dict[str, str | None]:
        """The arguments for `find_columns`, with each omitted one replaced by a recorded column that `table` has."""
        recorded, available = self._get_recorded_columns(table), {*map(normalize_name, table.names)}
        for name, flag in ((self.text_column, "--text_column"), (self.pair_column, "--pair_column")):
            available -= {normalize_name(resolve_column(table, name, flag))} if name else set()
        text, pair, label = self.text_column, self.pair_column, self.label_column
        recorded_pair = "" if text and self.is_ancestor else recorded.pair
        required_names = [
            name for name, argument in ((recorded.text, text), (recorded_pair, pair)) if name and not argument
        ]
        has_texts = {*map(normalize_name, required_names)} <= available
        if has_texts:
            text, pair = text or recorded.text or None, pair or recorded_pair or None
        if (
            recorded.labels
            and {*map(normalize_name, recorded.labels)} <= available
            and (has_texts or not self.is_ancestor)
        ):
            label = label or ",".join(recorded.labels)
        return {"text_column": text, "pair_column": pair, "label_column": label}

    def select_columns(self, table: Table, *, labelled: bool = False) -> ColumnMapping:
        """Call `find_columns`, rejecting a column that had a different role in the model's training table."""
        arguments = self.resolve_arguments(table)
        is_new_model = self.head is None or self.is_ancestor
        may_read_pairs = is_new_model or (self.head and (self.head.pairs or self.head.problem == "regression"))
        if may_read_pairs and not arguments["text_column"]:
            text, pair = find_query_pair(table, self.pair_column, self.label_column)
            arguments |= {"text_column": text, "pair_column": pair}
        columns = find_columns(table, find_labels=labelled, **arguments)
        if is_new_model:
            if not arguments["text_column"] and (longer := find_longer_text_column(table, columns)):
                raise DataError(
                    f"{table.source} has text in both {columns.text!r} and {longer!r}. Name one with --text_column, "
                    "and for a pair the other with --pair_column."
                )
            return columns

        recorded = self._get_recorded_columns(table)
        other_roles = {*map(normalize_name, recorded.header)} - {
            normalize_name(recorded.text),
            normalize_name(recorded.pair),
        }
        if recorded.text and not arguments["text_column"] and normalize_name(columns.text) in other_roles:
            expected = " and ".join(repr(name) for name in (recorded.text, recorded.pair) if name)
            raise DataError(
                f"The model reads {expected}, and {table.source} has the columns {format_columns(table)}. "
                "Rename the column, or name another with --text_column."
            )
        if recorded.labels and not arguments["label_column"] and {*map(normalize_name, columns.labels)} & other_roles:
            return columns._replace(labels=())
        return columns

    def _get_recorded_columns(self, table: Table) -> ColumnsConfig:
        """Return the model's recorded columns, or an empty config if they do not apply to `table`."""
        recorded = self.head.columns if self.head else ColumnsConfig()
        if not table.has_header:  # Column numbers apply only to the same layout.
            applies = not self.is_ancestor and tuple(table.names) == recorded.header
        elif self.is_ancestor:
            applies = {*map(normalize_name, find_named_pair(table.names))} <= {*map(normalize_name, recorded.header)}
        else:
            applies = True
        return recorded if applies and recorded.header else ColumnsConfig()


def record_columns(table: Table, text: str | None, pair: str | None, labels: tuple[str, ...]) -> ColumnsConfig:
    """`text`, `pair` and `labels` are names or numbers of columns in `table`."""
    text, pair = (
        resolve_column(table, name, flag) if name else ""
        for name, flag in ((text, "--text_column"), (pair, "--pair_column"))
    )
    labels = tuple(resolve_column(table, name, "--label_column") for name in labels)
    return ColumnsConfig(text=text, pair=pair, labels=labels, header=tuple(table.names))
