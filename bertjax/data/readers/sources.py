"""Expands the --text arguments to a list of files in deterministic order."""

import concurrent.futures
import functools
import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.data.readers import tfds
from bertjax.data.store.store_files import MANIFEST_FILE, STAGING_DIRECTORY_NAME, VOCAB_DIRECTORY_NAME
from bertjax.text.base import TOKENIZER_CONFIG_FILE
from bertjax.text.sentencepiece import PIECES_FILE
from bertjax.text.tokenizer import VOCABULARY_FILES

Paths = PathLike | Sequence[PathLike]
_IGNORED_FILE_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_TOKENIZER_FILES = {TOKENIZER_CONFIG_FILE, PIECES_FILE, *VOCABULARY_FILES}


class SourceFile(NamedTuple):
    path: Path  # A file, or the directory of a TFDS dataset.
    size: int
    modified_ns: int
    split: str | None = None  # The split of a TFDS dataset.
    is_only_file: bool = True  # Whether the corpus has no other file, which affects layout detection.

    def list_files(self) -> list[Path]:
        return list(_walk_directory(self.path)) if self.split else [self.path]


def format_source_names(sources: Sequence[SourceFile]) -> str:
    other_count = len(sources) - 1
    return str(sources[0].path) + f" or the {other_count:,} other files" * bool(other_count)


def find_sources(paths: Paths) -> list[SourceFile]:
    """Expand `paths` to files, without duplicates."""
    names = [str(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    require(names and all(names), "--text is empty. Give a file, a directory, a glob or tfds:NAME.")
    sources: dict[Any, SourceFile] = {}
    for name in names:
        try:
            for source in _expand_source(name):
                sources.setdefault((source.path.resolve(), source.split), source)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check --text {name}.") from None
    return [source._replace(is_only_file=len(sources) == 1) for source in sources.values()]


def describe_source_paths(paths: Paths) -> list[dict[str, Any]]:
    """The paths, sizes and modification times of the files, as JSON values. No file is read."""
    return describe_source_files(find_sources(paths))


def describe_source_files(sources: Sequence[SourceFile]) -> list[dict[str, Any]]:
    return [
        {"path": str(source.path.absolute()), "size": source.size, "modified_ns": source.modified_ns}
        | ({"split": source.split} if source.split else {})
        for source in sources
    ]


def digest_content(sources: Sequence[SourceFile]) -> str:
    """Hash the files' contents in order, ignoring their names and modification times."""
    digest = hashlib.sha256()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for start in range(0, len(sources), 256):  # `map` would queue a future for every file at once.
            digest.update(b"".join(pool.map(_hash_source, sources[start : start + 256])))
    return digest.hexdigest()


def _hash_source(source: SourceFile) -> bytes:
    digest = hashlib.sha256((source.split or "").encode())
    for path in source.list_files():
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. Check --text.") from None
    return digest.digest()


def _expand_source(name: str) -> Iterator[SourceFile]:
    if name.startswith(tfds.PREFIX):
        directory, split = tfds.resolve_split(name)
        statuses = [file.stat() for file in _walk_directory(directory)]
        yield SourceFile(directory, sum(s.st_size for s in statuses), max(s.st_mtime_ns for s in statuses), split)
        return
    if is_remote(name):
        raise DataError(f"--text must be on local disk, but {name} is remote. Copy it or mount it first.")
    path = Path(name).expanduser()
    matches = [path] if path.exists() else _expand_glob(path)
    if not matches:
        raise DataError(f"There is no file or folder {name}. Check --text.")
    files = [file for match in matches for file in (_walk_directory(match) if match.is_dir() else [match])]
    if not files:
        raise DataError(f"{name} contains no files. Check --text.")
    for file in files:
        status = file.stat()
        if not file.is_file():
            raise DataError(f"{file} is a pipe or a device, and text is read more than once. Save it to a file.")
        yield SourceFile(file, status.st_size, status.st_mtime_ns)


def _expand_glob(pattern: Path) -> list[Path]:
    is_ignored = functools.cache(_is_ignored)
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    return [match for match in matches if not any(map(is_ignored, {match, *match.parents} - {*pattern.parents}))]


def _walk_directory(directory: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    if directory.resolve() in parents:  # A symlink cycle.
        return
    for path in sorted(directory.iterdir()):
        if not path.name.startswith(".") and not _is_ignored(path):
            yield from _walk_directory(path, (*parents, directory.resolve())) if path.is_dir() else [path]


def _is_ignored(path: Path) -> bool:
    """Whether `path` is OS metadata, or a vocabulary, store or run, which are often saved next to the corpus."""
    if path.name.lower() in _IGNORED_FILE_NAMES:
        return True
    if path.name in _TOKENIZER_FILES:
        return path.with_name(TOKENIZER_CONFIG_FILE).exists()
    if not path.is_dir():
        return False
    has_metadata = (path / MANIFEST_FILE).exists() or (path / "config.json").exists()
    return (path / STAGING_DIRECTORY_NAME).exists() or (
        has_metadata and (path / VOCAB_DIRECTORY_NAME / TOKENIZER_CONFIG_FILE).exists()
    )
