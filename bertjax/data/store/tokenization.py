"""Splits a corpus into tasks of a few megabytes, and tokenizes each into a `TokenizedChunk`."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.phrase_matcher import PhraseMatcher
from bertjax.data.readers import Document, DocumentReader, ReadOptions, SourceFile
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.data.store.store_files import ANNOTATION_TYPES
from bertjax.text.base import concatenate_ids
from bertjax.text.ragged import lengths_to_offsets
from bertjax.text.sentences import move_whitespace_forward, split_document
from bertjax.text.tokenizer import Tokenizer, WordPiece

TASK_CHARACTERS = 3_000_000
MAX_SMALL_FILE_BYTES = 1_000_000  # Workers read files up to this size themselves, which parallelizes decompression.
_ITEM_OVERHEAD = 50  # In characters, so that a run of tiny documents also ends a task.


class TokenizationTask(NamedTuple):
    """Either small files to read, or documents already read from a large one."""

    name: str  # Sorts in the corpus's order, and is the same on every machine.
    size: int  # The number of source bytes that it covers.
    sources: Sequence[SourceFile] = ()
    documents: Sequence[Document] = ()
    reader_counts: Mapping[str, int] = {}
    first_error: str | None = None


class TokenizationResult(NamedTuple):
    chunk: TokenizedChunk
    first_error: str | None  # The error of the first skipped record.


def plan_tasks(
    sources: Sequence[SourceFile], options: ReadOptions, shard_index: int = 0, shard_count: int = 1
) -> Iterator[TokenizationTask]:
    """Yield this shard's tasks. Another shard's task has an empty name, and only advances the progress bar."""
    groups = list(_group_sources(sources))
    by_file = len(groups) >= 8 * shard_count  # With enough files to balance the load, each shard reads only its own.
    for index, group in enumerate(groups):
        group_task = TokenizationTask(f"{index:07d}", sum(source.size for source in group), group)
        if by_file and index % shard_count != shard_index:
            yield TokenizationTask("", group_task.size)
            continue
        for task_index, task in enumerate(
            _split_large_source(group_task, options) if _is_large(group[0]) else [group_task]
        ):
            yield (
                task
                if by_file or (index + task_index) % shard_count == shard_index
                else TokenizationTask("", task.size)
            )


def tokenize_task(
    task: TokenizationTask, tokenizer: Tokenizer, options: ReadOptions, matchers: Mapping[str, PhraseMatcher]
) -> TokenizationResult:
    readers = [DocumentReader(source, options) for source in task.sources]
    ids, lengths, counts = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)], []
    spans: dict[str, list[list[tuple[int, int]]]] = {annotation_type: [] for annotation_type in ANNOTATION_TYPES}

    def split_documents() -> Iterator[list[str]]:
        for document in itertools.chain(task.documents, *readers):
            sentences = split_document(document.text, document.line_type, options.language)
            if not isinstance(tokenizer, WordPiece):  # Its ids do not depend on whitespace.
                sentences = move_whitespace_forward(document.text, sentences)
            counts.append(len(sentences))
            token_spans = _to_token_spans(document, sentences, tokenizer) if document.spans else {}
            for annotation_type, rows in spans.items():
                rows.append(token_spans.get(annotation_type, []))
            yield sentences

    for batch in _batch_by_size(split_documents(), _measure_document, 2 * TASK_CHARACTERS):
        batch_ids, batch_lengths = _encode_documents(batch, tokenizer)
        ids.append(batch_ids)
        lengths.append(batch_lengths)
    reader_counts = sum((reader.counts for reader in readers), collections.Counter(task.reader_counts))
    annotated = {annotation_type: rows for annotation_type, rows in spans.items() if any(rows)}
    chunk = TokenizedChunk.from_arrays(np.concatenate(ids), np.concatenate(lengths), counts, annotated, reader_counts)
    for annotation_type, matcher in matchers.items():
        chunk = matcher.annotate_chunk(chunk, annotation_type)
    return TokenizationResult(
        chunk, next(filter(None, [task.first_error, *(reader.first_error for reader in readers)]), None)
    )


def _measure_document(sentences: list[str]) -> int:
    return sum(map(len, sentences)) + _ITEM_OVERHEAD * len(sentences)


def _encode_documents(documents: list[list[str]], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The concatenated ids of the documents, and the token count of each sentence."""
    is_separable = [_is_separable(sentences, tokenizer) for sentences in documents]
    separate_sentences = list(itertools.chain.from_iterable(itertools.compress(documents, is_separable)))
    if all(is_separable):
        return tokenizer.encode_flat(separate_sentences)
    separate_rows = iter(tokenizer.encode(separate_sentences))
    rows: list[list[int]] = []
    for sentences, is_separate in zip(documents, is_separable, strict=True):
        rows += itertools.islice(separate_rows, len(sentences)) if is_separate else _encode_joined(sentences, tokenizer)
    return concatenate_ids(rows)


