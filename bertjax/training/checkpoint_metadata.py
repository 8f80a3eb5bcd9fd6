"""Lists checkpoints and reads their metadata, without importing JAX or Orbax.

Every step directory has `params`. A resumable one also has `opt_state` and `spent`, the JSON metadata.
"""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.core.errors import DataError, StorageUnavailableError
from bertjax.core.files import is_remote
from bertjax.core.metrics import is_higher_better
from bertjax.core.storage_errors import is_transient_error
from bertjax.training.config import TrainConfig

CHECKPOINT_DIRECTORY_NAME = "checkpoints"
_COMMIT_MARKER_FILE = "commit_success.txt"  # Orbax writes it last.


class TrainingTotals(NamedTuple):
    """Cumulative totals of a run, across restarts."""

    tokens: int = 0
    seconds: float = 0.0  # Training steps only; excludes compilation and evaluation.


class BestCheckpoint(NamedTuple):
    """The best evaluation so far, by `train.select`. Step 0 means that there is none."""

    step: int = 0
    scores: Mapping[str, float] = {}
    since: int = 0  # Evaluations without improvement, for early stopping.
    higher_is_better: bool | None = None  # None takes the direction of the standard metric.

    def get_recorded_direction(self, metric: str) -> bool:
        """The direction in which `step` was selected. Checkpoints that record none used the suffix of `metric`."""
        return not metric.endswith(("loss", "perplexity")) if self.higher_is_better is None else self.higher_is_better

    def with_evaluation(self, step: int, metrics: Mapping[str, float], metric_name: str) -> "BestCheckpoint":
        higher_is_better = is_higher_better(metric_name) if self.higher_is_better is None else self.higher_is_better
        sign = 1 if higher_is_better else -1
        if sign * metrics[metric_name] > (sign * self.scores[metric_name] if self.step else -math.inf):
            return BestCheckpoint(step, dict(metrics), 0, higher_is_better)
        return self._replace(since=self.since + 1)


class CheckpointMetadata(NamedTuple):
    totals: TrainingTotals = TrainingTotals()
    best: BestCheckpoint = BestCheckpoint()
    eval_loss: float | None = None  # None if no evaluation ran since the previous checkpoint.

    def to_json(self) -> dict[str, Any]:
        return self.totals._asdict() | {"best": self.best._asdict(), "loss": self.eval_loss}


def is_finished(config: TrainConfig, step: int, best: BestCheckpoint) -> bool:
    return step >= config.steps or best.since >= (config.patience or math.inf)


def list_checkpoint_steps(checkpoint_directory: Path) -> list[int]:
    """Sorted, and without incomplete saves, which have a temporary name or, in a bucket, no commit marker."""
    steps = [int(path.name) for path in checkpoint_directory.glob("*") if path.name.isdecimal()]
    return sorted(
        step
        for step in steps
        if not is_remote(checkpoint_directory) or (checkpoint_directory / str(step) / _COMMIT_MARKER_FILE).exists()
    )


def list_resumable_steps(checkpoint_directory: Path) -> list[int]:
    """Excludes checkpoints that contain only parameters."""
    item_names = ("spent", "opt_state")
    return [
        step
        for step in list_checkpoint_steps(checkpoint_directory)
        if any((checkpoint_directory / str(step) / item_name).exists() for item_name in item_names)
    ]


def read_checkpoint_metadata(checkpoint_directory: Path, step: int) -> CheckpointMetadata:
    try:
        values = json.loads((checkpoint_directory / str(step) / "spent" / "metadata").read_bytes())
        return CheckpointMetadata(
            TrainingTotals(values["tokens"], values["seconds"]),
            BestCheckpoint(**values.get("best", {})),
            values.get("loss"),
        )
    except Exception as error:  # Each storage client has its own exception classes.
        raise (make_unavailable_error if is_transient_error(error) else make_corrupt_checkpoint_error)(
            checkpoint_directory, step, error
        ) from None


def quarantine_checkpoints(checkpoint_directory: Path, steps: list[int]) -> None:
    """Rename corrupt checkpoints. A bucket has no directory rename, so there the commit marker is deleted."""
    for step in steps:
        if is_remote(checkpoint_directory):
            (checkpoint_directory / str(step) / _COMMIT_MARKER_FILE).unlink()
        else:
            shutil.rmtree(checkpoint_directory / f"damaged-{step}", ignore_errors=True)
            (checkpoint_directory / str(step)).rename(checkpoint_directory / f"damaged-{step}")


def make_unavailable_error(checkpoint_directory: Path, step: int, cause: object) -> StorageUnavailableError:
    return StorageUnavailableError(
        f"Cannot read the checkpoint {checkpoint_directory / str(step)} now: {str(cause)[:200]}. "
        "Check the connection and the permissions, then rerun the command."
    )


def make_corrupt_checkpoint_error(checkpoint_directory: Path, step: int, cause: object) -> DataError:
    return DataError(
        f"The checkpoint {checkpoint_directory / str(step)} is damaged: {str(cause)[:200]}. "
        "Restore it, or resume the run, which falls back to the previous checkpoint."
    )
