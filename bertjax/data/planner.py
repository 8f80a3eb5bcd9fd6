"""Computes the corpus ranges of any row by random access, without building the preceding rows."""

import functools

import numpy as np

from bertjax.core.types import Array
from bertjax.data.config import RowsConfig
from bertjax.data.corpus import Corpus
from bertjax.data.packing import SegmentPlan, split_chunks
from bertjax.data.pairs import make_pairs
from bertjax.data.rng import RngStream, fold_in, make_key
from bertjax.data.shuffling import WindowSampler, interleave_sources

ROWS_PER_GROUP = 2048  # Rows that are planned together and can swap B segments.


def derive_row_keys(seed: int, positions_B: Array) -> Array:
    return fold_in(make_key(seed), RngStream.ROW, positions_B)


class RowPlanner:
    """A position is a row's global index over all epochs. Each split has its own epoch counter."""

    def __init__(self, corpus: Corpus, config: RowsConfig) -> None:
        self._corpus, self._config = corpus, config
        self._window_samplers = [WindowSampler(split, config) for split in corpus.splits]
        self.rows_per_epoch = tuple(sampler.window_count for sampler in self._window_samplers)  # By split.
        self._get_group_plan = functools.lru_cache(maxsize=4)(self._plan_group)

    def plan_rows(self, seed: int, positions_B: Array, mixture_weights: tuple[int, ...]) -> SegmentPlan:
        """`mixture_weights` has one entry per split. With `rows_per_epoch`, all splits finish an epoch together."""
        groups_B, indices_B = np.divmod(positions_B, ROWS_PER_GROUP)
        # `positions_B` is sorted, so each group's rows are contiguous.
        group_plans = [
            [values[indices_B[groups_B == group]] for values in self._get_group_plan(seed, group, mixture_weights)]
            for group in dict.fromkeys(groups_B.tolist() or [0])
        ]
        return SegmentPlan(*map(np.concatenate, zip(*group_plans, strict=True)))

    def _plan_group(self, seed: int, group: int, mixture_weights: tuple[int, ...]) -> SegmentPlan:
        positions_B = group * ROWS_PER_GROUP + np.arange(ROWS_PER_GROUP)
        sources_B, counts_B = interleave_sources(positions_B, mixture_weights)
        offsets_B = self._corpus.split_token_offsets[sources_B]
        for source, sampler in enumerate(self._window_samplers):
            is_source_B = sources_B == source
            offsets_B[is_source_B] += sampler.sample_offsets(
                fold_in(make_key(seed), RngStream.ORDER, source), counts_B[is_source_B]
            )
        keys_B = derive_row_keys(seed, positions_B)
        starts_BS, lengths_BS = split_chunks(self._corpus, self._config, offsets_B, keys_B)
        return make_pairs(self._corpus, self._config, starts_BS, lengths_BS, keys_B)
