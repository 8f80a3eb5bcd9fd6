"""The configs of language modeling and translation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bertjax.core.config import require
from bertjax.core.types import Module
from bertjax.models.baselines.language_config import LanguageEncoderConfig, TransformerConfig
from bertjax.models.config import EncoderConfig
from bertjax.tasks.config import CorpusConfig, TaskConfig

if TYPE_CHECKING:
    from bertjax.data.store import Store
    from bertjax.tasks.corpus import CorpusTask


def _validate_max_length(max_length: int, model: EncoderConfig) -> None:
    require(
        max_length <= (model.longest or max_length),
        f"task.max_length={max_length} is more than the model's {model.longest} positions. "
        f"Try --set task.max_length={model.longest}.",
    )


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig(CorpusConfig):
    kind = "language_model"

    max_length: int = 128  # Sequence length of a row in tokens, including [CLS] and [SEP].
    eval_tokens: int = 2**18  # Maximum number of held-out tokens used in each evaluation.
    # Weight of AWD-LSTM activation regularization: the mean square of the last layer's output.
    activation_penalty: float = 0.0
    # Weight of AWD-LSTM temporal activation regularization: the mean squared change of the output between time steps.
    change_penalty: float = 0.0

    def __post_init__(self) -> None:
        require(self.max_length >= 4, f"task.max_length={self.max_length} must be at least 4.")
        require(self.eval_tokens > 0, f"task.eval_tokens={self.eval_tokens} must be above 0.")
        for name in ("activation_penalty", "change_penalty"):
            require(getattr(self, name) >= 0, f"task.{name}={getattr(self, name)} must be 0 or more.")

    def validate_model(self, model: EncoderConfig) -> None:
        require(
            isinstance(model, LanguageEncoderConfig),
            f"A {model.kind} model cannot predict the next token. Choose the recipe elmo, ulmfit or gpt.",
        )
        _validate_max_length(self.max_length, model)

    def build(self, stores: Sequence["Store"], shape: LanguageEncoderConfig, **options: Any) -> "CorpusTask":
        from bertjax.tasks.language_model import LanguageModelTask

        return LanguageModelTask(stores, self, shape, **options)

    def get_metric_names(self, model_config: LanguageEncoderConfig) -> tuple[str, ...]:
        return "perplexity", "unigram_perplexity", *(f"{name}_loss" for name in model_config.directions)

    def build_module(self, encoder: Module) -> Module:
        from bertjax.models.baselines.language_head import LanguageModel

        return LanguageModel(encoder)


@dataclass(frozen=True, kw_only=True)
class TranslationConfig(TaskConfig):
    kind = "translation"

    source: str | None = None  # File suffix of the source language, such as en. By default English is the source.
    # File suffix of the target language, such as de. By default it is inferred from the files.
    target: str | None = None
    max_length: int = 256  # Maximum sequence length in tokens. Training skips pairs with a longer source or target.
    smoothing: float = 0.1  # Label smoothing: the probability mass distributed uniformly over the vocabulary.
    beam: int = 4  # Beam size: the number of hypotheses that beam search tracks.
    # Length penalty exponent (alpha) in beam search. Larger values favor longer translations.
    length_penalty: float = 0.6

    def __post_init__(self) -> None:
        require(self.max_length >= 4, f"task.max_length={self.max_length} must be at least 4.")
        require(0 <= self.smoothing < 1, f"task.smoothing={self.smoothing} must be from 0 to below 1.")
        require(1 <= self.beam <= 64, f"task.beam={self.beam} must be from 1 to 64.")
        require(self.length_penalty >= 0, f"task.length_penalty={self.length_penalty} must be 0 or more.")

    def validate_model(self, model: EncoderConfig) -> None:
        require(
            isinstance(model, TransformerConfig),
            f"A {model.kind} model cannot translate. Choose the recipe transformer or transformer_small.",
        )
        _validate_max_length(self.max_length, model)

    def build_module(self, encoder: Module) -> Module:
        from bertjax.models.baselines.language_head import TranslationModule

        return TranslationModule(encoder)
