"""Selects the validation documents by content, so that none has an exact or near duplicate in the training split."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bertjax.data.near_duplicates import NearDuplicateIndex, choose_shingle_length
from bertjax.data.store.chunks import TokenizedChunk
from bertjax.data.store.corpus_statistics import CorpusStatistics
from bertjax.text.ragged import lengths_to_offsets

MAX_VALIDATION_TOKENS = 2_000_000
MAX_GROUP_SIZE = 100  # A document with more distinct near duplicates stays in the training split.
_MIN_DOCUMENT_LENGTH = 16
_EXTRA_CANDIDATE_COUNT = 32

# A document and its near duplicates: by document hash, the token count of all its exact copies.
DuplicateGroup = dict[int, int]


def select_validation_documents(
    iterate_chunks: Callable[[], Iterable[TokenizedChunk]],
    corpus_statistics: CorpusStatistics,
    validation_fraction: float,
) -> np.ndarray:
    """The sorted hashes of the validation documents, which have about `validation_fraction` of the tokens."""
    lengths = corpus_statistics.sample_lengths
    if validation_fraction == 0 or len(lengths) < 4:
        return np.zeros(0, np.uint64)
    weights = lengths * corpus_statistics.count_stored_copies(corpus_statistics.sample_hashes)
    total_tokens = corpus_statistics.estimate_stored_tokens()
    budget = min(validation_fraction * total_tokens, MAX_VALIDATION_TOKENS)
    # A very long document would remove too much training data, and a very short one has too few targets.
    max_weight = max(budget / 2, _compute_median(weights))
    candidates = np.flatnonzero(
        (weights <= max_weight) & (lengths >= min(_MIN_DOCUMENT_LENGTH, _compute_median(lengths)))
    )
    if len(candidates) < 2:
        candidates = np.argsort(weights, kind="stable")[:2]
    fitting_count = np.searchsorted(np.cumsum(weights[candidates]), budget, side="right")
    candidates = candidates[: 2 * fitting_count + _EXTRA_CANDIDATE_COUNT]

    groups = list(
        _find_groups(iterate_chunks, corpus_statistics, corpus_statistics.sample_hashes[candidates].tolist()).values()
    )
    group_weights = [sum(group.values()) for group in groups]
    max_weight = max(max_weight, min(_compute_median(group_weights or [0]), total_tokens / 4))
    groups = [group for group, weight in zip(groups, group_weights, strict=True) if weight <= max_weight]
    selected = _select_groups(groups, budget, len(lengths) // 2)
    singletons = [group for group in groups if len(group) == 1]
    if selected.keys() - itertools.chain.from_iterable(singletons):
        # Similarity is not transitive: a selected near duplicate may have others in the training split.
        selected = _remove_leaking_documents(selected, _find_groups(iterate_chunks, corpus_statistics, list(selected)))
        selected = _select_groups([selected, *singletons], budget, len(lengths) // 2)
    return np.array(sorted(selected) if len(selected) >= 2 else [], np.uint64)


def _find_groups(
    iterate_chunks: Callable[[], Iterable[TokenizedChunk]], statistics: CorpusStatistics, hashes: Sequence[int]
) -> dict[int, DuplicateGroup]:
    """The group of each document in `hashes`, in that order, omitting groups above `MAX_GROUP_SIZE`."""
    index = NearDuplicateIndex(
        _load_documents(iterate_chunks(), hashes), choose_shingle_length(statistics.token_counts)
    )
    groups: list[DuplicateGroup] = [{} for _ in hashes]
    is_omitted = index.is_boilerplate.copy()
    pending_chunks: list[TokenizedChunk] = []

    def iterate_batches() -> Iterable[tuple[np.ndarray, np.ndarray]]:
        for chunk in iterate_chunks():
            pending_chunks.append(chunk)
            yield chunk.ids, chunk.documents

    for matches in index.match_batches(iterate_batches()):
        chunk, is_needed = pending_chunks.pop(0), ~is_omitted[matches.query_indices]
        queries, documents = matches.query_indices[is_needed], matches.document_indices[is_needed]
        weights = chunk.documents[documents] * statistics.count_stored_copies(chunk.hashes[documents])
        for query, key, weight in zip(
            queries.tolist(), chunk.hashes[documents].tolist(), weights.tolist(), strict=True
        ):
            if not is_omitted[query]:
                groups[query][key] = weight
                is_omitted[query] = len(groups[query]) > MAX_GROUP_SIZE
    return {key: group for key, group, omitted in zip(hashes, groups, is_omitted, strict=True) if not omitted}


def _load_documents(chunks: Iterable[TokenizedChunk], hashes: Sequence[int]) -> list[np.ndarray]:
    documents, requested = {}, np.array(hashes, np.uint64)
    for chunk in chunks:
        edges = lengths_to_offsets(chunk.documents)
        for index in np.flatnonzero(np.isin(chunk.hashes, requested)):
            documents[int(chunk.hashes[index])] = chunk.ids[edges[index] : edges[index + 1]].copy()
    if len(documents) < len(hashes):  # Another machine has finished the store and deleted the chunks.
        raise FileNotFoundError("tokenized chunks were deleted while they were being merged")
    return [documents[key] for key in hashes]


def _select_groups(groups: Iterable[DuplicateGroup], budget: float, max_documents: int) -> DuplicateGroup:
    """The union of the first groups: as many as fit in `budget` tokens, and at least two."""
    selected: DuplicateGroup = {}
    token_count = group_count = 0
    for group in groups:
        added = {key: weight for key, weight in group.items() if key not in selected}
        if not added or len(selected) + len(added) > max_documents:
            continue
        token_count += sum(added.values())
        if group_count >= 2 and token_count > budget:
            break
        selected |= added
        group_count += 1
    return selected


def _remove_leaking_documents(selected: DuplicateGroup, groups: dict[int, DuplicateGroup]) -> DuplicateGroup:
    """The largest subset of `selected` that contains the whole group of each of its documents."""
    while leaking := {key for key in selected if key not in groups or not groups[key].keys() <= selected.keys()}:
        selected = {key: weight for key, weight in selected.items() if key not in leaking}
    return selected


def _compute_median(values: np.ndarray | Sequence[int]) -> int:
    return int(np.quantile(values, 0.5, method="lower"))
