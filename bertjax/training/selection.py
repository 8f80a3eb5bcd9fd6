"""Repairs a run that selected its best checkpoint in the opposite direction to the metric's."""

import json
import math
from pathlib import Path

from bertjax.core.files import write_atomically
from bertjax.core.log import log_info
from bertjax.training.checkpoint_metadata import list_checkpoint_steps, list_resumable_steps, read_checkpoint_metadata
from bertjax.training.metrics_writer import EVAL_METRIC_PREFIX, read_metrics


def reselect_best(log_directory: Path, checkpoint_directory: Path, metric: str, higher_is_better: bool) -> None:
    """Recompute the latest checkpoint's `BestCheckpoint` from the logged metrics of the retained steps."""
    step, steps = list_resumable_steps(checkpoint_directory)[-1], list_checkpoint_steps(checkpoint_directory)
    metadata = read_checkpoint_metadata(checkpoint_directory, step)
    best = metadata.best._replace(higher_is_better=higher_is_better)
    for row in read_metrics(log_directory):
        if row["step"] in steps and row["step"] <= step and EVAL_METRIC_PREFIX + metric in row:
            eval_metrics = {
                name.removeprefix(EVAL_METRIC_PREFIX): value
                for name, value in row.items()
                if name.startswith(EVAL_METRIC_PREFIX)
            }
            eval_metrics = {name: math.nan if value is None else value for name, value in eval_metrics.items()}
            best = best.with_evaluation(row["step"], eval_metrics, metric)
    # Early stopping counted in the wrong direction. Its count restarts if training can continue.
    can_continue = (checkpoint_directory / str(step) / "opt_state").exists()
    metadata = metadata._replace(best=best._replace(since=0 if can_continue else metadata.best.since))
    write_atomically(checkpoint_directory / str(step) / "spent" / "metadata", json.dumps(metadata.to_json()))
    log_info(f"The run had selected its worst {metric}. Its best remaining checkpoint is that of step {best.step:,}.")
