"""Index arithmetic for ragged arrays, stored as concatenated variable-length rows."""

import numpy as np


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    """The start offset of each row, followed by the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + length)` over `starts` and `lengths`."""
    offsets = lengths_to_offsets(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices
