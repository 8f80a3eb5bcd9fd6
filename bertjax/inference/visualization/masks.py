"""The top predictions for each [MASK] in a text."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

from bertjax.inference.visualization.base import BLUE, FONT, Visualization, escape_html, replace_unprintable

MaskPredictions = list[tuple[str, float]]


class FilledMasks(Visualization, list[MaskPredictions]):
    """A list with, for each mask, a list of (token, probability)."""

    def __init__(self, text: str, predictions: Iterable[MaskPredictions]) -> None:
        super().__init__(predictions)
        self.text = text

    def _split_at_masks(self) -> list[str]:
        """The text before, between and after the masks."""
        return max((self.text.split(mask, len(self)) for mask in ("[MASK]", "<mask>")), key=len)

    def _repr_html_(self) -> str:
        first, *rest = map(escape_html, self._split_at_masks())
        mark = f'<b style="background:{BLUE}30;border-radius:4px;padding:1px 5px">'
        line = first + "".join(
            f"{mark}{escape_html(row[0][0])}</b>{after}" for row, after in zip(self, rest, strict=False)
        )
        charts = (
            '<div style="display:grid;grid-template-columns:auto 140px auto;gap:2px 8px;align-items:center">'
            + "".join(
                f'<span style="text-align:right">{escape_html(token)}</span><div style="background:#8882">'
                f'<div style="background:{BLUE};height:12px;width:{probability:.1%}"></div></div>'
                f"<small>{probability:.1%}</small>"
                for token, probability in row
            )
            + "</div>"
            for row in self
        )
        return (
            f'<div style="{FONT}"><p dir="auto" style="font-size:16px;white-space:pre-wrap">{line}</p>'
            f'<div style="display:flex;flex-wrap:wrap;gap:32px">{"".join(charts)}</div></div>'
        )

    def _draw_figure(self, figure: Any) -> None:
        columns = min(len(self), 3) or 1
        rows, max_prediction_count = -(-len(self) // columns), max(map(len, self), default=0)
        title = textwrap.wrap(re.sub(r"\s+", " ", replace_unprintable(self.text)), 20 + 35 * columns)
        figure.set_size_inches(1 + 3.6 * columns, 0.3 + 0.25 * len(title) + rows * (0.7 + 0.28 * max_prediction_count))
        figure.set_layout_engine("constrained")
        figure.suptitle("\n".join(title))
        for index, row in enumerate(self):
            axes = figure.add_subplot(rows, columns, index + 1, xlim=(0, 1.15), xticks=[], frame_on=False)
            bars = axes.barh(range(len(row)), [probability for _, probability in row], color=BLUE)
            axes.bar_label(bars, [f"{probability:.1%}" for _, probability in row], padding=3, fontsize=9)
            axes.set_yticks(range(len(row)), [replace_unprintable(token) for token, _ in row])
            axes.set_title(f"mask {index + 1}" * (len(self) > 1), fontsize=10, loc="left")
            axes.invert_yaxis()
