"""Precision, recall and F1 of labels or entities, with integer example weights."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from bertjax.data.labeled.labels import sort_labels

LabeledItems = Collection[tuple[Any, ...]]  # One example's gold or predicted items; `item[0]` is the label.
_METRIC_NAMES = ("precision", "recall", "f1")


class LabelCounts:
    """Axes: N examples, C gold or predicted labels. A ratio with a zero denominator is 0."""

    def __init__(self, golds: Sequence[LabeledItems], predictions: Sequence[LabeledItems]) -> None:
        self.labels = sort_labels(item[0] for items in (*golds, *predictions) for item in items)
        label_indices = {label: index for index, label in enumerate(self.labels)}
        true_positives = [{*gold} & {*predicted} for gold, predicted in zip(golds, predictions, strict=True)]
        self._items = [
            np.array([(row, label_indices[item[0]]) for row, items in enumerate(item_lists) for item in items], int)
            .reshape(-1, 2)
            .T
            for item_lists in (true_positives, predictions, golds)
        ]

    def compute_totals(self, weights_N: np.ndarray) -> np.ndarray:
        """Return [3, C]: the true positive, predicted and gold counts."""
        return np.array([np.bincount(labels, weights_N[rows], len(self.labels)) for rows, labels in self._items])

    def compute_per_label_metrics(self, weights_N: np.ndarray) -> dict[str, dict[str, float]]:
        return {
            label: _to_metric_dict(_compute_ratios(totals)) | {"support": int(totals[2])}
            for label, totals in zip(self.labels, self.compute_totals(weights_N).T, strict=True)
        }


def compute_micro_average(totals_3C: np.ndarray) -> dict[str, float]:
    return _to_metric_dict(_compute_ratios(totals_3C.sum(axis=1)))


def compute_macro_average(totals_3C: np.ndarray) -> dict[str, float]:
    is_present_C = totals_3C.any(axis=0)
    return _to_metric_dict(_compute_ratios(totals_3C[:, is_present_C]).sum(axis=1) / max(is_present_C.sum(), 1))


def compute_matthews_correlation(totals_3C: np.ndarray) -> float:
    """The multiclass Matthews correlation coefficient, for single-label examples."""
    correct_C, predicted_C, gold_C = totals_3C
    example_count = gold_C.sum()
    variance_product = (example_count**2 - predicted_C @ predicted_C) * (example_count**2 - gold_C @ gold_C)
    return (
        float((correct_C.sum() * example_count - predicted_C @ gold_C) / np.sqrt(variance_product))
        if variance_product
        else 0.0
    )


def _compute_ratios(totals: np.ndarray) -> np.ndarray:
    correct, predicted, gold = totals
    return np.array([correct, correct, 2 * correct]) / np.maximum([predicted, gold, predicted + gold], 1)


def _to_metric_dict(ratios: np.ndarray) -> dict[str, float]:
    return dict(zip(_METRIC_NAMES, ratios.tolist(), strict=True))
