"""Writes a run's metrics to `metrics.jsonl` and TensorBoard."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from bertjax.core.errors import DataError
from bertjax.core.files import write_atomically

METRICS_FILE, TENSORBOARD_DIRECTORY_NAME = "metrics.jsonl", "tensorboard"
EVAL_METRIC_PREFIX = "held_out_"


def read_metrics(log_directory: Path) -> list[dict]:
    path = log_directory / METRICS_FILE
    lines = path.read_text(errors="replace").split("\n") if path.exists() else [""]
    try:
        return [json.loads(line) for line in lines[:-1] if line.strip()]  # SIGKILL can truncate the last line.
    except json.JSONDecodeError as error:
        raise DataError(f"Line {lines.index(error.doc) + 1} of {path} is damaged. Delete that line.") from None


class MetricsWriter:
    def __init__(self, log_directory: Path, step: int) -> None:
        """Discard the metrics logged after `step`, because a resumed run repeats those steps."""
        retained_rows = [row for row in read_metrics(log_directory) if row["step"] <= step]
        write_atomically(log_directory / METRICS_FILE, "".join(json.dumps(row) + "\n" for row in retained_rows))
        self._jsonl_file = (log_directory / METRICS_FILE).open("a", buffering=1)
        self._event_writer = EventFileWriter(str(log_directory / TENSORBOARD_DIRECTORY_NAME), flush_secs=30)
        self._event_writer.add_event(
            Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status="START"))
        )

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN.
        self._jsonl_file.write(json.dumps({"step": step} | row) + "\n")
        scalars = [
            Summary.Value(tag=name.replace(EVAL_METRIC_PREFIX, "held_out/"), simple_value=v)
            for name, v in metrics.items()
        ]
        self._event_writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        self._jsonl_file.close()
        self._event_writer.close()
