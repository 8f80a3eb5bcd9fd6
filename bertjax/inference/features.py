"""BERT as a feature extractor: a vector for every token of a text of any length, from any layers."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np

from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.types import Array, Module, Tokens
from bertjax.data.sequence_packing import Encoded
from bertjax.inference.engine import ProgressCallback
from bertjax.inference.predictor import Predictor, TextOrPair
from bertjax.text.tokenizer import Tokenizer


def extract_token_features(
    predictor: Predictor, texts_or_pairs: Sequence[TextOrPair], layers: Any, on_progress: ProgressCallback
) -> list[Array]:
    """For each input, an array [tokens, layers, hidden size]. `layers` is an index, several indices, or "all"."""
    requested_layers = (
        layers if isinstance(layers, str) else tuple(layers) if isinstance(layers, Iterable) else (layers,)
    )

    def stack_layers(module: Module, tokens: Tokens) -> Array:
        features = module.encoder(tokens)
        outputs = features.layers_BLD or (features.tokens_BLD,)
        count = len(outputs)
        layer_indices: Any = range(count) if requested_layers == "all" else requested_layers
        require(
            len(layer_indices) and all(layer in range(-count, count) for layer in layer_indices),
            f'layers={layers!r} should be "all", or numbers from 0 (the embeddings) to {count - 1}.',
        )
        return jnp.stack([outputs[int(layer)] for layer in layer_indices], axis=2)

    max_length = predictor.config.longest or predictor.max_length
    windows = [list(_split_windows(sequence, max_length)) for sequence in predictor.encode_untruncated(texts_or_pairs)]
    if overlong_count := sum(len(text_windows) > 1 for text_windows in windows):
        log_info(
            f"{overlong_count:,} of {len(windows):,} texts are longer than {max_length} tokens, "
            "so they are read in windows."
        )
    engine = predictor.get_engine(("features", requested_layers), stack_layers, per_token=True)
    outputs = iter(engine([window for text_windows in windows for window, _ in text_windows], on_progress))
    return [np.concatenate([next(outputs)[rows] for _, rows in text_windows]) for text_windows in windows]


def _split_windows(sequence: Encoded, max_length: int) -> Iterator[tuple[Encoded, slice]]:
    """Overlapping windows, and the rows to use from each. A token is taken from the window where it is most central."""
    if len(sequence.ids) <= max_length or sequence.second:  # The engine rejects a pair that is too long.
        yield sequence, slice(None)
        return
    (cls, *ids, sep), capacity = sequence.ids, max_length - 2
    starts = [*range(0, len(ids) - capacity, max(1, capacity // 2)), len(ids) - capacity]
    boundaries = [-1, *((left + right + capacity) // 2 for left, right in pairwise(starts)), len(ids) + 1]
    for start, (first, stop) in zip(starts, pairwise(boundaries), strict=True):
        yield Encoded([cls, *ids[start : start + capacity], sep]), slice(first - start + 1, stop - start + 1)


def iterate_word_spans(tokenizer: Tokenizer, text_or_pair: TextOrPair) -> Iterator[tuple[str, slice]]:
    """Each word's original text, and the slice of its tokens in the encoded sequence."""
    texts, offset = [text_or_pair] if isinstance(text_or_pair, str) else text_or_pair, 1
    for text, (ids, offsets) in zip(texts, tokenizer.encode_with_offsets(texts, specials=True), strict=True):
        starts = np.flatnonzero(tokenizer.mark_word_starts(ids)).tolist()
        for first, stop in pairwise([*starts, len(ids)]):
            yield text[offsets[first][0] : offsets[stop - 1][1]].strip(), slice(offset + first, offset + stop)
        offset += len(ids) + tokenizer.options.separator_count
