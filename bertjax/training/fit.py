"""The training loop."""

import contextlib
import math
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.config import format_suggestion, require
from bertjax.core.errors import Interrupted
from bertjax.core.log import log_info
from bertjax.core.types import PyTree
from bertjax.training.checkpoint_metadata import CheckpointMetadata, is_finished
from bertjax.training.checkpoints import CheckpointWriter
from bertjax.training.input_pipeline import iterate_batches, load_sample_batches
from bertjax.training.metrics_writer import TENSORBOARD_DIRECTORY_NAME
from bertjax.training.monitor import PendingStep, TrainingMonitor, make_divergence_error
from bertjax.training.resume import ResumeState
from bertjax.training.schedule import TrainingPlan, compute_learning_rate
from bertjax.training.signals import StopSignalReducer, capture_stop_signals
from bertjax.training.trainer import Trainer

PROFILED_STEP_COUNT = 5
_LOSS_METRICS = ("loss", "perplexity")  # A non-finite value means that training has diverged.


class FitResult(NamedTuple):
    step: int  # The last completed step.
    params: PyTree  # Of the best step by `train.select`, or else of the last.
    metrics: dict[str, float]  # Eval metrics of `params`.
    metadata: CheckpointMetadata


class OutputOptions(NamedTuple):
    log_directory: Path
    checkpoint_directory: Path
    before_save: Callable[[], None] = lambda: None
    profile: bool = False
    extendable: bool = True  # If False, the final checkpoint omits the optimizer state.
    permanent_steps: Collection[int] = ()  # Checkpoints that an earlier train.keep_every retained.


def fit(
    trainer: Trainer,
    plan: TrainingPlan,
    resume_state: ResumeState,
    evaluate: Callable[[PyTree], dict[str, float]],
    output: OutputOptions,
) -> FitResult:
    """Train from `resume_state` to the end of `plan`, with logging, evaluation and checkpointing."""
    config, mesh = plan.config, trainer.mesh
    first_step, metadata, state, best_params = resume_state
    assert state is not None
    trainer.start_compilation(load_sample_batches(plan, mesh, first_step))
    trainer.wait_for_compilation()

    # The trace skips the first steps, which are slower, if the run is long enough.
    profile_start_step = (
        max(first_step, min(first_step + PROFILED_STEP_COUNT, config.steps - PROFILED_STEP_COUNT))
        if output.profile
        else None
    )
    eval_metrics: dict[str, float] = {}
    eval_loss = None
    # The best parameters stay in memory until the next checkpoint, so an improving metric causes no extra writes.
    best, last_saved_step, signal_reducer = metadata.best, first_step, StopSignalReducer(mesh)

    with (
        capture_stop_signals() as stop_signals,
        CheckpointWriter(output.checkpoint_directory, config, first_step, output.permanent_steps) as checkpoint_writer,
        contextlib.closing(TrainingMonitor(output.log_directory, plan, first_step, metadata.totals)) as monitor,
        contextlib.ExitStack() as trace,
    ):
        last_save_time = time.monotonic()
        for step, device_batch in enumerate(iterate_batches(first_step, plan, mesh), first_step):
            if step == profile_start_step:
                trace.enter_context(jax.profiler.trace(output.log_directory / TENSORBOARD_DIRECTORY_NAME))
            learning_rate = compute_learning_rate(config, step)
            state, metrics = trainer.run_step(
                state, device_batch.batch, learning_rate, config.seed, step / config.steps
            )
            completed_steps = step + 1
            monitor.enqueue_step(
                PendingStep(completed_steps, metrics, learning_rate, device_batch.token_count, device_batch.flops)
            )
            if completed_steps - PROFILED_STEP_COUNT == profile_start_step:
                jax.block_until_ready(state)
                trace.close()

            checkpoint_writer.raise_if_failed()
            should_evaluate = completed_steps == config.steps or _is_due(completed_steps, config.eval_every)
            is_save_overdue = time.monotonic() - last_save_time > 60 * (config.checkpoint_minutes or math.inf)
            stop_signal, is_save_overdue = signal_reducer.reduce_signals(
                stop_signals[0] if stop_signals else 0, is_save_overdue
            )
            should_save = (
                stop_signal
                or is_save_overdue
                or _is_due(completed_steps, config.checkpoint_every)
                or _is_due(completed_steps, config.keep_every)
            )
            if not (should_evaluate or should_save):
                continue
            monitor.drain_queue()
            with monitor.pause_timer():
                eval_metrics = evaluate(state.params) if should_evaluate else {}
            monitor.log_step(eval_metrics)
            if not all(math.isfinite(value) for name, value in eval_metrics.items() if name.endswith(_LOSS_METRICS)):
                raise make_divergence_error(plan, "The held-out loss was not finite", completed_steps)
            eval_loss = next((value for name, value in eval_metrics.items() if name.endswith("loss")), eval_loss)
            if name := eval_metrics and config.select:
                require(
                    name in eval_metrics,
                    f"train.select={name} is not a validation metric. {format_suggestion(name, eval_metrics)}",
                )
                best = best.with_evaluation(completed_steps, eval_metrics, name)
            if best.step == completed_steps:
                best_params = _copy_params(state.params)

            is_last_step = is_finished(config, completed_steps, best)
            if should_save or is_last_step:
                output.before_save()
                if last_saved_step < best.step < completed_steps:
                    checkpoint_writer.save_checkpoint(best.step, best_params)
                opt_state = state.opt_state if output.extendable or not is_last_step else None
                checkpoint_writer.save_checkpoint(
                    completed_steps, state.params, opt_state, CheckpointMetadata(monitor.totals, best, eval_loss)
                )
                last_saved_step, last_save_time, eval_loss = completed_steps, time.monotonic(), None
            if is_last_step:
                break
            if stop_signal:
                raise Interrupted(
                    f"Stopped and saved at step {completed_steps:,}. The same command resumes the run.", stop_signal
                )

    if completed_steps < config.steps:
        log_info(
            f"Stopped early at step {completed_steps:,}: {config.select} has not improved in {best.since} evaluations."
        )
    if not best.step:
        return FitResult(completed_steps, state.params, eval_metrics, CheckpointMetadata(monitor.totals, best))
    return FitResult(completed_steps, best_params, dict(best.scores), CheckpointMetadata(monitor.totals, best))


@jax.jit
def _copy_params(params: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, params)


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
