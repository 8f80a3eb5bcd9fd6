"""The complete configuration of a run."""

from dataclasses import dataclass, replace

from bertjax.core.config import Overrides, apply_overrides, parse_overrides, require
from bertjax.models.config import EncoderConfig, ModelConfig
from bertjax.tasks.config import PretrainingConfig, TaskConfig
from bertjax.tasks.finetuning.config import LabeledTaskConfig  # noqa: F401  Saved runs name this kind of task.
from bertjax.tasks.language_config import LanguageModelConfig  # noqa: F401
from bertjax.tasks.word_vectors.config import WindowConfig  # noqa: F401
from bertjax.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class Experiment[Encoder: EncoderConfig, Task: TaskConfig]:
    # Model architecture, such as the hidden size, layer count, dropout rates and compute dtype.
    model: Encoder = ModelConfig()  # type: ignore[assignment]
    # Training objective and its data options, such as the sequence length.
    task: Task = PretrainingConfig()  # type: ignore[assignment]
    # Training hyperparameters: optimizer, learning-rate schedule, batch size, evaluation and checkpointing.
    train: TrainConfig = TrainConfig()
    # Source of the initial weights: a run, model directory, hub name or word-vector file. None initializes randomly.
    init_from: str | None = None

    def set(self, overrides: Overrides) -> "Experiment":
        """Return a copy with `overrides`, which take precedence over stage overrides and the recipe's epoch cap."""
        values = parse_overrides(overrides)
        require(not {"model.kind", "task.kind"} & values.keys(), "model.kind and task.kind are set by --recipe.")
        length_paths = {"train.steps", "train.epochs"} & values.keys()
        require(len(length_paths) < 2, "train.steps and train.epochs both set the length of the run. Set only one.")
        updated = apply_overrides(
            self, ({"train.epochs": None, "train.max_epochs": None} if length_paths else {}) | values
        )
        return replace(updated, task=updated.task.drop_stage_overrides(() if "task.stages" in values else values))

    def validate_compatibility(self) -> None:
        """Raise if the model does not support the task."""
        self.task.validate_model(self.model)
