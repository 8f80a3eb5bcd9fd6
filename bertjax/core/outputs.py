"""Protects existing files from a command's output paths.

A command records the SHA-256 of each output in a hidden file beside it. It may later replace that output only while
the contents still match, so a file that another program wrote or that the user edited is never replaced.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import write_atomically


@contextlib.contextmanager
def guard_outputs(
    command: str, output_paths: Sequence[Path], *, input_paths: Iterable[Path | None], overwrite: bool
) -> Iterator[None]:
    """Reject `output_paths` whose files would be lost, then record the checksums of those that the block writes.

    Args:
        command: The name of the command, which replaces only its own outputs.
        output_paths: The files that the block may write, each by an atomic rename.
        input_paths: The files that the command reads. These are rejected as outputs even with `overwrite`.
        overwrite: Replace other existing files.
    """
    existing_inputs = [path for path in input_paths if path and path.exists()]
    for path in filter(os.path.exists, output_paths):
        require(path.is_file(), f"The output path {path} is not a regular file. Choose another path.")
        require(
            not any(map(path.samefile, existing_inputs)),
            f"{path} is the input too, and would be lost. Choose another output path.",
        )
        require(
            overwrite or not path.stat().st_size or _is_unmodified_output(command, path),
            f"{path} exists and is not an unmodified output of `{command}`, so it would be lost. "
            "Choose another output path, or pass --overwrite.",
        )
    original_inodes = [_get_inode(path) for path in output_paths]
    try:
        yield
    finally:
        for path, original_inode in zip(output_paths, original_inodes, strict=True):
            if _get_inode(path) not in (None, original_inode):
                _record_checksum(command, path)


def _get_inode(path: Path) -> tuple[int, int] | None:
    """With its modification time, since some file systems derive inode numbers from paths."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if os.path.exists(path) else None


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.bertjax")


def _compute_checksum(command: str, path: Path) -> bytes:
    with path.open("rb") as file:
        return f"{command} {hashlib.file_digest(file, 'sha256').hexdigest()}\n".encode()


def _is_unmodified_output(command: str, path: Path) -> bool:
    try:
        return _get_checksum_path(path).read_bytes() == _compute_checksum(command, path)
    except OSError:
        return False


def _record_checksum(command: str, path: Path) -> None:
    try:
        write_atomically(_get_checksum_path(path), _compute_checksum(command, path))
    except OSError as error:
        raise DataError(f"{path} is complete, but its checksum cannot be written: {error.strerror}.") from None
