"""Temporary directories that the next command removes if their process was killed."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def create_temporary_directory(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A new directory in `parent`, by default the system's. Abandoned ones with this `prefix` are removed first.

    A lock file beside each directory marks it as in use, and the operating system releases the lock after a kill.
    """
    from filelock import FileLock

    parent = parent or Path(tempfile.gettempdir())
    for path in [path for path in parent.glob(prefix + "[0-9a-f]" * 32) if path.is_dir()]:
        # Timeout is an OSError. NotImplementedError comes from a file system without locks.
        with contextlib.suppress(OSError, NotImplementedError), FileLock(f"{path}.lock", timeout=0):
            _remove_directory(path, prefix)
    path = parent / f"{prefix}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(NotImplementedError):
            stack.enter_context(FileLock(f"{path}.lock"))
        stack.callback(_remove_directory, path, prefix)
        path.mkdir(mode=0o700)
        yield path


def _remove_directory(path: Path, prefix: str) -> None:
    # Renamed first: where locks do not span hosts, a live writer must fail, not continue with files missing.
    with contextlib.suppress(OSError):
        shutil.rmtree(path.rename(path.with_name(f"{prefix}{uuid.uuid4().hex}")), ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(f"{path}.lock").unlink()
