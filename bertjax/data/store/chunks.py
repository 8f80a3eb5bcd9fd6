"""A few megabytes of tokenized documents: the unit that workers return, that is saved, and that a store merges."""

import dataclasses
import hashlib
import io
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from bertjax.data.store.store_files import ANNOTATION_TYPES
from bertjax.text.base import concatenate_ids
from bertjax.text.ragged import lengths_to_offsets


@dataclasses.dataclass(frozen=True)
class TokenizedChunk:
    ids: np.ndarray
    sentences: np.ndarray  # The length of each, in tokens; never 0.
    documents: np.ndarray  # The length of each, in tokens; never 0.
    hashes: np.ndarray  # A 64-bit hash of each document's ids, so copies that differ in whitespace are equal.
    spans: Mapping[str, np.ndarray]  # By annotation type, sorted (start, end) offsets into `ids`.
    notes: Mapping[str, int]  # The counts of `DocumentReader`.

    @classmethod
    def from_arrays(
        cls,
        ids: np.ndarray,
        sentence_lengths: np.ndarray,
        sentences_per_document: Sequence[int] | np.ndarray,
        spans: Mapping[str, Sequence[Sequence[tuple[int, int]]]] | None = None,
        notes: Mapping[str, int] | None = None,
    ) -> Self:
        """Drop empty sentences and documents. `spans` has token offsets relative to each document."""
        ids = np.ascontiguousarray(ids, "<i4")
        edges = lengths_to_offsets(sentence_lengths)[lengths_to_offsets(np.asarray(sentences_per_document, np.int64))]
        documents = [(start, end) for start, end in itertools.pairwise(edges.tolist()) if start < end]
        digests = b"".join(hashlib.sha256(ids[start:end].data).digest()[:8] for start, end in documents)
        lengths = np.diff(edges)
        return cls(
            ids.astype(np.uint16) if len(ids) and ids.min() >= 0 and ids.max() < 2**16 else ids,
            sentence_lengths[sentence_lengths > 0].astype(np.int32),
            lengths[lengths > 0].astype(np.int32),
            np.frombuffer(digests, "<u8"),
            {annotation_type: _to_chunk_offsets(rows, edges) for annotation_type, rows in (spans or {}).items()},
            {**(notes or {}), "empty": len(lengths) - len(documents)},
        )

    @classmethod
    def from_lists(
        cls, documents: Sequence[Sequence[Sequence[int]]], spans: Mapping[str, Sequence[Sequence[tuple[int, int]]]]
    ) -> Self:
        ids, lengths = concatenate_ids([sentence for document in documents for sentence in document])
        return cls.from_arrays(ids, lengths, [len(document) for document in documents], spans)

    def select_documents(self, is_selected: np.ndarray) -> Self:
        """The documents where the boolean array `is_selected` is true."""
        if is_selected.all():
            return self
        token_mask = np.repeat(is_selected, self.documents)
        dropped_before, edges = lengths_to_offsets(self.documents * ~is_selected), lengths_to_offsets(self.documents)
        spans = {annotation_type: rows[token_mask[rows[:, 0]]] for annotation_type, rows in self.spans.items()}
        return dataclasses.replace(
            self,
            ids=self.ids[token_mask],
            sentences=self.sentences[token_mask[lengths_to_offsets(self.sentences)[:-1]]],
            documents=self.documents[is_selected],
            hashes=self.hashes[is_selected],
            spans={
                annotation_type: rows - dropped_before[np.searchsorted(edges, rows[:, :1], side="right") - 1]
                for annotation_type, rows in spans.items()
            },
        )

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {name: getattr(self, name) for name in ("ids", "sentences", "documents", "hashes")}
        arrays |= {"notes": json.dumps(self.notes), **self.spans}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        spans = {
            annotation_type: arrays.pop(annotation_type)
            for annotation_type in ANNOTATION_TYPES
            if annotation_type in arrays
        }
        return cls(spans=spans, notes=json.loads(str(arrays.pop("notes"))), **arrays)


def _to_chunk_offsets(spans_by_document: Sequence[Sequence[tuple[int, int]]], edges: np.ndarray) -> np.ndarray:
    """Convert spans to chunk offsets. Of two overlapping spans the earlier wins, then the longer."""
    chunk_spans: list[tuple[int, int]] = []
    for spans, (first, last) in zip(spans_by_document, itertools.pairwise(edges.tolist()), strict=True):
        previous_end = 0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if previous_end <= start < end <= last - first:
                chunk_spans.append((first + start, first + end))
                previous_end = end
    return np.array(chunk_spans, np.int64).reshape(-1, 2)
