"""The modules of a Transformer layer. They hold the parameters, and `kernels` implements the operations."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from bertjax.core.types import Array, PyTree
from bertjax.models import kernels
from bertjax.models.config import ModelConfig
from bertjax.models.initializers import default_init
from bertjax.models.kernels import DropoutSpec
from bertjax.models.kernels.dense import TransposedKernel
from bertjax.models.kernels.device import get_target_device


class ConfiguredModule(nn.Module):
    """A module with a `ModelConfig`, which resolves the dtype and kernel backend for the target device."""

    config: ModelConfig

    @property
    def dtype(self) -> jnp.dtype:
        return resolve_activation_dtype(self.config)

    @property
    def backend(self) -> kernels.Backend:
        config = self.config
        return kernels.select_backend(config.kernels, self.dtype).with_matmul_precision(config.dtype, config.width)


def resolve_activation_dtype(config: ModelConfig) -> jnp.dtype:
    if config.dtype != "auto":
        return jnp.dtype(jnp.float32 if config.dtype in ("float32", "mixed") else jnp.bfloat16)
    device = get_target_device()
    # GPUs before Ampere have no bfloat16 units.
    has_bfloat16 = device.platform == "tpu" or (
        device.platform == "gpu" and not getattr(device, "compute_capability", "").startswith(("6.", "7."))
    )
    return jnp.dtype(jnp.bfloat16 if has_bfloat16 else jnp.float32)


class DenseWeights(NamedTuple):
    kernel_IO: Array
    bias_O: Array | None


class Dense(ConfiguredModule):
    """A kernel and its bias. Fused operations call `get_weights` instead of the layer."""

    output_size: int
    kernel_init: nn.initializers.Initializer = default_init

    @nn.compact
    def get_weights(self, input_size: int) -> DenseWeights:
        if self.has_variable("params", "transposed"):  # See `optimize_params_for_inference`.
            kernel_IO: Array = TransposedKernel(self.get_variable("params", "transposed"))
        else:
            kernel_init = nn.initializers.glorot_uniform() if self.config.glorot else self.kernel_init
            kernel_IO = self.param("kernel", kernel_init, (input_size, self.output_size))
        return DenseWeights(
            kernel_IO, self.param("bias", nn.initializers.zeros, self.output_size) if self.config.biases else None
        )

    def __call__(self, x: Array) -> Array:
        return kernels.dense(x, *self.get_weights(x.shape[-1]), backend=self.backend.for_heads)


def optimize_params_for_inference(params: PyTree, config: ModelConfig) -> PyTree:
    """`params` with the encoder layers' kernels cast to the compute dtype and, on a CPU, transposed."""
    flat_params, on_cpu = flatten_dict(params), jax.default_backend() == "cpu"
    dtype = (
        jnp.bfloat16 if kernels.uses_bfloat16_matmul(config.dtype, config.width) else resolve_activation_dtype(config)
    )
    for path in [path for path in flat_params if path[-1] == "kernel" and {"attention", "feed_forward"} & set(path)]:
        kernel_IO = flat_params.pop(path).astype(dtype, copy=False)
        flat_params |= {(*path[:-1], "transposed"): kernel_IO.T} if on_cpu else {path: kernel_IO}
    return unflatten_dict(flat_params)


class LayerNorm(ConfiguredModule):
    def setup(self) -> None:
        self.scale_D = self.param("scale", nn.initializers.ones, self.config.width)
        self.bias_D = self.param("bias", nn.initializers.zeros, self.config.width) if self.config.biases else None

    def __call__(self, x: Array) -> Array:
        return kernels.layer_norm(x, self.scale_D, self.bias_D, epsilon=self.config.norm_epsilon, backend=self.backend)

    def add_and_normalize(
        self, residual: Array, update: Array, bias_D: Array | None, dropout_spec: DropoutSpec | None
    ) -> tuple[Array, Array]:
        """Add a sublayer's output to `residual`. Returns the next residual and the next sublayer's input."""
        total, normalized = kernels.add_norm(
            residual, update, bias_D, self.scale_D, self.bias_D,
            epsilon=self.config.norm_epsilon, dropout_spec=dropout_spec, backend=self.backend,
        )  # fmt: skip
        return total if self.config.pre_norm else normalized, normalized


class FeedForward(ConfiguredModule):
    @nn.compact
    def __call__(self, x_BLD: Array) -> tuple[Array, Array | None]:
        """The output without its bias, and the bias for `LayerNorm.add_and_normalize`."""
        config = self.config
        up = Dense(config, config.intermediate_size * (2 if config.gated else 1), name="up").get_weights(config.width)
        down = Dense(config, config.width, name="down").get_weights(config.intermediate_size)
        y_BLD = kernels.feed_forward(
            x_BLD, *up, down.kernel_IO, activation=config.activation, gated=config.gated, backend=self.backend
        )
        return y_BLD, down.bias_O
