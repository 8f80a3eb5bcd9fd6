"""Restores the latest valid checkpoint."""

from pathlib import Path
from typing import NamedTuple

from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.core.types import PyTree
from bertjax.training.checkpoint_metadata import (
    CheckpointMetadata,
    is_finished,
    list_resumable_steps,
    quarantine_checkpoints,
    read_checkpoint_metadata,
)
from bertjax.training.checkpoints import load_params, load_state
from bertjax.training.config import TrainConfig
from bertjax.training.distributed import is_true_on_any_host, run_on_primary_and_broadcast
from bertjax.training.step import TrainState


class ResumeState(NamedTuple):
    step: int
    metadata: CheckpointMetadata
    state: TrainState | None  # None if the run has finished.
    best_params: PyTree  # Of the best step if there is one, or of the last in a finished run.


def restore_latest_checkpoint(
    checkpoint_directory: Path, abstract_tree: TrainState, config: TrainConfig
) -> ResumeState:
    """Corrupt checkpoints are quarantined, but only after an older one has loaded."""
    errors = []
    for step in reversed(steps := list_resumable_steps(checkpoint_directory)):
        try:
            resume_state = _restore_checkpoint(checkpoint_directory, step, abstract_tree, config)
            break
        except DataError as error:
            errors.append(str(error).partition(". Restore")[0])
    else:
        raise DataError(f"{errors[0]}. No earlier one is whole. Restore it, or choose another --workdir.")
    for cause in errors:
        log_info(f"{cause}. Going back to step {resume_state.step:,}.")
    if errors:
        is_true_on_any_host(True)  # A barrier: every host has finished reading.
        run_on_primary_and_broadcast(
            lambda: quarantine_checkpoints(checkpoint_directory, [step for step in steps if step > resume_state.step])
        )
    return resume_state


def _restore_checkpoint(directory: Path, step: int, abstract_state: TrainState, config: TrainConfig) -> ResumeState:
    metadata = read_checkpoint_metadata(directory, step)
    if is_finished(config, step, metadata.best):
        return ResumeState(
            step, metadata, None, load_params(directory, metadata.best.step or step, abstract_state.params)
        )
    best_params = load_params(directory, metadata.best.step, abstract_state.params) if metadata.best.step else None
    return ResumeState(step, metadata, load_state(directory, step, abstract_state), best_params)
