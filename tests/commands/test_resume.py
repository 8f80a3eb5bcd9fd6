"""Resuming after a training subprocess is killed by a signal."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from fake_task import train_toy
from tiny_model import QUICK, assert_close, command, run_command, write_topics

import bertjax
from bertjax.runs.run_directory import RunDirectory
from bertjax.training.metrics_writer import METRICS_FILE, read_metrics

# With dropout, over several epochs, and across a change of sequence length.
SETTINGS = QUICK | {
    **{"train.steps": 600, "train.checkpoint_every": 100, "train.eval_every": 250},
    "task.stages": '[{"start": 0.5, "set": ["task.max_length=64"]}]',
}


def send_signal_when(condition, arguments, number):
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    while not condition() and process.poll() is None:
        time.sleep(0.002)
    process.send_signal(number)
    return process.communicate()[1], process.returncode


def strip_timings(rows):
    return [{name: value for name, value in row.items() if name not in ("seconds", "tokens_per_s")} for row in rows]


def test_resume_after_sigkill_and_sigterm_is_bitwise_identical(tmp_path):
    options = write_topics(tmp_path / "text") | {"recipe": "bert_tiny", "set": SETTINGS}
    expected = run_command("pretrain", workdir=tmp_path / "whole", **options)

    run = RunDirectory(tmp_path / "broken")
    arguments = command("pretrain", workdir=run.path, **options)
    _, exit_code = send_signal_when(
        lambda: any(run.checkpoint_directory.glob("200.*")), arguments, signal.SIGKILL
    )  # During a save.
    assert (exit_code, run.latest_step in (100, 200)) == (-signal.SIGKILL, True)
    stderr, exit_code = send_signal_when(lambda: len(read_metrics(run.path)) > 350, arguments, signal.SIGTERM)
    assert exit_code == 128 + signal.SIGTERM
    assert "Resuming" in stderr
    assert f"saved at step {run.latest_step}" in stderr
    assert "Traceback" not in stderr
    resumed = run_command("pretrain", workdir=run.path, **options)

    assert resumed["mlm_loss"] == expected["mlm_loss"]
    assert strip_timings(read_metrics(run.path)) == strip_timings(read_metrics(tmp_path / "whole"))
    assert_close(bertjax.load(run.path).params, bertjax.load(tmp_path / "whole").params, 0)
    assert sorted(os.listdir(run.checkpoint_directory)) == ["400", "500", "600"]


def test_checkpoint_minutes_triggers_checkpoints(tmp_path):
    train_toy(tmp_path, steps=3, checkpoint_every=None, checkpoint_minutes=1e-9)
    assert RunDirectory(tmp_path).checkpoint_steps == [1, 2, 3]


def test_resume_on_another_device_count_gives_the_same_losses(tmp_path):
    overrides = QUICK | {"model.dropout": 0, "model.attention_dropout": 0, "train.checkpoint_every": 3}
    overrides |= {"train.sharding": "all", "train.learning_rate": 0.02}
    expected = bertjax.pretrain(**write_topics(tmp_path), recipe="bert_tiny", set=overrides, workdir=tmp_path / "run")
    expected_losses = [row["loss"] for row in read_metrics(tmp_path / "run")]
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "6")
    actual = run_command("pretrain", workdir=tmp_path / "run")
    assert (expected["devices"], actual["devices"], actual["step"]) == (4, 1, 6)
    assert [row["loss"] for row in read_metrics(tmp_path / "run")] == pytest.approx(expected_losses, abs=1e-4)
    assert actual["mlm_loss"] == pytest.approx(expected["mlm_loss"], abs=1e-4)


@pytest.mark.slow
def test_resume_after_twenty_random_sigkills_is_bitwise_identical(tmp_path, monkeypatch):
    # Forking from a process that has imported everything, and caching executables, makes each start cheap.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "programs"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["bertjax.commands.pretrain", "bertjax.commands.pretraining.pretrain", "matplotlib.figure"]
    )
    steps, switch_step = 1200, 636
    overrides = QUICK | {
        **{"train.steps": steps, "train.checkpoint_every": 40, "train.eval_every": 500, "train.batch_size": 4},
        **{"model.max_positions": 512, "task.max_length": 128},
        "task.stages": [{"start": switch_step / steps, "set": ["task.max_length=512"]}],
    }
    options = write_topics(tmp_path / "text") | {"recipe": "bert_tiny", "set": overrides}

    def start_process(run):
        process = context.Process(target=bertjax.pretrain, kwargs=options | {"workdir": run.path})
        process.start()
        return process

    def count_logged_steps():
        return (run.path / METRICS_FILE).read_bytes().count(b"\n") if (run.path / METRICS_FILE).exists() else 0

    def list_pending_saves():
        return set(run.checkpoint_directory.glob("*tmp*"))

    expected_run, run, rng = (
        RunDirectory(tmp_path / "whole"),
        RunDirectory(tmp_path / "broken"),
        np.random.default_rng(0),
    )
    start_process(expected_run).join()
    assert list((tmp_path / "programs").glob("*step*"))
    kill_steps = [
        *rng.integers(1, switch_step - 100, 9),
        switch_step + 1,
        *rng.integers(switch_step + 50, steps - 150, 10),
    ]
    kills = []  # The newest checkpoint, the last step taken, and whether a save was interrupted.
    for index, kill_step in enumerate(sorted(kill_steps)):
        kill_step, earlier_saves, process = (
            max(kill_step, count_logged_steps() + 1),
            list_pending_saves(),
            start_process(run),
        )
        in_save = index % 3 == 1
        while process.is_alive() and (
            count_logged_steps() < kill_step or (in_save and not list_pending_saves() - earlier_saves)
        ):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.005))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        kills.append((run.latest_step, count_logged_steps(), bool(list_pending_saves())))
    start_process(run).join()

    print("Checkpoint, step and whether saving, at each kill:", kills)
    steps_per_epoch = bertjax.inspect(run.store_directory, recipe="bert_tiny", set=overrides)["rows_per_epoch"] / 4
    assert sum(is_saving for _, _, is_saving in kills) >= 5
    assert any(saved_step < switch_step < step for saved_step, step, _ in kills)
    assert any(
        step < switch_step and saved_step // steps_per_epoch < step // steps_per_epoch for saved_step, step, _ in kills
    )
    assert strip_timings(read_metrics(run.path)) == strip_timings(read_metrics(expected_run.path))
    assert_close(bertjax.load(run.path).params, bertjax.load(expected_run.path).params, 0)
    assert sorted(os.listdir(run.checkpoint_directory)) == ["1120", "1160", "1200"]
