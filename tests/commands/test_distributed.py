"""Two-process jobs on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import pytest
from tiny_model import QUICK, command, write_topics

from bertjax.core.errors import ConfigError
from bertjax.runs.run_directory import RunDirectory
from bertjax.training import distributed
from bertjax.training.metrics_writer import read_metrics

SETTINGS = QUICK | {
    **{"model.dropout": 0, "model.attention_dropout": 0, "train.batch_size": 12, "train.learning_rate": 1e-3},
    **{"train.steps": 300, "train.checkpoint_every": 50, "train.eval_every": 100},
    "task.stages": '[{"start": 0, "tokens": 0.6}, {"start": 0.5}]',  # 7 rows, not divisible by two devices.
}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("topics")) | {"recipe": "bert_tiny"}


@pytest.fixture
def start():
    """Starts one process for each command, as one job. None outlives the test."""
    processes = []

    def start(*commands, devices=1):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        for index, arguments in enumerate(commands):
            env = {"BERTJAX_PROCESSES": str(len(commands)), "BERTJAX_PROCESS_ID": str(index)}
            env |= {"BERTJAX_COORDINATOR": address if commands[1:] else "none"}
            env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            processes.append(subprocess.Popen(arguments, env=os.environ | env, text=True, **pipes))
        return processes[-len(commands) :]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_for_step(step, run, job):
    while len(read_metrics(run.path)) < step:
        for process in job:
            assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


def assert_exit_codes(job, *codes):
    outputs = [process.communicate(timeout=900) for process in job]
    assert tuple(process.returncode for process in job) == codes, "\n".join(stderr for _, stderr in outputs)
    return outputs


def read_approximate_losses(run):
    return [(row["step"], pytest.approx(row["loss"], abs=1e-4)) for row in read_metrics(run.path)]


@pytest.mark.slow
def test_two_process_run_resumes_after_sigterm_and_sigkill(options, start, tmp_path):
    expected_run, run = RunDirectory(tmp_path / "whole"), RunDirectory(tmp_path / "moved")
    uninterrupted_job = start(command("pretrain", workdir=expected_run.path, set=SETTINGS, **options))

    def make_command(sharding):
        return command("pretrain", workdir=run.path, set=SETTINGS | {"train.sharding": sharding}, **options)

    job = start(make_command("all"), make_command("all"))
    wait_for_step(20, run, job)
    job[1].send_signal(signal.SIGTERM)  # One process receives it, and both save a checkpoint.
    (_, primary_stderr), (_, secondary_stderr) = assert_exit_codes(job, 143, 143)
    assert f"saved at step {run.latest_step}." in primary_stderr
    assert f"saved at step {run.latest_step}." in secondary_stderr
    assert ("Running on 2 x cpu" in primary_stderr, "Running on" in secondary_stderr) == (True, False)
    assert "Traceback" not in primary_stderr + secondary_stderr

    for killed_index, step in ((1, 120), (0, 180)):
        job = start(make_command("none"), make_command("none"), devices=2 - killed_index)
        wait_for_step(step, run, job)
        job[killed_index].kill()
        exit_codes = [42, 42]
        exit_codes[killed_index] = -signal.SIGKILL
        assert "Lost another process" in assert_exit_codes(job, *exit_codes)[1 - killed_index][1]

    ((result, stderr),) = assert_exit_codes(start(make_command("optimizer"), devices=3), 0)
    assert "Resuming" in stderr
    ((expected, _),) = assert_exit_codes(uninterrupted_job, 0)
    assert [(row["step"], row["loss"]) for row in read_metrics(run.path)] == read_approximate_losses(expected_run)
    assert json.loads(result)["mlm_loss"] == pytest.approx(json.loads(expected)["mlm_loss"], abs=1e-4)
    pairs = zip(read_metrics(run.path), read_metrics(expected_run.path), strict=True)
    print(
        "Largest difference in loss:",
        max(abs(actual_row["loss"] - expected_row["loss"]) for actual_row, expected_row in pairs),
    )


def test_two_processes_train_with_sharded_state_and_report_the_same_loss(options, start, tmp_path):
    overrides = QUICK | {"train.checkpoint_minutes": 1e-9, "train.select": "mlm_loss", "train.sharding": "all"}
    arguments = command("pretrain", workdir=tmp_path / "run", set=overrides, **options)
    (first, _), (second, _) = assert_exit_codes(start(arguments, arguments), 0, 0)
    assert json.loads(first)["mlm_loss"] == json.loads(second)["mlm_loss"]
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == 1


def test_two_processes_reject_invalid_input_together(options, start, tmp_path):
    separate_workdir_commands = [command("pretrain", workdir=tmp_path / name, set=QUICK, **options) for name in "ab"]
    assert all("do not share" in stderr for _, stderr in assert_exit_codes(start(*separate_workdir_commands), 2, 2))
    missing_input_command = command(
        "pretrain", workdir=tmp_path / "c", set=QUICK, **options | {"text": tmp_path / "absent.txt"}
    )
    assert all(
        "absent.txt" in stderr
        for _, stderr in assert_exit_codes(start(missing_input_command, missing_input_command), 2, 2)
    )


# Runs a computation over both processes, with a mock of XLA's sharded GPU autotuning: a process that compiles a
# multi-process module publishes its shard and waits for its peer's, here for 30 seconds instead of 24 hours.
SHARDED_AUTOTUNING_SCRIPT = """
import sys
import jax, numpy as np
from jax._src import compiler, distributed
from bertjax.training.distributed import initialize_distributed, is_primary_host, run_on_primary_and_broadcast

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
initialize_distributed()
compile_module, compiled_names = compiler.backend_compile_and_load, []

