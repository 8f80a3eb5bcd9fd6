"""Pools token vectors into a sentence embedding, as sentence-transformers does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.types import Array, Tokens
from bertjax.models.task_head import make_sequence_mask

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "GELU": lambda x: jax.nn.gelu(x, approximate=False),
}


class Projection(NamedTuple):
    kernel_IO: Array
    bias_O: Array
    activation: str  # A key of ACTIVATIONS.


@dataclass(frozen=True, eq=False)
class Pooling:
    """Call it inside `jit` on the last layer's output. The default is the mean, [CLS] and [SEP] included."""

    modes: tuple[str, ...] = ("mean",)  # The results of several modes are concatenated.
    projections: tuple[Projection, ...] = ()
    normalize: bool = False
    include_prompt: bool = True  # Stored for export only. bertjax treats a prompt as part of the text.

    def __call__(self, tokens_BLD: Array, tokens: Tokens) -> Array:
        """float32 [B, S, D]: a vector for each sequence packed in each row. Unused entries of S hold finite values."""
        x_BLD = tokens_BLD.astype(jnp.float32)
        x_BSD = jnp.concatenate([_pool_sequences(mode, x_BLD, tokens) for mode in self.modes], axis=-1)
        for kernel_IO, bias_O, activation in self.projections:
            x_BSD = ACTIVATIONS[activation](jnp.matmul(x_BSD, kernel_IO, precision="highest") + bias_O)
        if self.normalize:
            x_BSD /= jnp.maximum(jnp.linalg.norm(x_BSD, axis=-1, keepdims=True), 1e-12)
        return x_BSD

    def get_output_size(self, hidden_size: int) -> int:
        """The dimension of the pooled embedding."""
        return len(self.projections[-1].bias_O) if self.projections else hidden_size * len(self.modes)


def _pool_sequences(mode: str, x_BLD: Array, tokens: Tokens) -> Array:
    max_sequences_per_row = tokens.starts_BS.shape[1]
    mask_BSL = make_sequence_mask(tokens)
    count_BS1 = mask_BSL.sum(axis=-1, keepdims=True)
    if mode in ("cls", "lasttoken"):
        index_BS1 = tokens.starts_BS[..., None] + (jnp.maximum(count_BS1 - 1, 0) if mode == "lasttoken" else 0)
        return jnp.take_along_axis(x_BLD, index_BS1, axis=1)
    if mode == "max":
        max_BSD = jax.vmap(lambda x, ids: jax.ops.segment_max(x, ids, max_sequences_per_row + 1))(
            x_BLD, tokens.sequences_BL
        )
        return jnp.where(count_BS1, max_BSD[:, 1:], 0)
    weights_BSL = (mask_BSL * (tokens.positions_BL[:, None] + 1 if mode == "weightedmean" else 1)).astype(jnp.float32)
    total_BS1 = jnp.maximum(weights_BSL.sum(axis=-1, keepdims=True), 1)
    sum_BSD = jnp.matmul(weights_BSL, x_BLD, precision="highest")
    return sum_BSD / (jnp.sqrt(total_BS1) if mode == "mean_sqrt_len_tokens" else total_BS1)
