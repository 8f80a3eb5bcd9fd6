"""Asynchronous, atomic checkpoints. This is the only module that imports Orbax."""

import contextlib
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from bertjax.core.errors import DataError, TrainingError
from bertjax.core.files import is_remote
from bertjax.core.storage_errors import is_transient_error, translate_bucket_errors
from bertjax.core.types import Array, PyTree
from bertjax.training.checkpoint_metadata import (
    CheckpointMetadata,
    list_resumable_steps,
    make_corrupt_checkpoint_error,
    make_unavailable_error,
    read_checkpoint_metadata,
)
from bertjax.training.config import TrainConfig
from bertjax.training.distributed import abort_if_peer_lost, is_true_on_any_host
from bertjax.training.step import TrainState


def _resolve_path(directory: Path) -> Path:
    return directory if is_remote(directory) else directory.resolve()


@jax.jit
def _sum_on_devices(leaf: Array) -> Array:
    return jax.lax.bitcast_convert_type(leaf, jnp.uint8 if leaf.dtype.itemsize < 4 else jnp.uint32).sum(dtype="uint32")


def _compute_checksum(tree: PyTree) -> int:
    """The sum of all machine words modulo 2**32, independent of sharding. Orbax does not detect corrupt bytes."""
    sums = [
        _sum_on_devices(leaf)
        if isinstance(leaf, jax.Array)
        else np.frombuffer(np.ascontiguousarray(leaf), "uint8" if leaf.itemsize < 4 else "uint32").sum(dtype="uint32")
        for leaf in jax.tree.leaves(tree)
    ]
    return sum(map(int, jax.device_get(sums))) % 2**32


def _restore_item(directory: Path, step: int, name: str, abstract_tree: PyTree) -> PyTree:
    step_directory, handler, read_error = (
        epath.Path(_resolve_path(directory)) / str(step),
        ocp.StandardCheckpointHandler(),
        None,
    )
    is_sharded = any(getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(abstract_tree))
    try:
        if abstract_tree is None:
            abstract_tree = jax.tree.map(
                lambda leaf: np.empty(leaf.shape, leaf.dtype), handler.metadata(step_directory / name).tree
            )
        tree = handler.restore(step_directory / name, args=ocp.args.StandardRestore(abstract_tree))
        checksums = (
            json.loads((step_directory / "checksums/metadata").read_bytes())
            if (step_directory / "checksums").exists()
            else {}
        )
    except Exception as error:  # Orbax and TensorStore report corruption with many types, even Exception.
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise
        read_error = error
    reduce_any: Any = is_true_on_any_host if is_sharded else bool
    if reduce_any(bool(read_error)):
        make_error = (
            make_unavailable_error if reduce_any(is_transient_error(read_error)) else make_corrupt_checkpoint_error
        )
        raise make_error(directory, step, read_error or "another host cannot read its share")
    if name in checksums and checksums[name] != _compute_checksum(tree):
        raise make_corrupt_checkpoint_error(directory, step, f"its {name} are not those that were saved")
    return tree


def load_params(checkpoint_directory: Path, step: int, abstract_tree: PyTree = None) -> PyTree:
    """Restore with the shardings of `abstract_tree`, however they were saved. Without it, restore to host memory."""
    return _restore_item(checkpoint_directory, step, "params", abstract_tree)


def load_state(checkpoint_directory: Path, step: int, abstract_tree: TrainState) -> TrainState:
    params, opt_state = (
        load_params(checkpoint_directory, step, abstract_tree.params),
        _restore_item(checkpoint_directory, step, "opt_state", abstract_tree.opt_state),
    )
    return TrainState(jax.device_put(np.int32(step), abstract_tree.step.sharding), params, opt_state)


def _filter_orphaned_write_errors(record: logging.LogRecord) -> bool:
    """Orbax raises one write error of a failed save. asyncio logs the others when their tasks are garbage-collected."""
    return not re.match(r"Task exception was never retrieved\n.*defined at [^>]*/orbax/", record.getMessage())


