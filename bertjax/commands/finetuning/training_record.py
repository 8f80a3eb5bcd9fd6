"""The two files in which a run directory or an export records a model's labeled training data.

`trained_on.bin` has a sorted 64-bit digest of each example that the model or any ancestor trained on, where an
ancestor is a model reached through `init_from`. `training_data.json` has a `SplitRecord`. Both are written before the
first step, so they are valid even if the run does not finish or its ancestors are deleted.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bertjax.core.config import from_dict, to_dict
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.files import read_json, write_atomically, write_json
from bertjax.data.labeled.examples import Example, TextExample
from bertjax.data.labeled.validation_split import normalize_example_text

DIGESTS_FILE, SPLIT_FILE = "trained_on.bin", "training_data.json"
NO_DIGESTS = np.empty(0, np.uint64)
_STORED_DTYPE = np.dtype(">u8")


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    """How a run read and partitioned its data.

    Attributes:
        fingerprint: Hash of the full training split, which `held_out_indices` and `selection_indices` index.
        split: The `--split` argument.
        encoding: The `--encoding` argument.
        excluded_dev_indices: Dev examples excluded from checkpoint selection because an ancestor trained on them.
    """

    fingerprint: str
    split: str | None = None
    encoding: str | None = None
    held_out_indices: tuple[int, ...] = ()
    selection_indices: tuple[int, ...] = ()
    excluded_dev_indices: tuple[int, ...] = ()


def compute_digests(examples: Iterable[Example]) -> np.ndarray:
    """Return one digest per example, equal for examples with the same normalized text."""
    hashes = (hashlib.blake2b(ascii(normalize_example_text(example)).encode(), digest_size=8) for example in examples)
    return np.fromiter((int.from_bytes(example_hash.digest()) for example_hash in hashes), np.uint64)


def find_seen(digests: np.ndarray, examples: Sequence[Example]) -> np.ndarray:
    """Return a mask of the examples in `digests`. A pair also matches if either text was a training example."""
    if not len(digests):
        return np.zeros(len(examples), bool)
    seen_N = np.isin(compute_digests(examples), digests)
    pairs = {
        index: example for index, example in enumerate(examples) if isinstance(example, TextExample) and example.pair
    }
    if pairs:
        single_texts = (
            TextExample("", text or "") for example in pairs.values() for text in (example.text, example.pair)
        )
        seen_N[list(pairs)] |= np.isin(compute_digests(single_texts), digests).reshape(-1, 2).any(axis=1)
    return seen_N


def read_digests(directory: Path) -> np.ndarray | None:
    path = directory / DIGESTS_FILE
    if not path.exists():
        return None
    content = path.read_bytes()
    if len(content) % _STORED_DTYPE.itemsize:
        raise DataError(f"{path} is truncated: its size is not a multiple of 8 bytes. Restore the file.")
    return np.frombuffer(content, _STORED_DTYPE).astype(np.uint64)


def write_digests(directory: Path, *digests: np.ndarray) -> None:
    """Write the union of `digests`, if it is not empty."""
    if len(union := np.unique(np.concatenate(digests))):
        write_atomically(directory / DIGESTS_FILE, union.astype(_STORED_DTYPE).tobytes())


def read_split_record(directory: Path) -> SplitRecord | None:
    path = directory / SPLIT_FILE
    try:
        return from_dict(SplitRecord, read_json(path)) if path.exists() else None
    except ConfigError as error:
        raise DataError(f"{path} is damaged: {error} Restore the file.") from None


def write_split_record(directory: Path, record: SplitRecord) -> None:
    """Call after `write_digests`: this file marks the digests as including those of all ancestors."""
    write_json(directory / SPLIT_FILE, to_dict(record))
