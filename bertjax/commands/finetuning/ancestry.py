"""Finds the labeled examples that a model and its ancestors trained on."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.commands.finetuning.split_assignment import (
    PROBLEM_NAMES,
    SELECTION_SPLIT,
    get_training_split_name,
    split_validation,
)
from bertjax.commands.finetuning.training_record import (
    DIGESTS_FILE,
    NO_DIGESTS,
    SPLIT_FILE,
    SplitRecord,
    compute_digests,
    read_digests,
    read_split_record,
    write_digests,
    write_split_record,
)
from bertjax.commands.finetuning.translation_data import compute_pair_digests, find_held_out_indices, partition_pairs
from bertjax.core.errors import BertjaxError
from bertjax.core.files import find_moved_path, is_remote, read_json
from bertjax.core.hub import has_file, is_hub_name
from bertjax.core.log import log_info
from bertjax.data.labeled.splits import read_splits
from bertjax.data.parallel_corpus import ParallelCorpus
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.finetuning.config import LabeledTaskConfig
from bertjax.tasks.language_config import TranslationConfig
from bertjax.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from bertjax.runs.loading import LoadedModel


def collect_digests(model: "LoadedModel | None", reading: Mapping[str, Any] | None = None) -> np.ndarray:
    """Return the digests of the examples that `model` and its ancestors trained on.

    Args:
        reading: Arguments of `read_splits` to try on the data of an ancestor that recorded only its path.
    """
    if model and model.run:
        return _collect_run_digests(model.run, reading or {}, set())
    digests = read_digests(directory) if (directory := _find_export_directory(model, DIGESTS_FILE)) else None
    return NO_DIGESTS if digests is None else digests


def get_split_record(model: "LoadedModel | None") -> SplitRecord | None:
    directory = model.run.path if model and model.run else _find_export_directory(model, SPLIT_FILE)
    return read_split_record(directory) if directory else None


def _find_export_directory(model: "LoadedModel | None", filename: str) -> Path | None:
    """Return the directory of `model` if it is an export with `filename`. Completes a partly cached hub snapshot."""
    directory = model.directory if model else None
    is_export = (
        directory and (directory / "config.json").is_file() and "bertjax" in read_json(directory / "config.json")
    )
    return directory if directory and is_export and has_file(directory / filename) else None


def save_training_record(
    run: RunDirectory, record: SplitRecord, own_digests: np.ndarray, ancestor_digests: np.ndarray
) -> None:
    write_digests(run.path, own_digests, ancestor_digests)
    write_split_record(run.path, record)
    run.upload_changes()


def collect_ancestor_digests(
    run: RunDirectory, initial: "LoadedModel | None", reading: Mapping[str, Any]
) -> np.ndarray:
    """Return the ancestors' digests for a new or resumed `run`. On resume they may include those of `run`."""
    if not run.latest_step:
        return collect_digests(initial, reading)
    return _collect_run_digests(run, reading, set(), recovers=False)


def _collect_run_digests(
    run: RunDirectory, reading: Mapping[str, Any], visited: set[str], *, recovers: bool = True
) -> np.ndarray:
    """A run without a `SplitRecord` recorded no ancestor's examples, so its `init_from` is followed."""
    digests, is_run = read_digests(run.path), run.is_run and run.latest_step
    if digests is None:
        digests = _recover_digests(run, reading) if is_run and recovers else NO_DIGESTS
    name = run.read_experiment().init_from if is_run and not (run.path / SPLIT_FILE).exists() else None
    if not name or name in visited or is_hub_name(name):
        return digests
    path = find_moved_path(name if Path(name).exists() else re.sub(r"@[0-9]+$", "", name), run.root)
    if not (is_remote(path) or Path(path).is_dir()):
        return digests
    return np.union1d(digests, _collect_run_digests(RunDirectory(path), reading, visited | {name}))


def _recover_digests(run: RunDirectory, reading: Mapping[str, Any]) -> np.ndarray:
    """Recompute the digests of a run that recorded only its data's path and fingerprint, if the data is unchanged."""
    task, data = run.read_experiment().task, run.read_run_config()["data"]
    if isinstance(task, LabeledTaskConfig):
        problem = PROBLEM_NAMES[task.head.problem] if task.name == "classify" else None
        for arguments in ({}, reading) if any(reading.values()) else ({},):
            with contextlib.suppress(BertjaxError):
                splits = read_splits(
                    task.name, find_moved_path(data["path"], run.root), problem=problem, head=task.head, **arguments
                )
                if splits.compute_fingerprint(split_name := get_training_split_name(splits)) == data["training data"]:
                    examples = splits[split_name]
                    for _ in range(data["use of held_out"] + (data["split that selects"] == SELECTION_SPLIT)):
                        examples, _ = split_validation(examples)
                    return compute_digests(examples)
    elif isinstance(task, TranslationConfig):
        from bertjax.tasks.translation import TranslationTask

        with contextlib.suppress(BertjaxError):
            corpus = ParallelCorpus(
                find_moved_path(data["path"], run.root), task.source, task.target, reading.get("encoding")
            )
            pairs = corpus.read_split("train")
            pairs, _ = partition_pairs(
                pairs, () if corpus.has_split("dev") else find_held_out_indices(pairs, NO_DIGESTS)
            )
            if (
                TranslationTask(pairs, pairs, load_tokenizer(run.vocab_directory), task).train_dataset.fingerprint
                == data["training data"]
            ):
                return compute_pair_digests(pairs)
    else:
        return NO_DIGESTS
    log_info(
        f"{run.root} has no record of its training examples, and its data at {data['path']} is missing or has "
        "changed, so overlap with those examples cannot be detected."
    )
    return NO_DIGESTS