class CheckpointWriter:
    """The single writer of a checkpoint directory. Exiting the `with` block waits for the pending save."""

    def __init__(
        self, checkpoint_directory: Path, config: TrainConfig, step: int, permanent_steps: Collection[int] = ()
    ) -> None:
        """The run resumes from `step`. `permanent_steps` are never deleted, regardless of `config`."""
        self._permanent_steps = permanent_steps
        self.directory, self._config, self._is_save_pending = checkpoint_directory, config, False
        self._metadata_by_step: dict[int, CheckpointMetadata] = {}  # Resumable steps, in ascending order.
        for existing_step in list_resumable_steps(checkpoint_directory):
            with contextlib.suppress(DataError):
                self._metadata_by_step[existing_step] = read_checkpoint_metadata(checkpoint_directory, existing_step)
        options = ocp.CheckpointManagerOptions(preservation_policy=self, cleanup_tmp_directories=True)
        # Weights barely compress, and compression would take most of a save's CPU time.
        handlers = {name: ocp.PyTreeCheckpointHandler(use_compression=False) for name in ("params", "opt_state")}
        handlers |= {name: ocp.JsonCheckpointHandler() for name in ("spent", "checksums")}
        with self._translate_save_errors():
            self._manager = ocp.CheckpointManager(
                _resolve_path(checkpoint_directory), options=options, item_handlers=handlers
            )
            for saved_step in self._manager.all_steps():
                if saved_step > step:  # Best parameters, whose following checkpoint was never committed.
                    self._manager.delete(saved_step)

    def save_checkpoint(
        self, step: int, params: PyTree, opt_state: PyTree = None, metadata: CheckpointMetadata | None = None
    ) -> None:
        """Returns after the device-to-host copy. A background thread writes the files."""
        trees = {"params": params} | ({} if opt_state is None else {"opt_state": opt_state})
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        items["checksums"] = ocp.args.JsonSave({name: _compute_checksum(tree) for name, tree in trees.items()})
        if metadata is not None:
            items["spent"] = ocp.args.JsonSave(metadata.to_json())
            self._metadata_by_step[step] = metadata
        with self._translate_save_errors():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        self._is_save_pending = True

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        """Orbax's preservation policy. It deletes the other checkpoints after the current save is committed."""
        latest_steps, keep_every = (
            list(self._metadata_by_step)[-self._config.keep_checkpoints :],
            self._config.keep_every,
        )
        retained_steps = {
            *self._permanent_steps,
            *latest_steps,
            *(self._metadata_by_step[step].best.step for step in latest_steps),
        }
        losses = [
            (metadata.eval_loss, step)
            for step, metadata in self._metadata_by_step.items()
            if metadata.eval_loss is not None
        ]
        if losses and not self._config.select:
            retained_steps.add(min(losses)[1])
        return [
            info.step in retained_steps
            or info.step > max(latest_steps, default=0)
            or bool(keep_every and info.step % keep_every == 0)
            for info in checkpoints
        ]

    def __enter__(self) -> "CheckpointWriter":
        logging.getLogger("absl").addFilter(self)
        # Never removed: the tasks may be garbage-collected after the run.
        logging.getLogger("asyncio").addFilter(_filter_orphaned_write_errors)
        return self

    def filter(self, record: logging.LogRecord) -> bool:
        """Drop the tracebacks that Orbax logs for a failed save, because it also raises the error."""
        return record.levelno < logging.WARNING or "orbax" not in record.pathname

    def raise_if_failed(self) -> None:
        """Raise if the background save has failed."""
        if self._is_save_pending and not self._manager.is_saving_in_progress():
            self._is_save_pending = False
            with self._translate_save_errors():
                self._manager.wait_until_finished()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        abort_if_peer_lost(error)  # The save would wait for that peer.
        with self._translate_save_errors():
            try:
                self._manager.close()
            finally:
                logging.getLogger("absl").removeFilter(self)

    @contextlib.contextmanager
    def _translate_save_errors(self) -> Iterator[None]:
        try:
            with translate_bucket_errors(self.directory):
                try:
                    yield
                except Exception as error:
                    abort_if_peer_lost(error)
                    raise
        except (OSError, ValueError) as error:
            raise TrainingError(
                f"Cannot save a checkpoint in {self.directory}: {str(error)[:200]}. Earlier checkpoints are intact. "
                "Check the disk's free space, then rerun the command to resume."
            ) from None
