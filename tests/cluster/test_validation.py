"""Every launcher validates its command before it runs any program."""

import os
import subprocess
from pathlib import Path

import pytest

import bertjax
from bertjax.cli.main import run_command_line
from bertjax.core.errors import ConfigError

LAUNCHER_OPTIONS = {  # 16 devices each.
    "tpu": {"name": "bert", "zone": "z", "accelerator_type": "v5litepod-16"},
    "gke": {"name": "bert", "cluster": "c", "accelerator_type": "v4-32", "image": "bertjax:1"},
    "slurm": {"nodes": 2, "gpus": 8},
    "local": {"processes": 8, "cpu_devices": 2},
}
PRETRAIN = "pretrain --store=gs://b/store --workdir=gs://b/run"
FINETUNE = "finetune --task=sst2 --data=gs://b/data --workdir=gs://b/run"
RECIPE_SOURCE = "from bertjax.recipes import BERT_MINI\nDEEP = BERT_MINI.set({'model.layers': 9})\n"


@pytest.fixture(autouse=True)
def forbid_programs_and_buckets(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **_: pytest.fail(f"Started {arguments}"))
    monkeypatch.setattr("etils.epath.Path", lambda path: pytest.fail(f"Opened {path}"))


def launch_dry_run(launcher, command, **options):
    return bertjax.launch(launcher, command, **LAUNCHER_OPTIONS[launcher] | options, dry_run=True)["text"]


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("pretrian --workdir=gs://b/run", "Did you mean pretrain"),
        ("pretrain --wordir=gs://b/run", "Did you mean --workdir"),
        ("pretrain --store=gs://b/store", "needs --workdir"),
        (f"{PRETRAIN} --recipe=bert_bsae", "Did you mean bert_base"),
        (f"{PRETRAIN} --recipe=textcnn", "does not learn from plain text"),
        (f"{PRETRAIN} --recipe=bert_base --set=model.heads=7", "does not split"),
        (f"{PRETRAIN} --recipe=bert_base --set=task.max_length=4096", "model.max_positions=512"),
        (f"{PRETRAIN} --recipe=bert_base --set=train.batch_size=24", "16 devices"),
        (f"{PRETRAIN} --set=train.batch_size=24", "16 devices"),
        (f"{PRETRAIN} --set=train.stepz=10", "Did you mean train.steps"),
        (f"{PRETRAIN} --set=train.steps=many", "must be a number"),
        (f"{PRETRAIN} --init=gs://b/model --set=train.stepz=10", "Did you mean train.steps"),
        (f"{PRETRAIN} --set=train.select=f1", "train.select=f1"),
        (f"{PRETRAIN} --budget=soon", "not a duration"),
        (f"{FINETUNE} --set=train.epochz=1", "Did you mean train.epochs"),
        (f"{FINETUNE} --recipe=textcnm", "Did you mean textcnn"),
        (f"{FINETUNE} --seeds=0", "--seeds 0"),
        ("suite --data=d --workdir=gs://b/run --set=train.epochz=1", "Did you mean train.epochs"),
        ("bench step --recipe=gpt", "BERT's pre-training recipes"),
        ("evaluate --task=mlm --data=d --model=m --set=task.max_lenght=64", "Did you mean task.max_length"),
    ],
)
def test_an_invalid_command_is_rejected_by_every_launcher_and_interface(command, expected_error):
    for launcher, options in LAUNCHER_OPTIONS.items():
        flags = [f"--{name}={value}" for name, value in options.items()]
        for dry_run in (True, False):
            with pytest.raises(ConfigError, match=expected_error):
                bertjax.launch(launcher, command, **options, dry_run=dry_run)
            with pytest.raises(ConfigError, match=expected_error):
                run_command_line(["launch", launcher, *flags, f"--dry_run={dry_run}", "--", *command.split()])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "command",
    [
        PRETRAIN,
        f"{PRETRAIN} --set=model.heads=12 --budget=2h",  # Valid for one of the default recipes.
        f"{PRETRAIN} --recipe=bert_tiny --init=gs://b/model --set=task.max_length=4096",
        f"{PRETRAIN} --init=gs://b/elmo --set=model.dropout=0 --set=train.batch_size=32",
        f"{FINETUNE} --init=gs://b/model --set=train.epochs=2",
        f"{FINETUNE} --recipe=ulmfit --init=gs://b/model",
        "finetune --task=translate --data=d --workdir=gs://b/run --set=train.steps=9",
        "evaluate --task=squad2 --data=d --model=gs://b/run --set=task.head.null_threshold=-2",
        "prepare --text=corpus --vocab=vocab.txt --out=gs://b/store",
    ],
)
def test_a_valid_command_is_accepted_without_its_data(command):
    for launcher in LAUNCHER_OPTIONS:
        assert command in launch_dry_run(launcher, command)


@pytest.mark.parametrize("name", [name for name in bertjax.recipes() if name.startswith("bert_")])
def test_every_bert_recipe_is_accepted(name):
    assert name in launch_dry_run("slurm", f"{PRETRAIN} --recipe={name}")


def test_a_recipe_file_is_validated_wherever_the_launcher_can_read_it(capsys):
    command = f"{PRETRAIN} --recipe=recipes/mine.py:DEEP"
    with pytest.raises(ConfigError, match="no recipe file"):
        launch_dry_run("slurm", command)
    assert launch_dry_run("gke", command)  # The file may be in the image.
    assert "only the command's flags were validated" in capsys.readouterr().err

    Path("recipes").mkdir()
    Path("recipes/mine.py").write_text(RECIPE_SOURCE)
    with pytest.raises(ConfigError, match=r"Add --upload recipes/mine\.py"):
        launch_dry_run("tpu", command)
    assert launch_dry_run("tpu", command, upload="recipes")
    with pytest.raises(ConfigError, match="does not split"):
        launch_dry_run("tpu", f"{command} --set=model.heads=7", upload="recipes")


def test_a_study_is_validated():
    Path("mine.py").write_text(RECIPE_SOURCE)
    with pytest.raises(ConfigError, match=r"defines no bertjax\.Study"):
        launch_dry_run("slurm", "study mine.py --out=results")


def test_definitions_run_without_gpu_preallocation_which_the_job_does_not_inherit(monkeypatch, capsys):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    Path("mine.py").write_text("import os\nprint(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])")
    launch_dry_run("local", f"{PRETRAIN} --definitions=mine.py")
    assert capsys.readouterr().out == "false\n"
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