def compile_with_sharded_autotuning(backend, module, devices, *arguments):
    compiled_names.append(name := module.operation.attributes["sym_name"].value)
    if len(devices) > 1:
        client = distributed.global_state.client
        client.key_value_set(f"autotune/{name}/{jax.process_index()}", "shard", allow_overwrite=True)
        client.blocking_key_value_get(f"autotune/{name}/{1 - jax.process_index()}", 30_000)
    return compile_module(backend, module, devices, *arguments)

def sum_rows(rows):
    return rows.sum()

compiler.backend_compile_and_load = compile_with_sharded_autotuning
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
rows = jax.make_array_from_process_local_data(sharding, np.float32([1 + jax.process_index()]))
assert jax.jit(sum_rows)(rows).item() == 3
print("miss" if "jit_sum_rows" in compiled_names else "hit")
if is_primary_host():  # Neither of these may wait for the other process.
    jax.jit(lambda value: value + 1)(1)
    jax.clear_caches()
    jax.jit(sum_rows).lower(rows).compile()
run_on_primary_and_broadcast(lambda: None)
"""


def test_processes_use_a_cached_executable_only_if_all_of_them_find_it(start, tmp_path):
    def run_job(*cache_names):
        commands = [[sys.executable, "-c", SHARDED_AUTOTUNING_SCRIPT, tmp_path / name] for name in cache_names]
        return [stdout.strip() for stdout, _ in assert_exit_codes(start(*commands), 0, 0)]

    assert run_job("host_0", "host_1") == ["miss", "miss"]
    assert list((tmp_path / "host_0").glob("jit_sum_rows-*"))
    assert not list((tmp_path / "host_1").glob("jit_sum_rows-*"))
    assert run_job("host_0", "host_1") == ["miss", "miss"]
    assert run_job("host_0", "host_0") == ["hit", "hit"]


EXPLICIT = {"BERTJAX_COORDINATOR": "127.0.0.1:7000", "BERTJAX_PROCESSES": "2", "BERTJAX_PROCESS_ID": "1"}
JOINED = {"num_processes": 2, "process_id": 1, "cluster_detection_method": "deactivate"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_NTASKS": "8"}, None),  # A batch script's own shell.
        ({"SLURM_STEP_NUM_TASKS": "8", "BERTJAX_COORDINATOR": "none"}, None),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "1"}, {}),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, {"local_device_ids": []}),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, {}),
        (EXPLICIT, JOINED | dict.fromkeys(("coordinator_address", "coordinator_bind_address"), "127.0.0.1:7000")),
        (
            EXPLICIT | {"BERTJAX_COORDINATOR": "node:7000", "BERTJAX_LOCAL_DEVICE": "3"},
            JOINED | {"coordinator_address": "node:7000", "local_device_ids": [3]},
        ),
        (EXPLICIT | {"BERTJAX_COORDINATOR": "node"}, "host:port"),
        (EXPLICIT | {"BERTJAX_COORDINATOR": ""}, "without BERTJAX_COORDINATOR"),
        (EXPLICIT | {"BERTJAX_PROCESS_ID": "2"}, "counts from 0"),
        (EXPLICIT | {"BERTJAX_PROCESSES": ""}, "BERTJAX_PROCESSES= must be"),
    ],
)
def test_environment_determines_distributed_initialize_arguments(monkeypatch, env, expected):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))  # Nothing connects.
    monkeypatch.setattr(os, "environ", env)
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            distributed.initialize_distributed()
    else:
        distributed.initialize_distributed()
    assert calls == ([expected] if isinstance(expected, dict) else [])


def test_slice_host_without_coordinator_raises(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(ConfigError, match="BERTJAX_COORDINATOR=auto"):
        distributed.initialize_distributed()
