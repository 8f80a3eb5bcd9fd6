"""A text with its entities marked."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from bertjax.inference.visualization.base import FONT, Visualization, escape_html, replace_unprintable

_COLORS = ("#2f6fd0", "#e8710a", "#1e9e5a", "#a142f4", "#d93025", "#12a4af", "#b08800", "#e0459c")
_LINE_WIDTH = 80


class Entities(Visualization, list[dict[str, Any]]):
    """A list of dicts, each with `label`, `text`, `start`, `end` and `score`."""

    def __init__(self, text: str, entities: Iterable[dict[str, Any]]) -> None:
        super().__init__(entities)
        self.text = text

    def _iterate_segments(self) -> Iterator[tuple[str, dict[str, Any] | None, str]]:
        """The segments of the text in order, each with its entity (or None) and that entity's color."""
        labels, offset = sorted({str(entity["label"]) for entity in self}), 0
        for entity in sorted(self, key=lambda entity: entity["start"]):
            start, end = max(entity["start"], offset), max(entity["end"], offset)
            yield self.text[offset:start], None, ""
            yield self.text[start:end], entity, _COLORS[labels.index(str(entity["label"])) % len(_COLORS)] + "40"
            offset = end
        yield self.text[offset:], None, ""

    def _repr_html_(self) -> str:
        spans = (
            f'<span title="score {entity["score"]:.3f}" style="background:{color};border-radius:5px;padding:3px 5px">'
            f'{escape_html(text)} <b style="font-size:10px">{escape_html(entity["label"])}</b></span>'
            if entity
            else escape_html(text)
            for text, entity, color in self._iterate_segments()
        )
        return (
            f'<div dir="auto" style="{FONT};font-size:16px;line-height:2.1;white-space:pre-wrap">{"".join(spans)}</div>'
        )

    def _draw_figure(self, figure: Any) -> None:
        """Uses a monospace font, so that a character's column determines its position."""
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-1, _LINE_WIDTH + 1))
        axes.set_axis_off()
        line, column = 0, 0
        for text, entity, color in self._iterate_segments():
            label = replace_unprintable(entity["label"]) if entity else ""
            for word in re.findall(rf"\S{{1,{_LINE_WIDTH}}}|\s", replace_unprintable(text)):
                if word == "\n" or (word.strip() and column + len(word) > _LINE_WIDTH):
                    line, column = line + 1, 0
                if word in ("\r", "\n"):
                    continue
                if entity:
                    axes.barh(line, len(word), 0.5, column, color=color, linewidth=0)
                if word.strip():
                    axes.text(column, line + 0.1, word, family="monospace", fontsize=12)
                    axes.text(column, line - 0.3, label, fontsize=7, weight="bold")
                    label = ""
                column += len(word)
        axes.set_ylim(line + 0.5, -0.6)
        # A character is 0.602 em wide.
        figure.set_size_inches((_LINE_WIDTH + 2) * 0.602 * 12 / 72, 0.48 * (line + 1.1))
