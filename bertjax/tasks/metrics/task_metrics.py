"""Each task's metrics by their official definitions, as fractions instead of percentages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import Example, Prediction
from bertjax.data.labeled.tags import Entity, extract_entities, to_iob2
from bertjax.data.labeled.task_registry import OUT_OF_SCOPE_LABEL, ProblemType, find_task, parse_problem_type
from bertjax.tasks.metrics.counts import (
    LabelCounts,
    compute_macro_average,
    compute_matthews_correlation,
    compute_micro_average,
)
from bertjax.tasks.metrics.squad import compute_answer_metrics, find_best_null_threshold

__all__ = [
    "Entity",
    "PredictionComparison",
    "compare_predictions",
    "compute_task_metrics",
    "extract_entities",
    "find_best_null_threshold",
    "get_problem_type",
]

_POSITIVE_LABELS = {"mrpc": "1", "qqp": "1"}  # GLUE reports the binary F1 of this class.


class PredictionComparison(NamedTuple):
    """Per-example results, computed once so that metrics on any resample are cheap."""

    compute_metrics: Callable[[np.ndarray], dict[str, float]]  # Takes an integer weight per example.
    errors_N: np.ndarray  # 0 for a correct prediction; larger is worse.
    counts: LabelCounts | None = None


def compute_task_metrics(
    task: str, examples: Sequence[Example], predictions: Sequence[Prediction], problem: str | None = None
) -> dict[str, float]:
    """Return the task's official metrics, then other applicable ones. docs/task_files.md defines each.

    Args:
        problem: For `classify`. Inferred from the type of the labels by default.
    """
    metrics = compare_predictions(task, examples, predictions, problem).compute_metrics(np.ones(len(examples), int))
    return {name: metrics[name] for name in (*find_task(task).metrics, *metrics) if name in metrics}


def compare_predictions(
    task: str, examples: Sequence[Any], predictions: Sequence[Any], problem: str | None = None
) -> PredictionComparison:
    task_type = find_task(task).task_type
    if len(predictions) != len(examples) or not examples:
        raise DataError(
            f"There are {len(predictions):,} predictions for {len(examples):,} examples. Give one for each."
        )
    golds = [example.label for example in examples]
    if any(gold is None for gold in golds):
        raise DataError(
            "These examples have no labels, so they cannot be scored. Choose a split that has, such as dev."
        )
    if task_type == "spans":
        return _compare_answers(examples, predictions, task == "squad2")
    if task_type == "tagging":
        return _compare_tags(examples, predictions)
    if task_type == "choice":
        correct_N = np.equal(golds, predictions)
        return PredictionComparison(
            lambda weights_N: {"accuracy": _compute_weighted_mean(correct_N, weights_N)}, 1.0 - correct_N
        )
    problem_type = parse_problem_type(problem) if problem else get_problem_type(task, examples)
    if problem_type == "regression":
        return _compare_numbers(np.array(golds, float), np.array(predictions, float))
    return (
        _compare_label_sets(golds, predictions)
        if problem_type == "multi_label"
        else _compare_classes(task, golds, predictions)
    )


def get_problem_type(task: str, examples: Sequence[Example]) -> ProblemType | None:
    if task != "classify":
        return find_task(task).problem
    label = examples[0].label if examples else None
    return "multi_label" if isinstance(label, tuple) else "regression" if isinstance(label, float) else "single_label"


def _compare_classes(task: str, golds: Sequence[str], predictions: Sequence[Any]) -> PredictionComparison:
    spec = find_task(task)
    names = [*map(str, predictions)]
    if spec.labels:
        resolved_labels = {name: spec.resolve_label(name) for name in set(names)}
        if unknown := [name for name, label in resolved_labels.items() if label is None]:
            raise DataError(f"{min(unknown)!r} is none of {task}'s labels. Predict one of {', '.join(spec.labels)}.")
        names = [str(resolved_labels[name]) for name in names]
    counts = LabelCounts([[(str(gold),)] for gold in golds], [[(name,)] for name in names])
    correct_N = np.array([str(gold) == name for gold, name in zip(golds, names, strict=True)])
    out_of_scope_N = np.array([task == "clinc150" and gold == OUT_OF_SCOPE_LABEL for gold in golds])

    def compute_metrics(weights_N: np.ndarray) -> dict[str, float]:
        totals_3C = counts.compute_totals(weights_N)
        metrics = {
            "accuracy": _compute_weighted_mean(correct_N, weights_N * ~out_of_scope_N),
            **compute_macro_average(totals_3C),
        }
        if task in _POSITIVE_LABELS:
            metrics |= _add_prefix("macro", compute_macro_average(totals_3C)) | compute_micro_average(
                totals_3C[:, np.isin(counts.labels, _POSITIVE_LABELS[task])]
            )
        if out_of_scope_N.any():
            metrics["oos_recall"] = _compute_weighted_mean(correct_N, weights_N * out_of_scope_N)
        return metrics | {"matthews": compute_matthews_correlation(totals_3C)}

    return PredictionComparison(compute_metrics, 1.0 - correct_N, counts)


def _compare_label_sets(golds: Sequence[Any], predictions: Sequence[Any]) -> PredictionComparison:
    label_sets = [
        [{(name,) for name in ([names] if isinstance(names, str) else names) if name} for names in label_lists]
        for label_lists in (golds, predictions)
    ]
    counts = LabelCounts(*label_sets)
    errors_N = np.array([len(gold ^ predicted) for gold, predicted in zip(*label_sets, strict=True)], float)

    def compute_metrics(weights_N: np.ndarray) -> dict[str, float]:
        totals_3C = counts.compute_totals(weights_N)
        return {
            "accuracy": _compute_weighted_mean(errors_N == 0, weights_N),
            **compute_macro_average(totals_3C),
            **_add_prefix("micro", compute_micro_average(totals_3C)),
        }

    return PredictionComparison(compute_metrics, errors_N, counts)


def _compare_numbers(gold_N: np.ndarray, predicted_N: np.ndarray) -> PredictionComparison:
    if not np.isfinite(predicted_N).all():
        raise DataError("A prediction is not a finite number. If training diverged, lower train.learning_rate.")
    errors_N = np.abs(gold_N - predicted_N)
    inverse_indices = [np.unique(values_N, return_inverse=True)[1] for values_N in (gold_N, predicted_N)]

    def compute_metrics(weights_N: np.ndarray) -> dict[str, float]:
        gold_ranks_N, predicted_ranks_N = (_compute_ranks(inverse_N, weights_N) for inverse_N in inverse_indices)
        return {
            "pearson": _compute_correlation(gold_N, predicted_N, weights_N),
            "spearman": _compute_correlation(gold_ranks_N, predicted_ranks_N, weights_N),
            "rmse": _compute_weighted_mean(errors_N**2, weights_N) ** 0.5,
            "mae": _compute_weighted_mean(errors_N, weights_N),
        }

    return PredictionComparison(compute_metrics, errors_N)


def _compare_tags(examples: Sequence[Any], predictions: Sequence[Sequence[str]]) -> PredictionComparison:
    for example, tags in zip(examples, predictions, strict=True):
        if len(tags) != len(example.words):
            raise DataError(
                f"Sentence {example.id} has {len(example.words)} words and {len(tags)} tags. Tag each word."
            )
    golds = [extract_entities(example.label) for example in examples]
    predicted_entities = [extract_entities(tags) for tags in predictions]
    counts, strict_counts = (
        LabelCounts(golds, predicted_entities),
        LabelCounts(golds, [extract_entities(tags, strict=True) for tags in predictions]),
    )
    word_counts_N = np.array([len(example.words) for example in examples])
    # Convert other tagging schemes to IOB2, so that accuracy does not penalize their prefixes.
    is_iob2 = not any(tag[:2] in ("E-", "S-", "L-", "U-") for tags in predictions for tag in tags)
    iob2_predictions = predictions if is_iob2 else map(to_iob2, predictions)
    correct_N = np.array(
        [sum(map(str.__eq__, e.label, tags)) for e, tags in zip(examples, iob2_predictions, strict=True)]
    )

    def compute_metrics(weights_N: np.ndarray) -> dict[str, float]:
        return compute_micro_average(counts.compute_totals(weights_N)) | {
            "strict_f1": compute_micro_average(strict_counts.compute_totals(weights_N))["f1"],
            "accuracy": float(correct_N @ weights_N / max(word_counts_N @ weights_N, 1)),
        }

    errors_N = np.array(
        [len({*gold} ^ {*predicted}) for gold, predicted in zip(golds, predicted_entities, strict=True)], float
    )
    return PredictionComparison(compute_metrics, errors_N, counts)


def _compare_answers(
    examples: Sequence[Any], predictions: Sequence[str], allows_unanswerable: bool
) -> PredictionComparison:
    compare = functools.partial(compute_answer_metrics, allow_unanswerable=allows_unanswerable)
    exact_N, f1_N = np.array(list(map(compare, examples, predictions))).T
    answerable_N = np.array([bool(example.label) for example in examples])

    def compute_metrics(weights_N: np.ndarray) -> dict[str, float]:
        metrics = {
            "exact_match": _compute_weighted_mean(exact_N, weights_N),
            "f1": _compute_weighted_mean(f1_N, weights_N),
        }
        if allows_unanswerable and answerable_N.any() and not answerable_N.all():
            metrics["answerable_exact_match"] = _compute_weighted_mean(exact_N, weights_N * answerable_N)
            metrics["answerable_f1"] = _compute_weighted_mean(f1_N, weights_N * answerable_N)
            metrics["unanswerable_accuracy"] = _compute_weighted_mean(exact_N, weights_N * ~answerable_N)
        return metrics

    return PredictionComparison(compute_metrics, 1 - f1_N)


def _compute_weighted_mean(values_N: np.ndarray, weights_N: np.ndarray) -> float:
    return float((values_N * weights_N).sum() / max(weights_N.sum(), 1))


def _compute_ranks(inverse_N: np.ndarray, weights_N: np.ndarray) -> np.ndarray:
    """Compute weighted ranks, in which ties get their mean rank."""
    tie_counts_U = np.bincount(inverse_N, weights_N)
    return (np.cumsum(tie_counts_U) - tie_counts_U / 2)[inverse_N]


def _compute_correlation(first_N: np.ndarray, second_N: np.ndarray, weights_N: np.ndarray) -> float:
    """Weighted Pearson correlation; 0 instead of NaN if either input is constant."""
    if not all(np.ptp(values_N[weights_N > 0]) for values_N in (first_N, second_N)):
        return 0.0
    (first_variance, covariance), (_, second_variance) = np.cov(first_N, second_N, fweights=weights_N)
    return float(np.clip(covariance / np.sqrt(first_variance * second_variance), -1, 1))


def _add_prefix(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
