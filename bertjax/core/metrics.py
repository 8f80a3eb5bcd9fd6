"""The direction in which each metric improves."""

from collections.abc import Mapping

HIGHER_IS_BETTER = {
    **dict.fromkeys(("loss", "perplexity", "mlm_floor", "rmse", "mse", "mae", "error", "error_rate"), False),
    **dict.fromkeys(("accuracy", "precision", "recall", "f1", "exact_match", "matthews"), True),
    **dict.fromkeys(("pearson", "spearman", "bleu"), True),
}


def find_direction(metric: str, declared: Mapping[str, bool] | None = None) -> bool | None:
    """Whether higher is better, by `declared` (a task's own directions) or else `HIGHER_IS_BETTER`. None if in neither.

    A standard metric keeps its direction under a qualifier for a loss term or an average, as in mlm_loss or macro_f1.
    """
    if declared and metric in declared:
        return declared[metric]
    return next((direction for name, direction in HIGHER_IS_BETTER.items() if metric.endswith(name)), None)


def is_higher_better(metric: str, declared: Mapping[str, bool] | None = None) -> bool:
    """A user's metric with no declared direction is maximized."""
    return find_direction(metric, declared) is not False
