"""ESIM (Chen et al. 2017): encode both texts, align their words, compare each word with its match, and compose."""

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Features, Tokens
from bertjax.models.baselines.config import EsimConfig
from bertjax.models.baselines.embeddings import WordEmbeddings, apply_dropout
from bertjax.models.baselines.pooling import masked_softmax, max_pool, mean_pool
from bertjax.models.baselines.rnn import BidirectionalLayer


class Esim(nn.Module):
    config: EsimConfig

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        config = self.config
        # The premise is 1 and the hypothesis 2. They share a row and the LSTMs, whose state resets between them.
        segments_BL = (1 + tokens.types_BL) * (tokens.sequences_BL > 0)
        words_BLD = WordEmbeddings(config, name="embeddings")(tokens, train)
        x_BLD = encoded_BLD = BidirectionalLayer("lstm", config.width, name="layer_0")(words_BLD, segments_BL)

        if config.align:
            cross_mask_BLL = segments_BL[:, :, None] * segments_BL[:, None] == 2
            aligned_BLD = masked_softmax(x_BLD @ x_BLD.mT, cross_mask_BLL) @ x_BLD
            x_BLD = jnp.concatenate([x_BLD, aligned_BLD, x_BLD - aligned_BLD, x_BLD * aligned_BLD], axis=-1)
        x_BLD = apply_dropout(self, nn.relu(nn.Dense(config.width, name="layer_1")(x_BLD)), config.dropout, train)
        x_BLD = BidirectionalLayer("lstm", config.width, name="layer_2")(x_BLD, segments_BL)

        pooled = [pool(x_BLD, segments_BL == segment) for segment in (1, 2) for pool in (mean_pool, max_pool)]
        pooled_BD = apply_dropout(self, jnp.concatenate(pooled, axis=-1), config.dropout, train)
        return Features(
            x_BLD, jnp.tanh(nn.Dense(config.width, name="pooler")(pooled_BD))[:, None], (encoded_BLD, x_BLD)
        )
