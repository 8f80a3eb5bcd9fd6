"""Reads tagged sentences from CoNLL files, or from tables with one row per sentence or per word."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.data.labeled.cells import Table, format_cell, normalize_name, parse_nested
from bertjax.data.labeled.columns import find_column_by_name, format_columns, resolve_column
from bertjax.data.labeled.conll import DOCUMENT_START, TaggedWords
from bertjax.data.labeled.examples import TaggingExample
from bertjax.data.labeled.labels import parse_label_cell
from bertjax.data.labeled.tables import ARROW_SUFFIXES
from bertjax.data.labeled.tags import OUTSIDE_TAG, is_unprefixed_tag, to_iob2
from bertjax.data.labeled.text_classification import wrap_record_errors
from bertjax.data.labeled.text_files import JSON_SUFFIXES, DecodingLineReader, is_json
from bertjax.data.labeled.workbooks import WORKBOOK_SUFFIXES
from bertjax.data.readers.lines import get_format_suffix, wrap_read_errors
from bertjax.data.readers.options import InvalidRecordError
from bertjax.text.base import replace_lone_surrogates

_WORD_COLUMNS = ("tokens", "words", "token word", "text", "sentence")
_TAG_COLUMNS = ("nertags", "ner", "tags", "labels", "nertag tag label", "upos", "postags pos")
_SENTENCE_ID_COLUMNS = ("sentenceid sentid", "sentence")
_CONLL_2003_TAGS = (OUTSIDE_TAG, "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC")


def is_table(path: Path, encoding: str | None) -> bool:
    """Whether the suffix or header shows that the file is a table and not in CoNLL format."""
    if get_format_suffix(path) in (".csv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *ARROW_SUFFIXES):
        return True
    with wrap_read_errors(path), path.open("rb") as file:
        lines = DecodingLineReader(file, path, encoding)
    column_names = {normalize_name(cell) for line in lines.head[:1] for cell in line.split("\t")}
    has_header = bool(column_names & {*" ".join(_TAG_COLUMNS).split()}) and bool(
        column_names & {*" ".join(_WORD_COLUMNS).split()}
    )
    return has_header or {"index", "prediction"} <= column_names or is_json(lines, "")


def read_tagged_table(table: Table, text_column: str | None, label_column: str | None) -> list[TaggedWords]:
    word_column = (
        resolve_column(table, text_column, "--text_column")
        if text_column
        else find_column_by_name(table, _WORD_COLUMNS, "--text_column")
    )
    tag_column = (
        resolve_column(table, label_column, "--label_column")
        if label_column
        else find_column_by_name(table, _TAG_COLUMNS, "--label_column")
    )
    if not word_column:
        raise DataError(f"{table.source} has the columns {format_columns(table)}. Tagging needs `tokens` and `tags`.")
    cells = [parse_nested(record.get(word_column)) for record in table.sample]
    if (
        not any(isinstance(cell, list) for cell in cells)
        and sum(" " in str(cell).strip() for cell in cells) < len(cells) / 2
    ):
        return _resolve_numeric_tags(list(_read_word_rows(table, word_column, tag_column)), table.source, False)
    sentences: list[TaggedWords] = []
    for location, record in table.records:
        with wrap_record_errors(table, location):
            sentence_words = [
                replace_lone_surrogates(format_cell(word)) for word in _parse_items(record.get(word_column))
            ]
            tag_names = [
                str(parse_label_cell(tag, table.classes.get(tag_column or "", ())))
                for tag in _parse_items(record.get(tag_column or ""))
            ]
            if tag_column and tag_names and len(tag_names) != len(sentence_words):
                raise InvalidRecordError(
                    f"there are {len(sentence_words)} words and {len(tag_names)} tags. Give each word one tag"
                )
            if "" in tag_names and any(tag_names):
                raise InvalidRecordError(f"a word has no tag. Write {OUTSIDE_TAG} for a word outside any entity")
            sentences.append((sentence_words, None if set(tag_names) <= {"", "-1"} else tag_names))
    return _resolve_numeric_tags(sentences, table.source, normalize_name(tag_column or "") == "nertags")


def _read_word_rows(table: Table, word_column: str, tag_column: str | None) -> Iterator[TaggedWords]:
    """A sentence ends where the sentence id changes or, without an id column, at an empty row."""
    column = find_column_by_name(
        table,
        _SENTENCE_ID_COLUMNS,
        "one column of sentence numbers",
        [name for name in table.names if name != word_column],
    )
    rows, current_id, sentence_index, previous_number = [], "", 0, 0
    for location, record in table.records:
        number, sentence_id = int(location.split()[-1]), format_cell(record.get(column or "")).strip()
        word = replace_lone_surrogates(format_cell(record.get(word_column))).strip()
        sentence_index += (
            (sentence_id not in ("", current_id)) if column else (number > previous_number + 1 or not word)
        )
        current_id, previous_number = sentence_id or current_id, number
        with wrap_record_errors(table, location):
            tag = str(parse_label_cell(record.get(tag_column or ""), table.classes.get(tag_column or "", ())))
            if word and tag_column and not tag:
                raise InvalidRecordError(f"{word!r} has no tag. Write {OUTSIDE_TAG} for a word outside any entity")
        rows += [(sentence_index, word, tag)] if word else []
    for _, group in itertools.groupby(rows, lambda row: row[0]):
        _, sentence_words, tag_names = zip(*group, strict=True)
        yield sentence_words, tag_names if tag_column else None


def _parse_items(value: Any) -> list[Any]:
    value = parse_nested(value)
    return value if isinstance(value, list) else format_cell(value).split()


def _resolve_numeric_tags(sentences: list[TaggedWords], source: str, is_hf_export: bool) -> list[TaggedWords]:
    """Hugging Face's JSON Lines export stores tags as class indices, which carry no entity prefixes."""
    used_tags = {tag for _, tags in sentences for tag in tags or ()}
    if 2 * sum(map(str.isdecimal, used_tags)) <= len(used_tags):
        return sentences
    tag_names = {str(number): name for number, name in enumerate(_CONLL_2003_TAGS)}
    if is_hf_export and used_tags <= tag_names.keys():
        renamed = [(words, tags and tuple(tag_names[tag] for tag in tags)) for words, tags in sentences]
        if sum(tags != to_iob2(tags) for _, tags in renamed if tags) <= len(renamed) / 100:
            log_info(f"{source} gives tags as numbers, read in CoNLL-2003's order: {', '.join(_CONLL_2003_TAGS)}.")
            return list(renamed)
    raise DataError(
        f"{source} gives tags as numbers and does not name them. Write names such as B-PER, "
        "use the data set's Parquet files, or put its dataset_info.json in the same directory."
    )


