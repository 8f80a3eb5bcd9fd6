"""Checks that the --init of a resumed run is the model that the run was initialized from."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict

from bertjax.core.errors import DataError
from bertjax.core.files import find_moved_path
from bertjax.runs.loading import LoadedModel, open_model, split_step
from bertjax.runs.run_directory import RunDirectory


def resolve_model_name(name: str) -> str:
    """Return a local model's absolute path, with its @STEP if it has one. Hub names and URLs are unchanged."""
    location, step = split_step(name)
    path = Path(location).expanduser()
    return f"{path.resolve()}{'' if step is None else f'@{step}'}" if path.exists() else name


def compute_weights_fingerprint(model: LoadedModel) -> str:
    """Hash each parameter's path, shape and checksum. Hashing every byte would be many times slower."""
    digest = hashlib.sha256()
    for path, leaf in sorted(flatten_dict(model.params, sep="/").items()):
        checksum = np.ascontiguousarray(leaf, np.float32).view(np.uint32).sum(dtype=np.uint32)
        digest.update(f"{path} {tuple(leaf.shape)} {checksum}\n".encode())
    return digest.hexdigest()[:32]


def check_initial_model(name: str, run_directory: RunDirectory, overridden_paths: Collection[str]) -> str:
    """Raise unless `name` is the initial model of the checkpointed `run_directory`. Return the name to record.

    Under its recorded name the model need not exist any more. It is read only if the run has finished and
    `overridden_paths` has "init_from": the old result must not be reported for a model that was overwritten.
    """
    recorded_name, resolved_name = run_directory.read_experiment().init_from, resolve_model_name(name)
    if recorded_name is None:
        raise run_directory.make_resume_error(f"init_from was None and is now {resolved_name}")
    expected = run_directory.read_run_config().get("provenance", {}).get("init_fingerprint")
    if recorded_name in (name, resolved_name, str(Path(name).expanduser().resolve())):
        is_checked = (
            expected
            and "init_from" in overridden_paths
            and run_directory.is_finished
            and Path(name).expanduser().exists()
        )
        if is_checked and _read_fingerprint(name) not in (expected, None):
            raise run_directory.make_resume_error(
                f"the weights of --init {name} have changed since (omit --init to skip this check)"
            )
        return recorded_name

    actual = compute_weights_fingerprint(open_model(name, allow_unfinished=True))
    if expected := expected or _read_fingerprint(recorded_name):
        is_same = actual == expected
    else:  # No fingerprint was recorded and the original is gone, so compare relative paths.
        (old_path, old_step), (new_path, new_step) = split_step(recorded_name), split_step(resolved_name)
        is_same = old_step == new_step and find_moved_path(old_path, run_directory.root) == new_path
    if not is_same:
        raise run_directory.make_resume_error(
            f"init_from was {recorded_name} and is now {resolved_name}, which is another model"
        )
    run_directory.provenance["init_fingerprint"] = actual
    return resolved_name


def _read_fingerprint(name: str) -> str | None:
    """Return the fingerprint of a local model, or None if it cannot be opened."""
    if not Path(split_step(name)[0]).expanduser().exists():
        return None
    try:
        return compute_weights_fingerprint(open_model(name, allow_unfinished=True))
    except DataError:
        return None
