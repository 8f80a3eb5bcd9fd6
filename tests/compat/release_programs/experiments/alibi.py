"""A variant of attention, in one file: each head prefers near tokens, at its own slope (Press et al. 2022).

bertjax pretrain --recipe experiments/alibi.py:TINY --text corpus/ --workdir runs/alibi
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp

from bertjax.core.types import Array
from bertjax.models.attention import Attention
from bertjax.models.config import ModelConfig
from bertjax.models.kernels import Rescore
from bertjax.recipes import BERT_TINY


class AlibiAttention(Attention):
    def rescoring(self, offsets_BQL: Array) -> Rescore:
        config = self.config
        slopes_H = config.steepness * 2.0 ** (-8 * jnp.arange(1, config.live_heads + 1) / config.heads)
        return lambda scores_BHQL: scores_BHQL - slopes_H[:, None, None] * jnp.abs(offsets_BQL[:, None])


@dataclass(frozen=True, kw_only=True)
class AlibiConfig(ModelConfig):
    kind = "alibi"

    steepness: float = 1.0

    def attention(self) -> type[Attention]:
        return AlibiAttention


TINY = replace(BERT_TINY, model=AlibiConfig(**vars(BERT_TINY.model)))
