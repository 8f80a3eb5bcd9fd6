"""The modules that the language tasks train. As in all models, the network's parameters are under "encoder"."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models import kernels
from bertjax.models.baselines.language_config import ElmoConfig, UlmfitConfig
from bertjax.models.heads import VocabularyLogits
from bertjax.models.task_head import make_sequence_mask


def gather_features(layers_BLD: list[Array], tokens: Tokens, pooled_BSD: Array | None = None) -> Features:
    """Build `Features` from the layer outputs. `pooled_BSD` defaults to the mean over each sequence."""
    x_BLD = layers_BLD[-1]
    if pooled_BSD is None:
        mask_BSL = make_sequence_mask(tokens)
        pooled_BSD = mask_BSL / jnp.maximum(mask_BSL.sum(-1, keepdims=True), 1) @ x_BLD
    x_BMD = x_BLD if tokens.slots_BM is None else kernels.gather_positions(x_BLD, tokens.slots_BM)
    return Features(x_BMD, pooled_BSD, tuple(layers_BLD))


class TranslationInputs(NamedTuple):
    """A sentence and its translation have the same row and the same sequence index."""

    source: Tokens
    target: Tokens  # The decoder's input: [CLS], then the translation.


class LanguageModelOutputs(NamedTuple):
    logits: tuple[VocabularyLogits, ...]  # For each of the encoder's `directions`.
    hidden_BLD: Array


class LanguageModel(nn.Module):
    encoder: nn.Module

    def __call__(self, tokens: Tokens, *, train: bool = False) -> LanguageModelOutputs:
        hidden_BLD = self.encoder(tokens, train=train).tokens_BLD
        return LanguageModelOutputs(self.encoder.compute_lm_logits(hidden_BLD, train=train), hidden_BLD)


class TranslationModule(nn.Module):
    encoder: nn.Module  # The entire encoder-decoder Transformer.

    def __call__(self, pairs: TranslationInputs, *, train: bool = False) -> VocabularyLogits:
        return self.encoder.decode_target(pairs, train=train)


def make_reference_backend(config: ElmoConfig | UlmfitConfig) -> kernels.Backend:
    return kernels.select_backend("plain", jnp.float32).with_matmul_precision(config.dtype, config.width)
