"""Evaluation reports: confidence interval, per-label metrics, worst errors and overlap with the training data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.core.files import PathLike
from bertjax.core.log import log_info
from bertjax.data.labeled.examples import (
    ChoiceExample,
    Example,
    Prediction,
    QuestionExample,
    TaggingExample,
    TextExample,
)
from bertjax.data.labeled.tables import open_table_writer
from bertjax.data.labeled.tags import OUTSIDE_TAG, extract_entities, is_unprefixed_tag
from bertjax.data.labeled.task_registry import find_task, get_primary_metric
from bertjax.data.labeled.validation_split import normalize_example_text
from bertjax.tasks.metrics.confusion import plot_confusion_matrix
from bertjax.tasks.metrics.task_metrics import PredictionComparison, compare_predictions, get_problem_type

CONFUSION_FILE, MISTAKES_FILE, LABELS_FILE = "confusion.png", "mistakes.csv", "labels.csv"
_BOOTSTRAP_RESAMPLE_COUNT = 1000
_MAX_MISTAKES = 200


def write_report(
    output_directory: PathLike,
    task: str,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    *,
    train_examples: Sequence[Example] = (),
    confidences: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Writes mistakes.csv and, where they apply, labels.csv and confusion.png.

    Args:
        train_examples: The training examples, used to count duplicates of `examples`.
        confidences: One for each prediction. Among equal errors, the most confident is listed first.

    Returns:
        As JSON: `examples`, the metrics, and the 95% `interval` of the `main` one. Where they apply: `per_label`, the
        tagging `mode`, the count `seen_in_training`, and the main metric on the other examples as `score_on_unseen`.
    """
    output_directory, problem = Path(output_directory), get_problem_type(task, examples)
    comparison, primary_metric, unit_weights_N = (
        compare_predictions(task, examples, predictions),
        get_primary_metric(task, problem),
        np.ones(len(examples), int),
    )
    report: dict[str, Any] = {"examples": len(examples), **comparison.compute_metrics(unit_weights_N)}
    report |= {"main": primary_metric, "interval": bootstrap_confidence_interval(comparison, primary_metric)}
    _write_mistakes(output_directory / MISTAKES_FILE, examples, predictions, comparison.errors_N, confidences)
    if comparison.counts:
        report["per_label"] = comparison.counts.compute_per_label_metrics(unit_weights_N)
        with open_table_writer(
            output_directory / LABELS_FILE, ["label", "precision", "recall", "f1", "support"]
        ) as write_row:
            for label, label_metrics in report["per_label"].items():
                write_row({"label": label} | {name: round(value, 4) for name, value in label_metrics.items()})
    golds: list[Any] = [example.label for example in examples]
    if find_task(task).task_type == "tagging":
        is_unprefixed = any(is_unprefixed_tag(tag) for tags in golds for tag in tags)
        report["mode"] = (
            "each word by itself" if is_unprefixed else "whole entities, lenient (CoNLL); strict_f1 is IOB2"
        )
        entity_types = [
            [entity_type for tags in tag_sequences for entity_type in _to_entity_types(tags)]
            for tag_sequences in (golds, predictions)
        ]
        plot_confusion_matrix(output_directory / CONFUSION_FILE, list(zip(*entity_types, strict=True)), "words")
    elif problem == "single_label":
        plot_confusion_matrix(
            output_directory / CONFUSION_FILE, list(zip(golds, map(str, predictions), strict=True)), "examples"
        )
    return report | (
        _report_train_overlap(comparison, primary_metric, examples, train_examples) if train_examples else {}
    )


def bootstrap_confidence_interval(comparison: PredictionComparison, metric: str) -> list[float]:
    """Return the 95% percentile bootstrap interval of `metric`. It excludes the variance between training seeds."""
    generator, example_count = np.random.default_rng(0), len(comparison.errors_N)
    resamples = (
        np.bincount(generator.integers(example_count, size=example_count), minlength=example_count)
        for _ in range(_BOOTSTRAP_RESAMPLE_COUNT)
    )
    return np.quantile(
        [comparison.compute_metrics(weights_N)[metric] for weights_N in resamples], [0.025, 0.975]
    ).tolist()


def _report_train_overlap(
    comparison: PredictionComparison,
    primary_metric: str,
    examples: Sequence[Example],
    train_examples: Sequence[Example],
) -> dict[str, Any]:
    train_texts = set(map(normalize_example_text, train_examples))
    unseen_N = np.array([normalize_example_text(example) not in train_texts for example in examples], int)
    overlap_count = len(examples) - int(unseen_N.sum())
    overlap_report: dict[str, Any] = {"seen_in_training": overlap_count}
    if overlap_count:
        warning = (
            f"{overlap_count:,} of the {len(examples):,} scored examples also occur in training, "
            "which may inflate the score."
        )
        if unseen_N.any():
            overlap_report["score_on_unseen"] = comparison.compute_metrics(unseen_N)[primary_metric]
            warning += f" On the rest, {primary_metric} is {overlap_report['score_on_unseen']:.4f}."
        log_info(warning)
    return overlap_report


def _write_mistakes(
    path: Path,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    errors_N: np.ndarray,
    confidences: Sequence[float] | None,
) -> None:
    confidences_N = np.zeros(len(examples)) if confidences is None else np.asarray(confidences, float)
    worst_indices = [index for index in np.lexsort((-confidences_N, -errors_N))[:_MAX_MISTAKES] if errors_N[index]]
    names = ["id", *_format_mistake(examples[0], predictions[0]), *["confidence"] * (confidences is not None)]
    with open_table_writer(path, names) as write_row:
        for index in worst_indices:
            row = _format_mistake(examples[index], predictions[index])
            write_row({"id": examples[index].id, **row, "confidence": round(float(confidences_N[index]), 4)})


def _format_mistake(example: Example, predicted: Any) -> dict[str, Any]:
    match example:
        case TextExample(_, text, pair, label):
            return {"text": text} | ({} if pair is None else {"pair": pair}) | {"gold": label, "predicted": predicted}
        case ChoiceExample(_, context, endings, label):
            return {"context": context, "gold": endings[label or 0], "predicted": endings[predicted]}
        case QuestionExample(_, question, context, answers):
            golds = list(dict.fromkeys(answer.text for answer in answers or ()))
            return {"question": question, "gold": golds, "predicted": predicted, "context": context}
        case TaggingExample(_, words, _, tags):
            gold_entities, predicted_entities = extract_entities(tags or ()), extract_entities(predicted)
            false_negatives, false_positives = (
                "; ".join(
                    f"{' '.join(words[entity.start : entity.end])} ({entity.entity_type})"
                    for entity in entities
                    if entity not in other
                )
                for entities, other in (
                    (gold_entities, set(predicted_entities)),
                    (predicted_entities, set(gold_entities)),
                )
            )
            return {"text": " ".join(words), "gold": false_negatives, "predicted": false_positives}


def _to_entity_types(tags: Any) -> list[str]:
    entity_types = [OUTSIDE_TAG] * len(tags)
    for entity_type, start, end in extract_entities(tags):
        entity_types[start:end] = [entity_type] * (end - start)
    return entity_types
