"""The base task configs and the BERT pre-training config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

from bertjax.core.config import RegisteredConfig, apply_overrides, parse_overrides, require
from bertjax.data.config import RowsConfig
from bertjax.models.config import ModelConfig

if TYPE_CHECKING:
    from bertjax.data.store import Store
    from bertjax.tasks.corpus import CorpusTask


@dataclass(frozen=True, kw_only=True)
class TaskConfig(RegisteredConfig):
    kind = "pretraining"  # The default for saved configs that have no `kind`.

    def drop_stage_overrides(self, paths: Collection[str]) -> Self:
        """Return a copy in which no stage overrides any of `paths`."""
        return self

    def validate_model(self, model: Any) -> None:
        """Raise if the encoder config `model` does not support this task."""

    def suited_to(self, model: Any, pinned: Collection[str]) -> Self:
        """Disable the features that the --init `model` lacks. `pinned` are the paths that the user overrode."""
        return self


@dataclass(frozen=True, kw_only=True)
class CorpusConfig(TaskConfig):
    """A self-supervised objective on unlabeled text. `pretrain` runs any subclass."""

    kind = "corpus"

    def build(self, stores: Sequence["Store"], shape: Any, **options: Any) -> "CorpusTask":
        """Build the task. Subclasses import it lazily, so that loading a config does not import JAX.

        `options` are `weights`, the mixture weight of each store, and `scored`, the evaluation split.
        """
        raise NotImplementedError

    def get_metric_names(self, model_config: Any) -> tuple[str, ...]:
        """Return the evaluation metric names, if known in advance. A report includes each, as None if unavailable."""
        return ()


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """A training stage, whose overrides apply to the task config from `start` until the next stage."""

    start: float  # When the stage starts, as a fraction of train.steps.
    # Task overrides for this stage, such as "task.max_length=512". Longer rows reduce the rows per batch.
    set: tuple[str, ...] = ()
    tokens: float = 1.0  # Tokens per step, as a multiple of train.batch_size x task.max_length.

    def __post_init__(self) -> None:
        require(0 <= self.start < 1, f"A stage starts at {self.start}. Set start to a fraction of the steps in [0, 1).")
        require(self.tokens > 0, f"A stage has tokens={self.tokens}. It must be above 0.")


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(RowsConfig, CorpusConfig):
    kind = "pretraining"

    # Training stages in start order, each with its own overrides, such as a longer sequence length.
    stages: tuple[StageConfig, ...] = ()
    frequency_bias: bool = False  # Initialize the MLM head's output bias to the log frequency of each token.
    eval_tokens: int = 2**18  # Maximum number of held-out token positions, including padding, used in each evaluation.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.eval_tokens > 0, f"task.eval_tokens={self.eval_tokens} must be above 0.")
        is_sorted = all(first.start < second.start for first, second in pairwise(self.stages))
        require(is_sorted, "task.stages must be listed in the order in which they start.")
        for stage in self.stages:
            self.get_stage_config(stage)

    def build(self, stores: Sequence["Store"], shape: ModelConfig, **options: Any) -> "CorpusTask":
        from bertjax.tasks.pretraining import PretrainingTask

        return PretrainingTask(stores, self, shape, **options)

    def get_metric_names(self, model_config: ModelConfig) -> tuple[str, ...]:
        return "mlm_loss", "mlm_floor", "mlm_accuracy", "nsp_loss", "nsp_accuracy"

    def suited_to(self, model: ModelConfig, pinned: Collection[str]) -> Self:
        return self if model.pooler or "task.pairs" in pinned else replace(self, pairs="none")

    def list_stages(self) -> tuple[StageConfig, ...]:
        """Return the stages, with a default stage prepended if none starts at step 0."""
        return self.stages if self.stages and self.stages[0].start == 0 else (StageConfig(start=0), *self.stages)

    def get_stage_config(self, stage: StageConfig) -> "PretrainingConfig":
        overrides = {path.removeprefix("task."): value for path, value in parse_overrides(stage.set).items()}
        return apply_overrides(replace(self, stages=()), overrides)

    def get_first_stage_config(self) -> "PretrainingConfig":
        return self.get_stage_config(self.list_stages()[0])

    def drop_stage_overrides(self, paths: Collection[str]) -> Self:
        stages: list[StageConfig] = []
        for stage in self.list_stages():
            filtered_stage = replace(
                stage, set=tuple(item for item in stage.set if item.partition("=")[0] not in paths)
            )
            if not stages or (filtered_stage.set, filtered_stage.tokens) != (stages[-1].set, stages[-1].tokens):
                stages.append(filtered_stage)
        return replace(self, stages=tuple(stage for stage in stages if stage != StageConfig(start=0)))

    def validate_model(self, model: ModelConfig) -> None:
        for task in (self, *map(self.get_stage_config, self.stages)):
            require(
                task.max_length <= model.max_positions or model.positions == "rotary",
                f"Rows of {task.max_length} tokens are longer than model.max_positions={model.max_positions}. "
                f"Try --set task.max_length={model.max_positions}.",
            )
            require(
                task.pairs == "none" or (model.pooler and model.segments != 1),
                f"task.pairs={task.pairs} needs a model with a pooler and two segments. Try --set task.pairs=none.",
            )
