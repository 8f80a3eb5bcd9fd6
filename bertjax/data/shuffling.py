"""Maps row indices to windows of text with a stateless shuffle that stores no permutation."""

import math
from collections.abc import Sequence

import numpy as np

from bertjax.core.types import Array
from bertjax.data.config import RowsConfig
from bertjax.data.rng import RngStream, fold_in, sample_uniform
from bertjax.data.store import StoreSplit

MAX_INTERPOLATION_KNOTS = 1 << 16  # Documents sampled to estimate a split's density, which bounds memory.


def permute_indices(indices_B: Array, size: int, keys_B: Array) -> Array:
    """Map each index through the permutation of range(size) that its key defines."""
    half_bits = math.ceil(max(size - 1, 1).bit_length() / 2)
    mask = (1 << half_bits) - 1
    values_B = indices_B.astype(np.uint64)
    pending = np.arange(len(values_B))
    # A Feistel network permutes a power of four. Cycle walking restricts it to range(size).
    while pending.size:
        left, right = values_B[pending] >> half_bits, values_B[pending] & mask
        for round_index in range(6):
            left, right = right, left ^ (fold_in(keys_B[pending], right * 8 + round_index) & mask)
        values_B[pending] = left << half_bits | right
        pending = pending[values_B[pending] >= size]
    return values_B.astype(np.int64)


def interleave_sources(positions_B: Array, mixture_weights: Sequence[int]) -> tuple[Array, Array]:
    """Interleave sources evenly, giving source k `mixture_weights[k]` of every `sum(mixture_weights)` positions.

    Returns each position's source, and the number of earlier positions assigned to that source.
    """
    sources_B, counts_B = np.zeros_like(positions_B), positions_B.copy()
    for source, weight in enumerate(mixture_weights[:-1]):
        total = sum(mixture_weights[source:])
        cycles_B, remainders_B = np.divmod(counts_B, total)  # Keeps the products within 64 bits.
        assigned_B = cycles_B * weight + remainders_B * weight // total
        is_selected_B = remainders_B * weight % total + weight >= total
        is_pending_B = sources_B == source
        counts_B = np.where(is_pending_B, np.where(is_selected_B, assigned_B, counts_B - assigned_B), counts_B)
        sources_B += is_pending_B & ~is_selected_B
    return sources_B, counts_B


class WindowSampler:
    """Divides one split into windows that each fill a row."""

    def __init__(self, split: StoreSplit, config: RowsConfig) -> None:
        knots_K = np.arange(0, split.document_count, math.ceil(split.document_count / MAX_INTERPOLATION_KNOTS))
        self._offsets_K = np.append(split.get_document_bounds(knots_K)[0], split.token_count).astype(np.float64)
        documents_K = np.diff(knots_K, append=split.document_count)
        # Windows are uniform in row positions: a document also needs its special tokens and one of S sequences.
        lengths_K = np.maximum(
            np.diff(self._offsets_K) + config.special_token_count * documents_K,
            config.max_length / config.max_sequences_per_row * documents_K,
        )
        self._positions_K = np.append(0, np.cumsum(lengths_K))
        # Aligning rows to sentence starts leaves gaps between them. This overlap covers most of the gaps.
        overlap = min(split.token_count / split.sentence_count / 3, config.max_length / 16)
        self.window_count = math.ceil(
            self._positions_K[-1] / (config.max_length - config.special_token_count - overlap)
        )

    def sample_offsets(self, key: Array, counts_B: Array) -> Array:
        """The start offset of the window at each stream index in `counts_B`, reshuffled and shifted each epoch."""
        epochs_B, indices_B = np.divmod(counts_B, self.window_count)
        windows_B = permute_indices(indices_B, self.window_count, fold_in(key, RngStream.ORDER, epochs_B))
        # Golden-ratio increments keep each epoch's shift far from the recent ones.
        shifts_B = (sample_uniform(key, RngStream.SHIFT) + epochs_B * 0.618033988749895) % 1
        positions_B = (windows_B + shifts_B) / self.window_count * self._positions_K[-1]
        return np.minimum(np.interp(positions_B, self._positions_K, self._offsets_K), self._offsets_K[-1] - 1).astype(
            np.int64
        )
