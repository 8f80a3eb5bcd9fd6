"""The module of a model that was published without heads."""

import flax.linen as nn

from bertjax.core.types import Features, Tokens


class HeadlessEncoder(nn.Module):
    """Keeps the encoder's parameters under "encoder", where every other model has them."""

    encoder: nn.Module

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        return self.encoder(tokens, train=train)
