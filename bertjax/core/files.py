"""Atomic file writes: a reader sees the old content or the new, never a partial file."""

import contextlib
import fcntl
import glob
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bertjax.core.errors import DataError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def find_moved_path(path: str, anchor: Path) -> str:
    """The current location of the absolute `path`, if it has moved together with the directory `anchor`.

    That is the longest suffix of `path` that exists under an ancestor of `anchor`. Without one, returns `path`.
    """
    if is_remote(path) or is_remote(anchor) or not os.path.isabs(path) or os.path.exists(path):
        return path
    parts, ancestors = Path(path).parts, anchor.resolve().parents
    candidates = (ancestor.joinpath(*parts[start:]) for start in range(1, len(parts)) for ancestor in ancestors)
    return str(next(filter(os.path.exists, candidates), path))


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file that replaces `path` if the block exits without an exception."""
    remove_partial_files(path.parent, glob.escape(path.name))
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, pattern: str = "*") -> None:
    """Remove the temporary files of killed `open_atomically` calls whose targets in `directory` match `pattern`.

    A live writer on this host has a running process id. One on another host or in another container holds the lock.
    """
    for partial_path in directory.glob(f".{pattern}.*.partial"):
        process_id = partial_path.name.split(".")[-2]
        if process_id.isdecimal() and not _is_other_process_running(int(process_id)):
            with contextlib.suppress(OSError), partial_path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial_path.unlink()


def _is_other_process_running(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)  # Signal 0 only checks that the process exists.
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # It belongs to another user.
        return True
    return process_id != os.getpid()  # A restarted container reuses its process ids.


def write_atomically(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # An object appears only when its upload ends.
        path.write_bytes(content)
        return
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, values: Any) -> None:
    write_atomically(path, json.dumps(values, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}. Restore or regenerate the file.") from None
    if not isinstance(values, dict):
        raise DataError(f"{path} must contain a JSON object. Restore or regenerate the file.")
    return values
