"""Resolves the values that a recipe leaves unset: step count, microbatch count and evaluation interval."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.types import Batch, Module, Tokens
from bertjax.models.bert import Bert
from bertjax.runs.run_directory import RunDirectory
from bertjax.training.distributed import run_on_primary_and_broadcast
from bertjax.training.input_pipeline import count_rows
from bertjax.training.memory import estimate_step_bytes, list_microbatch_counts
from bertjax.training.schedule import TrainingPlan
from bertjax.training.trainer import Trainer

MAX_EVALUATION_TIME_FRACTION = 0.04  # Relative to training time; ignored if train.eval_every is set.


def resolve_run_length(plan: TrainingPlan, run_directory: RunDirectory, *, has_deadline: bool) -> TrainingPlan:
    """Resolve the step count. On resume, a count that was derived from --budget is reused."""
    if has_deadline and run_directory.latest_step:
        log_info(
            "Reusing a step count derived from --budget. To extend the run, replace --budget with --set train.steps."
        )
        return plan.with_steps(run_directory.read_experiment().train.steps)
    plan = plan.resolve_step_count()
    if plan.config.steps < run_directory.latest_step:
        raise run_directory.make_resume_error(f"train.steps is now only {plan.config.steps}")
    if run_directory.latest_step and plan.config.steps != (
        previous_steps := run_directory.read_experiment().train.steps
    ):
        log_info(
            f"The run was planned for {previous_steps:,} steps. From here it follows the schedule for "
            f"{plan.config.steps:,}."
        )
    return plan


def scale_steps_to_deadline(plan: TrainingPlan, trainer: Trainer, deadline: float) -> TrainingPlan:
    budget_seconds = run_on_primary_and_broadcast(lambda: deadline - time.monotonic())
    require(
        budget_seconds > 0, "Tokenizing the text exhausted --budget. Rerun the command: the token store is now ready."
    )
    step_seconds = trainer.time_plan(plan, min(budget_seconds / 200, 10))
    remaining_seconds, step_seconds = run_on_primary_and_broadcast(lambda: (deadline - time.monotonic(), step_seconds))
    if remaining_seconds < budget_seconds / 2:
        log_info("Compiling took over half of --budget, so the run will end late.")
    # Reserve time for evaluation and checkpointing.
    scaled_plan = plan.with_steps(
        max(remaining_seconds, budget_seconds / 2) * (1 - 2 * MAX_EVALUATION_TIME_FRACTION) / step_seconds
    )
    capped_plan = replace(scaled_plan, config=replace(scaled_plan.config, epochs=None)).resolve_step_count()
    if capped_plan.config.steps < scaled_plan.config.steps:
        log_info(
            f"The run will end before --budget, at train.max_epochs={plan.config.max_epochs:g} of this small corpus."
        )
    return capped_plan


def resolve_eval_interval(plan: TrainingPlan, eval_size: int) -> TrainingPlan:
    config = plan.config
    eval_cost_steps = eval_size / config.batch_size / 3  # A forward pass costs a third of a step.
    interval = config.eval_every or math.ceil(max(config.steps / 10, eval_cost_steps / MAX_EVALUATION_TIME_FRACTION))
    return replace(plan, config=replace(config, eval_every=interval))


def list_candidate_microbatch_counts(encoder: Module, trainer: Trainer, batches: Sequence[Batch]) -> list[int]:
    """Return the counts to try, in order. For BERT, a memory estimate skips those that would run out of memory."""
    device_count = trainer.mesh.device_count
    *counts, max_count = list_microbatch_counts(max(map(count_rows, batches)) // device_count)
    if not (isinstance(encoder, Bert) and isinstance(batches[0].inputs, Tokens)) or trainer.config.frozen:
        return [*counts, max_count]
    options: dict[str, Any] = {"parameter_count": trainer.parameter_count, "device_count": device_count}
    options |= {"fused": encoder.backend.kernels != "plain", "itemsize": encoder.dtype.itemsize}

    def estimate_peak_bytes(count: int) -> float:
        config, shapes = replace(trainer.config, microbatches=count), (batch.inputs.ids_BL.shape for batch in batches)
        return max(
            estimate_step_bytes(encoder.config, config, row_count=row_count, length=length, **options)
            for row_count, length in shapes
        )

    return run_on_primary_and_broadcast(
        lambda: [*(count for count in counts if estimate_peak_bytes(count) <= trainer.memory_limit_bytes), max_count]
    )
