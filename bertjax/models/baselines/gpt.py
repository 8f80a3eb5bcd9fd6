"""GPT (Radford et al. 2018): BERT's layers with causal attention."""

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models import kernels
from bertjax.models.baselines.decoder import DecoderLayer, KVCache, sample_dropout_seeds
from bertjax.models.baselines.language_head import gather_features
from bertjax.models.bert import EncoderLayer, make_dropout_spec
from bertjax.models.heads import VocabularyLogits
from bertjax.models.initializers import default_init
from bertjax.models.layers import ConfiguredModule
from bertjax.models.task_head import make_sequence_mask


class GptEmbeddings(ConfiguredModule):
    """Token and learned position embeddings. Unlike BERT's, they have no segment embeddings and no layer norm."""

    def setup(self) -> None:
        config = self.config
        self.words_VD = self.param("words", default_init, (config.vocab_size, config.width))
        self.positions_PD = self.param("positions", default_init, (config.max_positions, config.width))

    def __call__(self, ids_BL: Array, positions_BL: Array) -> Array:
        embedded_BLD = kernels.gather_embeddings(self.words_VD, ids_BL, self.dtype, backend=self.backend)
        return embedded_BLD + kernels.gather_embeddings(
            self.positions_PD, positions_BL, self.dtype, backend=self.backend
        )

    def compute_tied_logits(self, x_BLD: Array) -> VocabularyLogits:
        return VocabularyLogits(x_BLD, self.words_VD, jnp.zeros(self.config.vocab_size), self.backend)


class Gpt(ConfiguredModule):
    def setup(self) -> None:
        layer_class = nn.remat(EncoderLayer) if self.config.remat else EncoderLayer
        self.embeddings = GptEmbeddings(self.config)
        self.layer = [layer_class(self.config, index) for index in range(self.config.layers)]

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        seeds = sample_dropout_seeds(self, train, self.config.layers + 1, 3)
        x_BLD = self.embeddings(tokens.ids_BL, tokens.positions_BL)
        layers_BLD = [kernels.dropout(x_BLD, make_dropout_spec(self.config.dropout, seeds[-1], 0))]
        for layer, seeds_3 in zip(self.layer, seeds, strict=False):
            layers_BLD.append(layer(layers_BLD[-1], layers_BLD[-1], tokens, None, seeds_3)[0])
        # Only the last token attends to the entire text: the final [SEP] is the paper's "extract" token.
        ends_BS = tokens.starts_BS + jnp.maximum(make_sequence_mask(tokens).sum(-1) - 1, 0)
        return gather_features(layers_BLD, tokens, kernels.gather_positions(layers_BLD[-1], ends_BS))

    def compute_lm_logits(self, x_BLD: Array, *, train: bool = False) -> tuple[VocabularyLogits]:
        return (self.embeddings.compute_tied_logits(x_BLD),)


class CachedGpt(ConfiguredModule):
    """`Gpt` with a key/value cache, for incremental decoding. It uses the same parameters."""

    def setup(self) -> None:
        self.embeddings = GptEmbeddings(self.config)
        self.layer = [DecoderLayer(self.config) for _ in range(self.config.layers)]

    def __call__(
        self, ids_BQ: Array, position: Array, cache: list[KVCache], last_index: Array = -1
    ) -> tuple[Array, list[KVCache]]:
        """Decode `ids_BQ`, starting at `position`. Returns the logits [B, V] at `last_index`, and the new cache."""
        positions_1Q = position + jnp.arange(ids_BQ.shape[1])[None]
        causal_mask_1QL = jnp.arange(cache[0].keys_BLHK.shape[1]) <= positions_1Q[..., None]
        x_BQD, new_cache = self.embeddings(ids_BQ, positions_1Q), []
        for layer, layer_cache in zip(self.layer, cache, strict=True):
            x_BQD, layer_cache = layer(x_BQD, causal_mask_1QL, cache=layer_cache, position=position)
            new_cache.append(layer_cache)
        return self.embeddings.compute_tied_logits(x_BQD[:, last_index][:, None]).compute_logits()[:, 0], new_cache
