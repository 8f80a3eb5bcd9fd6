"""The model's expensive operations. Each has a reference JAX implementation, which the `hopper/` kernels must match.

Parameters are float32 and are cast to the activation dtype on use. Layer norm and softmax run in float32.
"""

from bertjax.models.kernels.attention import Rescore, compute_attention_weights, self_attention
from bertjax.models.kernels.backend import Backend, get_compiler_options, select_backend
from bertjax.models.kernels.dense import dense
from bertjax.models.kernels.dropout import DropoutSpec, dropout
from bertjax.models.kernels.feed_forward import Activation, apply_activation, feed_forward
from bertjax.models.kernels.gather import gather_embeddings, gather_positions
from bertjax.models.kernels.loss import vocabulary_loss
from bertjax.models.kernels.matmul import differentiable_matmul, uses_bfloat16_matmul
from bertjax.models.kernels.norm import add_norm, layer_norm

__all__ = [
    "Activation",
    "Backend",
    "DropoutSpec",
    "Rescore",
    "add_norm",
    "apply_activation",
    "compute_attention_weights",
    "dense",
    "differentiable_matmul",
    "dropout",
    "feed_forward",
    "gather_embeddings",
    "gather_positions",
    "get_compiler_options",
    "layer_norm",
    "select_backend",
    "self_attention",
    "uses_bfloat16_matmul",
    "vocabulary_loss",
]
