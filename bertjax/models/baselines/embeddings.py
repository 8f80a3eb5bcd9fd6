"""Word embeddings and dropout, shared by the word-level models."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array, Tokens
from bertjax.models import kernels
from bertjax.models.baselines.config import EmbeddedConfig

EMBEDDING_INIT_STDDEV = 0.1


def look_up_embeddings(embedding_VD: Array, ids: Array) -> Array:
    return kernels.gather_embeddings(
        embedding_VD, ids, jnp.float32, backend=kernels.select_backend("plain", jnp.dtype("float32"))
    )


def apply_dropout(module: nn.Module, x: Array, dropout_rate: float, train: bool) -> Array:
    """Hash-based dropout. On a CPU, `nn.Dropout`'s random bits would cost as much as one of these small layers."""
    if not (train and dropout_rate):
        return x
    return kernels.dropout(x, kernels.DropoutSpec(dropout_rate, jax.random.bits(module.make_rng("dropout"))))


class WordEmbeddings(nn.Module):
    config: EmbeddedConfig

    def setup(self) -> None:
        shape = (self.config.vocab_size, self.config.embedding_width)
        self.words_VD = self.param("words", nn.initializers.normal(EMBEDDING_INIT_STDDEV), shape)

    def __call__(self, tokens: Tokens, train: bool) -> Array:
        """The embedding of each token, or zeros at padding."""
        keep_mask_BL1 = apply_dropout(
            self, (tokens.sequences_BL[..., None] > 0).astype(jnp.float32), self.config.word_dropout, train
        )
        return apply_dropout(
            self, keep_mask_BL1 * look_up_embeddings(self.words_VD, tokens.ids_BL), self.config.dropout, train
        )
