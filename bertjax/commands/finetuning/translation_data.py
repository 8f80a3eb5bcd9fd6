"""The held-out split of parallel text, and the digests of its sentences."""

import hashlib
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from bertjax.commands.finetuning.training_record import SplitRecord, compute_digests, find_seen
from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import TextExample
from bertjax.data.parallel_corpus import ParallelText

MAX_HELD_OUT = 1000


def compute_pair_digests(pairs: ParallelText) -> np.ndarray:
    """Return the digests of sources and targets, since a later run may translate in the opposite direction."""
    return compute_digests(TextExample("", sentence) for sentence in itertools.chain(*pairs) if sentence)


def find_seen_sentences(digests: np.ndarray, sentences: Sequence[str]) -> np.ndarray:
    return find_seen(digests, [TextExample("", sentence) for sentence in sentences])


def compute_fingerprint(pairs: ParallelText) -> str:
    digest = hashlib.sha256()
    for pair in zip(*pairs, strict=True):
        digest.update(ascii(pair).encode())
    return digest.hexdigest()


def find_held_out_indices(
    pairs: ParallelText, ancestor_digests: np.ndarray, record: SplitRecord | None = None
) -> tuple[int, ...]:
    """Return the indices in `record` if its fingerprint matches `pairs`, or else choose new ones.

    New indices cover every occurrence of 10% of the distinct source sentences, none of them in `ancestor_digests`.
    """
    if record and record.held_out_indices and record.fingerprint == compute_fingerprint(pairs):
        return record.held_out_indices
    sources = list(dict.fromkeys(filter(None, pairs.sources)))
    if len(sources) < 10:
        raise DataError(
            f"There are no dev files, and a held-out split requires 10 distinct sentences (got {len(sources)}). Add "
            "data."
        )
    selected = sources[9 :: max(10, math.ceil(len(sources) / MAX_HELD_OUT))]
    if find_seen_sentences(ancestor_digests, selected).any():
        unseen = list(itertools.compress(sources, ~find_seen_sentences(ancestor_digests, sources)))
        if not unseen:
            raise DataError("The model was already trained on every sentence, so none can be held out. Add dev files.")
        selected = unseen[:: math.ceil(len(unseen) / len(selected))]
    held_out = set(selected)
    return tuple(index for index, source in enumerate(pairs.sources) if source in held_out)


def partition_pairs(pairs: ParallelText, indices: Collection[int]) -> tuple[ParallelText, ParallelText]:
    """Return the pairs that are not at `indices`, and those that are."""
    is_selected_N = np.isin(np.arange(len(pairs.sources)), list(indices))
    remaining, selected = (
        ParallelText(*(list(itertools.compress(side, mask_N)) for side in pairs))
        for mask_N in (~is_selected_N, is_selected_N)
    )
    return remaining, selected
