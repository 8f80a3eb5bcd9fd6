"""The Slurm batch script. The slow tests start a private one-node Slurm cluster on loopback, which requires root."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from tiny_model import QUICK, write_topics

import bertjax
from bertjax.cluster.command import JobError
from bertjax.core.errors import ConfigError

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES
"""
SMALL_JOB = {"gpus": 2, "cpus": 1, "time": "1:00:00"}


def read_command_output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def wait_for_final_state(job):
    wait_until(lambda: not read_command_output("squeue", "--noheader", "--jobs", job))
    fields = dict(
        word.split("=", 1) for word in read_command_output("scontrol", "show", "job", job).split() if "=" in word
    )
    return fields["JobState"], fields["ExitCode"], int(fields["Restarts"])


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs root and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        directory = Path(name)
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = first.getsockname()[1], second.getsockname()[1]
        host = socket.gethostname().partition(".")[0]
        (directory / "slurm.conf").write_text(CONFIG.format(folder=directory, ports=ports, host=host))
        for gpu in "01":  # Any device file can serve as a fake GPU.
            (directory / f"gpu{gpu}").symlink_to("/dev/null")
        (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-1]\n")
        (directory / "munge.key").write_bytes(os.urandom(128))
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        munge = [f"--{file_type}-file={directory}/munge.{file_type}" for file_type in ("key", "pid", "seed", "log")]
        daemons = [
            subprocess.Popen(["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *munge])
        ]
        try:
            wait_until((directory / "munge.socket").exists)
            daemons += [subprocess.Popen(["slurmctld", "-D"]), subprocess.Popen(["slurmd", "-D", "-N", "localhost"])]
            wait_until(lambda: read_command_output("sinfo", "--noheader", "--format=%t") == "idle")
            yield
            read_command_output("scancel", "--partition=main")
            wait_until(lambda: not read_command_output("squeue", "--noheader"))
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def submit(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(trainer.path))
    return lambda **options: bertjax.launch("slurm", ["pretrain", *trainer.awkward], **SMALL_JOB | options)


@pytest.mark.slow
def test_job_saves_before_time_limit_and_requeues(slurm, submit, trainer):
    trainer.plan("run run", "0 0")
    job = submit(time="00:02:00", grace=110, setup=["export SET_UP=yes"], sbatch_flag=["--comment=it's #1 $HOME"])
    assert wait_for_final_state(job["job"]) == ("COMPLETED", "0:0", 1)
    assert trainer.saved(0) and trainer.saved(1)
    assert "Comment=it's #1 $HOME" in read_command_output("scontrol", "show", "job", job["job"])
    assert trainer.arguments(1, 1) == ["-m", "bertjax", "pretrain", *trainer.awkward]
    env = trainer.env(1, 1)
    assert [env[f"BERTJAX_{name}"] for name in ("PROCESSES", "PROCESS_ID", "LOCAL_DEVICE")] == ["2", "1", "1"]
    assert (env["SET_UP"], env["BERTJAX_COORDINATOR"].partition(":")[0]) == ("yes", "localhost")
    assert all(f"turn {attempt} of process 1" in Path(job["log"]).read_text() for attempt in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "state"),
    [
        (["run 2"], ("FAILED", "2:0", 0)),
        (["kill run", "42 42"], ("FAILED", "42:0", 1)),
    ],
)
def test_requeues_are_bounded_and_only_for_restartable_exit_codes(slurm, submit, trainer, plan, state):
    trainer.plan(*plan)
    assert wait_for_final_state(submit(restarts=1)["job"]) == state


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, submit, trainer):
    trainer.plan("run run", "0 0")
    job = submit()["job"]
    trainer.wait_for(0, 1)
    read_command_output("scancel", job)
    assert wait_for_final_state(job)[::2] == ("CANCELLED", 0)
    assert trainer.saved(0) and trainer.saved(1)


@pytest.mark.slow
def test_sbatch_error_is_reported(slurm, submit):
    with pytest.raises(JobError, match="invalid partition"):
        submit(partition="absent")


@pytest.mark.slow
def test_two_real_processes_save_requeue_and_finish(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = write_topics(tmp_path / "corpus") | {"workdir": "run", "recipe": "bert_tiny"}
    overrides = QUICK | {"train.steps": 400}
    flags = [f"--{name}={value}" for name, value in options.items()] + [f"--set={p}={v}" for p, v in overrides.items()]
    job = bertjax.launch("slurm", ["pretrain", *flags], **SMALL_JOB | {"gpus": 0, "processes": 2})
    metrics = Path("run/metrics.jsonl")
    wait_until(lambda: metrics.exists() and metrics.stat().st_size)
    read_command_output("scancel", "--signal=TERM", job["job"])  # Signals only the tasks, as before a time limit.
    assert wait_for_final_state(job["job"]) == ("COMPLETED", "0:0", 1), Path(job["log"]).read_text()
    report = json.loads(Path("run/report.json").read_text())
    assert (report["step"], report["devices"]) == (400, 2)


def test_the_dry_run_prints_valid_bash_and_writes_nothing(submit):
    script = submit(nodes=4, gpus=8, dry_run=True)["text"]
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert {"#SBATCH --ntasks=32", "#SBATCH --gpus-per-node=8", "#SBATCH --requeue"} <= {*script.splitlines()}
    assert not list(Path().glob("*.sbatch"))
    assert "BERTJAX_ACCELERATOR=gpu" in script
    assert "BERTJAX_ACCELERATOR" not in submit(gpus=0, dry_run=True)["text"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "12:00"}, "HH:MM:SS"),
        ({"time": "00:05:00"}, "longer than the --grace"),
        ({"partition": "a\necho b"}, "long options"),
        ({"name": "../a"}, "small letters"),
        ({"processes": 3}, "--gpus 0"),
        ({"nodes": 0}, "--nodes 0"),
        ({"name": "mine"}, "bertjax did not write it"),
    ],
)
def test_invalid_options_are_rejected(submit, trainer, monkeypatch, options, message):
    (trainer.folder / "sbatch").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(trainer.folder))
    Path("mine.sbatch").write_text("Kept.")
    with pytest.raises(ConfigError, match=message):
        submit(**options)
    assert Path("mine.sbatch").read_text() == "Kept."
