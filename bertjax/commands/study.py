"""`bertjax.study`: runs a grid of trials, and writes a table, a plot and an HTML report."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertjax.core.config import Overrides, format_suggestion, parse_overrides, require
from bertjax.core.errors import TrainingError
from bertjax.core.files import PathLike, is_remote, write_atomically
from bertjax.core.user_modules import load_definitions
from bertjax.runs.study import Study, initialize_study_directory, read_results, resolve_study, run_trials

if TYPE_CHECKING:
    from bertjax.inference.visualization.comparison import StudyComparison

STUDIES_FILE = "experiments/studies.py"


def study(
    name: str | Study,
    *,
    out: PathLike,
    data: PathLike | None = None,
    option: Overrides = (),
    seeds: int | None = None,
    part: str | None = None,
) -> dict[str, Any]:
    """Run a grid of configurations and seeds, and write a table, a plot and a report. Repeat the call to resume.

    Args:
        name: A file.py that defines a Study, file.py:NAME, or the name of one in experiments/studies.py.
        out: The output directory.
        data: The study's `data` option: a task directory or a custom table.
        option: name=value, to override another option of the study.
        seeds: The number of seeds per grid point. By default, the study's.
        part: A shard of the trials: 2/8 runs every eighth trial, starting at the second. In a Slurm job array, the
            default is derived from the task ID.
    """
    definition, overrides = _resolve_arguments(name, out, data, option, seeds)
    output_directory, shard = Path(out).expanduser(), _parse_shard(part)

    from bertjax.inference.visualization.comparison import StudyComparison

    initialize_study_directory(definition, output_directory, overrides)
    failures = run_trials(definition, output_directory, *shard)
    comparison = StudyComparison(definition.title, definition.show, read_results(definition, output_directory))
    _write_outputs(comparison, output_directory)
    if failures:
        raise TrainingError(
            f"Trials that failed: {len(failures)}; see {failures[0]}. "
            f"The others are in {output_directory / 'table.md'}. "
            "Rerun the command to retry the failed trials."
        )
    return {"out": str(output_directory), "cells": comparison, "text": comparison.to_markdown()}


def validate_study_arguments(
    name: str | Study, *, out: PathLike, data: PathLike | None = None, option: Overrides = (), seeds: int | None = None
) -> Study:
    """Reject invalid arguments of `study` without running a trial or writing a file."""
    return _resolve_arguments(name, out, data, option, seeds)[0]


def _resolve_arguments(
    name: str | Study, out: PathLike, data: PathLike | None, option: Overrides, seeds: int | None
) -> tuple[Study, dict[str, Any]]:
    definition = name if isinstance(name, Study) else _find_study(os.fspath(name))
    options = parse_overrides(option) | ({} if data is None else {"data": str(Path(data).expanduser().resolve())})
    for key in options:
        require(
            key in definition.options,
            f"The study has no option {key}. {format_suggestion(key, definition.options or ['none'])}",
        )
    require(not is_remote(out), f"--out {out} must be on a local or mounted disk.")
    definition, overrides = resolve_study(definition, Path(out).expanduser(), options, seeds)
    for key, value in definition.options.items():
        require(value is not None, f"The study needs {'--data PATH' if key == 'data' else f'--option {key}=VALUE'}.")
    require(
        definition.seeds > 0 and definition.list_grid_points() and definition.show,
        "A study needs at least one grid point, one seed and one metric in `show`.",
    )
    return definition, overrides


def _find_study(name: str) -> Study:
    file, _, study_name = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    require(
        file or Path(STUDIES_FILE).is_file(),
        f"Give a study as file.py:NAME, or work in a clone, which has {STUDIES_FILE}.",
    )
    file = file or STUDIES_FILE
    studies = load_definitions(file, Study, "study")
    require(studies, f"{file} defines no bertjax.Study. Assign one to a name.")
    require(study_name or len(studies) == 1, f"Specify which study to run, as in {file}:{next(iter(studies)).upper()}.")
    study_name = study_name.lower() or next(iter(studies))
    require(study_name in studies, f"{file} has no study {study_name}. {format_suggestion(study_name, studies)}")
    return studies[study_name]


def _parse_shard(part: str | None) -> tuple[int, int]:
    """Return the 0-based shard index and the shard count."""
    if part is None and "SLURM_ARRAY_TASK_ID" in os.environ:
        task_id, min_id, max_id = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX"))
        is_contiguous = int(os.environ["SLURM_ARRAY_TASK_COUNT"]) == max_id - min_id + 1
        require(
            is_contiguous, "This Slurm array has gaps, so trials would be skipped. Use a range such as 0-7, or --part."
        )
        return task_id - min_id, max_id - min_id + 1
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", part or "1/1")
    index, count = map(int, match.groups()) if match else (0, 0)
    require(
        1 <= index <= count, f"--part {part} must be I/N, such as 2/8: a 1-based shard index and the number of shards."
    )
    return index - 1, count


def _write_outputs(comparison: "StudyComparison", output_directory: Path) -> None:
    from bertjax.data.labeled.table_writer import open_table_writer

    write_atomically(output_directory / "table.md", comparison.to_markdown())
    with open_table_writer(output_directory / "table.csv", list(comparison[0])) as write_row:
        for row in comparison:
            write_row(row)
    comparison.save(output_directory / "plot.png")
    comparison.save(output_directory / "index.html")
