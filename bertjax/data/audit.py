"""Statistics of a corpus and of its pre-training batches."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bertjax.core.types import Array, Batch, Tokens
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.corpus import Corpus
from bertjax.data.planner import ROWS_PER_GROUP, RowPlanner
from bertjax.data.store import Store, StoreSplit
from bertjax.text.tokenizer import Tokenizer

MAX_AUDITED_TOKENS = 1 << 25
MAX_LENGTH_SAMPLES = 1 << 20
DEFAULT_MASKING = MaskingConfig()


def compute_context_free_loss(
    token_counts: Array, tokenizer: Tokenizer, masking: MaskingConfig = DEFAULT_MASKING
) -> float:
    """The MLM loss of the optimal context-free model: the entropy of a target given only its own input token."""
    unigram_V = token_counts / token_counts.sum()
    # The target either equals the input token or differs from it, so the V x V terms reduce to sums over V.
    replacement_V = _compute_replacement_probabilities(tokenizer, masking)
    identity_V = replacement_V + masking.unchanged_fraction
    joint_neg_entropy = (
        _compute_p_log_p(unigram_V).sum()
        + (unigram_V * _compute_p_log_p(identity_V) + (1 - unigram_V) * _compute_p_log_p(replacement_V)).sum()
    )
    input_neg_entropy = _compute_p_log_p(replacement_V + masking.unchanged_fraction * unigram_V).sum()
    return float(input_neg_entropy - joint_neg_entropy)


def compute_context_free_token_losses(
    token_counts: Array,
    tokenizer: Tokenizer,
    input_ids: Array,
    target_ids: Array,
    masking: MaskingConfig = DEFAULT_MASKING,
) -> Array:
    """The context-free loss at each masked position. Finite at padding and for ids with a count of 0."""
    # Good-Turing: the total probability of unseen ids is about that of the ids seen once.
    unseen_count = (np.sum(token_counts == 1) + 1) / max(int(np.sum(token_counts == 0)), 1)
    unigram_V = np.where(token_counts > 0, token_counts, min(unseen_count, 1))
    unigram_V = unigram_V / unigram_V.sum()
    input_ids, target_ids = np.asarray(input_ids), np.asarray(target_ids)
    replacement = np.maximum(_compute_replacement_probabilities(tokenizer, masking)[input_ids], 1e-30)
    joint = unigram_V[target_ids] * (replacement + masking.unchanged_fraction * (input_ids == target_ids))
    return np.log((replacement + masking.unchanged_fraction * unigram_V[input_ids]) / joint)


def _compute_replacement_probabilities(tokenizer: Tokenizer, masking: MaskingConfig) -> Array:
    """The probability that masking substitutes each id for a target, which is independent of the target."""
    probabilities_V = np.zeros(tokenizer.size)
    probabilities_V[tokenizer.regular_ids] = masking.random_share / len(tokenizer.regular_ids)
    probabilities_V[tokenizer.mask_id] = masking.mask_share
    return probabilities_V


def _compute_p_log_p(values: Array) -> Array:
    return values * np.log(np.where(values > 0, values, 1))


def describe_text(stores: Sequence[Store]) -> dict[str, Any]:
    """Totals over `stores`, including their validation splits."""
    names = [name for name in stores[0].counts if name != "unknown_rate"]
    totals = {name: sum(store.counts[name] for store in stores) for name in names}
    splits = [split for store in stores for split in (store.train, store.held_out)]
    unknown_count = sum(store.counts["unknown_rate"] * store.counts["tokens"] for store in stores)
    return totals | {
        "unknown_rate": unknown_count / totals["tokens"],
        "pieces_per_word": totals["tokens"] / max(totals["words"], 1),
        "vocab_size": stores[0].tokenizer.size,
        "ids_seen": int(np.count_nonzero(sum(store.token_counts for store in stores))),
        "document_tokens": _compute_length_percentiles(
            [(split.document_count, split.get_document_bounds) for split in splits]
        ),
        "sentence_tokens": _compute_length_percentiles(
            [(split.sentence_count, split.get_sentence_bounds) for split in splits]
        ),
    }


def describe_batch(batch: Batch[Tokens], tokenizer: Tokenizer) -> dict[str, Any]:
    """Padding and masking fractions, measured on the model's actual inputs."""
    tokens, is_target_BM = batch.inputs, batch.weights["mlm"] > 0
    input_ids_T = np.take_along_axis(tokens.ids_BL, np.asarray(tokens.slots_BM), axis=1)[is_target_BM]
    is_masked_T, is_unchanged_T = input_ids_T == tokenizer.mask_id, input_ids_T == batch.targets["mlm"][is_target_BM]
    is_valid_BL = tokens.sequences_BL > 0
    fractions = {
        "fill": is_valid_BL.mean(),
        "sequences_per_row": tokens.sequences_BL.max(axis=1).mean(),
        "target_rate": is_target_BM.sum() / is_valid_BL.sum(),
        "mask_share": is_masked_T.mean(),
        "random_share": (~is_masked_T & ~is_unchanged_T).mean(),
        "keep_share": is_unchanged_T.mean(),
    }
    if "nsp" in batch.targets:
        fractions["next_share"] = 1 - np.average(batch.targets["nsp"], weights=batch.weights["nsp"])
    return {name: float(fraction) for name, fraction in fractions.items()}