def _is_separable(sentences: list[str], tokenizer: Tokenizer) -> bool:
    """Whether the sentences, tokenized one by one, give the ids of their document. That needs no offsets."""
    if isinstance(tokenizer, WordPiece):
        return True
    return tokenizer.splits_before_spaces and all(sentence.startswith(" ") for sentence in sentences[1:])


def _encode_joined(sentences: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each token of the document goes to the sentence in which it ends."""
    ((ids, offsets),) = tokenizer.encode_with_offsets(["".join(sentences)])
    token_ends = [end for _, end in offsets]
    boundaries = [bisect.bisect_right(token_ends, end) for end in itertools.accumulate(map(len, sentences))]
    return [ids[start:end] for start, end in itertools.pairwise([0, *boundaries])]


def _to_token_spans(document: Document, sentences: list[str], tokenizer: Tokenizer) -> dict[str, list[tuple[int, int]]]:
    """Convert each character span to the range of tokens that it overlaps."""
    texts = sentences if _is_separable(sentences, tokenizer) else ["".join(sentences)]
    origins = itertools.accumulate(map(len, texts), initial=0)
    offsets = [
        (origin + start, origin + end)
        for origin, encoding in zip(origins, tokenizer.encode_with_offsets(texts), strict=False)
        for start, end in encoding.offsets
    ]
    # The sentences differ from the document in whitespace alone, so both are indexed by their other characters.
    starts, ends = _count_non_whitespace("".join(texts))[np.array(offsets, np.int64).reshape(-1, 2).T].tolist()
    indices = _count_non_whitespace(document.text)
    return {
        annotation_type: [
            (bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
            for start, end in indices.take(np.array(spans, np.int64).reshape(-1, 2), mode="clip").tolist()
        ]
        for annotation_type, spans in document.spans.items()
    }


def _count_non_whitespace(text: str) -> np.ndarray:
    """For each offset into `text`, the characters before it that are not whitespace."""
    return lengths_to_offsets(~np.strings.isspace(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<U1")))


def _is_large(source: SourceFile) -> bool:
    return source.size > MAX_SMALL_FILE_BYTES or source.split is not None


def _group_sources(sources: Sequence[SourceFile]) -> Iterator[list[SourceFile]]:
    for is_large, run in itertools.groupby(sources, _is_large):
        yield from _batch_by_size(run, lambda source: source.size, 0 if is_large else MAX_SMALL_FILE_BYTES)


def _split_large_source(source_task: TokenizationTask, options: ReadOptions) -> Iterator[TokenizationTask]:
    reader, bytes_read = DocumentReader(source_task.sources[0], options), 0
    for task_index, documents in enumerate(
        _batch_by_size(iter(reader), lambda document: len(document.text), TASK_CHARACTERS)
    ):
        size, reader_counts, reader.counts = (
            reader.get_bytes_read() - bytes_read,
            dict(reader.counts),
            collections.Counter(),
        )
        yield TokenizationTask(
            f"{source_task.name}-{task_index:07d}", size, (), documents, reader_counts, reader.first_error
        )
        bytes_read += size
    if +reader.counts:  # Invalid records after the last valid one.
        yield TokenizationTask(
            f"{source_task.name}-end",
            source_task.size - bytes_read,
            reader_counts=dict(reader.counts),
            first_error=reader.first_error,
        )


def _batch_by_size[Item](items: Iterator[Item], get_size: Callable[[Item], int], min_size: int) -> Iterator[list[Item]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += get_size(item) + _ITEM_OVERHEAD
        if total >= min_size:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
