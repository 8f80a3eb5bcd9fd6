"""The BiLSTM task model that is trained on ELMo's features."""

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Tokens
from bertjax.models.baselines.embeddings import look_up_embeddings
from bertjax.models.baselines.rnn import BidirectionalLayer
from bertjax.models.config import HeadConfig


class BiLstmHead(nn.Module):
    """BiLSTM layers over the scaled features, optionally concatenated with separate token embeddings."""

    config: HeadConfig
    vocab_size: int

    @nn.compact
    def __call__(self, x_BLD: Array, tokens: Tokens, train: bool) -> Array:
        x_BLD *= self.param("scale", nn.initializers.ones, 1)
        if self.config.word_width:
            embedding_VD = self.param("table", nn.initializers.normal(1.0), (self.vocab_size, self.config.word_width))
            x_BLD = jnp.concatenate([x_BLD, look_up_embeddings(embedding_VD, tokens.ids_BL)], axis=-1)
        for index in range(self.config.lstm_layers):
            x_BLD = nn.Dropout(self.config.dropout, deterministic=not train)(x_BLD)
            x_BLD = BidirectionalLayer("lstm", self.config.lstm_width, name=f"lstm_{index}")(x_BLD, tokens.sequences_BL)
        return x_BLD
