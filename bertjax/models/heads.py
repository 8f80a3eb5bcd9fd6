"""The pre-training heads: masked language modeling (MLM) and next-sentence prediction (NSP)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from bertjax.core.types import Array, PyTree, Tokens
from bertjax.models import kernels
from bertjax.models.bert import Bert
from bertjax.models.layers import ConfiguredModule, Dense, LayerNorm


@struct.dataclass
class VocabularyLogits:
    """Logits over the vocabulary in factored form, so that the loss need not materialize them."""

    hidden_BMD: Array
    embedding_VD: Array
    bias_V: Array
    backend: kernels.Backend = struct.field(pytree_node=False)

    def compute_logits(self) -> Array:
        embedding_VD = self.embedding_VD.astype(self.hidden_BMD.dtype)
        return (
            jnp.einsum("bmd,vd->bmv", self.hidden_BMD, embedding_VD, preferred_element_type=jnp.float32) + self.bias_V
        )

    def cross_entropy(self, targets_BM: Array) -> Array:
        hidden_ND = self.hidden_BMD.reshape(targets_BM.size, -1)
        loss_N = kernels.vocabulary_loss(
            hidden_ND, self.embedding_VD, self.bias_V, targets_BM.ravel(), backend=self.backend
        )
        return loss_N.reshape(targets_BM.shape)


class PretrainingOutputs(NamedTuple):
    words: VocabularyLogits
    nsp_logits_BS2: Array | None  # Column 0 is "next" and column 1 "random". None for a model without a pooler.


class MlmHead(ConfiguredModule):
    @nn.compact
    def __call__(self, x_BMD: Array, embedding_VD: Array) -> VocabularyLogits:
        config = self.config
        x_BMD = kernels.apply_activation(Dense(config, config.width, name="transform")(x_BMD), config.activation)
        bias_V = self.param("bias", nn.initializers.zeros, config.vocab_size)
        return VocabularyLogits(LayerNorm(config, name="norm")(x_BMD), embedding_VD, bias_V, self.backend)


class BertForPretraining(nn.Module):
    encoder: Bert

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> PretrainingOutputs:
        config = self.encoder.config
        features = self.encoder(tokens, train=train)
        mlm_logits = MlmHead(config, name="mlm")(features.tokens_BLD, self.encoder.embeddings.words_VD)
        if not config.pooler:
            return PretrainingOutputs(mlm_logits, None)
        return PretrainingOutputs(mlm_logits, Dense(config, 2, name="nsp")(features.pooled_BSD).astype(jnp.float32))


def compute_parameter_shapes(model: nn.Module) -> PyTree:
    """The shapes and dtypes of the model's parameters, without allocating them."""
    ones_BL = jnp.ones((1, 1), jnp.int32)
    return jax.eval_shape(model.init, jax.random.key(0), Tokens(*[ones_BL] * 5))["params"]