def make_tagging_examples(tagged: Sequence[TaggedWords]) -> list[TaggingExample]:
    """Without -DOCSTART- lines, each sentence is a separate document, since its neighbors may be unrelated."""
    counts = collections.Counter(tag for _, tags in tagged for tag in tags or ())
    canonical_tags = _find_canonical_tags(counts)
    # In a part-of-speech tag set, "I" is not an entity prefix.
    are_unprefixed = any(map(is_unprefixed_tag, counts)) and all(
        len(tag) == 1 or is_unprefixed_tag(tag) for tag in canonical_tags.values()
    )
    convert: Any = tuple if are_unprefixed else to_iob2
    has_documents = any(list(words) == [DOCUMENT_START] for words, _ in tagged)
    sentences: list[TaggingExample] = []
    document, starts_document = -1, True
    for words, tags in tagged:
        if list(words) == [DOCUMENT_START]:
            starts_document = True
        elif words:
            document, starts_document = document + starts_document, not has_documents
            label = convert([canonical_tags[tag] for tag in tags]) if tags else None
            sentences.append(TaggingExample(str(len(sentences)), tuple(words), document, label))
    return sentences


def _find_canonical_tags(counts: collections.Counter[str]) -> dict[str, str]:
    """Among entity tags, correct typos such as `o`, `0`, `b-per` and `B_PER`. Unprefixed tags are unchanged."""
    prefixed = {tag: match for tag in counts if (match := re.fullmatch(r"([BIMESLU])[-_](.+?)\.?", tag, re.I))}
    if not any(not is_unprefixed_tag(tag) or tag[0] in "Bb" for tag in prefixed):
        return {tag: tag for tag in counts}
    entity_types = {
        normalize_name(prefixed[tag][2]): prefixed[tag][2]
        for tag, _ in reversed(counts.most_common())
        if tag in prefixed
    }
    tag_names = {tag: f"{match[1].upper()}-{entity_types[normalize_name(match[2])]}" for tag, match in prefixed.items()}
    return {tag: tag_names.get(tag, OUTSIDE_TAG if normalize_name(tag) in ("o", "0") else tag) for tag in counts}
