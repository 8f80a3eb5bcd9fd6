"""Parameter initializers. They do not affect what a checkpoint's weights compute."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from bertjax.core.types import Array
from bertjax.models.config import ModelConfig, compute_rotary_frequencies

INIT_STDDEV = 0.02
default_init = nn.initializers.truncated_normal(INIT_STDDEV)  # Truncated at 2 sigma and not rescaled, as published.

# For model.position_start=neighbours.
_NEIGHBOR_OFFSETS = (-1, 1)  # The relative position that each of a layer's first heads initially attends to.
_POSITION_CHANNEL_COUNT = 32  # Small, so that the position signal dominates the token signal in each channel.
_PEAK_SCORE = 10.0  # The attention score at that relative position.
_ROTARY_PEAK_SCORE = 20.0  # Rotary frequencies are lower, so their peak is broader.
_VARIANCE_FRACTION = 0.4  # The fraction of the summed embeddings' variance in the channels that those heads use.
_CONSTANT_CHANNEL_SIGNS = np.array([1, -1], np.float32)  # Opposite, because layer norm subtracts the mean.


def make_token_embedding_init(config: ModelConfig) -> nn.initializers.Initializer:
    """With rotary positions and `neighbours`, the first two channels are initialized equally for all tokens."""
    if (config.positions, config.position_start) != ("rotary", "neighbours"):
        return default_init
    # Truncation scales the standard deviation by 0.88.
    magnitude = 0.88 * INIT_STDDEV * np.sqrt(_VARIANCE_FRACTION / (1 - _VARIANCE_FRACTION) * config.width / 2)
    return lambda key, shape: default_init(key, shape).at[:, :2].set(magnitude * _CONSTANT_CHANNEL_SIGNS)


def make_position_embedding_init(config: ModelConfig) -> nn.initializers.Initializer:
    if config.position_start == "random":
        return default_init
    if config.position_start == "sinusoidal":
        return partial(_init_sinusoids, np.geomspace(np.pi / 2, 0.01, -(-config.width // 2)))
    return partial(_init_sinusoids, _compute_neighbor_frequencies(config))


def make_attention_init(config: ModelConfig, layer: int, name: str) -> nn.initializers.Initializer:
    """With `neighbours`, two heads' queries and keys are sinusoids of the position, the query's shifted by one token.

    With random initialization, the loss stays at the context-free baseline for thousands of steps, until a head learns
    to attend to adjacent tokens. The upper layers stay random, so that even a two-head model has global heads.
    """
    if config.position_start != "neighbours" or layer >= config.layers / 2 or name not in ("query", "key"):
        return default_init
    compute_weights = (
        _compute_learned_position_weights if config.positions == "learned" else _compute_rotary_position_weights
    )
    heads_CK = [
        compute_weights(config, offset * (name == "query")) for offset in _NEIGHBOR_OFFSETS[: config.live_heads]
    ]
    added_CE = np.concatenate(heads_CK, axis=1).astype(np.float32)  # A small constant in the compiled executable.
    return lambda key, shape: default_init(key, shape).at[: added_CE.shape[0], : added_CE.shape[1]].add(added_CE)


def _compute_learned_position_weights(config: ModelConfig, offset: int) -> np.ndarray:
    """One head's weights on the sinusoidal channels of the position embedding."""
    frequencies, head_dim = _compute_neighbor_frequencies(config), config.width // config.heads
    gain = np.sqrt(_PEAK_SCORE * np.sqrt(head_dim) / (_VARIANCE_FRACTION * config.width))
    cos, sin = (np.diag(sinusoid(frequencies * offset)) for sinusoid in (np.cos, np.sin))
    return np.pad(gain * np.block([[cos, -sin], [sin, cos]]), ((0, 0), (0, head_dim - 2 * len(frequencies))))


def _compute_rotary_position_weights(config: ModelConfig, offset: int) -> np.ndarray:
    """One head's weights on the constant channels. Only the highest rotary frequencies are used."""
    head_dim = config.width // config.heads
    frequencies = np.array(compute_rotary_frequencies(head_dim))
    is_used = frequencies > 0.11
    gain = np.sqrt(_ROTARY_PEAK_SCORE * np.sqrt(head_dim) / (is_used.sum() * 2 * _VARIANCE_FRACTION * config.width))
    return gain * np.outer(
        _CONSTANT_CHANNEL_SIGNS, [is_used * sinusoid(frequencies * offset) for sinusoid in (np.cos, np.sin)]
    )


def _compute_neighbor_frequencies(config: ModelConfig) -> np.ndarray:
    return np.geomspace(2.2, 0.05, min(_POSITION_CHANNEL_COUNT, config.width // config.heads) // 2)


def _init_sinusoids(frequencies: np.ndarray, _key: Array, shape: tuple[int, int]) -> Array:
    """Sines, then cosines, zero-padded to the hidden size."""
    angles = np.arange(shape[0])[:, None] * frequencies
    embedding = np.concatenate([np.sin(angles), np.cos(angles), np.zeros(shape)], axis=1)[:, : shape[1]]
    return jnp.asarray(embedding * INIT_STDDEV / embedding.std(), jnp.float32)
