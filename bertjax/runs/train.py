"""Trains a model on a task in a run directory: resume validation, planning, the training loop and the run config."""

import contextlib
import errno
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from bertjax.core.config import require, to_dict
from bertjax.core.errors import DataError, TrainingError
from bertjax.core.log import log_info
from bertjax.core.metrics import find_direction, is_higher_better
from bertjax.core.types import Batch, Module, PyTree, Task
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train_plan import (
    list_candidate_microbatch_counts,
    resolve_eval_interval,
    resolve_run_length,
    scale_steps_to_deadline,
)
from bertjax.training.checkpoint_metadata import CheckpointMetadata, is_finished, read_checkpoint_metadata
from bertjax.training.device_stats import enable_compilation_cache
from bertjax.training.distributed import is_primary_host, is_true_on_any_host, run_on_primary_and_broadcast
from bertjax.training.fit import FitResult, OutputOptions, fit
from bertjax.training.input_pipeline import load_sample_batches
from bertjax.training.plots import plot_curves
from bertjax.training.resume import ResumeState, restore_latest_checkpoint
from bertjax.training.schedule import TrainingPlan
from bertjax.training.selection import reselect_best
from bertjax.training.sharding import DeviceMesh
from bertjax.training.signals import run_watchdog, send_heartbeat
from bertjax.training.trainer import Trainer, make_evaluator, translate_oom_errors


class TrainingResult(NamedTuple):
    params: PyTree  # On device, from the best step by `train.select`, or else the last step.
    metrics: dict[str, float]  # The metrics of `params` on the evaluation split.
    report: dict[str, Any]  # Entries common to all reports. The caller extends them and writes report.json.
    model: Module
    mesh: DeviceMesh


