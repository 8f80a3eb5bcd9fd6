"""TextCNN (Kim 2014): convolutions over word embeddings, followed by max-over-time pooling."""

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models.baselines.config import TextCnnConfig
from bertjax.models.baselines.embeddings import WordEmbeddings
from bertjax.models.baselines.pooling import max_pool


class ConvolutionBank(nn.Module):
    """The feature maps of each kernel size, centered on each word. Padding is zero, so it does not affect them."""

    config: TextCnnConfig

    @nn.compact
    def __call__(self, x_BLD: Array) -> Array:
        maps_BLF = [nn.Conv(self.config.maps, (window,))(x_BLD) for window in self.config.windows]
        return nn.relu(jnp.concatenate(maps_BLF, axis=-1))


class TextCnn(nn.Module):
    config: TextCnnConfig

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        x_BLD = WordEmbeddings(self.config, name="embeddings")(tokens, train)
        maps_BLD = ConvolutionBank(self.config, name="layer_0")(x_BLD)
        return Features(maps_BLD, max_pool(maps_BLD, tokens.sequences_BL > 0)[:, None], (maps_BLD,))
