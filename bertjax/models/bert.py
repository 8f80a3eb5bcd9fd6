"""The BERT encoder (Devlin et al. 2019): embeddings, a stack of layers, and the pooler."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models import kernels
from bertjax.models.initializers import default_init, make_position_embedding_init, make_token_embedding_init
from bertjax.models.kernels import DropoutSpec
from bertjax.models.layers import ConfiguredModule, Dense, FeedForward, LayerNorm


def make_dropout_spec(dropout_rate: float, seeds: Array | None, index: int) -> DropoutSpec | None:
    return DropoutSpec(dropout_rate, seeds[index]) if dropout_rate and seeds is not None else None


class BertEmbeddings(ConfiguredModule):
    def setup(self) -> None:
        config = self.config
        self.words_VD = self.param("words", make_token_embedding_init(config), (config.vocab_size, config.width))
        if config.positions == "learned":
            self.positions_PD = self.param(
                "positions", make_position_embedding_init(config), (config.max_positions, config.width)
            )
        if config.segments:
            self.segments_TD = self.param("segments", default_init, (config.segments, config.width))
        self.norm = LayerNorm(config)

    def __call__(self, tokens: Tokens, dropout_spec: DropoutSpec | None) -> Array:
        x_BLD = kernels.gather_embeddings(self.words_VD, tokens.ids_BL, self.dtype, backend=self.backend)
        if self.config.positions == "learned":
            x_BLD += kernels.gather_embeddings(self.positions_PD, tokens.positions_BL, self.dtype, backend=self.backend)
        if self.config.segments:
            x_BLD += kernels.gather_embeddings(self.segments_TD, tokens.types_BL, self.dtype, backend=self.backend)
        return kernels.dropout(self.norm(x_BLD), dropout_spec)


class EncoderLayer(ConfiguredModule):
    """Attention, then a feed-forward network, each with a residual connection and a layer norm.

    In BERT (post-norm) the next residual is the norm's output. With `pre_norm` it is the norm's input.
    """

    index: int

    @nn.compact
    def __call__(
        self, residual_BLD: Array, x_BLD: Array, tokens: Tokens, slots_BQ: Array | None, seeds_3: Array | None
    ) -> tuple[Array, Array]:
        config = self.config
        attention = config.attention()(config, self.index, name="attention")
        update = attention(x_BLD, tokens, slots_BQ, make_dropout_spec(config.attention_dropout, seeds_3, 0))
        if slots_BQ is not None:
            residual_BLD = kernels.gather_positions(residual_BLD, slots_BQ)
        residual_BLD, x_BLD = LayerNorm(config, name="attention_norm").add_and_normalize(
            residual_BLD, *update, make_dropout_spec(config.dropout, seeds_3, 1)
        )
        update = FeedForward(config, name="feed_forward")(x_BLD)
        return LayerNorm(config, name="feed_forward_norm").add_and_normalize(
            residual_BLD, *update, make_dropout_spec(config.dropout, seeds_3, 2)
        )


class Bert(ConfiguredModule):
    """Training with dropout needs `rngs={"dropout": key}`."""

    def setup(self) -> None:
        config = self.config
        layer_class = nn.remat(EncoderLayer) if config.remat else EncoderLayer
        self.embeddings = BertEmbeddings(config)
        self.layer = [layer_class(config, index) for index in range(config.layers)]
        self.pooler = Dense(config, config.width)

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        config = self.config
        # One RNG call for all layers: each dropout site hashes its own seed, which is far cheaper than a key.
        use_dropout = train and (config.dropout or config.attention_dropout)
        shape = (config.layers + 1, 3)
        seeds = list(jax.random.bits(self.make_rng("dropout"), shape)) if use_dropout else [None] * shape[0]

        residual_BLD = x_BLD = self.embeddings(tokens, make_dropout_spec(config.dropout, seeds[-1], 0))
        hidden_states_BLD = [residual_BLD]
        for layer, seeds_3 in zip(self.layer[:-1], seeds, strict=False):
            residual_BLD, x_BLD = layer(residual_BLD, x_BLD, tokens, None, seeds_3)
            hidden_states_BLD.append(residual_BLD)

        if tokens.slots_BM is None:
            _, x_BLD = self.layer[-1](residual_BLD, x_BLD, tokens, None, seeds[-2])
            cls_BSD = kernels.gather_positions(x_BLD, tokens.starts_BS)
        else:
            # Nothing attends to the last layer's outputs, so compute them only at the positions that the heads use.
            slots_BQ = jnp.concatenate([tokens.slots_BM, tokens.starts_BS], axis=1)
            _, x_BQD = self.layer[-1](residual_BLD, x_BLD, tokens, slots_BQ, seeds[-2])
            x_BLD, cls_BSD = jnp.split(x_BQD, [tokens.slots_BM.shape[1]], axis=1)
        return Features(
            x_BLD, jnp.tanh(self.pooler(cls_BSD)) if config.pooler else cls_BSD, (*hidden_states_BLD, x_BLD)
        )
