"""An encoder with a fine-tuning task head."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array, PyTree, Tokens
from bertjax.models.baselines.bilstm_head import BiLstmHead
from bertjax.models.config import HeadConfig
from bertjax.models.initializers import default_init


def make_sequence_mask(tokens: Tokens) -> Array:
    """A mask [B, S, L] that is true where token l belongs to sequence s."""
    return tokens.sequences_BL[:, None] == jnp.arange(1, tokens.starts_BS.shape[1] + 1)[:, None]


class EncoderWithTaskHead(nn.Module):
    encoder: nn.Module
    config: HeadConfig

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> PyTree:
        """Float32 logits: [B, L, C] for token-level tasks, otherwise [B, S, C].

        In training with `lm_weight`, returns a pair: those logits and the next-token logits.
        """
        config = self.config
        if config.features == "published" and not config.per_token:
            # With no masked positions, the last layer runs only at each [CLS].
            features = self.encoder(tokens._replace(slots_BM=tokens.starts_BS[:, :0]), train=train)
            x = features.pooled_BSD
        else:
            features = self.encoder(tokens._replace(slots_BM=None), train=train)
            x = self._mix_layers(features.layers_BLD) if config.features == "mix" else features.tokens_BLD
            if config.lstm_layers:
                x = BiLstmHead(config, self.encoder.config.vocab_size, name="reader")(
                    x.astype(jnp.float32), tokens, train
                )
            if not config.per_token:
                mask_BSL = make_sequence_mask(tokens).astype(jnp.float32)
                x = mask_BSL @ x / jnp.maximum(mask_BSL.sum(-1, keepdims=True), 1)
        x = nn.Dropout(config.dropout, deterministic=not train)(x.astype(jnp.float32))
        logits = config.mean + config.spread * nn.Dense(config.output_count, kernel_init=default_init, name="head")(x)
        if train and config.lm_weight:
            return logits, self.encoder.compute_lm_logits(features.layers_BLD[-1], train=train)[0]
        return logits

    def _mix_layers(self, layers_BLD: tuple[Array, ...]) -> Array:
        """ELMo's weighted sum (Peters et al. 2018). Layers differ in scale, so each is standardized first."""
        weights = jax.nn.softmax(self.param("mix", nn.initializers.zeros, len(layers_BLD)))
        return sum(
            weight * jax.nn.standardize(x.astype(jnp.float32)) for weight, x in zip(weights, layers_BLD, strict=True)
        )


def fold_target_scaling(params: PyTree, config: HeadConfig) -> PyTree:
    """Fold `config.mean` and `config.spread` into the head's weights. Other libraries have no target scaling."""
    kernel_DC, bias_C = params["head"]["kernel"], params["head"]["bias"]
    return params | {"head": {"kernel": config.spread * kernel_DC, "bias": config.mean + config.spread * bias_C}}
