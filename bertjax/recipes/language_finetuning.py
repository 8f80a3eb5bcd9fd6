"""Fine-tuning recipes for ELMo, ULMFiT and GPT, following their papers."""

from dataclasses import replace
from typing import Any

from bertjax.models.baselines.language_config import LanguageEncoderConfig
from bertjax.recipes import baselines, finetuning
from bertjax.recipes.adaptive import make_adaptive
from bertjax.runs.experiment import Experiment

RECIPE_NAMES = ("language_model_from_scratch", "language_model_pretrained")
_RECURRENT_OVERRIDES = {"task.max_length": 512, "train.epsilon": 1e-8}
_OVERRIDES_BY_MODEL_TYPE: dict[str, dict[str, Any]] = {
    # A task model of two LSTM layers reads a learned mix of the language model's layers.
    "elmo": _RECURRENT_OVERRIDES
    | {"task.head.features": "mix", "task.head.lstm_layers": 2, "task.head.word_width": 128, "task.head.dropout": 0.3}
    | {"train.epochs": 5, "train.learning_rate": 3e-3, "train.weight_decay": 0},
    # Slanted triangular learning rate: warm-up for 10% of the steps, then linear decay to 1/32 of the peak.
    "ulmfit": _RECURRENT_OVERRIDES
    | {"model.classifier_width": 50, "model.dropout": 0.2, "model.layer_dropout": 0.15, "model.input_dropout": 0.2}
    | {"model.word_dropout": 0.025, "model.weight_dropout": 0.25}
    | {"train.epochs": 6, "train.learning_rate": 1e-2, "train.decay": 0.9, "train.final_rate": 1 / 32}
    | {"train.beta1": 0.7, "train.beta2": 0.99},
    "gpt": {"train.learning_rate": 6.25e-5, "train.epsilon": 1e-8, "task.head.lm_weight": 0.5},
}
# These prevent catastrophic forgetting, and would only slow down a randomly initialized model.
_PRETRAINED_OVERRIDES: dict[str, dict[str, Any]] = {
    "elmo": {"train.frozen": True, "model.dropout": 0},
    "ulmfit": {"train.layer_decay": 1 / 2.6, "train.unfreeze": 0.5},
}
_FROM_SCRATCH_OVERRIDES: dict[str, dict[str, Any]] = {"ulmfit": {"train.learning_rate": 5e-3}}


def make_finetuning_recipe(model: LanguageEncoderConfig, *, pretrained: bool) -> Experiment:
    """Only the architecture fields of `model` are used."""
    model_config = type(model)(**{name: getattr(model, name) for name in model.architecture})
    initialization_overrides = (_PRETRAINED_OVERRIDES if pretrained else _FROM_SCRATCH_OVERRIDES).get(model.kind, {})
    experiment = replace(finetuning.FINETUNE, model=model_config).set(
        _OVERRIDES_BY_MODEL_TYPE[model.kind] | initialization_overrides
    )
    return make_adaptive(RECIPE_NAMES[pretrained], experiment)


def compute_default_overrides(experiment: Experiment, example_count: int) -> dict[str, Any]:
    """Return the overrides that depend on the dataset size and on whether the encoder is frozen."""
    model_type, frozen, head = experiment.model.kind, experiment.train.frozen, experiment.task.head
    if model_type == "gpt":
        return finetuning.compute_default_overrides(experiment, example_count) | (
            {"task.head.lm_weight": 0} if frozen else {}
        )
    is_classifier_unused = frozen or head.per_token or head.features != "published"
    classifier_overrides = {"model.classifier_width": 0} if model_type == "ulmfit" and is_classifier_unused else {}
    return baselines.scale_to_dataset_size(experiment, example_count) | classifier_overrides
