"""Configs of ELMo, ULMFiT, GPT and the encoder-decoder Transformer. The defaults follow their papers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from bertjax.core.config import require
from bertjax.core.types import Array, Module
from bertjax.models.config import ARCHITECTURE_FIELDS, EncoderConfig, ModelConfig


def _validate_fields(config: EncoderConfig, size_fields: tuple[str, ...], dropout_fields: tuple[str, ...]) -> None:
    for name in ("vocab_size", *size_fields):
        require(getattr(config, name) > 0, f"model.{name}={getattr(config, name)} must be above 0.")
    for name in dropout_fields:
        require(0 <= getattr(config, name) < 1, f"model.{name}={getattr(config, name)} must be in [0, 1).")


@dataclass(frozen=True, kw_only=True)
class LanguageEncoderConfig(EncoderConfig):
    """An encoder that is also a language model: its module has `compute_lm_logits(x_BLD, train=...)`."""

    kind = "language"
    packs = True
    directions: ClassVar[tuple[str, ...]] = ("next",)  # Which adjacent token each set of logits predicts.
    architecture: ClassVar[tuple[str, ...]]  # The fields that cannot change after pre-training.

    # Compute dtype. "mixed": bfloat16 matmul inputs. "auto": "mixed" on AVX512-BF16 CPUs if the hidden size is at least
    # 128, else float32.
    dtype: Literal["auto", "float32", "mixed"] = "auto"


@dataclass(frozen=True, kw_only=True)
class ElmoConfig(LanguageEncoderConfig):
    kind = "elmo"
    directions = ("next", "previous")
    architecture = ("vocab_size", "characters", "character_width", "filters", "highways", "layers", "cells", "width")

    characters: int = 50  # Maximum bytes per token, including the begin-of-word and end-of-word markers.
    character_width: int = 16  # Size of the character embeddings.
    # Number of character CNN filters for each kernel size, starting at 1.
    filters: tuple[int, ...] = (32, 32, 64, 128, 256, 512, 1024)
    highways: int = 2  # Number of highway layers after the character CNN.
    layers: int = 2  # Number of LSTM layers in each direction.
    cells: int = 4096  # LSTM hidden size (cell state), before the output projection.
    width: int = 1024  # Output size of each layer, half for each direction.
    dropout: float = 0.1  # Dropout rate of the input of each LSTM layer and of the output layer.

    def __post_init__(self) -> None:
        _validate_fields(self, ("character_width", "layers", "cells", "width"), ("dropout",))
        require(self.width % 2 == 0, f"model.width={self.width} must be even: each direction has half.")
        require(self.highways >= 0, f"model.highways={self.highways} must be 0 or more.")
        require(min(self.filters, default=0) > 0, "model.filters must list counts above 0, such as [32,32,64].")
        min_characters = max(3, len(self.filters))
        require(
            self.characters >= min_characters, f"model.characters={self.characters} must be at least {min_characters}."
        )

    def build(self) -> Module:
        from bertjax.models.baselines.elmo import Elmo

        return Elmo(self)

    def compute_constant_params(self, tokens: Sequence[str]) -> dict[str, Array]:
        from bertjax.models.baselines.elmo import compute_character_ids

        return {"encoder/embeddings/spelling": compute_character_ids(tokens, self)}


@dataclass(frozen=True, kw_only=True)
class UlmfitConfig(LanguageEncoderConfig):
    kind = "ulmfit"
    causal = True
    architecture = ("vocab_size", "layers", "cells", "width")

    layers: int = 3  # Number of stacked LSTM layers.
    cells: int = 1150  # Hidden size of all LSTM layers except the last.
    width: int = 400  # Embedding size, and hidden size of the last LSTM layer (tied weights).
    classifier_width: int = 0  # Size of the hidden layer that fine-tuning adds after pooling. 0 disables it.

    dropout: float = 0.4  # Dropout rate of the last layer's output.
    layer_dropout: float = 0.3  # Variational dropout rate between LSTM layers.
    input_dropout: float = 0.4  # Variational dropout rate of the embedded input.
    word_dropout: float = 0.05  # Embedding dropout: probability of zeroing a row of the embedding matrix.
    weight_dropout: float = 0.5  # DropConnect rate of the recurrent (hidden-to-hidden) weights.

    def __post_init__(self) -> None:
        dropout_fields = ("dropout", "layer_dropout", "input_dropout", "word_dropout", "weight_dropout")
        _validate_fields(self, ("layers", "cells", "width"), dropout_fields)
        require(self.classifier_width >= 0, f"model.classifier_width={self.classifier_width} must be 0 or more.")

    def build(self) -> Module:
        from bertjax.models.baselines.ulmfit import AwdLstm

        return AwdLstm(self)


@dataclass(frozen=True, kw_only=True)
class TransformerBlocksConfig(ModelConfig):
    """Base config of the models that reuse BERT's layers but not its embeddings or heads."""

    kind = "blocks"
    is_bert = False

    segments: int = 0  # Number of segment (token type) embeddings. Must be 0 for this model.
    pooler: bool = False  # Whether to add BERT's pooler. Must be false for this model.
    norm_epsilon: float = 1e-5  # Epsilon added to the variance in layer normalization.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("segments", "pooler", "positions", "pre_norm", "window", "position_start", "kept_heads"):
            default = getattr(TransformerBlocksConfig, name)
            require(getattr(self, name) == default, f"model.{name} is for BERT. A {self.kind} requires {default}.")


@dataclass(frozen=True, kw_only=True)
class GptConfig(TransformerBlocksConfig, LanguageEncoderConfig):
    kind = "gpt"
    causal = True
    architecture = ARCHITECTURE_FIELDS

    vocab_size: int = 40478  # Size of the vocabulary to train. An existing vocabulary overrides it.

    def build(self) -> Module:
        from bertjax.models.baselines.gpt import Gpt

        return Gpt(self)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(TransformerBlocksConfig):
    """The encoder-decoder Transformer, for translation."""

    kind = "transformer"
    glorot = True  # With BERT's small initial weights, a narrow decoder learns to ignore the source.

    vocab_size: int = 37000  # Size of the vocabulary, which the source and target languages share.
    layers: int = 6  # Number of encoder layers. The decoder has the same number.
    width: int = 512  # Hidden size: the dimension of the embeddings and of each layer's output.
    heads: int = 8  # Number of attention heads. Must divide the hidden size.
    # Activation function of the feed-forward network. "gelu" is exact, "gelu_tanh" its approximation.
    activation: Literal["gelu_tanh", "gelu", "relu"] = "relu"
    attention_dropout: float = 0.0  # Dropout rate of the attention probabilities.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % 2 == 0, f"model.width={self.width} must be even: sines and cosines come in pairs.")

    def build(self) -> Module:
        from bertjax.models.baselines.seq2seq import Seq2SeqTransformer

        return Seq2SeqTransformer(self)
