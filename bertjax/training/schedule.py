"""The learning-rate schedule and the stage schedule. Both are pure functions of the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bertjax.core.config import require
from bertjax.core.types import Stage
from bertjax.training.config import TrainConfig


def compute_learning_rate(config: TrainConfig, step: int) -> float:
    """Linear warmup from 0, a constant phase, and decay to `final_rate`.

    The default is the original BERT schedule, whose decay counts from step 0, so it drops slightly after warmup.
    """
    warmup_steps = round(config.warmup * config.steps)
    if step < warmup_steps:
        return config.learning_rate * step / warmup_steps
    if config.curve == "inverse_sqrt":
        return config.learning_rate * max(math.sqrt(max(warmup_steps, 1) / max(step, 1)), config.final_rate)
    remaining_fraction = min(1.0, (config.steps - step) / max(config.decay * config.steps, 1))
    decay_factor = (1 - math.cos(math.pi * remaining_fraction)) / 2 if config.curve == "cosine" else remaining_fraction
    return config.learning_rate * (config.final_rate + (1 - config.final_rate) * decay_factor)


class ScheduledStage(NamedTuple):
    """A stage with its step range, batch size and data offset in a run."""

    stage: Stage
    steps: range
    batch_size: int
    row_offset: int


@dataclass(frozen=True)
class TrainingPlan:
    config: TrainConfig
    stages: Sequence[Stage]
    device_count: int
    # Each stage's batch size is a multiple of this. At 1, the data order is independent of the device count.
    batch_size_rounding: int = 1

    def validate_batch_size(self) -> None:
        """Reject a batch size that would need padding rows at every step."""
        batch_size = self.config.batch_size
        device_description = f"{self.device_count} devices" if self.device_count > 1 else "one device"
        require(
            batch_size % self.batch_multiple == 0,
            f"train.batch_size={batch_size} does not split over {device_description} "
            f"and train.microbatches={self.microbatch_count}. "
            f"Try --set train.batch_size={math.ceil(batch_size / self.batch_multiple) * self.batch_multiple}.",
        )

    @property
    def microbatch_count(self) -> int:
        return self.config.microbatches or 1

    @property
    def batch_multiple(self) -> int:
        """Each batch is padded to a multiple of this many rows."""
        return self.device_count * self.microbatch_count

    def get_batch_size(self, stage: Stage) -> int:
        return (
            max(1, round(self.config.batch_size * stage.batch_scale / self.batch_size_rounding))
            * self.batch_size_rounding
        )

    def compute_stage_fractions(self) -> list[float]:
        """Each stage's fraction of the steps."""
        starts = [stage.start for stage in self.stages]
        return [end - start for start, end in zip(starts, [*starts[1:], 1.0], strict=True)]

    def schedule_stages(self) -> list[ScheduledStage]:
        """The stages that get at least one step."""
        first_steps = [round(stage.start * self.config.steps) for stage in self.stages]
        scheduled_stages, row_offset = [], 0
        for stage, first_step, end_step in zip(
            self.stages, first_steps, [*first_steps[1:], self.config.steps], strict=True
        ):
            if first_step < end_step:
                scheduled_stages.append(
                    ScheduledStage(stage, range(first_step, end_step), self.get_batch_size(stage), row_offset)
                )
                row_offset += (end_step - first_step) * self.get_batch_size(stage)
        return scheduled_stages

    def compute_epochs_per_step(self) -> float:
        pairs = zip(self.compute_stage_fractions(), self.stages, strict=True)
        return sum(fraction * self.get_batch_size(stage) / len(stage.dataset) for fraction, stage in pairs)

    def resolve_step_count(self) -> "TrainingPlan":
        """A copy with `train.epochs` or `train.max_epochs` converted to steps."""
        config = self.config
        if config.epochs:
            return self.with_steps(config.epochs / self.compute_epochs_per_step())
        return self.with_steps(min(config.steps, (config.max_epochs or math.inf) / self.compute_epochs_per_step()))

    def with_steps(self, steps: float) -> "TrainingPlan":
        return replace(self, config=replace(self.config, steps=max(1, round(steps))))

    def with_microbatches(self, count: int) -> "TrainingPlan":
        return replace(self, config=replace(self.config, microbatches=count))
