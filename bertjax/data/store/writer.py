"""Merges chunks into a store: finds duplicates, selects the validation split, and writes the files."""

import collections
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.core.temporary import create_temporary_directory
from bertjax.data.store import checksums, store_files
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.data.store.corpus_statistics import CorpusStatistics, find_hashes
from bertjax.data.store.store_files import ANNOTATION_TYPES
from bertjax.data.validation_split import select_validation_documents
from bertjax.text.tokenizer import Tokenizer

SHARD_TOKENS = 2**29  # 1 GiB of 16-bit ids.


def assemble_store(
    path: PathLike,
    iterate_chunks: Callable[[], Iterable[TokenizedChunk]],
    tokenizer: Tokenizer,
    *,
    held_out: float = 0.01,
    drop_duplicates: bool = False,
    shard_tokens: int = SHARD_TOKENS,
    origin: Mapping[str, Any] | None = None,
    source_names: str = "the documents",
) -> None:
    """Write a store from `iterate_chunks`, called once per pass. The result is independent of chunk boundaries."""
    directory = store_files.resolve_path(path)
    statistics = CorpusStatistics(iterate_chunks(), tokenizer.size, drop_duplicates)
    if not statistics.token_count:
        raise DataError(f"There is no text in {source_names}: every document is empty. Check --text.")
    validation_hashes = select_validation_documents(iterate_chunks, statistics, held_out)
    staging_parent = None if is_remote(path) else directory / store_files.STAGING_DIRECTORY_NAME
    if staging_parent:
        staging_parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory("joining-" if staging_parent else "bertjax-joining-", staging_parent) as staging:
        train, validation = (
            _SplitWriter(staging, split, tokenizer.size, shard_tokens) for split in store_files.SPLIT_NAMES
        )
        for chunk in iterate_chunks():
            is_stored, is_validation = (
                statistics.select_stored(chunk.hashes),
                find_hashes(validation_hashes, chunk.hashes) >= 0,
            )
            train.add_chunk(chunk.select_documents(is_stored & ~is_validation))
            validation.add_chunk(chunk.select_documents(is_stored & is_validation))
        train.token_counts.astype("<i8").tofile(staging / "token_counts.bin")
        tokenizer.save(staging / store_files.VOCAB_DIRECTORY_NAME)
        files = sorted(str(file.relative_to(staging)) for file in staging.rglob("*") if file.is_file())
        manifest = {
            "version": store_files.VERSION,
            "fingerprint": checksums.compute_fingerprint(
                tokenizer.fingerprint, [train.get_digests(), validation.get_digests()]
            ),
            "vocabulary": tokenizer.fingerprint,
            "dtype": train.dtype,
            "shard_tokens": shard_tokens,
            "counts": _compute_counts(train, validation, statistics, tokenizer),
            "files": {file: (staging / file).stat().st_size for file in files},
            "checksums": checksums.compute_checksums(staging, files),
            "separates_near_duplicates": True,
            "origin": origin,
        }
        (staging / store_files.MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")
        if not store_files.read_manifest(path):  # Another machine may have merged the same chunks first.
            for file in [*files, store_files.MANIFEST_FILE]:
                store_files.publish_file(staging / file, directory / file)
            if not is_remote(path):
                checksums.mark_verified(directory, manifest)
    store_files.remove_staging_directory(directory)


class _SplitWriter:
    def __init__(self, directory: Path, name: str, vocabulary_size: int, shard_tokens: int) -> None:
        self.directory, self.name, self.shard_tokens = directory, name, shard_tokens
        self.dtype = "<u2" if vocabulary_size <= 2**16 else "<i4"
        self.token_counts = np.zeros(vocabulary_size, np.int64)
        self.counts = collections.Counter(dict.fromkeys(("documents", "sentences", "tokens", *ANNOTATION_TYPES), 0))
        self._hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        for unit in ("sentences", "documents"):
            self._append_array(unit, np.zeros(1))

    def add_chunk(self, chunk: TokenizedChunk) -> None:
        if not len(chunk.ids):
            return
        start = self.counts["tokens"]
        for unit, lengths in (("sentences", chunk.sentences), ("documents", chunk.documents)):
            self._append_array(unit, start + np.cumsum(lengths, dtype=np.int64))
            self.counts[unit] += len(lengths)
        for annotation_type, spans in chunk.spans.items():
            if len(spans):
                self._append_array(f"{annotation_type}.starts", start + spans[:, 0])
                self._append_array(f"{annotation_type}.ends", start + spans[:, 1])
                self.counts[annotation_type] += len(spans)
        self.token_counts += np.bincount(chunk.ids, minlength=len(self.token_counts))
        ids = chunk.ids
        while len(ids):
            shard, offset = divmod(self.counts["tokens"], self.shard_tokens)
            head, ids = np.split(ids, [self.shard_tokens - offset])
            self._append_array("tokens", head, self.dtype, f".{shard:05d}")
            self.counts["tokens"] += len(head)

    def get_digests(self) -> dict[str, str]:
        return {name: digest.hexdigest() for name, digest in self._hashes.items()}

    def _append_array(self, array: str, values: np.ndarray, dtype: str = "<i8", shard: str = "") -> None:
        content = np.ascontiguousarray(values, dtype).data
        self._hashes[array].update(content)
        with (self.directory / f"{self.name}.{array}{shard}.bin").open("ab") as file:
            file.write(content)


def _compute_counts(
    train: _SplitWriter, validation: _SplitWriter, statistics: CorpusStatistics, tokenizer: Tokenizer
) -> dict[str, Any]:
    token_counts = train.token_counts + validation.token_counts
    return {name: train.counts[name] + validation.counts[name] for name in train.counts} | {
        "unknown_rate": float(token_counts[tokenizer.unk_id] / token_counts.sum()),
        "words": int(token_counts[tokenizer.is_word_start].sum()),
        "duplicates": statistics.duplicate_count,
        "dropped_duplicates": statistics.duplicate_count if statistics.drop_duplicates else 0,
        **{key: statistics.reader_counts[key] for key in ("empty", "skipped", "cut")},
        "held_out_documents": validation.counts["documents"],
        "held_out_tokens": validation.counts["tokens"],
    }
