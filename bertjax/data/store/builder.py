"""Builds a store from text files, resumably and optionally sharded over several machines.

Each task's chunk is saved on completion, in a directory keyed by the text, vocabulary, phrase lists and options. A
rerun skips existing chunks. The process that finds all shards complete merges the chunks into the store.
"""

import collections
import dataclasses
import hashlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.core.log import create_progress_bar, log_info
from bertjax.data.phrase_lists import PhraseList
from bertjax.data.readers import ReadOptions, SourceFile
from bertjax.data.readers.reader import format_reader_warnings
from bertjax.data.readers.sources import describe_source_files, digest_content, format_source_names
from bertjax.data.store import store_files, tokenization
from bertjax.data.store.checksums import verify_contents
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.data.store.workers import count_workers, run_tasks
from bertjax.data.store.writer import assemble_store
from bertjax.text.tokenizer import Tokenizer

CHUNK_FORMAT_VERSION = 2  # Increment when the same inputs produce different chunks, to invalidate saved ones.


@dataclasses.dataclass(frozen=True)
class StoreBuilder:
    sources: Sequence[SourceFile]
    tokenizer: Tokenizer
    output_directory: PathLike
    options: ReadOptions
    validation_fraction: float
    drop_duplicates: bool
    phrase_lists: Sequence[PhraseList] = ()

    def build_store(self, shard_index: int, shard_count: int, worker_count: int | None) -> dict[str, Any] | None:
        """Process one shard. Return the store's manifest, or None while other shards are unfinished."""
        if not store_files.read_manifest(self.output_directory):
            try:
                self._build_shard(shard_index, shard_count, worker_count)
            except (OSError, DataError) as error:
                # Another machine may have finished the store and deleted the chunks concurrently.
                if not store_files.read_manifest(self.output_directory):
                    if isinstance(error, DataError):
                        raise
                    raise DataError(
                        f"Cannot write {self.output_directory}: {error}. Fix the error, and rerun to resume."
                    ) from None
        manifest = store_files.read_manifest(self.output_directory)
        if manifest:
            self._validate_existing_store(manifest)
            # Left behind if the process was killed after writing the manifest.
            store_files.remove_staging_directory(store_files.resolve_path(self.output_directory))
        return manifest

    def _build_shard(self, shard_index: int, shard_count: int, worker_count: int | None) -> None:
        staging_directory = store_files.create_staging_directory(self.output_directory)
        origin: dict[str, Any] = {
            "files": self._hash_file_metadata(),
            "content": digest_content(self.sources),
            "settings": self._get_build_options(),
        }
        chunking = (
            tokenization.TASK_CHARACTERS,
            tokenization.MAX_SMALL_FILE_BYTES,
            [source.path.suffixes[-2:] for source in self.sources],
        )
        inputs = origin["content"], dataclasses.asdict(self.options), self.tokenizer.fingerprint
        identity = [CHUNK_FORMAT_VERSION, inputs, chunking]
        if self.phrase_lists:
            origin["lists"] = self._hash_phrase_lists()
            identity.append(origin["lists"])
        directory = staging_directory / _compute_digest(identity)
        store_files.make_directory(directory)
        self._tokenize_shard(directory, shard_index, shard_count, worker_count)
        store_files.put_file(b"", directory / f"done-{shard_index}-of-{shard_count}")

        names = store_files.list_names(directory)
        if pending := [other for other in range(shard_count) if f"done-{other}-of-{shard_count}" not in names]:
            log_info(
                f"Shard {shard_index}/{shard_count} is done. "
                f"The last of the other {len(pending)} to end will finish the store."
            )
            return
        files = [directory / name for name in sorted(names) if name.endswith(".npz")]
        options: dict[str, Any] = {"held_out": self.validation_fraction, "drop_duplicates": self.drop_duplicates}
        options["source_names"] = format_source_names(self.sources)
        assemble_store(self.output_directory, lambda: map(_load_chunk, files), self.tokenizer, origin=origin, **options)

    def _tokenize_shard(self, directory: Path, shard_index: int, shard_count: int, worker_count: int | None) -> None:
        existing_names, total_bytes = store_files.list_names(directory), sum(source.size for source in self.sources)
        reader_counts: collections.Counter[str] = collections.Counter()
        first_error = None
        matchers = {
            phrase_list.annotation_type: phrase_list.build_matcher(self.tokenizer) for phrase_list in self.phrase_lists
        }
        with create_progress_bar(desc="Tokenizing", total=total_bytes, unit="B", unit_scale=True, leave=False) as bar:

            def iterate_pending_tasks() -> Iterator[tokenization.TokenizationTask]:
                for task in tokenization.plan_tasks(self.sources, self.options, shard_index, shard_count):
                    if task.name and f"{task.name}.npz" not in existing_names:
                        yield task
                    else:
                        bar.update(task.size)

            worker_count = worker_count or count_workers(total_bytes)
            for task, (chunk, error) in run_tasks(
                iterate_pending_tasks(), self.tokenizer, self.options, matchers, worker_count
            ):
                store_files.put_file(chunk.to_bytes(), directory / f"{task.name}.npz")
                reader_counts.update(chunk.notes)
                first_error = first_error or error
                bar.update(task.size)
        for warning in format_reader_warnings(reader_counts, first_error):
            log_info(warning)

    def _validate_existing_store(self, manifest: dict[str, Any]) -> None:
        """Raise if the existing store was built from different inputs or options, or is corrupt."""
        origin = manifest["origin"] or {}
        previous = origin.get("settings", {})
        differences = [
            f"--{name} {previous.get(name)} (now {value})"
            for name, value in self._get_build_options().items()
            if origin and previous.get(name) != value
        ]
        previous_lists, lists = origin.get("lists", {}), self._hash_phrase_lists()
        for annotation_type in store_files.ANNOTATION_TYPES:
            if previous_lists.get(annotation_type) != lists.get(annotation_type):
                determiner = (
                    "no" if annotation_type not in previous_lists else "another" if annotation_type in lists else "a"
                )
                differences.append(f"{determiner} list of --{annotation_type}")
        if manifest["vocabulary"] != self.tokenizer.fingerprint:
            differences.append("another vocabulary")
        if origin.get("files") != self._hash_file_metadata() and origin.get("content") != digest_content(self.sources):
            differences.append("different text (the corpus has changed)")
        if differences:
            raise DataError(
                f"The store {self.output_directory} was made with {' and '.join(differences)}, "
                "and is never overwritten. Choose a new directory, or pass the original inputs and options."
            )
        store_files.verify_file_sizes(store_files.resolve_path(self.output_directory), manifest)
        if not is_remote(self.output_directory):  # A remote store is verified when it is downloaded.
            verify_contents(store_files.resolve_path(self.output_directory), manifest)

    def _hash_file_metadata(self) -> str:
        return _compute_digest(describe_source_files(self.sources))

    def _hash_phrase_lists(self) -> dict[str, str]:
        return {phrase_list.annotation_type: phrase_list.compute_digest() for phrase_list in self.phrase_lists}

    def _get_build_options(self) -> dict[str, Any]:
        return dataclasses.asdict(self.options) | {
            "held_out": self.validation_fraction,
            "drop_duplicates": self.drop_duplicates,
        }


def _load_chunk(file: Path) -> TokenizedChunk:
    try:
        return TokenizedChunk.from_bytes(file.read_bytes())
    except (zipfile.BadZipFile, EOFError, ValueError):
        file.unlink()
        raise DataError(f"The tokenized chunk {file} was damaged. Run the same command again to remake it.") from None


def _compute_digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