def describe_epoch(corpus: Corpus, config: RowsConfig, seed: int) -> dict[str, float]:
    """The fraction of the corpus that the first epoch covers, and the fraction of the epoch that is repeated text.

    Distant rows exchange segments, so this needs a full epoch. A large corpus is estimated from a prefix.
    """
    if corpus.token_count > MAX_AUDITED_TOKENS:
        corpus = Corpus(
            [_take_first_documents(split, MAX_AUDITED_TOKENS / corpus.token_count) for split in corpus.splits],
            corpus.tokenizer,
        )
    planner = RowPlanner(corpus, config)
    row_count = sum(planner.rows_per_epoch)
    groups = (np.arange(start, min(start + ROWS_PER_GROUP, row_count)) for start in range(0, row_count, ROWS_PER_GROUP))
    plans = [planner.plan_rows(seed, positions_B, planner.rows_per_epoch) for positions_B in groups]
    starts_N = np.concatenate([plan.starts_BSG[plan.lengths_BSG > 0] for plan in plans])
    lengths_N = np.concatenate([plan.lengths_BSG[plan.lengths_BSG > 0] for plan in plans])
    order_N = np.argsort(starts_N)
    max_ends_N = np.maximum.accumulate((starts_N + lengths_N)[order_N])
    covered_count = (max_ends_N - np.maximum(starts_N[order_N], np.append(0, max_ends_N[:-1]))).sum()
    return {
        "text_used": float(covered_count / corpus.token_count),
        "text_repeated": float(1 - covered_count / lengths_N.sum()),
    }


def _take_first_documents(split: StoreSplit, fraction: float) -> StoreSplit:
    """About the first `fraction` of `split`, with at least two documents if it has that many."""
    prefix = copy.copy(split)
    prefix.document_count = min(
        int(split.find_document_index(np.array(int(split.token_count * fraction)))) + 2, split.document_count
    )
    prefix.token_count = int(split.get_document_bounds(np.array(prefix.document_count - 1))[1])
    prefix.sentence_count = int(split.find_sentence_index(np.array(prefix.token_count - 1))) + 1
    return prefix


def _compute_length_percentiles(
    sources: Sequence[tuple[int, Callable[[Array], tuple[Array, Array]]]],
) -> dict[str, int]:
    """Percentiles of document or sentence lengths, from a strided sample above `MAX_LENGTH_SAMPLES`."""
    stride = math.ceil(sum(count for count, _ in sources) / MAX_LENGTH_SAMPLES)
    lengths_N = np.concatenate(
        [np.diff(get_bounds(np.arange(0, count, stride)), axis=0)[0] for count, get_bounds in sources]
    )
    percentiles = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
    return {name: int(np.percentile(lengths_N, percentile)) for name, percentile in percentiles.items()}
