"""BERT's layer with a key/value cache and cross-attention. Q is the query length and L the key length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models import kernels
from bertjax.models.baselines.pooling import MASKED_VALUE
from bertjax.models.bert import make_dropout_spec
from bertjax.models.kernels import DropoutSpec
from bertjax.models.layers import ConfiguredModule, Dense, FeedForward, LayerNorm


class KVCache(NamedTuple):
    keys_BLHK: Array
    values_BLHK: Array


def make_empty_cache(module: ConfiguredModule, row_count: int, length: int) -> list[KVCache]:
    """A zero-filled key/value cache for each layer."""
    config = module.config
    zeros_BLHK = jnp.zeros((row_count, length, config.heads, config.width // config.heads), module.dtype)
    return [KVCache(zeros_BLHK, zeros_BLHK)] * config.layers


def sample_dropout_seeds(
    module: ConfiguredModule, train: bool, layer_count: int, site_count: int
) -> list[Array | None]:
    """For each of `layer_count` layers, `site_count` dropout seeds, or None if dropout is disabled."""
    use_dropout = train and (module.config.dropout or module.config.attention_dropout)
    return (
        list(jax.random.bits(module.make_rng("dropout"), (layer_count, site_count)))
        if use_dropout
        else [None] * layer_count
    )


class CrossAttention(ConfiguredModule):
    """Attention whose queries may come from a different sequence than its keys and values."""

    def setup(self) -> None:
        self.query, self.key, self.value, self.out = (Dense(self.config, self.config.width) for _ in range(4))

    def project_keys_and_values(self, x_BLD: Array) -> KVCache:
        return KVCache(self._split_heads(self.key(x_BLD)), self._split_heads(self.value(x_BLD)))

    def __call__(self, x_BQD: Array, memory: KVCache, mask_BQL: Array, dropout_spec: DropoutSpec | None) -> Array:
        q_BQHK = self._split_heads(self.query(x_BQD))
        scores_BHQL = jnp.einsum("bqhk,blhk->bhql", q_BQHK, memory.keys_BLHK, preferred_element_type=jnp.float32)
        weights_BHQL = jax.nn.softmax(
            jnp.where(mask_BQL[:, None], scores_BHQL * q_BQHK.shape[-1] ** -0.5, MASKED_VALUE)
        )
        weights_BHQL = kernels.dropout(weights_BHQL, dropout_spec).astype(x_BQD.dtype)
        return self.out(jnp.einsum("bhql,blhk->bqhk", weights_BHQL, memory.values_BLHK).reshape(x_BQD.shape))

    def _split_heads(self, x_BLD: Array) -> Array:
        return x_BLD.reshape(*x_BLD.shape[:2], self.config.heads, -1)


class DecoderLayer(ConfiguredModule):
    """Without `source`, it has exactly the parameters of `bert.EncoderLayer`, under the same names."""

    def setup(self) -> None:
        self.attention, self.attention_norm = CrossAttention(self.config), LayerNorm(self.config)
        self.source_attention, self.source_norm = CrossAttention(self.config), LayerNorm(self.config)
        self.feed_forward, self.feed_forward_norm = FeedForward(self.config), LayerNorm(self.config)

    def __call__(
        self,
        x_BQD: Array,
        mask_BQL: Array,
        source: tuple[KVCache, Array] | None = None,
        seeds_5: Array | None = None,
        cache: KVCache | None = None,
        position: Array = 0,
    ) -> tuple[Array, KVCache]:
        """`source` is the encoder's (keys and values, mask). New keys and values go into `cache` at `position`."""
        dropout_rate, attention_rate = self.config.dropout, self.config.attention_dropout
        key_values = self.attention.project_keys_and_values(x_BQD)
        if cache is not None:
            key_values = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, position, 1), cache, key_values
            )
        update = self.attention(x_BQD, key_values, mask_BQL, make_dropout_spec(attention_rate, seeds_5, 0))
        x_BQD, _ = self.attention_norm.add_and_normalize(
            x_BQD, update, None, make_dropout_spec(dropout_rate, seeds_5, 1)
        )
        if source is not None:
            update = self.source_attention(x_BQD, *source, make_dropout_spec(attention_rate, seeds_5, 2))
            x_BQD, _ = self.source_norm.add_and_normalize(
                x_BQD, update, None, make_dropout_spec(dropout_rate, seeds_5, 3)
            )
        x_BQD, _ = self.feed_forward_norm.add_and_normalize(
            x_BQD, *self.feed_forward(x_BQD), make_dropout_spec(dropout_rate, seeds_5, 4)
        )
        return x_BQD, key_values
