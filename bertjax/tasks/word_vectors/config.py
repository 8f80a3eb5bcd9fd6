"""The configs of word2vec and GloVe."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from bertjax.core.config import require
from bertjax.core.types import Module
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.tasks.config import TaskConfig


@dataclass(frozen=True, kw_only=True)
class WindowConfig(TaskConfig):
    window: int = 5  # Context window size, in words on each side of the center word.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(isinstance(value, str) or value > 0, f"task.{name}={value} must be above 0.")

    def validate_model(self, model: Any) -> None:
        require(
            isinstance(model, WordVectorsConfig),
            "word2vec and GloVe train word vectors. Use a `WordVectorsConfig` model.",
        )

    def build_module(self, encoder: Module) -> Module:
        """Build the module that a finished run uses for inference."""
        from bertjax.pretrained.headless import HeadlessEncoder

        return HeadlessEncoder(encoder)


@dataclass(frozen=True, kw_only=True)
class Word2VecConfig(WindowConfig):
    kind = "word2vec"

    method: Literal["skipgram", "cbow"] = "skipgram"  # word2vec objective: skip-gram or continuous bag of words (CBOW).
    negatives: int = 5  # Effective number of negative samples per positive: the total loss weight of the noise words.
    noise_words: int = 16  # Number of negative samples drawn per row and shared by all of its words.
    # Subsampling threshold: words above about this corpus frequency are randomly dropped. 1 disables it.
    subsample: float = 1e-4
    max_length: int = 32  # Sequence length of a row in words, after subsampling.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.window < self.max_length,
            f"task.window={self.window} must be below task.max_length. Increase task.max_length.",
        )


@dataclass(frozen=True, kw_only=True)
class GloveConfig(WindowConfig):
    kind = "glove"
    max_length: ClassVar[int] = 2  # A row is a pair of words.

    window: int = 10  # Co-occurrence window size, in words on each side of the center word.
    full_count: float = 100.0  # GloVe's x_max: the co-occurrence count at which a pair's loss weight reaches 1.
    power: float = 0.75  # GloVe's alpha: the exponent of the loss weighting function for counts below x_max.
