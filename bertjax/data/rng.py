"""Counter-based random numbers: a value depends on its key and counters, never on earlier calls.

A key is a hashed uint64. `fold_in` derives keys from a key and integer counters, with NumPy broadcasting.
"""

from enum import IntEnum, auto

import numpy as np

from bertjax.core.types import Array


class RngStream(IntEnum):
    """Independent random streams. Append new members, because the values seed the data."""

    ORDER = auto()
    SHIFT = auto()
    ROW = auto()
    SHORT = auto()
    SHORT_LENGTH = auto()
    SPLIT = auto()
    LABEL = auto()
    NEGATIVE_SAMPLE = auto()
    NEGATIVE_SAMPLE_START = auto()
    SPAN = auto()
    CHOICE = auto()
    CORRUPTION = auto()
    REPLACEMENT = auto()
    SAMPLE = auto()
    SYNTHETIC = auto()


def make_key(seed: int) -> Array:
    return fold_in(np.array([int(seed) % 2**64], np.uint64), 0)


def fold_in(key: Array, *counters: Array) -> Array:
    """For each counter in order, replace `key` with SplitMix64's output at that index from the state `key`."""
    for counter in counters:
        # At least 1-D: the overflow is intended, and NumPy warns about it for scalars.
        key = key + (np.atleast_1d(counter).astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
        key ^= key >> 30
        key *= 0xBF58476D1CE4E5B9
        key ^= key >> 27
        key *= 0x94D049BB133111EB
        key ^= key >> 31
    return key


def sample_uniform(key: Array, *counters: Array) -> Array:
    """Floats in [0, 1)."""
    return (fold_in(key, *counters) >> 11).view(np.int64) * 2.0**-53


def sample_integers(limit: Array, key: Array, *counters: Array) -> Array:
    """Integers in [0, limit)."""
    return (sample_uniform(key, *counters) * limit).astype(np.int64)
