"""ELMo (Peters et al. 2018): a character CNN followed by forward and backward LSTM language models.

C is the number of characters per token. The weighted sum of layers for a task is in `task_head.py`.
"""

from collections.abc import Sequence
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from bertjax.core.types import Array, Features, Tokens
from bertjax.models.baselines.embeddings import apply_dropout, look_up_embeddings
from bertjax.models.baselines.language_config import ElmoConfig
from bertjax.models.baselines.language_head import gather_features, make_reference_backend
from bertjax.models.baselines.rnn import RecurrentLayer, run_and_concatenate
from bertjax.models.heads import VocabularyLogits
from bertjax.models.initializers import default_init

BEGIN_OF_WORD, END_OF_WORD = b"\xfe", b"\xff"  # Bytes that UTF-8 never uses.


def compute_character_ids(tokens: Sequence[str], config: ElmoConfig) -> np.ndarray:
    """The character ids of each token, flattened: the value of the parameter `embeddings/spelling`."""
    character_count = config.characters
    rows = b"".join(
        (BEGIN_OF_WORD + token.encode()[: character_count - 2] + END_OF_WORD).ljust(character_count, b"\0")
        for token in tokens
    )
    return np.frombuffer(rows.ljust(config.vocab_size * character_count, b"\0"), np.uint8).astype(np.float32)


class CharacterCnn(nn.Module):
    config: ElmoConfig

    @nn.compact
    def __call__(self, ids_BL: Array) -> Array:
        config = self.config
        # A parameter, so that checkpoints are self-contained. It has no gradient and, being 1-D, no weight decay.
        character_ids = self.param("spelling", nn.initializers.zeros, config.vocab_size * config.characters)
        bytes_BLC = character_ids.astype(jnp.int32).reshape(config.vocab_size, -1)[ids_BL]
        embedding = self.param("characters", nn.initializers.normal(1.0), (256, config.character_width))
        x_BLCD = look_up_embeddings(embedding, bytes_BLC)
        feature_maps = []
        for kernel_size, filter_count in enumerate(config.filters, 1):
            windows = [
                x_BLCD[:, :, offset : config.characters - kernel_size + 1 + offset] for offset in range(kernel_size)
            ]
            feature_maps.append(
                nn.Dense(filter_count, name=f"filters_{kernel_size}")(jnp.concatenate(windows, axis=-1)).max(axis=2)
            )
        # The maxima are large for every token. Without centering, Adam's first steps would saturate the LSTMs.
        x_BLF = nn.LayerNorm(name="norm")(nn.relu(jnp.concatenate(feature_maps, axis=-1)))
        for index in range(config.highways):
            gate, candidate = jnp.split(nn.Dense(2 * x_BLF.shape[-1], name=f"highway_{index}")(x_BLF), 2, axis=-1)
            x_BLF += nn.sigmoid(gate - 2) * (nn.relu(candidate) - x_BLF)  # The bias of -2 initializes the gates near 0.
        return nn.Dense(config.width // 2, name="projection")(x_BLF)


class ElmoLayer(nn.Module):
    """The two directions are concatenated but independent. Otherwise each would see its prediction target."""

    config: ElmoConfig

    @nn.compact
    def __call__(self, x_BLD: Array, sequences_BL: Array) -> Array:
        config, directions = self.config, []
        make_layer = partial(RecurrentLayer, "lstm", config.cells, projection=config.width // 2, precision=config.dtype)
        for name, half_BLD in zip(("forward", "backward"), jnp.split(x_BLD, 2, axis=-1), strict=True):
            directions.append(make_layer(name == "backward", name=name).prepare_scan(half_BLD, sequences_BL))
        return run_and_concatenate(*directions)


class ElmoLmHead(nn.Module):
    """The output layer, shared by both directions."""

    config: ElmoConfig

    @nn.compact
    def __call__(self, x_BLD: Array) -> VocabularyLogits:
        config = self.config
        embedding_VD = self.param("words", default_init, (config.vocab_size, x_BLD.shape[-1]))
        bias_V = self.param("word_bias", nn.initializers.zeros, config.vocab_size)
        return VocabularyLogits(x_BLD, embedding_VD, bias_V, make_reference_backend(config))


class Elmo(nn.Module):
    config: ElmoConfig

    def setup(self) -> None:
        self.embeddings = CharacterCnn(self.config)
        self.layer = [ElmoLayer(self.config) for _ in range(self.config.layers)]
        self.softmax = ElmoLmHead(self.config)

    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        layers_BLD = [jnp.tile(self.embeddings(tokens.ids_BL), 2)]
        for index, layer in enumerate(self.layer):
            x_BLD = layer(apply_dropout(self, layers_BLD[-1], self.config.dropout, train), tokens.sequences_BL)
            layers_BLD.append(x_BLD + layers_BLD[-1] if index else x_BLD)
        return gather_features(layers_BLD, tokens)

    def compute_lm_logits(self, x_BLD: Array, *, train: bool = False) -> tuple[VocabularyLogits, ...]:
        return tuple(map(self.softmax, jnp.split(apply_dropout(self, x_BLD, self.config.dropout, train), 2, axis=-1)))
