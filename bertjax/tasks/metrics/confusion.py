"""Plots a confusion matrix."""

import collections
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bertjax.core.files import open_atomically
from bertjax.data.labeled.labels import sort_labels

_MAX_LABELS = 20  # More would be illegible, so the remaining labels are merged into one row and column.


def plot_confusion_matrix(path: Path, pairs: Sequence[tuple[str, str]], unit: str) -> None:
    """`pairs` are (gold, predicted). Cells show counts, and are shaded by their fraction of the row total."""
    from matplotlib.figure import Figure

    error_counts = collections.Counter(label for pair in pairs if pair[0] != pair[1] for label in pair)
    labels = sort_labels(label for pair in set(pairs) for label in pair)
    plotted_labels = sort_labels(sorted(labels, key=lambda label: -error_counts[label])[:_MAX_LABELS])
    names = [label if len(label) <= 24 else f"{label[:23]}…" for label in plotted_labels]
    names += [f"({len(labels) - len(plotted_labels)} others)"] * (len(plotted_labels) < len(labels))
    label_indices = collections.defaultdict(
        lambda: len(plotted_labels), {label: index for index, label in enumerate(plotted_labels)}
    )
    counts_CC = np.zeros((len(names), len(names)), int)
    for (gold, predicted), count in collections.Counter(pairs).items():
        counts_CC[label_indices[gold], label_indices[predicted]] += count
    fractions_CC = counts_CC / np.maximum(counts_CC.sum(axis=1, keepdims=True), 1)

    size_inches = 2.5 + 0.42 * len(names)
    figure = Figure(figsize=(size_inches, size_inches))
    axes = figure.subplots()
    axes.imshow(fractions_CC, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts_CC).tolist():
        color = "white" if fractions_CC[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts_CC[row, column]), ha="center", va="center", color=color, size=8)
    # parse_math=False: matplotlib would parse text between two dollar signs as mathtext.
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="Gold", title=f"Counts of {unit}")
    # matplotlib warns about every glyph that is missing from the font.
    with open_atomically(path) as file, warnings.catch_warnings(action="ignore"):
        figure.savefig(file, format="png", dpi=110, bbox_inches="tight")
