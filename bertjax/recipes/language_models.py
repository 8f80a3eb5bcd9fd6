"""ELMo, ULMFiT, GPT and the Transformer. docs/language_models.md has their results."""

from typing import Any

from bertjax.models.baselines.language_config import ElmoConfig, GptConfig, TransformerConfig, UlmfitConfig
from bertjax.runs.experiment import Experiment
from bertjax.tasks.language_config import LanguageModelConfig, TranslationConfig

_ADAM_OVERRIDES = {"train.bias_correction": True, "train.epsilon": 1e-8}


def _make_schedule_overrides(steps: int, batch_size: int, learning_rate: float, warmup: float) -> dict[str, Any]:
    names = ("train.steps", "train.batch_size", "train.learning_rate", "train.warmup")
    return _ADAM_OVERRIDES | dict(zip(names, (steps, batch_size, learning_rate, warmup), strict=True))


# Peters et al. 2018: ten epochs of 800M words.
ELMO = Experiment(model=ElmoConfig(), task=LanguageModelConfig(max_length=64)).set(
    _make_schedule_overrides(500_000, 256, 1e-3, 0.01) | {"train.weight_decay": 0, "train.max_epochs": 10}
)
ELMO_SMALL = ELMO.set(
    {"model.vocab_size": 4096, "model.characters": 14, "model.filters": [16, 32, 48, 64, 96], "model.highways": 1}
    | {"model.cells": 256, "model.width": 256, "task.max_length": 32}
    | _make_schedule_overrides(6000, 32, 5e-3, 0.03)
    | {"train.max_epochs": 10}
)

# Howard and Ruder 2018: about ten epochs of WikiText-103.
ULMFIT = Experiment(model=UlmfitConfig(), task=LanguageModelConfig(max_length=72)).set(
    _make_schedule_overrides(120_000, 128, 3e-3, 0.1)
    | {"train.beta2": 0.99, "train.max_epochs": 40, "task.activation_penalty": 2, "task.change_penalty": 1}
    | {"model.dropout": 0.1, "model.layer_dropout": 0.1, "model.input_dropout": 0.1}
    | {"model.word_dropout": 0.02, "model.weight_dropout": 0.2}
)
ULMFIT_SMALL = ULMFIT.set(
    {"model.vocab_size": 4096, "model.cells": 256, "model.width": 128, "task.max_length": 40}
    | _make_schedule_overrides(7000, 32, 8e-3, 0.1)
    | {"train.max_epochs": 40}
)

# Radford et al. 2018: a hundred epochs of BooksCorpus.
GPT = Experiment(model=GptConfig(), task=LanguageModelConfig(max_length=512)).set(
    _make_schedule_overrides(3_000_000, 64, 2.5e-4, 2000 / 3_000_000)
    | {"train.curve": "cosine", "train.max_epochs": 100}
)
GPT_SMALL = GPT.set(
    {"model.vocab_size": 4096, "model.layers": 4, "model.width": 128, "model.heads": 2, "model.max_positions": 128}
    | {"model.dropout": 0, "model.attention_dropout": 0, "task.max_length": 128}
    | _make_schedule_overrides(6000, 16, 1.5e-3, 0.1)
    # With Adam, a post-norm model this small can plateau at the unigram loss for over a thousand steps.
    | {"train.optimizer": "muon", "train.beta2": 0.98, "train.max_epochs": 20}
)

# Vaswani et al. 2017, base: batches of about 25,000 tokens per side, and a peak learning rate of (512 x 4,000)^-0.5.
TRANSFORMER = Experiment(model=TransformerConfig(), task=TranslationConfig()).set(
    _make_schedule_overrides(100_000, 896, 7e-4, 0.04)
    | {"train.curve": "inverse_sqrt", "train.beta2": 0.98, "train.epsilon": 1e-9, "train.weight_decay": 0}
    | {"train.max_epochs": 100}
)
# Close to the "tiny" model of Wu et al. 2021. Learning-rate decay to 0 replaces checkpoint averaging.
TRANSFORMER_SMALL = TRANSFORMER.set(
    {"model.vocab_size": 4096, "model.layers": 3, "model.width": 128, "model.heads": 4}
    | {"model.feed_forward_width": 256, "train.curve": "linear", "train.decay": 0.9}
    | _make_schedule_overrides(4500, 128, 3e-3, 0.1)
    | {"train.max_epochs": 40}
)

# Overrides for domain adaptation (ULMFiT's second stage), by model type.
_CONTINUED_PRETRAINING_OVERRIDES: dict[str, dict[str, Any]] = {
    "elmo": _make_schedule_overrides(20_000, 32, 5e-4, 0.1) | {"train.max_epochs": 3},
    "gpt": _make_schedule_overrides(20_000, 16, 1e-4, 0.1) | {"train.max_epochs": 3, "model.dropout": 0.1},
    "ulmfit": _make_schedule_overrides(20_000, 32, 4e-3, 0.1)
    | {"train.max_epochs": 5, "train.layer_decay": 1 / 2.6, "train.decay": 0.9, "train.final_rate": 1 / 32},
}


def make_continued_pretraining_recipe(model: Any, task: Any) -> Experiment | None:
    """Return the default for `pretrain --init` if `model` is a language model. `task` is its run's task, if any."""
    if model.kind not in _CONTINUED_PRETRAINING_OVERRIDES:
        return None
    if not isinstance(task, LanguageModelConfig):
        task = LanguageModelConfig(max_length=min(128, model.longest or 128))
    return Experiment(model=model, task=task).set(_CONTINUED_PRETRAINING_OVERRIDES[model.kind])
