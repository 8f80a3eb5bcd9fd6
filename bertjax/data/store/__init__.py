"""A corpus as token ids on disk, read through memory maps.

store.json                 version, fingerprint, counts, file sizes and checksums; written last, to mark completion
vocab/                     the tokenizer
token_counts.bin           how often each id occurs in the training split
train.tokens.00000.bin ... the concatenated ids, in shards of equal size
train.sentences.bin        the token offset of each sentence, then the total; train.documents.bin likewise
train.entities.starts.bin  with .ends.bin, the annotated or listed spans, if any; likewise phrases
held_out.*                 the same for the validation split
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.data.store import store_files
from bertjax.data.store.checksums import CorruptStoreError, verify_contents
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.data.store.store_files import ANNOTATION_TYPES
from bertjax.data.store.writer import SHARD_TOKENS, assemble_store
from bertjax.text.ragged import concatenate_ranges, lengths_to_offsets
from bertjax.text.tokenizer import Tokenizer, load_tokenizer


@dataclasses.dataclass(frozen=True)
class AnnotatedSpans:
    """Annotated token ranges, as offsets into a split. They are sorted, disjoint, and within one document."""

    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def find_span_index(self, offsets: np.ndarray) -> np.ndarray:
        """The index of the span that contains each token, or -1."""
        if not len(self):
            return np.full(np.shape(offsets), -1)
        indices = _find_interval_index(self.starts, offsets)
        return np.where(offsets < self.ends[indices], indices, -1)

    def is_continuation(self, offsets: np.ndarray) -> np.ndarray:
        """Whether each token lies in the same span as the token before it."""
        indices = self.find_span_index(offsets)
        return (indices >= 0) & (self.starts[indices] < offsets) if len(self) else indices >= 0


class StoreSplit:
    """Documents concatenated into one token stream, without [CLS], [SEP], empty sentences or empty documents.

    Methods accept arrays of any shape. Offsets must be in [0, token_count).
    """

    def __init__(
        self, directory: Path, name: str, manifest: Mapping[str, Any], selected: np.ndarray | None = None
    ) -> None:
        self._arguments = directory, name, manifest, selected
        self._shard_tokens = manifest["shard_tokens"]
        shards = sorted(file for file in manifest["files"] if file.startswith(f"{name}.tokens."))
        self._shards = [_memory_map(directory / file, manifest["dtype"]) for file in shards]
        self._sentence_offsets = _memory_map(directory / f"{name}.sentences.bin")
        self._document_offsets = _memory_map(directory / f"{name}.documents.bin")
        self._spans = {
            annotation_type: AnnotatedSpans(
                *(_memory_map(directory / f"{name}.{annotation_type}.{edge}.bin") for edge in ("starts", "ends"))
            )
            for annotation_type in ANNOTATION_TYPES
            if f"{name}.{annotation_type}.starts.bin" in manifest["files"]
        }
        if selected is not None:
            self._load_selected(selected)
        self.token_count = int(self._document_offsets[-1])
        self.sentence_count = len(self._sentence_offsets) - 1
        self.document_count = len(self._document_offsets) - 1

    def read_tokens(self, offsets: np.ndarray) -> np.ndarray:
        """The ids at `offsets`, as int32."""
        if len(self._shards) == 1:
            return self._shards[0].take(offsets).astype(np.int32)
        flat = np.ravel(offsets)
        shards = (flat // self._shard_tokens).astype(np.int16)  # NumPy radix-sorts 16-bit keys in linear time.
        order = np.argsort(shards, kind="stable")
        counts = np.bincount(shards)
        ends = np.cumsum(counts)
        ids = np.empty(len(flat), np.int32)
        for shard in np.flatnonzero(counts).tolist():
            indices = order[ends[shard] - counts[shard] : ends[shard]]
            ids[indices] = self._shards[shard].take(flat[indices] - shard * self._shard_tokens)
        return ids.reshape(np.shape(offsets))

    def read_ranges(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The concatenated ids of the ranges given by `starts` and `lengths`."""
        return self.read_tokens(concatenate_ranges(np.ravel(starts), np.ravel(lengths)))

    def iterate_batches(self, batch_tokens: int = 2**20) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The concatenated ids and the lengths of consecutive documents, about `batch_tokens` tokens at a time."""
        first_documents = np.unique(self.find_document_index(np.arange(0, self.token_count, batch_tokens))).tolist()
        for first, last in itertools.pairwise([*first_documents, self.document_count]):
            edges = self._document_offsets[first : last + 1]
            origins = itertools.count(0, self._shard_tokens)
            slices = [
                shard[max(edges[0] - origin, 0) : edges[-1] - origin]
                for shard, origin in zip(self._shards, origins, strict=False)
                if edges[0] - self._shard_tokens < origin < edges[-1]
            ]
            yield np.concatenate(slices), np.diff(edges)

    def select_documents(self, selected: np.ndarray) -> "StoreSplit":
        """An in-memory split of the documents where the boolean array `selected`, over all stored ones, is true."""
        return StoreSplit(*self._arguments[:3], selected)

    def find_document_index(self, offsets: np.ndarray) -> np.ndarray:
        return _find_interval_index(self._document_offsets, offsets)

    def get_document_bounds(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The half-open (start, end) token offsets of each document."""
        return self._document_offsets[:-1][indices], self._document_offsets[1:][indices]

    def find_sentence_index(self, offsets: np.ndarray) -> np.ndarray:
        return _find_interval_index(self._sentence_offsets, offsets)

    def get_sentence_bounds(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._sentence_offsets[:-1][indices], self._sentence_offsets[1:][indices]

    def get_spans(self, annotation_type: str) -> AnnotatedSpans:
        """The "entities" or "phrases" spans, which may be empty."""
        if annotation_type not in ANNOTATION_TYPES:
            raise KeyError(annotation_type)
        return self._spans.get(annotation_type, AnnotatedSpans(np.zeros(0, np.int64), np.zeros(0, np.int64)))

    def _load_selected(self, selected: np.ndarray) -> None:
        spans = {
            annotation_type: np.stack([annotated.starts, annotated.ends], axis=1)
            for annotation_type, annotated in self._spans.items()
        }
        lengths = np.diff(self._sentence_offsets), np.diff(self._document_offsets)
        chunk = TokenizedChunk(
            np.concatenate(self._shards), *lengths, np.zeros(len(selected)), spans, {}
        ).select_documents(selected)
        self._shards, self._shard_tokens = [chunk.ids], max(len(chunk.ids), 1)
        self._sentence_offsets, self._document_offsets = (
            lengths_to_offsets(chunk.sentences),
            lengths_to_offsets(chunk.documents),
        )
        self._spans = {annotation_type: AnnotatedSpans(*rows.T) for annotation_type, rows in chunk.spans.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreSplit, self._arguments  # Pickle the paths, not the arrays: the receiver maps the files again.


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """A tokenized corpus.

    Attributes:
        path: The directory on local disk.
        fingerprint: A hash of the content and the vocabulary, independent of paths and times.
        counts: Over both splits: `documents`, `sentences`, `tokens`, `words` (word-initial tokens), `unknown_rate`,
            `duplicates` (later copies of a document, stored or not), `dropped_duplicates`, `empty` documents and
            `skipped` invalid records (both omitted), `cut` (splits of over-long documents), `entities` and
            `phrases`; also `held_out_documents` and `held_out_tokens`.
        token_counts: How often each id occurs in the training split.
        separates_near_duplicates: Whether `held_out` is known to have no near duplicate in `train`.
    """

    path: Path
    tokenizer: Tokenizer
    fingerprint: str
    counts: dict[str, Any]
    token_counts: np.ndarray
    train: StoreSplit
    held_out: StoreSplit
    separates_near_duplicates: bool = False

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Verify and memory-map the store at `path`. A gs:// store is first downloaded to the local cache."""
        directory, manifest = store_files.fetch_store(path)
        try:
            verify_contents(directory, manifest)
        except CorruptStoreError:
            if not is_remote(path):
                raise
            for file in directory.glob("*.bin"):  # Only the cached copy may be corrupt.
                file.unlink(missing_ok=True)
            verify_contents(*store_files.fetch_store(path), name=path)
        tokenizer = load_tokenizer(directory / store_files.VOCAB_DIRECTORY_NAME)
        if tokenizer.fingerprint != manifest["vocabulary"]:
            raise DataError(f"The vocabulary in the store {path} was changed. Restore it, or prepare a new store.")
        train, held_out = (StoreSplit(directory, name, manifest) for name in store_files.SPLIT_NAMES)
        token_counts = np.fromfile(directory / "token_counts.bin", "<i8")
        fingerprint, counts, separates_near_duplicates = (
            manifest["fingerprint"],
            manifest["counts"],
            manifest["separates_near_duplicates"],
        )
        return cls(
            directory, tokenizer, fingerprint, counts, token_counts, train, held_out, bool(separates_near_duplicates)
        )


def write_store(
    path: PathLike,
    documents: Iterable[Sequence[Sequence[int]]],
    tokenizer: Tokenizer,
    *,
    spans: Mapping[str, Sequence[Sequence[tuple[int, int]]]] | None = None,
    held_out: float = 0.01,
    shard_tokens: int = SHARD_TOKENS,
) -> Store:
    """Write tokenized documents that fit in memory as a store. For larger inputs, use `assemble_store`.

    Args:
        path: A new or empty directory.
        documents: Each is a list of sentences, and each sentence a list of ids.
        tokenizer: The vocabulary of those ids.
        spans: By annotation type, for each document, its spans as (start, end) in tokens from the document's start.
        held_out: The fraction of tokens for the validation split.
        shard_tokens: Tokens per file.
    """
    store_files.create_staging_directory(path)
    chunk = TokenizedChunk.from_lists(list(documents), spans or {})
    assemble_store(path, lambda: [chunk], tokenizer, held_out=held_out, shard_tokens=shard_tokens)
    return Store.open(path)


def _find_interval_index(starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.searchsorted(starts, np.asarray(offsets, np.int64), side="right") - 1


def _memory_map(path: Path, dtype: str = "<i8") -> np.ndarray:
    # An ndarray view, because indexing the memmap subclass runs Python code. An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)
