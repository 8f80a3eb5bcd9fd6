"""Support for run directories in a bucket: a local mirror of the small files, and a lease instead of a file lock."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from bertjax.core.errors import TrainingError
from bertjax.core.log import log_info

LEASE_SECONDS = 45.0  # A lease that is not renewed for this long belongs to a dead process.


class LeaseHeldError(Exception):
    """A live process holds the lease."""


class LocalMirror:
    """A copy in `local_path` of the top-level files and vocabulary of `remote_path`, without checkpoints or store."""

    def __init__(self, remote_path: Path, local_path: Path) -> None:
        self.remote_path, self.local_path = remote_path, local_path
        for file in (*remote_path.glob("*"), *remote_path.glob("vocab/*")):
            if file.suffix not in (".lock", ".partial") and file.is_file():
                target = local_path / file.relative_to(remote_path)
                target.parent.mkdir(exist_ok=True)
                target.write_bytes(file.read_bytes())
        self._uploaded_versions = self._scan_versions()

    def _scan_versions(self) -> dict[str, tuple[int, int]]:
        stats = {path: path.stat() for path in self.local_path.rglob("*") if path.is_file()}
        return {
            path.relative_to(self.local_path).as_posix(): (stat.st_mtime_ns, stat.st_size)
            for path, stat in stats.items()
        }

    def upload_changes(self) -> None:
        """Upload changed files. report.json is last, because it marks the run as finished."""
        versions = self._scan_versions()
        for name in self._uploaded_versions.keys() - versions.keys():
            (self.remote_path / name).unlink(missing_ok=True)
        for name in sorted(versions, key=lambda name: (name == "report.json", name)):
            if versions[name] != self._uploaded_versions.get(name):
                (self.remote_path / name).write_bytes((self.local_path / name).read_bytes())
        self._uploaded_versions = versions


class Lease:
    """A file that its owner rewrites periodically. Does not require synchronized clocks."""

    def __init__(self, file: Path) -> None:
        self._file, self.owner = file, uuid.uuid4().hex
        self._lock = threading.Lock()  # A read can fail while its object is replaced.

    def write_token(self) -> None:
        with self._lock:
            self._file.write_text(f"{self.owner} {uuid.uuid4().hex}")

    def read_token(self) -> str:
        with self._lock, contextlib.suppress(FileNotFoundError):
            return self._file.read_text()
        return ""

    def is_held(self) -> bool:
        return self.read_token().startswith(self.owner)

    def require_held(self) -> None:
        if not self.is_held():
            raise TrainingError(f"Another run has taken over {self._file.parent}, so this one has stopped writing.")

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Acquire and renew the lease. Raises `LeaseHeldError` if a live process holds it."""
        if previous_token := self.read_token():
            log_info(
                f"Waiting {LEASE_SECONDS:g} s to see whether the run that last wrote {self._file.parent} is alive."
            )
            time.sleep(LEASE_SECONDS)
            if self.read_token() not in (previous_token, ""):
                raise LeaseHeldError
        self.write_token()
        time.sleep(LEASE_SECONDS / 20)  # If two processes race, the last writer wins.
        if not self.is_held():
            raise LeaseHeldError
        stop_event = threading.Event()

        def renew_periodically() -> None:
            while not stop_event.wait(LEASE_SECONDS / 4):
                with contextlib.suppress(Exception):  # The next renewal may succeed.
                    if self.is_held():
                        self.write_token()

        (renewal_thread := threading.Thread(target=renew_periodically, daemon=True)).start()
        try:
            yield
        finally:
            stop_event.set()
            renewal_thread.join()
            with contextlib.suppress(Exception):  # A lease that cannot be released expires.
                if self.is_held():
                    self._file.unlink()
