"""Verifies the contents of a store's arrays: on every open if they are small, and otherwise once per copy."""

import collections
import concurrent.futures
import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, write_atomically
from bertjax.core.log import log_info
from bertjax.data.store import store_files

MAX_ALWAYS_VERIFIED_BYTES = 256 * 2**20
STAMP_FILE = ".verified"


class CorruptStoreError(DataError):
    pass


def compute_checksums(directory: Path, names: Sequence[str]) -> dict[str, int]:
    """The CRC-32 of each array file among `names`. The vocabulary has a fingerprint instead."""

    def compute_checksum(name: str) -> int:
        checksum = 0
        for block in _read_blocks(directory / name):
            checksum = zlib.crc32(block, checksum)
        return checksum

    names = _select_arrays(names)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(compute_checksum, names), strict=True))


def compute_fingerprint(vocabulary_fingerprint: str, digests: Sequence[Mapping[str, str]]) -> str:
    """`digests` has, for each split, the SHA-256 of each array with its shards concatenated."""
    return hashlib.sha256(json.dumps([vocabulary_fingerprint, *digests], sort_keys=True).encode()).hexdigest()[:32]


def verify_contents(directory: Path, manifest: Mapping[str, Any], name: PathLike | None = None) -> None:
    """Raise `CorruptStoreError` unless the arrays in the local `directory` match `manifest`."""
    try:
        stamp = _compute_stamp(directory, manifest)  # Before reading, so that a concurrent write invalidates it.
        if stamp:
            for path in _list_stamp_paths(directory):
                with contextlib.suppress(OSError):
                    if path.read_bytes() == stamp:
                        return
            log_info(f"Verifying the {sum(manifest['files'].values()) / 1e9:,.1f} GB of {directory}, once.")
        problem = _find_corruption(directory, manifest)
    except OSError as error:
        problem = f"{error.filename or 'a file'} cannot be read ({error.strerror})"
    if problem:
        raise CorruptStoreError(
            f"The store {name or directory} is damaged: {problem}. Copy it again, or prepare a new store."
        )
    _write_stamp(directory, stamp)


def mark_verified(directory: Path, manifest: Mapping[str, Any]) -> None:
    """Skip the next verification. For the writer, which has just computed the checksums from these files."""
    _write_stamp(directory, _compute_stamp(directory, manifest))


def _find_corruption(directory: Path, manifest: Mapping[str, Any]) -> str | None:
    names = _select_arrays(manifest["files"])
    if expected := manifest["checksums"]:
        actual = compute_checksums(directory, names)
        return next(
            (f"{name} does not match its checksum" for name in names if actual[name] != expected.get(name)), None
        )

    # A manifest without checksums: the fingerprint covers every array but the token counts.
    digests = []
    for split in store_files.SPLIT_NAMES:
        hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        for name in [name for name in names if name.startswith(f"{split}.")]:
            array = name.removeprefix(f"{split}.").removesuffix(".bin").rstrip(".0123456789")
            for block in _read_blocks(directory / name):
                hashes[array].update(block)
        digests.append({array: digest.hexdigest() for array, digest in hashes.items()})
    if compute_fingerprint(manifest["vocabulary"], digests) != manifest["fingerprint"]:
        return "its arrays do not match its fingerprint"
    token_counts, counts = np.fromfile(directory / "token_counts.bin", "<i8"), manifest["counts"]
    if token_counts.min() < 0 or token_counts.sum() != counts["tokens"] - counts["held_out_tokens"]:
        return "token_counts.bin does not add up to the training tokens"
    return None


def _compute_stamp(directory: Path, manifest: Mapping[str, Any]) -> bytes | None:
    """Changes with any write to an array, since a program cannot restore `st_ctime`. None for a small store."""
    if sum(manifest["files"].values()) <= MAX_ALWAYS_VERIFIED_BYTES:
        return None
    statuses = [(directory / name).stat() for name in _select_arrays(manifest["files"])]
    times = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    return hashlib.sha256(json.dumps([manifest["fingerprint"], manifest["checksums"], times]).encode()).digest()


def _list_stamp_paths(directory: Path) -> list[Path]:
    """Candidate stamp paths: in the store, shared by all hosts, or in the cache if the store is read-only."""
    key = hashlib.sha256(bytes(directory.resolve())).hexdigest()[:32]
    return [directory / STAMP_FILE, store_files.get_cache_directory() / "verified" / key]


def _write_stamp(directory: Path, stamp: bytes | None) -> None:
    if stamp is None:
        return
    for path in _list_stamp_paths(directory):
        with contextlib.suppress(OSError, DataError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, stamp)
            return


def _select_arrays(names: Sequence[str] | Mapping[str, int]) -> list[str]:
    return sorted(name for name in names if name.endswith(".bin") and "/" not in name)


def _read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(2**20):
            yield block
