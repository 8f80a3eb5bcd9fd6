"""Compares a study's grid points: each metric's mean and standard deviation over the seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.inference.visualization.base import (
    BLUE,
    FONT,
    Visualization,
    escape_html,
    replace_unprintable,
    to_data_url,
)

TABLE_NOTE = (
    "Each figure is the mean over the seeds ± their standard deviation. * marks where {} differs from the first "
    "row's by more than the two deviations together."
)


class StudyComparison(Visualization, list[dict[str, Any]]):
    """A dict for each grid point: its overrides, `seeds`, and each metric with its standard deviation (`_spread`)."""

    def __init__(
        self, title: str, metric_names: Sequence[str], results: Sequence[tuple[Mapping, Sequence[Mapping]]]
    ) -> None:
        self.title, self.metric_names = title, list(metric_names)
        self.grid_fields = list(dict.fromkeys(name for grid_point, _ in results for name in grid_point))
        for grid_point, trials in results:
            row = {name: grid_point.get(name) for name in self.grid_fields} | {"seeds": len(trials)}
            for name in metric_names:
                values = [trial[name] for trial in trials if math.isfinite(trial.get(name, math.nan))]
                row[name] = statistics.mean(values) if values else None
                row[f"{name}_spread"] = statistics.stdev(values) if len(values) > 1 else None
            self.append(row)

    def to_markdown(self) -> str:
        rows = [[cell.replace("|", r"\|").replace("<", r"\<") for cell in row] for row in self._format_cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
        return "\n".join(lines) + f"\n\n{TABLE_NOTE.format(self.metric_names[0])}\n"

    def _repr_html_(self) -> str:
        style = 'style="padding:3px 12px;text-align:left;border-bottom:1px solid #ddd"'
        rows = (
            "<tr>" + "".join(f"<{tag} {style}>{escape_html(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(("th", *["td"] * len(self)), self._format_cells(), strict=True)
        )
        return (
            f'<div style="{FONT}"><h2>{escape_html(self.title)}</h2>'
            f'<table style="border-collapse:collapse">{"".join(rows)}'
            f"</table><p>{escape_html(TABLE_NOTE.format(self.metric_names[0]))}</p>"
            f'<img alt="The table, plotted" style="max-width:100%" src="{to_data_url(self._render_image())}"></div>'
        )

    def _format_cells(self) -> list[list[str]]:
        def format_metric(row: Mapping[str, Any], name: str) -> str:
            mean, std = row[name], row[f"{name}_spread"]
            if mean is None:
                return ""
            decimals = max(0, 3 - math.floor(math.log10(abs(mean) or 1)))
            text = f"{mean:,.{decimals}f}" + (f" ± {std:,.{decimals}f}" if std else "")
            return text + " *" * (name == self.metric_names[0] and self._differs_from_baseline(row))

        return [[*self.grid_fields, "seeds", *self.metric_names]] + [
            [
                *self._format_grid_values(row),
                str(row["seeds"]),
                *(format_metric(row, name) for name in self.metric_names),
            ]
            for row in self
        ]

    def _format_grid_values(self, row: Mapping[str, Any]) -> list[str]:
        return [
            "" if row[name] is None else " ".join(replace_unprintable(row[name]).split()) for name in self.grid_fields
        ]

    def _differs_from_baseline(self, row: Mapping[str, Any]) -> bool:
        name, baseline = self.metric_names[0], self[0]
        stds = row[f"{name}_spread"], baseline[f"{name}_spread"]
        return None not in stds and abs(row[name] - baseline[name]) > sum(stds)

    def _draw_figure(self, figure: Any) -> None:
        """A panel for each metric, with a point and an error bar for each grid point."""
        figure.set_size_inches(2 + 2.6 * len(self.metric_names), 1.2 + 0.28 * len(self))
        figure.set_layout_engine("constrained")
        panels = figure.subplots(1, len(self.metric_names), sharey=True, squeeze=False)[0]
        for axes, name in zip(panels, self.metric_names, strict=True):
            means = [math.nan if row[name] is None else row[name] for row in self]
            axes.errorbar(means, range(len(self)), xerr=[row[f"{name}_spread"] or 0 for row in self], fmt="o", c=BLUE)
            axes.set_title(name.replace("_", " "))
            axes.locator_params("x", nbins=4)
            axes.grid(alpha=0.3)
        panels[0].set_yticks(range(len(self)), [", ".join(filter(None, self._format_grid_values(row))) for row in self])
        panels[0].set(ylabel=", ".join(self.grid_fields), ylim=(len(self) - 0.5, -0.5))
