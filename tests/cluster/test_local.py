import json
import os
import signal
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_model import QUICK, write_topics

import bertjax
from bertjax.cli.main import run_command_line
from bertjax.cluster.command import JobError, combine_exit_codes, is_restartable
from bertjax.core.errors import ConfigError, Interrupted


@pytest.fixture
def launch(trainer, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(trainer.path))
    return lambda **options: bertjax.launch("local", ["pretrain", *trainer.awkward], processes=2, **options)


def test_invalid_command_is_rejected_before_any_process_starts(launch, trainer):
    trainer.plan("0 0")
    with pytest.raises(ConfigError, match="Did you mean --workdir"):
        run_command_line(["launch", "local", "--processes=2", "--", "pretrain", "--wordir=run"])
    assert trainer.turns() == 0
    stdout = run_command_line(["launch", "local", "--processes=2", "--json", "--", "pretrain", "--workdir=run"])
    assert json.loads(stdout) == {"process": 0, "restarts": 0}


def test_all_processes_restart_when_one_is_killed(launch, trainer):
    trainer.plan("run kill", "0 0")
    assert launch() == {"process": 0, "restarts": 1}
    first_env, second_env = trainer.env(0, 1), trainer.env(1, 1)
    assert first_env["BERTJAX_COORDINATOR"] == second_env["BERTJAX_COORDINATOR"]
    assert first_env["BERTJAX_COORDINATOR"].startswith("127.0.0.1:")
    assert [second_env[f"BERTJAX_{name}"] for name in ("PROCESSES", "PROCESS_ID", "LOCAL_DEVICE")] == ["2", "1", "1"]
    assert second_env["BERTJAX_ACCELERATOR"] == "gpu"
    assert trainer.arguments(1, 1) == ["-m", "bertjax", "pretrain", *trainer.awkward, "--json"]


@pytest.mark.parametrize(("plan", "code"), [(["134 2"], 2), (["run 1"], 1), (["42 42", "42 134"], 42)])
def test_permanent_failure_propagates_its_exit_code(launch, trainer, plan, code):
    trainer.plan(*plan)
    with pytest.raises(JobError) as raised:
        launch(restarts=1)
    assert (raised.value.exit_code, trainer.turns()) == (code, len(plan))


def test_sigterm_to_launcher_saves_and_does_not_restart(launch, trainer):
    trainer.plan("run run")
    threading.Thread(target=lambda: (trainer.wait_for(0, 1), os.kill(os.getpid(), signal.SIGTERM))).start()
    with pytest.raises(Interrupted) as raised:
        launch()
    assert (raised.value.exit_code, trainer.saved(0), trainer.saved(1), trainer.turns()) == (143, True, True, 1)


def test_dry_run_prints_an_equivalent_script(launch, trainer):
    trainer.plan("0 0")
    script = launch(dry_run=True, cpu_devices=3)["text"]
    assert trainer.turns() == 0
    assert os.system(script) == 0
    assert trainer.arguments(1) == ["-m", "bertjax", "pretrain", *trainer.awkward, "--json"]
    assert trainer.env(1)["JAX_NUM_CPU_DEVICES"] == "3"


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 2, 42, 127, 128, 143, 254, 255])))
def test_job_restarts_only_if_it_failed_and_every_failure_is_restartable(codes):
    assert is_restartable(combine_exit_codes(codes)) == (any(codes) and not {1, 2, 127, 255} & set(codes))
    assert bool(combine_exit_codes(codes)) == any(codes)


def test_a_gpu_job_without_a_gpu_fails_with_the_cause_and_is_not_restarted(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(JobError, match="code 2"):
        bertjax.launch("local", ["pretrain", f"--workdir={tmp_path}/run", "--set=train.steps=1"], processes=2)
    stderr = capfd.readouterr().err
    assert "did not initialize the gpu backend" in stderr
    assert "Restart" not in stderr
    assert not (tmp_path / "run").exists()


def test_two_real_processes_train_as_one_job(tmp_path):
    options = write_topics(tmp_path / "corpus") | {"workdir": tmp_path / "run", "recipe": "bert_tiny"}
    flags = [f"--{name}={value}" for name, value in options.items()] + [f"--set={p}={v}" for p, v in QUICK.items()]
    result = bertjax.launch("local", ["pretrain", *flags], processes=2, cpu_devices=2)
    assert (result["step"], result["devices"], result["restarts"]) == (QUICK["train.steps"], 4, 0)
