"""The Transformer (Vaswani et al. 2017): an encoder, and a decoder that attends to it, sharing one embedding."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models import kernels
from bertjax.models.baselines.decoder import DecoderLayer, KVCache, sample_dropout_seeds
from bertjax.models.baselines.language_head import TranslationInputs, gather_features
from bertjax.models.bert import EncoderLayer, make_dropout_spec
from bertjax.models.heads import VocabularyLogits
from bertjax.models.layers import ConfiguredModule


def compute_sinusoids(positions_BL: Array, hidden_size: int) -> Array:
    angles_BLK = positions_BL[..., None] / 10_000 ** (jnp.arange(0, hidden_size, 2) / hidden_size)
    return jnp.stack([jnp.sin(angles_BLK), jnp.cos(angles_BLK)], axis=-1).reshape(*positions_BL.shape, hidden_size)


class Seq2SeqEmbeddings(ConfiguredModule):
    def setup(self) -> None:
        config = self.config
        self.words_VD = self.param(
            "words", nn.initializers.normal(config.width**-0.5), (config.vocab_size, config.width)
        )

    def __call__(self, ids_BL: Array, positions_BL: Array, seeds_1: Array | None = None) -> Array:
        config = self.config
        embedded_BLD = kernels.gather_embeddings(self.words_VD, ids_BL, self.dtype, backend=self.backend)
        x_BLD = (embedded_BLD * config.width**0.5 + compute_sinusoids(positions_BL, config.width)).astype(self.dtype)
        return kernels.dropout(x_BLD, make_dropout_spec(config.dropout, seeds_1, 0))

    def compute_tied_logits(self, x_BLD: Array) -> VocabularyLogits:
        return VocabularyLogits(x_BLD, self.words_VD, jnp.zeros(self.config.vocab_size), self.backend)


class Seq2SeqTransformer(ConfiguredModule):
    def setup(self) -> None:
        config = self.config
        encoder = nn.remat(EncoderLayer) if config.remat else EncoderLayer
        decoder = nn.remat(DecoderLayer) if config.remat else DecoderLayer
        self.embeddings = Seq2SeqEmbeddings(config)
        layers: list[Any] = [encoder(config, index) for index in range(config.layers)]
        self.layer = layers + [decoder(config) for _ in range(config.layers)]

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        """Run only the encoder."""
        seeds = sample_dropout_seeds(self, train, self.config.layers + 1, 3)
        layers_BLD = [self.embeddings(tokens.ids_BL, tokens.positions_BL, seeds[-1])]
        for layer, seeds_3 in zip(self.layer[: self.config.layers], seeds, strict=False):
            layers_BLD.append(layer(layers_BLD[-1], layers_BLD[-1], tokens, None, seeds_3)[0])
        return gather_features(layers_BLD, tokens)

    def encode_source(self, source: Tokens, *, train: bool = False) -> list[KVCache]:
        """Encode `source`, and return the cross-attention keys and values of each decoder layer."""
        x_BLD = self(source, train=train).tokens_BLD
        return [layer.source_attention.project_keys_and_values(x_BLD) for layer in self.layer[self.config.layers :]]

    def decode_target(self, pairs: TranslationInputs, *, train: bool = False) -> VocabularyLogits:
        """The next-token logits at each target position."""
        source, target = pairs
        memories = self.encode_source(source, train=train)
        indices_L = jnp.arange(target.ids_BL.shape[1])
        sequences_BQ1 = target.sequences_BL[..., None]
        causal_mask_BQL = (sequences_BQ1 == target.sequences_BL[:, None]) & (indices_L <= indices_L[:, None])
        source_mask_BQL = sequences_BQ1 == source.sequences_BL[:, None]

        seeds = sample_dropout_seeds(self, train, self.config.layers + 1, 5)
        x_BLD = self.embeddings(target.ids_BL, target.positions_BL, seeds[-1])
        for layer, memory, seeds_5 in zip(self.layer[self.config.layers :], memories, seeds, strict=False):
            x_BLD, _ = layer(x_BLD, causal_mask_BQL, (memory, source_mask_BQL), seeds_5)
        return self.embeddings.compute_tied_logits(x_BLD)

    def decode_step(
        self, ids_B: Array, position: Array, cache: list[KVCache], memories: list[KVCache], valid_BL: Array
    ) -> tuple[Array, list[KVCache]]:
        """Decode one token per row. Returns the next-token logits [B, V] and the new cache."""
        causal_mask_11L = jnp.arange(cache[0].keys_BLHK.shape[1])[None, None] <= position
        x_B1D, new_cache = self.embeddings(ids_B[:, None], jnp.full((1, 1), position)), []
        for layer, layer_cache, memory in zip(self.layer[self.config.layers :], cache, memories, strict=True):
            x_B1D, layer_cache = layer(x_B1D, causal_mask_11L, (memory, valid_BL[:, None]), None, layer_cache, position)
            new_cache.append(layer_cache)
        return self.embeddings.compute_tied_logits(x_B1D).compute_logits()[:, 0], new_cache
