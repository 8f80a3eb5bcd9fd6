"""The file layout and manifest of a store, on local disk or at a gs:// path."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.core.log import log_info

VERSION = 1
MANIFEST_FILE = "store.json"
VOCAB_DIRECTORY_NAME = "vocab"
STAGING_DIRECTORY_NAME = ".bertjax-unfinished"  # Contains only temporary files, which are safe to delete.
SPLIT_NAMES = ("train", "held_out")
ANNOTATION_TYPES = ("entities", "phrases")
_REQUIRED_KEYS = {"fingerprint", "vocabulary", "dtype", "shard_tokens", "counts", "files", "origin"}
_OPTIONAL_KEYS = {"checksums", "separates_near_duplicates"}  # Absent from stores of the first release.


def resolve_path(path: PathLike) -> Path:
    """A path object that also supports buckets; `pathlib` would turn gs:// into gs:/."""
    if not is_remote(path):
        return Path(path).expanduser().absolute()
    from etils import epath

    remote: Any = epath.Path(path)
    try:
        remote.exists()
    except Exception as error:  # Each file system backend has its own exception types.
        raise DataError(
            f"Cannot reach {path} ({type(error).__name__}: {error}). "
            "Run `pip install 'bertjax[gcs]'`, and check the bucket's name and your access to it."
        ) from error
    return remote


def read_manifest(path: PathLike) -> dict[str, Any] | None:
    """The manifest of the store at `path`, or None if there is no complete store."""
    file = resolve_path(path) / MANIFEST_FILE
    if not file.exists():
        return None
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["version"] > VERSION:
            raise DataError(f"The store {path} was made by a newer bertjax. Upgrade with `pip install -U bertjax`.")
        return {key: manifest[key] for key in _REQUIRED_KEYS} | {key: manifest.get(key) for key in _OPTIONAL_KEYS}
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise DataError(f"{file} is damaged, or is not a bertjax store's. Prepare a new store.") from None


def verify_file_sizes(directory: Path, manifest: dict[str, Any]) -> None:
    """Raise if a file in `manifest` is missing or has the wrong size."""
    for name, size in manifest["files"].items():
        if (actual_size := _get_file_size(directory / name)) != size:
            problem = "is missing" if actual_size is None else f"has {actual_size:,} bytes and should have {size:,}"
            raise DataError(
                f"The store {directory} is damaged: {name} {problem}. Copy it again, or prepare a new store."
            )


def fetch_store(path: PathLike) -> tuple[Path, dict[str, Any]]:
    """The store's local directory and manifest, after verifying file sizes and downloading if remote."""
    directory, manifest = resolve_path(path), read_manifest(path)
    if manifest is None:
        if (directory / STAGING_DIRECTORY_NAME).exists():
            raise DataError(f"The store {path} is half-written. Run the same `bertjax prepare` again to finish it.")
        raise DataError(f"There is no store at {path}. Make one with `bertjax prepare --text ... --out {path}`.")
    verify_file_sizes(directory, manifest)
    return _download_store(directory, manifest) if is_remote(path) else directory, manifest


def create_staging_directory(path: PathLike) -> Path:
    """Create and return the staging directory. `path` must be new, empty or an unfinished store."""
    directory = resolve_path(path)
    staging_directory = directory / STAGING_DIRECTORY_NAME
    try:
        names = list_names(directory)
        if MANIFEST_FILE in names or (
            STAGING_DIRECTORY_NAME not in names and any(not name.startswith(".") for name in names)
        ):
            raise DataError(f"{path} is not empty, and nothing is ever overwritten. Choose a new directory.")
        make_directory(staging_directory)
    except OSError as error:
        raise DataError(f"Cannot write a store at {path}: {error.strerror}. Choose another directory.") from None
    return staging_directory


def list_names(directory: Path) -> set[str]:
    # A bucket lists a directory created in the Cloud console as an entry of itself.
    return {entry.name for entry in directory.iterdir() if entry != directory} if directory.exists() else set()


def make_directory(directory: Path) -> None:
    if not is_remote(directory):  # Buckets have no directories, and mkdir could create a mistyped bucket.
        directory.mkdir(parents=True, exist_ok=True)


def put_file(content: bytes, target: Path) -> None:
    """Write `target` atomically, even if several hosts write it concurrently."""
    if is_remote(target):  # An object appears only when its upload ends.
        target.write_bytes(content)
        return
    partial = target.with_name(f".{uuid.uuid4().hex}")
    partial.write_bytes(content)
    publish_file(partial, target)


def publish_file(local: Path, target: Path) -> None:
    """Atomically move or upload the complete file `local` to `target`."""
    make_directory(target.parent)
    if is_remote(target):
        _copy_file(local, target)
        return
    with local.open("rb") as file:
        os.fsync(file.fileno())
    local.replace(target)


def remove_staging_directory(directory: Path) -> None:
    staging_directory: Any = directory / STAGING_DIRECTORY_NAME
    if is_remote(staging_directory):
        staging_directory.rmtree(missing_ok=True)
    else:
        shutil.rmtree(staging_directory, ignore_errors=True)


def get_cache_directory() -> Path:
    return Path(os.environ.get("BERTJAX_CACHE", "~/.cache/bertjax")).expanduser()


def _download_store(directory: Path, manifest: dict[str, Any]) -> Path:
    from filelock import FileLock

    local = get_cache_directory() / "stores" / Path(manifest["fingerprint"]).name
    (local / VOCAB_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    with FileLock(local / ".lock"):
        missing = [name for name, size in manifest["files"].items() if _get_file_size(local / name) != size]
        if missing:
            log_info(f"Copying {directory} to {local}.")
        for name in missing:
            if not (local / name).resolve().is_relative_to(local.resolve()):
                raise DataError(f"The store {directory} is damaged: it lists {name}, which is outside it.")
            _copy_file(directory / name, local / ".partial")
            publish_file(local / ".partial", local / name)
    return local


def _copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


def _get_file_size(path: Path) -> int | None:
    if not path.exists():
        return None
    status: Any = path.stat()
    return status.length if is_remote(path) else status.st_size
