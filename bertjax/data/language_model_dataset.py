"""Language-model rows: fixed-length windows over the concatenated documents, each followed by [SEP]."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.types import Array, Batch, Tokens
from bertjax.data import validation
from bertjax.data.rng import RngStream, fold_in, make_key, sample_integers
from bertjax.data.shuffling import interleave_sources, permute_indices
from bertjax.data.store import Store, StoreSplit

_DIRECTION_OFFSETS = {"next": 1, "previous": -1}


def get_neighbor_tokens(tokens: Tokens, direction: str) -> tuple[Array, Array]:
    """Each token's "next" or "previous" neighbor, and whether the neighbor is in the same sequence."""
    step, sequence_ids_BL = _DIRECTION_OFFSETS[direction], tokens.sequences_BL
    neighbor_sequence_ids_BL = np.roll(np.pad(sequence_ids_BL, ((0, 0), (0, 1))), -step, axis=1)[:, :-1]
    return np.roll(tokens.ids_BL, -step, axis=1), (sequence_ids_BL > 0) & (sequence_ids_BL == neighbor_sequence_ids_BL)


class TokenStream:
    """One split of a store, indexed as if a [SEP] followed each document."""

    def __init__(self, split: StoreSplit, sep_id: int) -> None:
        self.split, self.sep_id, self.token_count = split, sep_id, split.token_count + split.document_count

    def read_tokens(self, positions: Array) -> Array:
        # Bisect on the memory-mapped offsets, because a shifted copy would grow with the corpus.
        low, high = np.zeros_like(positions), np.full_like(positions, self.split.document_count - 1)
        for _ in range(self.split.document_count.bit_length()):
            middle = (low + high + 1) // 2
            is_before = self.split.get_document_bounds(middle)[0] + middle <= positions
            low, high = np.where(is_before, middle, low), np.where(is_before, high, middle - 1)
        offsets, ends = positions - low, self.split.get_document_bounds(low)[1]
        return np.where(offsets < ends, self.split.read_tokens(np.minimum(offsets, ends - 1)), self.sep_id)


class LanguageModelDataset:
    """A `Dataset`. A row is [CLS], a window and [SEP], and each token of the window is a target in each direction."""

    def __init__(
        self,
        stores: Sequence[Store],
        length: int,
        directions: Sequence[str],
        *,
        weights: Sequence[float] | None = None,
        split: Literal["train", "held_out", "all"] = "train",
    ) -> None:
        validation.validate_stores(stores, weights)
        self.tokenizer, self.window_length, self.directions = stores[0].tokenizer, length - 2, directions
        names = ("train", "held_out") if split == "all" else (split,)
        sources = [(index, getattr(store, name)) for index, store in enumerate(stores) for name in names]
        sources = [(index, source) for index, source in sources if source.token_count]
        if not sources and split != "held_out":
            raise DataError("There is no text: every document is empty. Check --text.")
        self.streams = [TokenStream(source, self.tokenizer.sep_id) for _, source in sources]
        self.rows_per_epoch = [math.ceil(stream.token_count / self.window_length) for stream in self.streams]
        # `interleave_sources` multiplies the weights, so they are scaled to avoid int64 overflow.
        raw_weights = [weights[index] for index, _ in sources] if weights else self.rows_per_epoch
        self._mixture_weights = [max(1, round(2**20 * weight / sum(raw_weights))) for weight in raw_weights]
        identity = [[store.fingerprint for store in stores], length, directions, self._mixture_weights, split]
        self.fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    def __len__(self) -> int:
        return sum(self.rows_per_epoch)

    def count_tokens(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch.inputs.sequences_BL))

    def batch(self, seed: int, start: int, size: int, rows: slice = slice(None)) -> Batch:
        sources_B, counts_B = interleave_sources(np.arange(start, start + size)[rows], self._mixture_weights)
        ids_BW = np.zeros((len(sources_B), self.window_length), np.int32)
        for source, (stream, count) in enumerate(zip(self.streams, self.rows_per_epoch, strict=True)):
            epochs, indices = np.divmod(counts_B[sources_B == source], count)
            key = fold_in(make_key(seed), source)
            # Each epoch has its own permutation and window offset.
            starts = permute_indices(indices, count, fold_in(key, RngStream.ORDER, epochs)) * self.window_length
            starts += sample_integers(stream.token_count, key, RngStream.SHIFT, epochs)
            ids_BW[sources_B == source] = stream.read_tokens(
                (starts[:, None] + np.arange(self.window_length)) % stream.token_count
            )
        return self._add_special_tokens(ids_BW, np.full(len(ids_BW), self.window_length))

    def iterate_epoch(self, batch_size: int, max_rows: int) -> Iterator[Batch]:
        """Yield every token once, or `max_rows` evenly spaced rows if the epoch has more."""
        selected_N = np.linspace(0, len(self), min(max_rows, len(self)), endpoint=False).astype(np.int64)
        row_offsets_K = np.cumsum([0, *self.rows_per_epoch])
        for start in range(0, len(selected_N), batch_size):
            ids_BW, lengths_B = np.zeros((batch_size, self.window_length), np.int32), np.zeros(batch_size, np.int64)
            batch_rows_N = selected_N[start : start + batch_size]
            for stream, low, high in zip(self.streams, row_offsets_K, row_offsets_K[1:], strict=False):
                indices = np.flatnonzero((low <= batch_rows_N) & (batch_rows_N < high))
                positions = (batch_rows_N[indices, None] - low) * self.window_length + np.arange(self.window_length)
                ids_BW[indices], lengths_B[indices] = (
                    stream.read_tokens(positions % stream.token_count),
                    (positions < stream.token_count).sum(-1),
                )
            yield self._add_special_tokens(ids_BW, lengths_B)

    def _add_special_tokens(self, ids_BW: Array, lengths_B: Array) -> Batch:
        tokenizer, positions_L, ends_B1 = self.tokenizer, np.arange(self.window_length + 2), lengths_B[:, None] + 1
        is_valid_BL, is_text_BL = (positions_L <= ends_B1) & (ends_B1 > 1), (positions_L > 0) & (positions_L < ends_B1)
        special_ids_BL = np.where(
            is_valid_BL, np.where(positions_L, tokenizer.sep_id, tokenizer.cls_id), tokenizer.pad_id
        )
        ids_BL = np.where(is_text_BL, np.pad(ids_BW, ((0, 0), (1, 1))), special_ids_BL)
        fields = (ids_BL, 0 * ids_BL, positions_L * is_valid_BL, is_valid_BL, 0 * ends_B1)
        tokens = Tokens(*(field.astype(np.int32) for field in fields))
        # The added [CLS] and [SEP] occur at arbitrary offsets in the text, so they are never targets.
        weights = {
            name: np.roll(is_text_BL, -_DIRECTION_OFFSETS[name], axis=1).astype(np.float32) for name in self.directions
        }
        return Batch(tokens, {name: get_neighbor_tokens(tokens, name)[0] for name in self.directions}, weights)
