import shlex
import subprocess

import pytest

import bertjax
from bertjax.cluster.command import JobError
from bertjax.core.errors import ConfigError

COMMAND = ["pretrain", "--workdir=gs://b/run"]
JOB = {"name": "bert", "cluster": "c", "accelerator_type": "v6e-16", "image": "bertjax:1"}


def test_trainer_receives_unchanged_arguments_and_sigterm(trainer, monkeypatch):
    monkeypatch.setenv("PATH", str(trainer.folder), prepend=":")
    trainer.plan("run")
    dry_run_output = bertjax.launch("gke", [*COMMAND, *trainer.awkward], **JOB, env=["A=b $c"], dry_run=True)["text"]
    flags = dict(argument.split("=", 1) for argument in shlex.split(dry_run_output)[3:])
    command = flags.pop("--command")
    assert flags == {
        **{"--workload": "bert", "--cluster": "c", "--tpu-type": "v6e-16", "--docker-image": "bertjax:1"},
        **{"--max-restarts": "20", "--termination-grace-period-seconds": "300"},
    }
    assert not any(text in command for text in ("\n", "$(", "$$"))  # YAML and Kubernetes would change these.

    # As in xpk's container: a background subshell, which is the only process that receives the signal.
    with subprocess.Popen(["bash", "-c", f"({command}) & read; kill $!; wait $!"], stdin=subprocess.PIPE) as shell:
        trainer.wait_for(0)
        shell.communicate(b"\n")
    assert (shell.returncode, trainer.saved()) == (143, True)
    assert trainer.arguments() == ["-m", "bertjax", *COMMAND, *trainer.awkward]
    assert {"A": "b $c", "BERTJAX_COORDINATOR": "auto", "BERTJAX_ACCELERATOR": "tpu"}.items() <= trainer.env().items()


def test_xpk_arguments_match_dry_run(trainer, monkeypatch):
    (trainer.folder / "xpk").symlink_to(trainer.path)
    monkeypatch.setenv("PATH", str(trainer.folder), prepend=":")
    trainer.plan("0", "1")
    assert bertjax.launch("gke", COMMAND, **JOB)["workload"] == "bert"
    assert ["xpk", *trainer.arguments()] == shlex.split(bertjax.launch("gke", COMMAND, **JOB, dry_run=True)["text"])
    with pytest.raises(JobError, match="xpk exited with code 1"):
        bertjax.launch("gke", COMMAND, **JOB)


@pytest.mark.parametrize("variable", ["HF_TOKEN=hush", "WANDB_API_KEY=hush", "hush-hush", "HOME"])
def test_secret_env_variable_is_rejected_and_not_echoed(variable):
    with pytest.raises(ConfigError, match="--env") as raised:
        bertjax.launch("gke", COMMAND, **JOB, env=[variable], dry_run=True)
    assert "hush" not in str(raised.value)
