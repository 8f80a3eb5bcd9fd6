"""Fault injection. Process kills are in test_resume.py, and peer failures in test_hosts.py."""

import asyncio
import gc
import resource
import shutil
import signal
import threading
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from fake_task import Points, Toy, train_toy
from tiny_model import assert_close

from bertjax.core.errors import ConfigError, DataError, Interrupted, TrainingError
from bertjax.recipes import BERT_BASE
from bertjax.runs.run_directory import RunDirectory
from bertjax.training import signals
from bertjax.training.checkpoint_metadata import CheckpointMetadata
from bertjax.training.checkpoints import CheckpointWriter
from bertjax.training.config import TrainConfig
from bertjax.training.metrics_writer import read_metrics
from bertjax.training.trainer import Trainer

SETTINGS = {"checkpoint_every": 2, "eval_every": 2, "width": 200}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    return directory, train_toy(directory, **SETTINGS).params


def flip_one_bit(step):
    path = max((path for path in step.glob("params/**/d/*")), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_one_bit,
        lambda step: [path.write_bytes(b"") for path in step.glob("params/**/d/*")],
        lambda step: (step / "spent" / "metadata").write_text("{"),
    ],
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(whole, tmp_path, capfd, damage):
    run = RunDirectory(shutil.copytree(whole[0], tmp_path / "run"))
    damage(run.checkpoint_directory / "6")
    assert_close(train_toy(run.path, **SETTINGS).params, whole[1], 0)
    stderr = capfd.readouterr().err
    assert "checkpoints/6 is damaged" in stderr
    assert "from its checkpoint at step 4" in stderr
    assert "Traceback" not in stderr
    assert [row["step"] for row in read_metrics(run.path)] == [1, 2, 3, 4, 5, 6]
    assert (run.checkpoint_steps, (run.checkpoint_directory / "damaged-6").is_dir()) == ([2, 4, 6], True)


def test_run_without_valid_checkpoint_raises_and_is_unchanged(whole, tmp_path):
    run = RunDirectory(shutil.copytree(whole[0], tmp_path / "run"))
    for step in run.checkpoint_directory.iterdir():
        shutil.rmtree(step / "params")
    with pytest.raises(DataError, match="No earlier one is whole"):
        train_toy(run.path, **SETTINGS)
    assert (run.checkpoint_steps, len(read_metrics(run.path))) == ([2, 4, 6], 6)


def test_full_disk_preserves_earlier_checkpoints(whole, tmp_path, caplog):
    limits, run = resource.getrlimit(resource.RLIMIT_FSIZE), RunDirectory(tmp_path)

    def limit_file_size():
        while not run.latest_step:
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # Larger writes now fail with EFBIG.
        return 0

    try:
        with pytest.raises(TrainingError, match="free space") as raised:
            train_toy(tmp_path, Toy([0, limit_file_size]), keep_checkpoints=1, **SETTINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.exit_code, run.checkpoint_steps, caplog.text) == (1, [2], "")
    assert_close(train_toy(tmp_path, **SETTINGS).params, whole[1], 0)
    assert not list(run.checkpoint_directory.glob("*tmp*"))


@pytest.mark.parametrize(("file", "shown"), [("/lib/orbax/write.py", False), ("/lib/mine.py", True)])
def test_only_orbax_unretrieved_task_exceptions_are_suppressed(file, shown, tmp_path, caplog):
    async def write():
        raise ValueError

    async def abandon():
        task = asyncio.create_task(write())
        await asyncio.wait([task])

    write.__code__ = write.__code__.replace(co_filename=file)
    with CheckpointWriter(tmp_path, TrainConfig(), 0):
        pass
    asyncio.run(abandon())
    gc.collect()
    assert (file in caplog.text) == shown


