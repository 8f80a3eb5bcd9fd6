"""The directory that holds a run's files, with locking and resume validation that prevent overwriting it."""

import contextlib
import json
import os
import platform
import subprocess
import weakref
from collections.abc import Iterator
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import bertjax
from bertjax.core.config import diff_configs, from_dict, require, to_dict
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.files import PathLike, find_moved_path, is_remote, read_json, remove_partial_files, write_json
from bertjax.core.storage_errors import translate_bucket_errors
from bertjax.core.temporary import create_temporary_directory
from bertjax.runs.experiment import Experiment
from bertjax.runs.remote_sync import Lease, LeaseHeldError, LocalMirror
from bertjax.training.checkpoint_metadata import (
    CHECKPOINT_DIRECTORY_NAME,
    is_finished,
    list_checkpoint_steps,
    list_resumable_steps,
    read_checkpoint_metadata,
)

VERSION = 1
_LOCK_FILE, _LEASE_FILE = ".bertjax.lock", ".owner.lock"
_RUN_FILE_NAMES = (
    *("config.json", "metrics.jsonl", "report.json", "loss.png", "tensorboard", "checkpoints", "vocab", "store"),
    *("scores", "translations.txt", "vectors.txt"),
)
# These may differ when a run resumes. Any other change would make it another experiment.
RESUMABLE_PATHS = {
    *("train.steps", "train.epochs", "train.max_epochs", "train.microbatches", "model.remat", "model.kernels"),
    *("train.log_every", "train.eval_every", "train.checkpoint_every", "train.checkpoint_minutes"),
    *("train.keep_checkpoints", "model.dtype", "train.warmup", "train.decay"),
    *("train.keep_every", "train.patience", "train.sharding", "train.stall_minutes"),
}
_COPY_PREFIX = "bertjax-run-"
_LOCATION_KEYS = {"stores", "path", "paths"}
_RECORDED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers", "sentencex")


