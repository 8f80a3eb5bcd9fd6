"""How a resume merges the saved config with the command's recipe and overrides."""

import json
from dataclasses import replace

import pytest
from fake_task import Points, Toy, ToyConfig, ToyModel, train_toy

from bertjax.core.errors import ConfigError
from bertjax.recipes import BERT_TINY
from bertjax.runs.experiment import Experiment
from bertjax.runs.resume_config import resolve_run_config
from bertjax.runs.run_directory import RunDirectory

RECIPE = BERT_TINY.set({"train.max_epochs": 40})
SAVED = RECIPE.set({"train.steps": 50, "train.keep_every": 10, "train.seed": 7, "model.remat": True})


@pytest.fixture
def run_directory(tmp_path):
    """A run of `RECIPE` with the config `SAVED` and an empty checkpoint directory."""
    run = RunDirectory(tmp_path)
    resolve_run_config(run, RECIPE, {})
    run.write_run_config(SAVED, data={})
    (run.checkpoint_directory / "20" / "spent").mkdir(parents=True)
    return tmp_path


def resolve_experiment(run_directory, recipe, overrides):
    resolved = resolve_run_config(RunDirectory(run_directory), recipe, overrides)
    return resolved.base.set(resolved.overrides)


@pytest.mark.parametrize("recipe", [None, RECIPE])
@pytest.mark.parametrize("overrides", [{}, {"train.keep_every": None}, {"train.steps": 80}, {"train.epochs": 2}])
def test_resume_changes_only_the_overridden_settings(run_directory, recipe, overrides):
    assert resolve_experiment(run_directory, recipe, overrides) == SAVED.set(overrides)


def test_resume_applies_edits_of_the_recipe(run_directory):
    edits = {"train.steps": 90, "train.log_every": 3}
    assert resolve_experiment(run_directory, RECIPE.set(edits), {}) == SAVED.set(edits)
    assert resolve_experiment(run_directory, RECIPE.set(edits), {"train.steps": 70}).train.steps == 70
    longer = resolve_experiment(run_directory, RECIPE, {"train.max_epochs": 80}).train
    assert (longer.steps, longer.max_epochs) == (RECIPE.train.steps, 80)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [(RECIPE.set({"model.layers": 3}), "model.layers"), (Experiment(model=ToyModel(), task=ToyConfig()), "model.kind")],
)
def test_resume_rejects_another_recipe(run_directory, recipe, message):
    with pytest.raises(ConfigError, match=message):
        RunDirectory(run_directory).validate_resume(resolve_experiment(run_directory, recipe, {}), {})


def test_run_without_a_recorded_recipe_keeps_its_resumable_settings(run_directory):
    config = json.loads((run_directory / "config.json").read_text())
    del config["provenance"]
    (run_directory / "config.json").write_text(json.dumps(config | {"init_from": "base"}))
    expected = replace(SAVED, init_from="base")
    assert resolve_experiment(run_directory, RECIPE, {"train.seed": 7}) == expected
    assert resolve_experiment(run_directory, RECIPE, {"train.seed": 7, "train.epochs": 2}).train.epochs == 2


def test_keep_every_checkpoints_outlive_the_setting(tmp_path):
    train_toy(tmp_path, steps=5, keep_every=2, keep_checkpoints=1, eval_every=99)
    for steps, keep_every in ((10, 3), (12, None)):
        train_toy(tmp_path, steps=steps, keep_every=keep_every, keep_checkpoints=1, eval_every=99)
    assert {2, 4, 6, 9, 12} <= set(RunDirectory(tmp_path).checkpoint_steps)
    assert len(RunDirectory(tmp_path).checkpoint_steps) <= 6  # The lowest held-out loss is retained too.


def test_resume_rejects_a_changed_dataset_fingerprint(tmp_path):
    class ReorderedPoints(Points):
        fingerprint = "reordered points"

    train_toy(tmp_path, steps=2)
    config = (tmp_path / "config.json").read_text()
    with pytest.raises(ConfigError, match="different batches"):
        train_toy(tmp_path, Toy(dataset=ReorderedPoints()), steps=4)
    assert (tmp_path / "config.json").read_text() == config
    assert train_toy(tmp_path, Toy(dataset=ReorderedPoints()), steps=2).report["step"] == 2  # It reads no batch.
