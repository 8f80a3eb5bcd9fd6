"""Multi-head self-attention within each packed sequence."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Tokens
from bertjax.models import kernels
from bertjax.models.config import compute_rotary_frequencies
from bertjax.models.initializers import make_attention_init
from bertjax.models.kernels import DropoutSpec
from bertjax.models.layers import ConfiguredModule, Dense


def compute_rotary_tables(positions_BL: Array, head_dim: int) -> tuple[Array, Array]:
    """Cosines and sines [B, L, K] that rotate channel i with channel i + K/2 (RoPE, Su et al. 2021)."""
    angles_BLK = positions_BL[..., None] * jnp.array(2 * compute_rotary_frequencies(head_dim))
    return jnp.cos(angles_BLK), jnp.sin(angles_BLK)


class Attention(ConfiguredModule):
    layer: int

    def rescoring(self, offsets_BQL: Array) -> kernels.Rescore | None:
        """Override to modify the scores [B, H, Q, L] before the softmax. An offset is key minus query position."""
        return None

    @nn.compact
    def __call__(
        self, x_BLD: Array, tokens: Tokens, slots_BQ: Array | None, drop: DropoutSpec | None
    ) -> tuple[Array, Array | None]:
        """The output at query positions `slots_BQ` (None: all), and the bias for `LayerNorm.add_and_normalize`."""
        config, all_head_size = self.config, self.config.all_head_size
        query, key, value = (
            Dense(config, all_head_size, make_attention_init(config, self.layer, name), name=name).get_weights(
                config.width
            )
            for name in ("query", "key", "value")
        )
        out = Dense(config, config.width, name="out").get_weights(all_head_size)
        projections = (query.kernel_IO, key.kernel_IO, value.kernel_IO)
        biases = (query.bias_O, key.bias_O, value.bias_O) if config.biases else None
        inputs = (x_BLD, projections, biases, tokens.sequences_BL)
        rotary_tables = (
            compute_rotary_tables(tokens.positions_BL, config.width // config.heads)
            if config.positions == "rotary"
            else None
        )
        keys_1L = jnp.arange(x_BLD.shape[1])[None]
        offsets_BQL = keys_1L[:, None] - (keys_1L if slots_BQ is None else slots_BQ)[..., None]
        options: dict[str, Any] = {
            **{"heads": config.live_heads, "slots_BQ": slots_BQ, "rescore": self.rescoring(offsets_BQL)},
            **{"rotate": rotary_tables, "window": config.get_attention_window(self.layer), "causal": config.causal},
        }
        # Only on request: the fused kernels never materialize the weights.
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights_BHQL", kernels.compute_attention_weights(*inputs, **options))
        context_BQD = kernels.self_attention(*inputs, dropout_spec=drop, backend=self.backend, **options)
        return kernels.dense(context_BQD, out.kernel_IO, None, backend=self.backend), out.bias_O