class RunDirectory:
    """`root` is the directory, local or in a bucket. `path` is where its small files are read and written.

    The two differ only while the run lock is held. The writer to a bucket then uses a local mirror, which
    `upload_changes` uploads, and each non-primary host uses one that is discarded. So commands write the same
    files in every environment.
    """

    def __init__(self, path: PathLike) -> None:
        self.root = self.path = _resolve_bucket_path(path) if is_remote(path) else Path(path).expanduser()
        self.store_directory, self.checkpoint_directory = self.root / "store", self.root / CHECKPOINT_DIRECTORY_NAME
        self._remote_sync: tuple[Lease, LocalMirror] | None = None
        self.provenance: dict[str, Any] = {}  # JSON that `write_run_config` merges into the saved provenance.

    @property
    def config_path(self) -> Path:
        return self.path / "config.json"

    @property
    def report_path(self) -> Path:
        return self.path / "report.json"

    @property
    def request_path(self) -> Path:
        """The file that records the inputs of `vocab` and `store`."""
        return self.path / ".request.json"

    @property
    def vocab_directory(self) -> Path:
        """The tokenizer's directory, always on a local disk."""
        return (self._read_only_mirror if is_remote(self.path) else self.path) / "vocab"

    @cached_property
    def _read_only_mirror(self) -> Path:
        weakref.finalize(self, (stack := contextlib.ExitStack()).close)
        return LocalMirror(self.root, stack.enter_context(create_temporary_directory(_COPY_PREFIX))).local_path

    @property
    def latest_step(self) -> int:
        """The step of the latest complete checkpoint, or 0."""
        return max(list_resumable_steps(self.checkpoint_directory), default=0)

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps of all retained checkpoints, in ascending order."""
        return list_checkpoint_steps(self.checkpoint_directory)

    @property
    def selected_step(self) -> int:
        """The step of the run's model: the best by `train.select`, or else the latest."""
        step = self.latest_step
        return step and (read_checkpoint_metadata(self.checkpoint_directory, step).best.step or step)

    @property
    def is_finished(self) -> bool:
        """Whether training reached its last step or stopped early by `train.patience`."""
        step = self.latest_step
        if not step or self.report_path.exists():
            return bool(step)
        config = self.read_experiment().train
        if step >= config.steps or not (self.checkpoint_directory / str(step) / "opt_state").exists():
            return True  # Only a run's last checkpoint can omit the optimizer.
        return bool(config.patience) and is_finished(
            config, step, read_checkpoint_metadata(self.checkpoint_directory, step).best
        )

    @property
    def permanent_steps(self) -> list[int]:
        """The checkpoints that the saved `train.keep_every`, or any earlier value of it, has retained."""
        if not self.latest_step:
            return []
        run_config = self.read_run_config()
        earlier_steps, interval = run_config.get("permanent_steps", ()), run_config["train"].get("keep_every")
        return [step for step in self.checkpoint_steps if step in earlier_steps or (interval and step % interval == 0)]

    @property
    def batch_size_rounding(self) -> int:
        """The batch size multiple for `TrainingPlan`. If none is recorded, device count times microbatch count."""
        if not self.latest_step:
            return 1
        run_config = self.read_run_config()
        if "layout" in run_config:
            return run_config["layout"]["rounding"]
        return int(run_config["devices"].split()[0]) * run_config["train"]["microbatches"]

    def get_recorded_microbatch_count(self, device_description: str) -> int | None:
        """Return the run's microbatch count if the devices are unchanged. Dropout masks depend on it."""
        if not self.latest_step or (run_config := self.read_run_config())["devices"] != device_description:
            return None
        return run_config.get("layout", run_config["train"])["microbatches"]

    @property
    def is_run(self) -> bool:
        # A copy made with `cp run/*` has no dot file.
        return self.request_path.exists() or (
            self.config_path.is_file() and "bertjax_run" in read_json(self.config_path)
        )

    def read_run_config(self) -> dict[str, Any]:
        run_config = read_json(self.config_path)
        if run_config.get("bertjax_run", VERSION) != VERSION:
            raise DataError(f"{self.path} was written by a newer bertjax. Upgrade bertjax to open it.")
        if missing_keys := {"bertjax_run", "model", "task", "train", "init_from", "data"} - run_config.keys():
            raise DataError(f"{self.config_path} lacks {', '.join(sorted(missing_keys))}. Restore the file.")
        if stores := run_config["data"].get("stores"):  # `validate_resume` compares their fingerprints.
            run_config["data"]["stores"] = [find_moved_path(path, self.root) for path in stores]
        return run_config

    def read_experiment(self) -> Experiment:
        run_config = self.read_run_config()
        return from_dict(Experiment, {name: run_config[name] for name in ("model", "task", "train", "init_from")})

    @contextlib.contextmanager
    def acquire_run_lock(self) -> Iterator[None]:
        """Initialize multi-host communication if needed, and acquire exclusive write access to the directory."""
        from bertjax.training import distributed

        lease = Lease(self.root / _LEASE_FILE)
        with distributed.distributed_context(), translate_bucket_errors(self.root), contextlib.ExitStack() as stack:
            # Translated before the broadcast, so that every host gets the same exit code.
            lock_directory = translate_bucket_errors(self.root)(self._lock_directory)
            lease.owner = distributed.run_on_primary_and_broadcast(
                lambda: lock_directory(lease, stack, shared=distributed.get_process_count() > 1)
            )
            require(
                not distributed.is_true_on_any_host(distributed.get_process_count() > 1 and not lease.is_held()),
                f"The hosts do not share {self.root}. Pass the same --workdir to all, on a shared disk or at a gs:// "
                "path.",
            )
            if is_remote(self.root) or not distributed.is_primary_host():
                mirror = LocalMirror(self.root, stack.enter_context(create_temporary_directory(_COPY_PREFIX)))
                self.path, self._remote_sync = (
                    mirror.local_path,
                    (lease, mirror) if distributed.is_primary_host() else None,
                )
            distributed.is_true_on_any_host(True)  # Barrier: no writes until every host has its mirror.
            try:
                yield
            finally:
                try:
                    self.upload_changes()
                finally:
                    self.path, self._remote_sync = self.root, None

    def _lock_directory(self, lease: Lease, stack: contextlib.ExitStack, *, shared: bool) -> str:
        from filelock import FileLock, Timeout

        if not self.is_run and (conflicts := [name for name in _RUN_FILE_NAMES if (self.path / name).exists()]):
            raise ConfigError(
                f"{self.path} is not a run, and its {conflicts[0]} would be lost. Choose another --workdir."
            )
        if self.report_path.exists() and not self.latest_step:
            raise ConfigError(f"{self.path} holds a finished run with no checkpoint. Choose another --workdir.")
        try:
            if is_remote(self.path):
                stack.enter_context(lease.hold_lease())
            else:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / _LOCK_FILE).acquire(timeout=0))
                for directory in (self.path, self.vocab_directory, *self.path.glob("scores/*")):
                    remove_partial_files(directory)
                if shared:
                    lease.write_token()
        except (Timeout, LeaseHeldError):
            raise ConfigError(f"Another run is writing to {self.path}. Wait, or choose another --workdir.") from None
        except OSError as error:
            reason = error.strerror or error
            raise ConfigError(f"Cannot write to {self.path}: {reason}. Choose another --workdir.") from None
        return lease.owner

    def upload_changes(self) -> None:
        """Upload the changes in `path` if `root` is in a bucket."""
        if self._remote_sync:
            lease, mirror = self._remote_sync
            lease.require_held()
            mirror.upload_changes()

    def make_resume_error(self, reason: str) -> ConfigError:
        model_name = self.root if self.report_path.exists() else f"{self.root}@{self.latest_step}"
        return ConfigError(
            f"{self.root} holds a run at step {self.latest_step:,}, and {reason}. Revert the change to resume it, or "
            "choose another "
            f"--workdir (with --init {model_name} to start from its weights)."
        )

    @staticmethod
    def strip_locations(data: dict[str, Any]) -> dict[str, Any]:
        """Return the data description without its path entries."""
        return {name: value for name, value in json.loads(json.dumps(data)).items() if name not in _LOCATION_KEYS}

    def validate_resume(self, experiment: Experiment, data: dict[str, Any]) -> None:
        """Raise if `data` or a non-resumable config field differs from the saved run."""
        saved_data = self.read_run_config()["data"]
        for name, value in self.strip_locations(data).items():
            if saved_data.get(name) != value:
                raise self.make_resume_error(f"the {'mix of stores' if name == 'weights' else name} has changed")
        differences = diff_configs(self.read_experiment(), experiment)
        if all(differences.get("init_from", [None])):
            del differences["init_from"]  # `check_initial_model` compares the weights, whose path may change.
        if (
            "train.select" in differences
            and not read_checkpoint_metadata(self.checkpoint_directory, self.latest_step).best.step
        ):
            del differences["train.select"]  # No checkpoint was selected yet, so a mistyped metric can be fixed.
        differences = {path: values for path, values in differences.items() if path not in RESUMABLE_PATHS}
        if differences:
            raise self.make_resume_error(
                "; ".join(f"{path} was {old} and is now {new}" for path, (old, new) in differences.items())
            )

    def validate_batch_fingerprints(self, fingerprints: list[str]) -> None:
        """Reject a resume whose stages' `Dataset.fingerprint`s differ from the recorded ones."""
        run_config = self.read_run_config()
        if run_config["data"].get("batches", fingerprints) != json.loads(json.dumps(fingerprints)):
            versions = run_config.get("versions", {})
            raise self.make_resume_error(
                "the same data and config now produce different batches, because the batching code has changed "
                f"(the run used bertjax {versions.get('bertjax')}, commit {versions.get('commit')})"
            )

    def write_run_config(self, experiment: Experiment, **extra_entries: Any) -> None:
        environment = {"bertjax": bertjax.__version__, "commit": _get_git_commit(), "python": platform.python_version()}
        for name in _RECORDED_LIBRARIES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                environment[name] = metadata.version(name)
        extra_entries["provenance"] = (
            self.read_run_config().get("provenance", {}) if self.latest_step else {}
        ) | self.provenance
        write_json(
            self.config_path, {"bertjax_run": VERSION} | to_dict(experiment) | extra_entries | {"versions": environment}
        )
        self.upload_changes()


def _resolve_bucket_path(path: PathLike) -> Path:
    import fsspec.config

    from bertjax.data.store.store_files import resolve_path

    require(os.fspath(path).startswith("gs://"), f"The run directory {path} must be a local or gs:// path.")
    # Other processes write here too, so the listings cache of gcsfs would be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    with translate_bucket_errors(path):
        return resolve_path(path)


def _get_git_commit() -> str | None:
    """Return the commit of the source checkout, or the one that pip recorded when installing from git."""
    root = Path(bertjax.__file__).parent.parent
    with contextlib.suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (root / ".git").exists():
            command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(metadata.distribution("bertjax").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
