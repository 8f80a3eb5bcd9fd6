"""Plots a run's training losses and eval metrics against the step."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bertjax.core.files import write_atomically
from bertjax.training.metrics_writer import EVAL_METRIC_PREFIX, read_metrics

PLOT_FILE = "loss.png"


def plot_curves(log_directory: Path) -> None:
    from matplotlib.figure import Figure

    figure, image = Figure(dpi=110), io.BytesIO()
    draw_curves(figure, read_metrics(log_directory))
    figure.savefig(image, format="png")
    write_atomically(log_directory / PLOT_FILE, image.getvalue())


def draw_curves(figure: Any, metric_rows: Sequence[Mapping[str, Any]]) -> None:
    """Resize the matplotlib `figure` and add a subplot for each loss term and eval metric."""
    names = dict.fromkeys(name for row in metric_rows for name in row if row[name] is not None)
    loss_names = [name for name in names if name.endswith("_loss") and not name.startswith(EVAL_METRIC_PREFIX)] or [
        "loss"
    ]
    eval_names = [name.removeprefix(EVAL_METRIC_PREFIX) for name in names if name.startswith(EVAL_METRIC_PREFIX)]
    panels = dict.fromkeys(name for name in (*loss_names, *eval_names) if not name.endswith(("_floor", "examples")))
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = -(-len(panels) // column_count)
    figure.set_size_inches(4.2 * column_count, 2.9 * row_count)
    figure.set_layout_engine("constrained")
    for index, metric_name in enumerate(panels):
        axes = figure.add_subplot(
            row_count, column_count, index + 1, xlabel="step", title=metric_name.replace("_", " ")
        )
        for name, label, style in (
            (metric_name, "training", {}),
            (EVAL_METRIC_PREFIX + metric_name, "held out", {"color": "C1", "marker": "o", "markersize": 4}),
        ):
            if points := [(row["step"], row[name]) for row in metric_rows if row.get(name) is not None]:
                axes.plot(*zip(*points, strict=True), label=label, linewidth=1.2, **style)
        baseline_name = EVAL_METRIC_PREFIX + metric_name.removesuffix("loss") + "floor"
        if baselines := [row[baseline_name] for row in metric_rows if row.get(baseline_name) is not None]:
            axes.axhline(baselines[-1], label="frequencies alone", color="grey", linestyle=":")
        if axes.lines:
            axes.legend(frameon=False)
        axes.set_xlim(0, 1.03 * max((row["step"] for row in metric_rows), default=1))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
