"""word2vec (Mikolov et al. 2013) and GloVe (Pennington et al. 2014), with word and context embeddings.

K is the number of negative samples per row.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.models.baselines.embeddings import look_up_embeddings
from bertjax.models.baselines.pooling import mean_pool


class Word2VecInputs(NamedTuple):
    """Rows of contiguous text."""

    ids_BL: Array
    documents_BL: Array  # The document index, or 0 at padding. A window stays within one document.
    window_sizes_BL: Array  # The context window size on each side of each word.
    noise_BK: Array


class GloveInputs(NamedTuple):
    words_B: Array
    contexts_B: Array


class WordVectorEncoder(nn.Module):
    """An encoder whose token features are the word vectors, and whose pooled output is their mean."""

    config: WordVectorsConfig

    def setup(self) -> None:
        shape = (self.config.vocab_size, self.config.embedding_width)
        self.words_VD = self.param("words", nn.initializers.normal(0.3 / shape[1]), shape)
        self.contexts_VD = self.param("contexts", nn.initializers.normal(0.3 / shape[1]), shape)

    def compute_word_vectors(self) -> Array:
        return self.words_VD + self.contexts_VD if self.config.add_contexts else self.words_VD

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        x_BLD = look_up_embeddings(self.compute_word_vectors(), tokens.ids_BL)
        return Features(x_BLD, mean_pool(x_BLD, tokens.sequences_BL > 0)[:, None], (x_BLD,))


class Word2Vec(nn.Module):
    """Negative sampling. A row shares its negative samples (Ji et al. 2016), so all its scores are one matmul."""

    encoder: WordVectorEncoder
    cbow: bool
    negatives: int  # Negative samples per positive pair.

    def __call__(self, text: Word2VecInputs, *, train: bool = False) -> Array:
        """The loss at each word."""
        length = text.ids_BL.shape[1]
        distances_LL = abs(jnp.arange(length)[:, None] - jnp.arange(length))
        same_document_BLL = (text.documents_BL[:, :, None] == text.documents_BL[:, None]) & (distances_LL > 0)
        window_BLL = (same_document_BLL & (distances_LL <= text.window_sizes_BL[..., None])).astype(jnp.float32)
        x_BLD = look_up_embeddings(self.encoder.words_VD, text.ids_BL)
        # One gather, so that the embedding matrix gets one gradient instead of two to add.
        candidates_BND = look_up_embeddings(
            self.encoder.contexts_VD, jnp.concatenate([text.ids_BL, text.noise_BK], axis=1)
        )
        if self.cbow:  # CBOW predicts the word from the window's mean. Skip-gram predicts the window from the word.
            sizes_BL1 = window_BLL.sum(-1, keepdims=True)
            x_BLD, window_BLL = window_BLL @ x_BLD / jnp.maximum(sizes_BL1, 1), (distances_LL == 0) * (sizes_BL1 > 0)
        positive_BLL, negative_BLK = jnp.split(x_BLD @ candidates_BND.mT, [length], axis=-1)
        positive_loss_BL = (window_BLL * nn.softplus(-positive_BLL)).sum(-1)
        return positive_loss_BL + self.negatives * window_BLL.sum(-1) * nn.softplus(negative_BLK).mean(-1)


class Glove(nn.Module):
    encoder: WordVectorEncoder

    @nn.compact
    def __call__(self, pairs: GloveInputs, *, train: bool = False) -> Array:
        """The predicted log co-occurrence count of each pair."""
        encoder = self.encoder
        bias_V1, context_bias_V1 = (
            self.param(name, nn.initializers.zeros, len(encoder.words_VD))[:, None] for name in ("bias", "context_bias")
        )
        dot_B = (
            look_up_embeddings(encoder.words_VD, pairs.words_B)
            * look_up_embeddings(encoder.contexts_VD, pairs.contexts_B)
        ).sum(-1)
        return (
            dot_B
            + (look_up_embeddings(bias_V1, pairs.words_B) + look_up_embeddings(context_bias_V1, pairs.contexts_B))[:, 0]
        )
