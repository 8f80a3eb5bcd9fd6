"""ULMFiT's network (Howard and Ruder 2018): the AWD-LSTM (Merity et al. 2018), with concatenated pooling.

Its recipes add layer-wise learning rates, the slanted triangular schedule and gradual unfreezing.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models import kernels
from bertjax.models.baselines.language_config import UlmfitConfig
from bertjax.models.baselines.language_head import gather_features, make_reference_backend
from bertjax.models.baselines.pooling import last_pool, max_pool, mean_pool
from bertjax.models.baselines.rnn import RecurrentLayer
from bertjax.models.heads import VocabularyLogits
from bertjax.models.task_head import make_sequence_mask


def make_locked_dropout(dropout_rate: float) -> nn.Dropout:
    """Variational dropout: one mask for all time steps of a row (Gal and Ghahramani 2016)."""
    return nn.Dropout(dropout_rate, broadcast_dims=(1,))


class AwdLstmEmbeddings(nn.Module):
    config: UlmfitConfig

    def setup(self) -> None:
        config = self.config
        self.words_VD = self.param("words", nn.initializers.normal(0.06), (config.vocab_size, config.width))
        self.backend = make_reference_backend(config)
        self.drop_words, self.drop = nn.Dropout(config.word_dropout), make_locked_dropout(config.input_dropout)

    def __call__(self, ids_BL: Array, train: bool) -> Array:
        keep_mask_V = self.drop_words(jnp.ones(self.config.vocab_size), deterministic=not train)
        x_BLD = (
            kernels.gather_embeddings(self.words_VD, ids_BL, jnp.float32, backend=self.backend)
            * keep_mask_V[ids_BL][..., None]
        )
        return self.drop(x_BLD, deterministic=not train)


class ConcatPooler(nn.Module):
    """Concatenates the last state, max pooling and mean pooling, then applies the classifier's hidden layer."""

    config: UlmfitConfig

    @nn.compact
    def __call__(self, x_BLD: Array, members_BSL: Array, train: bool) -> Array:
        pools = (jax.vmap(pool, (None, 1), 1)(x_BLD, members_BSL) for pool in (last_pool, max_pool, mean_pool))
        x_BSD = jnp.concatenate(list(pools), axis=-1)
        if not self.config.classifier_width:
            return x_BSD
        # The paper uses batch norm here, which would make training outputs depend on the padding rows.
        x_BSD = nn.Dropout(self.config.dropout, deterministic=not train)(nn.LayerNorm(name="input_norm")(x_BSD))
        return nn.LayerNorm(name="norm")(nn.relu(nn.Dense(self.config.classifier_width, name="hidden")(x_BSD)))


class AwdLstm(nn.Module):
    config: UlmfitConfig

    def setup(self) -> None:
        config = self.config
        self.embeddings = AwdLstmEmbeddings(config)
        # The output layer is tied to the embedding.
        hidden_sizes = [config.cells] * (config.layers - 1) + [config.width]
        self.layer = [
            RecurrentLayer("lstm", hidden_size, weight_dropout=config.weight_dropout, precision=config.dtype)
            for hidden_size in hidden_sizes
        ]
        self.drop_between, self.drop_output = (
            make_locked_dropout(config.layer_dropout),
            make_locked_dropout(config.dropout),
        )
        self.classifier = ConcatPooler(config)
        self.bias_V = self.param("word_bias", nn.initializers.zeros, config.vocab_size)

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        layers_BLD = [self.embeddings(tokens.ids_BL, train)]
        for index, layer in enumerate(self.layer):
            x_BLD = self.drop_between(layers_BLD[-1], deterministic=not (train and index))
            layers_BLD.append(layer(x_BLD, tokens.sequences_BL, train=train)[0])
        pooled_BSD = self.classifier(layers_BLD[-1], make_sequence_mask(tokens), train)
        # The intermediate layers have a different hidden size, so they cannot be stacked or mixed with these.
        return gather_features([layers_BLD[0], layers_BLD[-1]], tokens, pooled_BSD)

    def compute_lm_logits(self, x_BLD: Array, *, train: bool = False) -> tuple[VocabularyLogits]:
        x_BLD = self.drop_output(x_BLD, deterministic=not train)
        return (VocabularyLogits(x_BLD, self.embeddings.words_VD, self.bias_V, self.embeddings.backend),)
