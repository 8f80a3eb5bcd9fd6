"""`train.select` selects the best checkpoint according to each metric's direction."""

import json

import numpy as np
import pytest
from fake_task import Toy, train_toy

from bertjax.core.metrics import find_direction
from bertjax.data.labeled.examples import TextExample
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.metrics.task_metrics import compute_task_metrics
from bertjax.training.checkpoint_metadata import BestCheckpoint


class RenamedMetric(Toy):
    def __init__(self, metric, values, **directions):
        super().__init__(values)
        self.metric, self.higher_is_better = metric, directions

    def score(self, measured):
        return {self.metric: super().score(measured)["merit"]}


@pytest.mark.parametrize(
    ("task", "labels", "wrong_predictions"),
    [
        ("stsb", [1.0, 2.0, 4.0], [4.0, 2.5, 1.0]),
        ("mrpc", ["0", "1", "1"], ["1", "0", "0"]),
        ("classify", [("a",), ("a", "b"), ("b",)], [("b",), ("c",), ("a",)]),
    ],
)
def test_every_metric_selects_perfect_predictions_over_wrong_ones(task, labels, wrong_predictions):
    examples = [TextExample(id=str(index), text="text", label=label) for index, label in enumerate(labels)]
    wrong, perfect = (
        compute_task_metrics(task, examples, wrong_predictions),
        compute_task_metrics(task, examples, labels),
    )
    for metric in perfect:
        assert (
            BestCheckpoint()
            .with_evaluation(1, wrong, metric)
            .with_evaluation(2, perfect, metric)
            .with_evaluation(3, wrong, metric)
            .step
            == 2
        ), metric
        assert find_direction(metric) is not None


@pytest.mark.parametrize(
    ("metric", "directions", "expected_steps"),
    [("rmse", {}, (2, 4)), ("regret", {"regret": False}, (2, 4)), ("gain_loss", {"gain_loss": True}, (1, 3))],
)
def test_selection_and_early_stopping_follow_the_declared_direction(tmp_path, metric, directions, expected_steps):
    task = RenamedMetric(metric, [0.9, 0.3, 0.5, 0.6, 0.1, 0.1], **directions)
    report = train_toy(tmp_path, task, select=metric, patience=2, eval_every=1).report
    assert (report["best_step"], report["step"]) == expected_steps


def test_resume_repairs_a_run_that_selected_its_worst_rmse(tmp_path):
    overrides = {"select": "rmse", "steps": 4, "eval_every": 1, "checkpoint_every": 1, "keep_checkpoints": 2}
    train_toy(tmp_path, RenamedMetric("rmse", [0.9, 0.2, 0.3, 0.5], rmse=True), **overrides)
    for path in tmp_path.glob("checkpoints/*/spent/metadata"):  # The format that records no direction.
        metadata = json.loads(path.read_text())
        del metadata["best"]["higher_is_better"]
        path.write_text(json.dumps(metadata))
    run = RunDirectory(tmp_path)
    assert (run.checkpoint_steps, run.selected_step) == ([1, 3, 4], 1)

    repaired = train_toy(tmp_path, RenamedMetric("rmse", []), **overrides)
    assert (repaired.metrics, repaired.report["best_step"], run.selected_step) == ({"rmse": 0.3}, 3, 3)
    extended = train_toy(tmp_path, RenamedMetric("rmse", [0.4, np.nan]), **overrides | {"steps": 6})
    assert extended.report["best_step"] == 3