def test_watchdog_timeout_exits_with_the_restart_code(monkeypatch, capfd):
    exit_codes, exited = [], threading.Event()
    monkeypatch.setattr("os._exit", lambda code: (exit_codes.append(code), exited.set(), time.sleep(0.5)))
    with signals.run_watchdog(0.3 / 60):
        for _ in range(60):
            signals.send_heartbeat()
            time.sleep(0.01)
        assert not exit_codes
        assert exited.wait(30)
    assert exit_codes == [42]
    assert "train.stall_minutes" in capfd.readouterr().err


def test_persistent_non_finite_loss_raises(tmp_path):
    class Spoiled(Points):
        def batch(self, seed, start, size, rows=slice(None)):
            batch = super().batch(seed, start, size, rows)
            return batch._replace(targets={"y": batch.targets["y"] + np.float32(np.inf if start >= 16 else 0)})

    with pytest.raises(TrainingError, match=r"y_loss was not finite for 10 steps at step 12.*train\.learning_rate"):
        train_toy(tmp_path, Toy(dataset=Spoiled()), steps=20)


def test_microbatch_count_fits_memory_and_is_reused_on_resume(tmp_path, monkeypatch):
    overrides = {"batch_size": 2**14, "width": 64, "steps": 3, "eval_every": 1}
    # Each device has 4,096 rows, and each layer stores at least 256 bytes of activations per row.
    monkeypatch.setattr(Trainer, "memory_limit_bytes", 2_500_000)
    with pytest.raises(Interrupted):
        train_toy(tmp_path, Toy([lambda: signal.raise_signal(signal.SIGTERM) or 0]), **overrides)
    microbatch_count = RunDirectory(tmp_path).read_run_config()["layout"]["microbatches"]
    assert 1 < microbatch_count <= 8
    monkeypatch.setattr(Trainer, "memory_limit_bytes", 10**12)
    train_toy(tmp_path, **overrides)
    assert RunDirectory(tmp_path).read_run_config()["layout"]["microbatches"] == microbatch_count


def test_device_oom_error_suggests_more_microbatches(tmp_path, monkeypatch):
    def raise_oom(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    monkeypatch.setattr(Trainer, "run_step", raise_oom)
    with pytest.raises(ConfigError, match=r"train\.microbatches=8"):
        train_toy(tmp_path, microbatches=2)


@pytest.mark.slow
def test_checkpointing_bert_base_blocks_under_2_percent_of_training(tmp_path):
    from bertjax.models.heads import BertForPretraining, compute_parameter_shapes

    shapes = compute_parameter_shapes(BertForPretraining(BERT_BASE.model.build()))
    config, pauses = BERT_BASE.train, []
    with CheckpointWriter(tmp_path, config, 0) as writer:
        for step in (1, 2):
            trees = [jax.tree.map(lambda leaf: jax.device_put(np.ones(leaf.shape, "f")), shapes) for _ in range(3)]
            jax.block_until_ready(trees)
            start = time.perf_counter()
            writer.save_checkpoint(step, trees[0], trees[1:], CheckpointMetadata())
            pauses.append(time.perf_counter() - start)
            while not (tmp_path / str(step)).exists():
                writer.raise_if_failed()
                time.sleep(0.05)
            print(f"Paused for {pauses[-1]:.2f} s; written after {time.perf_counter() - start:.2f} s.")
    assert max(pauses) < 0.02 * 60 * config.checkpoint_minutes


def test_transient_read_error_is_not_treated_as_corruption(whole, tmp_path, monkeypatch):
    run, restore = RunDirectory(shutil.copytree(whole[0], tmp_path / "run")), ocp.StandardCheckpointHandler.restore

    def restore_or_fail(handler, path, **options):
        if path.parent.name == "6":
            raise Exception("Encountered error while reading array index") from ValueError("UNAVAILABLE: CURL error")
        return restore(handler, path, **options)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", restore_or_fail)
    with pytest.raises(TrainingError, match="Cannot read the checkpoint") as raised:
        train_toy(run.path, **SETTINGS)
    assert (raised.value.exit_code, run.checkpoint_steps, list(run.checkpoint_directory.glob("damaged*"))) == (
        42,
        [2, 4, 6],
        [],
    )
