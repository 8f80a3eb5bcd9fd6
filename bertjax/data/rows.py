"""Pre-training batches as a pure function of the seed and the number of rows consumed.

`planner` locates a row's text: `shuffling` samples a window, `packing` splits it into chunks, and `pairs` splits each
chunk into segments A and B. Then `packing` builds the input arrays, and `masking` selects the targets.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from bertjax.core.config import require, to_dict
from bertjax.core.types import Array, Batch, Tokens
from bertjax.data import validation
from bertjax.data.config import RowsConfig
from bertjax.data.corpus import Corpus
from bertjax.data.masking import mask_tokens
from bertjax.data.packing import SegmentPlan, build_token_rows
from bertjax.data.planner import ROWS_PER_GROUP, RowPlanner, derive_row_keys
from bertjax.data.rng import RngStream, fold_in, make_key, sample_integers, sample_uniform
from bertjax.data.store import Store
from bertjax.text.ragged import concatenate_ranges
from bertjax.text.tokenizer import Tokenizer, WordPiece

VERSION = 1  # Increment when the same seed would produce different batches, so that resuming detects it.
TOKENS_PER_BLOCK = 1 << 15  # Keeps the intermediate arrays in the CPU cache.


class Rows:
    """A thread-safe `Dataset` of packed and masked rows.

    Args:
        stores: Token stores with the same vocabulary.
        config: The sequence length, sentence-pair objective and masking.
        weights: Unnormalized mixture weights of the stores. By default, proportional to their sizes.
        split: "all" combines the training and validation splits.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        config: RowsConfig,
        *,
        weights: Sequence[float] | None = None,
        split: Literal["train", "held_out", "all"] = "train",
    ) -> None:
        require(split in ("train", "held_out", "all"), f"There is no split {split}. Choose train, held_out or all.")
        validation.validate_stores(stores, weights)
        self.stores, self.config, self.tokenizer = tuple(stores), config, stores[0].tokenizer
        names = ("train", "held_out") if split == "all" else (split,)
        sources = [(index, getattr(store, name)) for index, store in enumerate(stores) for name in names]
        self.corpus = Corpus([source for _, source in sources if source.token_count], self.tokenizer)
        validation.validate_corpus(stores, self.corpus, config, split)
        self._planner = RowPlanner(self.corpus, config)

        store_indices_K = np.array([index for index, source in sources if source.token_count])
        self.store_row_counts = np.bincount(store_indices_K, self._planner.rows_per_epoch, len(stores))  # Per epoch.
        self._mixture_weights = self._planner.rows_per_epoch
        if weights is not None:
            fractions_K = (
                np.divide(weights, sum(weights))[store_indices_K]
                * self._planner.rows_per_epoch
                / self.store_row_counts[store_indices_K]
            )
            self._mixture_weights = tuple(max(1, round(fraction * 2**30)) for fraction in fractions_K)
        self.store_fractions = np.bincount(store_indices_K, self._mixture_weights, len(stores)) / sum(
            self._mixture_weights
        )

        config_values = {field.name: to_dict(config)[field.name] for field in dataclasses.fields(RowsConfig)}
        identity = [VERSION, [store.fingerprint for store in stores], split, self._mixture_weights, config_values]
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def token_counts(self) -> Array:
        """The count of each id in the training text, with each store weighted by its sampling rate."""
        counts_KV = np.array([store.token_counts for store in self.stores])
        rates_K = self.store_fractions / np.maximum(self.store_row_counts, 1)
        return np.round(rates_K / rates_K[rates_K > 0].min() @ counts_KV).astype(np.int64)

    def __len__(self) -> int:
        return sum(self._planner.rows_per_epoch)

    def batch(self, seed: int, start: int, size: int, rows: slice = slice(None)) -> Batch[Tokens]:
        """This host's slice `rows` of the global batch of `size` rows that starts at row index `start`."""
        return self._build_batch(seed, np.arange(start, start + size)[rows], self._mixture_weights)

    def one_pass(self, seed: int, batch_size: int, max_rows: int | None = None) -> Iterator[Batch[Tokens]]:
        """Yield each row of every store's first epoch once, or a deterministic sample of `max_rows` rows."""
        row_count = len(self) if max_rows is None else min(len(self), max_rows)
        for start in range(0, row_count, batch_size):
            positions_B = np.arange(start, start + batch_size)
            # Padding rows repeat the last row, so that no row has an empty attention mask.
            batch = self._build_batch(seed, np.minimum(positions_B, row_count - 1), self._planner.rows_per_epoch)
            is_valid_B1 = positions_B[:, None] < row_count
            yield batch._replace(weights={term: weights * is_valid_B1 for term, weights in batch.weights.items()})

    def count_tokens(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch.inputs.sequences_BL))

    def collect_warnings(self) -> list[str]:
        """Warnings about the corpus, and about config fields that have no effect on it."""
        sample_plan = self._planner.plan_rows(0, np.arange(ROWS_PER_GROUP), self._mixture_weights)
        return validation.collect_warnings(self.stores, self.corpus, self.config, sample_plan)

    def _build_batch(self, seed: int, positions_B: Array, mixture_weights: tuple[int, ...]) -> Batch[Tokens]:
        plan, keys_B = self._planner.plan_rows(seed, positions_B, mixture_weights), derive_row_keys(seed, positions_B)
        block_size = max(TOKENS_PER_BLOCK // self.config.max_length, 1)
        blocks = [slice(start, start + block_size) for start in range(0, max(len(positions_B), 1), block_size)]
        return _concatenate_batches(
            [self._read_block(SegmentPlan(*(array[block] for array in plan)), keys_B[block]) for block in blocks]
        )

    def _read_block(self, plan: SegmentPlan, keys_B: Array) -> Batch[Tokens]:
        segments = plan.starts_BSG.ravel(), plan.lengths_BSG.ravel()
        annotation_type = self.config.masking.annotation_type
        annotations_T = self.corpus.get_annotation_ids(annotation_type, *segments) if annotation_type else None
        return _assemble_batch(
            plan,
            self.corpus.read_tokens(concatenate_ranges(*segments)),
            self.config,
            self.tokenizer,
            keys_B,
            annotations_T,
        )


def _assemble_batch(
    plan: SegmentPlan,
    text_T: Array,
    config: RowsConfig,
    tokenizer: Tokenizer,
    keys_B: Array,
    annotations_T: Array = None,
) -> Batch[Tokens]:
    tokens, is_text_BL = build_token_rows(plan, text_T, tokenizer, config.max_length)
    annotations_BL = None
    if annotations_T is not None:
        annotations_BL = np.full(is_text_BL.shape, -1)
        annotations_BL[is_text_BL] = annotations_T
    tokens, targets_BM, weights_BM = mask_tokens(tokens, is_text_BL, config, tokenizer, keys_B, annotations_BL)
    targets, weights = {"mlm": targets_BM}, {"mlm": weights_BM}
    if config.pairs != "none":
        targets["nsp"], weights["nsp"] = plan.labels_BS, (plan.sequence_lengths_BS > 0).astype(np.float32)
    return Batch(tokens, targets, weights)


def _concatenate_batches(batches: Sequence[Batch[Tokens]]) -> Batch[Tokens]:
    inputs, targets, weights = zip(*batches, strict=True)
    terms = (
        {term: np.concatenate([mapping[term] for mapping in mappings]) for term in mappings[0]}
        for mappings in (targets, weights)
    )
    return Batch(Tokens(*map(np.concatenate, zip(*inputs, strict=True))), *terms)


def unpack_batch(batch: Batch[Tokens], pad_id: int = 0) -> Batch[Tokens]:
    """Unpack to one sequence per row, in order, so that S is 1."""
    tokens = batch.inputs
    sequence_ids_S = np.arange(1, tokens.starts_BS.shape[1] + 1)
    rows_N, indices_N = np.nonzero(sequence_ids_S <= tokens.sequences_BL.max(axis=1, keepdims=True))
    starts_N1, sequence_ids_N1 = tokens.starts_BS[rows_N, indices_N, None], sequence_ids_S[indices_N, None]
    sequences_NL = tokens.sequences_BL[rows_N]

    def move_to_front(values_NX: Array, mask_NX: Array, padding: int = 0) -> Array:
        order_NX = np.argsort(~mask_NX, axis=1, kind="stable")
        return np.take_along_axis(np.where(mask_NX, values_NX, padding), order_NX, axis=1).astype(values_NX.dtype)

    in_sequence_NL = sequences_NL == sequence_ids_N1
    positions_NM, weights_NM = np.asarray(tokens.slots_BM)[rows_N], batch.weights["mlm"][rows_N]
    in_sequence_NM = (np.take_along_axis(sequences_NL, positions_NM, axis=1) == sequence_ids_N1) & (weights_NM > 0)
    inputs = Tokens(
        move_to_front(tokens.ids_BL[rows_N], in_sequence_NL, pad_id),
        move_to_front(tokens.types_BL[rows_N], in_sequence_NL),
        move_to_front(tokens.positions_BL[rows_N], in_sequence_NL),
        move_to_front(np.ones_like(sequences_NL), in_sequence_NL),
        np.zeros_like(starts_N1),
        move_to_front(positions_NM - starts_N1, in_sequence_NM),
    )
    targets, weights = (
        {
            term: move_to_front(values[rows_N], in_sequence_NM) if term == "mlm" else values[rows_N, indices_N, None]
            for term, values in terms.items()
        }
        for terms in (batch.targets, batch.weights)
    )
    return Batch(inputs, targets, weights)


def sequences(batch: Batch[Tokens]) -> list[dict[str, Any]]:
    """Each sequence as built-in types, omitting padding rows. `is_next` is present only with sentence pairs."""
    tokens, targets, weights = unpack_batch(batch)
    examples = []
    for row in np.flatnonzero(weights["mlm"].any(axis=1)):
        is_valid_L, is_target_M = tokens.sequences_BL[row] > 0, weights["mlm"][row] > 0
        examples.append(
            {
                "input_ids": tokens.ids_BL[row, is_valid_L].tolist(),
                "token_type_ids": tokens.types_BL[row, is_valid_L].tolist(),
                "masked_positions": np.asarray(tokens.slots_BM)[row, is_target_M].tolist(),
                "masked_ids": targets["mlm"][row, is_target_M].tolist(),
            }
            | ({"is_next": bool(targets["nsp"][row, 0] == 0)} if "nsp" in targets else {})
        )
    return examples


def make_synthetic_batch(
    config: RowsConfig, vocab_size: int, rows: int, seed: int, *, lengths: Literal["full", "mixed"] = "full"
) -> Batch[Tokens]:
    """A batch of random tokens without padding, in the shapes of a real batch, for benchmarks."""
    require(lengths in ("full", "mixed"), f"lengths={lengths} is not known. Choose full or mixed.")
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    require(vocab_size > len(specials), f"vocab_size={vocab_size} must exceed the {len(specials)} special tokens.")
    tokenizer = WordPiece(specials + [f"w{index}" for index in range(len(specials), vocab_size)], cased=False)
    keys_B = fold_in(make_key(seed), RngStream.SYNTHETIC, np.arange(rows))
    length, indices_S = config.max_length, np.arange(config.max_sequences_per_row)
    lengths_BS = np.full((rows, len(indices_S)), length)
    if lengths == "mixed":
        # Approximates Wikipedia paragraphs: about a quarter fill a row, and the rest follow Beta(1, 2).
        short_lengths_BS = (1 - np.sqrt(sample_uniform(keys_B[:, None], RngStream.SHORT_LENGTH, indices_S))) * length
        is_short_BS = sample_uniform(keys_B[:, None], RngStream.SHORT, indices_S) >= 0.235
        lengths_BS[:, :-1] = np.where(is_short_BS, np.maximum(short_lengths_BS, 8), length)[:, :-1]
    ends_BS = np.cumsum(lengths_BS, axis=1)
    lengths_BS = np.diff(np.where(ends_BS > length - 8, length, ends_BS), axis=1, prepend=0)

    text_lengths_BS = np.maximum(lengths_BS - config.special_token_count, 0)
    lengths_BSG = (text_lengths_BS[..., None] + np.arange(config.segment_count)) // config.segment_count
    labels_BS = (sample_integers(2, keys_B[:, None], RngStream.LABEL, indices_S) * (text_lengths_BS > 0)).astype(
        np.int32
    )
    samples_T = sample_integers(
        len(tokenizer.regular_ids), make_key(seed), RngStream.SAMPLE, np.arange(text_lengths_BS.sum())
    )
    plan = SegmentPlan(np.zeros_like(lengths_BSG), lengths_BSG, labels_BS)
    return _assemble_batch(plan, tokenizer.regular_ids[samples_T], config, tokenizer, keys_B)