def run_training(
    experiment: Experiment,
    task: Task,
    run_directory: RunDirectory,
    *,
    data: dict[str, Any],
    make_initial_params: Callable[[Trainer], PyTree],
    eval_size: int | None = None,
    on_plan: Callable[[TrainingPlan], None] = lambda plan: None,
    deadline: float | None = None,
    profile: bool = False,
    extendable: bool = True,
    plot: bool = True,
) -> TrainingResult:
    """Start or resume a run. The caller must hold the lock on `run_directory`.

    Args:
        experiment: Its `model.build()` is the encoder to which `task` adds a head.
        task: Provides the data, losses and metrics.
        run_directory: Receives config.json, the metrics and the checkpoints.
        data: A JSON description of the data, which must not change on resume; see `RunDirectory.validate_resume`.
        make_initial_params: Returns the parameters of a new run, such as `trainer.init_params(seed)`.
        eval_size: The size of the evaluation split, in the unit of `train.batch_size`. Bounds the evaluation cost.
        on_plan: Called with the plan once its step count is resolved.
        deadline: The `time.monotonic` value at which a new run should end.
        profile: Whether to record a profiler trace of a few steps.
        extendable: If false, the last checkpoint omits the optimizer state, so the run cannot be extended.
        plot: Whether to plot the loss curves, which takes about a second.
    """
    mesh = DeviceMesh()
    if run_directory.latest_step:
        run_directory.validate_resume(experiment, data)
    serialized = json.dumps([to_dict(experiment), run_directory.strip_locations(data)])
    require(
        run_on_primary_and_broadcast(lambda: serialized) == serialized,
        "The hosts differ in config or data. Run the same command on every host.",
    )
    plan = TrainingPlan(experiment.train, task.stages(), mesh.device_count, run_directory.batch_size_rounding)
    plan = resolve_run_length(plan, run_directory, has_deadline=deadline is not None)

    higher_is_better = _resolve_selection(run_directory, task, plan.config.select)

    enable_compilation_cache()
    encoder = experiment.model.build()
    model = task.model(encoder)
    trainer = Trainer(model, task.losses, plan.config, mesh, plan.stages[0].dataset.batch(0, 0, 1))
    with run_watchdog(plan.config.stall_minutes), translate_oom_errors(trainer), _translate_disk_errors(run_directory):
        plan, resume_state = _prepare_training(encoder, trainer, plan, run_directory, make_initial_params, deadline)
        # The evaluation batch is at most one microbatch, which is known to fit in memory.
        eval_batch_size = min(plan.config.batch_size // plan.microbatch_count, eval_size or plan.config.batch_size)
        evaluate = make_evaluator(model, task, mesh, max(eval_batch_size, 1))
        if resume_state.state is None:
            metrics = dict(resume_state.metadata.best.scores) or evaluate(resume_state.best_params)
            result = FitResult(resume_state.step, resume_state.best_params, metrics, resume_state.metadata)
        else:
            resolved_config = replace(
                experiment.train, steps=plan.config.steps, epochs=plan.config.epochs, max_epochs=None
            )
            fingerprints, permanent_steps = (
                [stage.dataset.fingerprint for stage in plan.stages],
                run_directory.permanent_steps,
            )
            best = resume_state.metadata.best._replace(higher_is_better=higher_is_better)
            resume_state = resume_state._replace(metadata=resume_state.metadata._replace(best=best))
            run_directory.report_path.unlink(missing_ok=True)  # Stale if a finished run is being extended.
            run_directory.write_run_config(
                replace(experiment, train=resolved_config),
                data=data | {"batches": fingerprints},
                permanent_steps=permanent_steps,
                devices=str(mesh),
                layout={"microbatches": plan.microbatch_count, "rounding": plan.batch_size_rounding},
                **({"kernels": encoder.backend.describe_kernels()} if hasattr(encoder, "backend") else {}),
            )
            epochs = plan.config.steps * plan.compute_epochs_per_step()
            log_info(f"{trainer.parameter_count:,} parameters, {plan.config.steps:,} steps, {epochs:,.1f} epochs.")
            on_plan(plan)
            output_options = OutputOptions(
                run_directory.path,
                run_directory.checkpoint_directory,
                run_directory.upload_changes,
                profile,
                extendable,
                permanent_steps,
            )
            try:
                result = fit(
                    trainer, resolve_eval_interval(plan, eval_size or 0), resume_state, evaluate, output_options
                )
            finally:
                if plot and is_primary_host():
                    plot_curves(run_directory.path)

    totals, best, _ = result.metadata
    report: dict[str, Any] = {"step": result.step, "devices": mesh.device_count}
    report |= {"best_step": best.step} if best.step else {}
    report |= {
        "tokens_per_s": totals.tokens / totals.seconds,
        **totals._asdict(),
        "parameters": trainer.parameter_count,
    }
    return TrainingResult(mesh.replicate_tree(result.params), result.metrics, report, model, mesh)


def _resolve_selection(run_directory: RunDirectory, task: Task, metric: str | None) -> bool | None:
    """Return whether a higher `metric` is better, and reselect if the run recorded the opposite direction."""
    if metric is None:
        return None

    declared_directions = getattr(task, "higher_is_better", None)
    higher_is_better = is_higher_better(metric, declared_directions)
    if find_direction(metric, declared_directions) is None:
        log_info(f'Maximizing {metric}. To minimize it, give the task higher_is_better = {{"{metric}": False}}.')

    def repair_selection() -> None:
        with contextlib.suppress(DataError):  # `restore_latest_checkpoint` handles a corrupt checkpoint.
            best = read_checkpoint_metadata(run_directory.checkpoint_directory, run_directory.latest_step).best
            if best.step and best.get_recorded_direction(metric) != higher_is_better:
                reselect_best(run_directory.path, run_directory.checkpoint_directory, metric, higher_is_better)

    if run_directory.latest_step:
        run_on_primary_and_broadcast(repair_selection)
    return higher_is_better


def _prepare_training(
    encoder: Module,
    trainer: Trainer,
    plan: TrainingPlan,
    run_directory: RunDirectory,
    make_initial_params: Callable[[Trainer], PyTree],
    deadline: float | None,
) -> tuple[TrainingPlan, ResumeState]:
    """Return the plan with resolved microbatch and step counts, and the state to train from."""
    mesh, resume_state = trainer.mesh, None
    fixed_count = plan.config.microbatches or run_directory.get_recorded_microbatch_count(str(mesh))
    if run_directory.latest_step:
        resume_state = _resume_run(run_directory, trainer, plan)
        if resume_state.state is None:
            return plan.with_microbatches(fixed_count or 1), resume_state

    def load_samples(plan: TrainingPlan) -> list[Batch]:
        if resume_state:
            return load_sample_batches(plan, mesh, resume_state.step)
        return load_sample_batches(plan if deadline is None else plan.with_steps(10**6), mesh)

    params, counts = (
        None,
        [fixed_count] if fixed_count else list_candidate_microbatch_counts(encoder, trainer, load_samples(plan)),
    )
    for count in counts:
        plan = plan.with_microbatches(count)
        trainer.set_microbatch_count(count)
        trainer.start_compilation(load_samples(plan))
        if params is None and not resume_state:
            params = make_initial_params(trainer)  # Overlaps with compilation of the training step.
        if count == counts[-1] or not is_true_on_any_host(not trainer.fits_in_memory()):
            break
    send_heartbeat()
    if count > 1 and not fixed_count:
        log_info(f"Using gradient accumulation over {count} microbatches to fit in memory.")
    if resume_state:
        return plan, resume_state
    if deadline is not None:
        plan = scale_steps_to_deadline(plan, trainer, deadline)
    return plan, ResumeState(0, CheckpointMetadata(), trainer.init_state(params), None)


def _resume_run(run_directory: RunDirectory, trainer: Trainer, plan: TrainingPlan) -> ResumeState:
    if not (run_directory.checkpoint_directory / str(run_directory.latest_step) / "opt_state").exists():
        with contextlib.suppress(DataError):  # `restore_latest_checkpoint` handles a corrupt checkpoint.
            best, saved_config = (
                read_checkpoint_metadata(run_directory.checkpoint_directory, run_directory.latest_step).best,
                run_directory.read_experiment().train,
            )
            if is_finished(saved_config, run_directory.latest_step, best) and not is_finished(
                plan.config, run_directory.latest_step, best
            ):
                raise run_directory.make_resume_error("it has finished, so it cannot take more steps")
    resume_state = restore_latest_checkpoint(run_directory.checkpoint_directory, trainer.abstract_state, plan.config)
    if resume_state.state is None:
        log_info(f"{run_directory.root} finished at step {resume_state.step:,}.")
    else:
        run_directory.validate_batch_fingerprints([stage.dataset.fingerprint for stage in plan.stages])
        log_info(f"Resuming {run_directory.root} from its checkpoint at step {resume_state.step:,}.")
    return resume_state


@contextlib.contextmanager
def _translate_disk_errors(run_directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TrainingError(
            f"Cannot write to {run_directory.path}: {error.strerror}. Earlier checkpoints are intact. "
            "Free disk space, then rerun the command to resume."
        ) from None
