"""A project directory that was moved or copied resumes, but only from the same initial model."""

import json
import shutil

import pytest
from tiny_model import QUICK, write_topics

import bertjax
from bertjax.core.errors import ConfigError

SETTINGS = QUICK | {"train.steps": 2, "train.checkpoint_every": 1}


def continue_pretraining(project, init="runs/base", **overrides):
    paths = {"store": project / "store", "init": project / init, "workdir": project / "runs/child"}
    return bertjax.pretrain(**paths, recipe="bert_tiny", set=SETTINGS | overrides)


@pytest.fixture(scope="module")
def stored_project(tmp_path_factory):
    """Its original location no longer exists."""
    project = tmp_path_factory.mktemp("projects") / "original"
    bertjax.prepare(**write_topics(project), out=project / "store")
    bertjax.pretrain(store=project / "store", recipe="bert_tiny", set=SETTINGS, workdir=project / "runs/base")
    continue_pretraining(project)
    return project.rename(project.with_name("stored"))


@pytest.fixture
def project(stored_project, tmp_path):
    return shutil.copytree(stored_project, tmp_path / "moved")


def replace_base_by_its_first_step(project):
    shutil.rmtree(project / "runs/base/checkpoints/2")


def test_moved_project_resumes_and_records_its_new_paths(project):
    assert bertjax.pretrain(workdir=project / "runs/child").step == 2
    assert continue_pretraining(project, **{"train.steps": 3}).step == 3
    config = json.loads((project / "runs/child/config.json").read_text())
    assert (config["init_from"], config["data"]["stores"]) == (str(project / "runs/base"), [str(project / "store")])

    replace_base_by_its_first_step(project)
    with pytest.raises(ConfigError, match=r"the weights of --init .* have changed"):
        continue_pretraining(project, **{"train.steps": 3})
    shutil.rmtree(project / "runs/base")
    assert continue_pretraining(project, **{"train.steps": 3}).step == 3


def test_moved_project_rejects_other_initial_weights(project):
    with pytest.raises(ConfigError, match="another model"):
        continue_pretraining(project, init="runs/base@1")
    replace_base_by_its_first_step(project)
    with pytest.raises(ConfigError, match="another model"):
        continue_pretraining(project)


def test_run_without_a_fingerprint_resumes_from_the_same_relative_path(project):
    config = json.loads((project / "runs/child/config.json").read_text())
    del config["provenance"]
    (project / "runs/child/config.json").write_text(json.dumps(config))
    shutil.copytree(project / "runs/base", project / "runs/other")
    with pytest.raises(ConfigError, match="another model"):
        continue_pretraining(project, init="runs/other")
    assert continue_pretraining(project).step == 2


def test_moved_study_resumes_with_its_saved_options_and_seeds(tmp_path):
    calls = []

    def run_trial(trial, size):
        calls.append((size, trial.seed, trial.options["gain"], trial.options["data"]))
        return {"score": size}

    def make_study(sizes):
        options = {"data": None, "gain": "1"}
        return bertjax.Study(title="Sizes", run=run_trial, grid={"size": sizes}, show=["score"], options=options)

    (tmp_path / "old").mkdir()
    for name in ("train.csv", "other.csv"):
        (tmp_path / "old" / name).touch()
    bertjax.study(make_study([1]), out=tmp_path / "old/out", data=tmp_path / "old/train.csv", option="gain=3", seeds=2)
    project = (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(ConfigError, match="holds a study with options"):
        bertjax.study(make_study([1]), out=project / "out", data=project / "other.csv")
    bertjax.study(make_study([1, 2]), out=project / "out")
    assert calls[2:] == [(2, seed, "3", str(project / "train.csv")) for seed in (0, 1)]
