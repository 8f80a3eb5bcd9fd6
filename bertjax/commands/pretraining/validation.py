"""Validation of a pre-training experiment that needs neither a device nor data."""

from bertjax.core.config import format_suggestion, require
from bertjax.runs.experiment import Experiment
from bertjax.tasks.word_vectors.config import WindowConfig


def validate_experiment(experiment: Experiment) -> None:
    experiment.validate_compatibility()
    if isinstance(experiment.task, WindowConfig):
        return
    metric_names = experiment.task.get_metric_names(experiment.model)
    if metric_names and (name := experiment.train.select):
        require(
            name in metric_names,
            f"train.select={name} is not a held-out score. {format_suggestion(name, metric_names)}",
        )
