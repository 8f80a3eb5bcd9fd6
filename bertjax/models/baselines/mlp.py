"""A linear model or multilayer perceptron over a bag of words, with counts or TF-IDF weights.

P indexes the two texts of a pair, each with its own bag. For a single text, the second bag is empty.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models.baselines.config import BagConfig, MlpConfig
from bertjax.models.baselines.embeddings import WordEmbeddings, apply_dropout


class BagOfWords(nn.Module):
    config: BagConfig

    @nn.compact
    def __call__(self, tokens: Tokens) -> tuple[Array, Array]:
        """The bags [B, P, V], and each token's contribution to them [B, P, L]."""
        # Computed from the training text and never trained. Special tokens have weight 0.
        weights_V = jax.lax.stop_gradient(self.param("weights", nn.initializers.ones, self.config.vocab_size))
        mask_BPL = (tokens.types_BL[:, None] == jnp.arange(2)[:, None]) & (tokens.sequences_BL[:, None] > 0)
        token_weights_BPL = mask_BPL * weights_V[tokens.ids_BL][:, None]
        bags_BPV = jax.vmap(lambda ids_L, weights_PL: jnp.zeros((2, len(weights_V))).at[:, ids_L].add(weights_PL))(
            tokens.ids_BL, token_weights_BPL
        )
        if self.config.weighting == "counts":
            return bags_BPV, token_weights_BPL
        norms_BP1 = jnp.maximum(jnp.linalg.norm(bags_BPV, axis=-1, keepdims=True), 1e-6)
        return bags_BPV / norms_BP1, token_weights_BPL / norms_BP1


class Mlp(nn.Module):
    config: MlpConfig

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        config, width = self.config, self.config.embedding_width
        _, token_weights_BPL = BagOfWords(config, name="bag")(tokens)
        words_BLD = WordEmbeddings(config, name="embeddings")(tokens, train)
        # Equals the bag times the first layer's matrix, but gathers only the rows of the words that occur.
        x_BD = (token_weights_BPL @ words_BLD).reshape(len(words_BLD), 2 * width)
        if config.layers:
            x_BD = nn.relu(x_BD + self.param("bias", nn.initializers.zeros, 2 * width))
        for index in range(config.layers - 1):
            x_BD = nn.relu(nn.Dense(width, name=f"layer_{index}")(apply_dropout(self, x_BD, config.dropout, train)))
        return Features(words_BLD, x_BD[:, None], (words_BLD,))
