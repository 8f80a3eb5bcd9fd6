"""`bertjax study`: runs a grid of hyperparameters and seeds, one trial at a time."""

import hashlib
import itertools
import json
import numbers
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.core.config import require
from bertjax.core.errors import BertjaxError
from bertjax.core.files import find_moved_path, read_json, write_atomically, write_json
from bertjax.core.log import log_info

VERSION = 1
STUDY_RECORD_FILE, RESULT_FILE, ERROR_FILE = "study.json", "result.json", "error.txt"
GridPoint = Mapping[str, Any]


class Trial(NamedTuple):
    """The context passed to a study's function, along with the values of the grid point."""

    workdir: Path  # Unique to the trial and stable across invocations, so that a run in it resumes.
    seed: int
    options: GridPoint  # The study's options with the user's overrides.
    shared: Path  # For artifacts that several trials use, such as a pre-trained model.


@dataclass(frozen=True, kw_only=True)
class Study:
    """Calls `run(trial, **grid_point)` for every grid point and seed. `run` returns a mapping of metrics."""

    title: str
    run: Callable[..., Mapping[str, Any]]
    grid: Mapping[str, Sequence[Any]] | Sequence[GridPoint]  # Axes of a Cartesian product, or explicit grid points.
    show: Sequence[str]  # Metrics to tabulate. Grid points are compared with the first one on the first metric.
    seeds: int = 1
    options: GridPoint = field(default_factory=dict)  # Defaults for --data and --option.

    def list_grid_points(self) -> list[GridPoint]:
        if isinstance(self.grid, Mapping):
            return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]
        return list(self.grid)

    def iterate_trials(self, output_directory: Path) -> Iterator[tuple[GridPoint, Trial]]:
        """Yield trials in seed-major order, so that an interrupted study covers every grid point."""
        for seed, grid_point in itertools.product(range(self.seeds), self.list_grid_points()):
            name = re.sub(
                r"[^\w.=]+", "-", "_".join(f"{key}={value}" for key, value in grid_point.items()), flags=re.ASCII
            )
            trial_directory = (
                output_directory / "cells" / f"{name[:80]}_{_hash_grid_point(grid_point)}" / f"seed_{seed}"
            )
            yield grid_point, Trial(trial_directory, seed, self.options, output_directory / "shared")


def resolve_study(
    study: Study, output_directory: Path, options: GridPoint, seeds: int | None
) -> tuple[Study, dict[str, Any]]:
    """Merge `options` and `seeds` over the saved overrides. Return the updated study and the overrides to record."""
    saved_record = (
        read_json(output_directory / STUDY_RECORD_FILE) if (output_directory / STUDY_RECORD_FILE).exists() else {}
    )
    saved_options = saved_record.get("options", {})
    required_names = [name for name, default in study.options.items() if default is None]
    overrides = saved_record.get("overrides", {"options": required_names, "seeds": None})
    restored_options = {
        name: saved_options[name] for name in overrides["options"] if name in {*saved_options} & {*study.options}
    }
    options = {name: _relocate_option(value, output_directory) for name, value in restored_options.items()} | dict(
        options
    )
    seeds = overrides["seeds"] if seeds is None else seeds
    study = replace(study, options={**study.options, **options}, seeds=study.seeds if seeds is None else seeds)
    return study, {"options": sorted(options), "seeds": seeds}


def _relocate_option(option: Any, output_directory: Path) -> Any:
    return find_moved_path(option, output_directory) if isinstance(option, str) else option


def initialize_study_directory(study: Study, output_directory: Path, overrides: GridPoint) -> None:
    """Create or validate study.json. The title and options must be unchanged; the grid and seeds may change."""
    record_path = output_directory / STUDY_RECORD_FILE
    expected = {"bertjax_study": VERSION, "title": study.title, "options": study.options, "overrides": overrides}
    expected = json.loads(_to_canonical_json(expected))
    if not record_path.exists():
        # A hidden file may be this record, while another shard is writing it.
        require(
            not any(output_directory.glob("[!.]*")) or record_path.exists(),
            f"{output_directory} holds other files. Choose another --out.",
        )
        output_directory.mkdir(parents=True, exist_ok=True)
        write_json(record_path, expected)
    saved_record = read_json(record_path)
    for name in ("bertjax_study", "title", "options"):
        value = saved_record.get(name)
        is_moved = isinstance(value, dict) and expected[name] == {
            key: _relocate_option(value[key], output_directory) for key in value
        }
        require(
            expected[name] == value or is_moved,
            f"{output_directory} holds a study with {name} {value}, not {expected[name]}. Revert the change, or "
            "choose another --out.",
        )
    if saved_record != expected:
        write_json(record_path, expected)


def run_trials(study: Study, output_directory: Path, shard_index: int, shard_count: int) -> list[Path]:
    """Run this shard's unfinished trials. Return the error file of each failed trial."""
    failures, trials = [], list(study.iterate_trials(output_directory))[shard_index::shard_count]
    for index, (grid_point, trial) in enumerate(trials, 1):
        if (trial.workdir / RESULT_FILE).exists():
            continue
        log_info(f"\nTrial {index} of {len(trials)}: {format_grid_point(grid_point)}, seed {trial.seed}")
        trial.workdir.mkdir(parents=True, exist_ok=True)
        (trial.workdir / ERROR_FILE).unlink(missing_ok=True)
        start_time = time.monotonic()
        try:
            result = dict(study.run(trial, **grid_point))
        except Exception as error:  # `study.run` is user code, and one failure must not abort the other trials.
            log_info(f"Trial failed: {error if isinstance(error, BertjaxError) else repr(error)}")
            write_atomically(trial.workdir / ERROR_FILE, traceback.format_exc())
            failures.append(trial.workdir / ERROR_FILE)
            continue
        metrics = {name: float(value) for name, value in result.items() if isinstance(value, numbers.Real)}
        write_json(trial.workdir / RESULT_FILE, {"trial_seconds": time.monotonic() - start_time} | metrics)
    return failures


def read_results(study: Study, output_directory: Path) -> list[tuple[GridPoint, list[dict[str, float]]]]:
    """Return each grid point with the metrics of its finished trials."""
    trials = [(grid_point, trial.workdir / RESULT_FILE) for grid_point, trial in study.iterate_trials(output_directory)]
    return [
        (grid_point, [read_json(path) for trial_point, path in trials if trial_point == grid_point and path.exists()])
        for grid_point in study.list_grid_points()
    ]


def format_grid_point(grid_point: GridPoint) -> str:
    return ", ".join(f"{name}={value}" for name, value in grid_point.items())


def _to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _hash_grid_point(grid_point: GridPoint) -> str:
    return hashlib.sha256(_to_canonical_json(grid_point).encode()).hexdigest()[:8]
