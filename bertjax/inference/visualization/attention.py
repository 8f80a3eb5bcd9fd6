"""Attention weights by layer and head."""

import io
import uuid
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from bertjax.core.config import require
from bertjax.inference.visualization.base import FONT, Visualization, escape_html, replace_unprintable, to_data_url

_MAX_PIXELS = 4_000_000  # Per page, over all heatmaps. Longer texts are downsampled.
_MAX_LABELS = 96


class AttentionWeights(Visualization, np.ndarray):
    """An array [layers, heads, tokens, tokens]. Row i holds the weights that token i gives to each token.

    Slices and sums are plain arrays. `head` returns a visualization of one head, and `layer` of one layer.
    """

    tokens: list[str]
    _first_indices = (0, 0)  # The original indices of the first layer and head.

    def __new__(cls, weights_NHLL: Any, tokens: Sequence[str]) -> Self:
        self = np.asarray(weights_NHLL).view(cls)
        require(self.shape[2:] == (len(tokens),) * 2, f"Weights of shape {self.shape} do not fit {len(tokens)} tokens.")
        self.tokens = list(tokens)
        return self

    def layer(self, layer: int) -> "AttentionWeights":
        return self._select_heads(layer, None)

    def head(self, layer: int, head: int) -> "AttentionWeights":
        return self._select_heads(layer, head)

    def _select_heads(self, layer: int, head: int | None) -> "AttentionWeights":
        layers, heads = self.shape[:2]
        require(-layers <= layer < layers, f"There is no layer {layer}. They count from 0 to {layers - 1}.")
        require(-heads <= (head or 0) < heads, f"There is no head {head}. They count from 0 to {heads - 1}.")
        selection = AttentionWeights(self[[layer]] if head is None else self[[layer]][:, [head]], self.tokens)
        selection._first_indices = (
            self._first_indices[0] + layer % layers,
            self._first_indices[1] + (head or 0) % heads,
        )
        return selection

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __array_finalize__(self, source: Any) -> None:
        if getattr(source, "shape", None) == self.shape:
            vars(self).update(getattr(source, "__dict__", {}))

    def __reduce__(self) -> Any:
        return (
            (AttentionWeights, (np.asarray(self), self.tokens))
            if hasattr(self, "tokens")
            else np.asarray(self).__reduce__()
        )

    def _repr_html_(self) -> Any:
        """Every head as a thumbnail. A click on one checks its radio button, and CSS alone then shows it large."""
        if not hasattr(self, "tokens"):  # A reshaped array falls back to the text repr.
            return None
        (layers, heads, length, _), name = self.shape, f"a{uuid.uuid4().hex[:8]}"
        cell_px = max(min(26, 520 / length), min(11, 1056 / length))
        rules: list[str] = []
        buttons: list[str] = []
        grid = ["<span></span>", *(f"<small>{self._first_indices[1] + head}</small>" for head in range(heads))]
        for layer in range(layers):
            grid.append(f"<small>layer {self._first_indices[0] + layer}</small>")
            for head in range(heads):
                key, title = f"{name}-{layer}-{head}", self._format_title(layer, head)
                buttons.append(f'<input type="radio" name="{name}" id="{key}"{" checked" * (not buttons)}>')
                grid.append(f'<label for="{key}" class="{key}" title="{title}"></label>')
                rules.append(
                    f"#{name} .{key},#{key}:checked~div .map"
                    f"{{background-image:url({self._render_heatmap(layer, head)})}}"
                    f"#{key}:checked~div .{key}{{outline:2px solid #e8710a}}"
                    f'#{key}:checked~div .title:after{{content:"{title}"}}'
                )
        stride = -(-length // _MAX_LABELS)
        token_labels = "".join(f"<div>{escape_html(token)}</div>" for token in self.tokens[::stride])
        side = cell_px * length
        return f"""<div id="{name}" style="{FONT};display:flex;flex-wrap:wrap;gap:28px;align-items:flex-start"><style>
#{name} input{{position:absolute;opacity:0}}
#{name} label,#{name} .map{{background-size:100% 100%;image-rendering:pixelated;box-shadow:0 0 0 1px #8885}}
#{name} label{{width:34px;height:34px;cursor:pointer;margin:0}}
#{name} .heads{{display:grid;grid-template-columns:auto repeat({heads},34px);gap:4px;place-items:center}}
#{name} .large{{display:grid;grid-template-columns:max-content {side:.0f}px;gap:5px;margin-top:8px}}
#{name} .words{{font-size:{min(13, cell_px * stride - 1):.0f}px;line-height:{cell_px * stride:.2f}px;white-space:pre}}
{"".join(rules)}</style>{"".join(buttons)}
<div{" hidden" * (layers * heads == 1)}><b>Click a head</b><div class="heads">{"".join(grid)}</div></div>
<div><b class="title"></b><div style="opacity:.7">Each row shows where its token looks. Darker is more.</div>
<div class="large"><span></span>
<div class="words" style="writing-mode:vertical-lr;text-align:right">{token_labels}</div>
<div class="words" style="text-align:right">{token_labels}</div>
<div class="map" style="height:{side:.0f}px"></div></div></div></div>"""

    def _format_title(self, layer: int, head: int) -> str:
        return f"Layer {self._first_indices[0] + layer}, head {self._first_indices[1] + head}"

    def _render_heatmap(self, layer: int, head: int) -> str:
        from PIL import Image

        weights_LL, length = self[layer, head].astype(np.float32), self.shape[-1]
        edges = np.arange(0, length, int(np.ceil((self.size / _MAX_PIXELS) ** 0.5)))
        weights_LL = np.maximum.reduceat(np.maximum.reduceat(weights_LL, edges, axis=0), edges, axis=1)
        image, file = Image.fromarray(np.uint8(np.sqrt(weights_LL.clip(0, 1)) * 63 + 0.5)), io.BytesIO()
        image.putpalette(np.linspace([255, 255, 255], [8, 48, 130], 64).astype(np.uint8).tobytes())
        image.save(file, "png")
        return to_data_url(file.getvalue())

    def _draw_figure(self, figure: Any) -> None:
        from matplotlib.colors import PowerNorm

        layers, heads, length, _ = self.shape
        style = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1)}  # The square root keeps small weights visible.
        if layers > 1:  # One image of all the maps: hundreds of axes would take many seconds.
            gap = max(length // 12, 1)
            padded = np.pad(np.asarray(self, np.float32), [(0, 0), (0, 0), (0, gap), (0, gap)], constant_values=np.nan)
            figure.set_size_inches(2.5 + 0.75 * heads, 1 + 0.75 * layers)
            axes = figure.add_subplot(xlabel="head", ylabel="layer", frame_on=False)
            image = axes.imshow(
                padded.swapaxes(1, 2).reshape(layers * (length + gap), -1),
                extent=(-0.5, heads - 0.5, layers - 0.5, -0.5),
                **style,
            )
            axes.set(xticks=range(heads), yticks=range(layers))
            figure.colorbar(image, shrink=0.6, label="weight")
            return
        columns, stride = min(heads, 4), -(-length // _MAX_LABELS)
        rows, side = -(-heads // columns), 1.5 + max(0.15 * length / stride, 2 if heads > 1 else 3.5)
        figure.set_size_inches(side * columns + 1, (side + 0.4) * rows)
        figure.set_layout_engine("constrained")
        ticks = range(0, length, stride), [replace_unprintable(token) for token in self.tokens[::stride]]
        for head in range(heads):
            axes = figure.add_subplot(rows, columns, head + 1, title=self._format_title(0, head))
            image = axes.imshow(self[0, head], **style)
            axes.set_xticks(*ticks, rotation=90, fontsize=8)
            axes.set_yticks(*ticks, fontsize=8)
        figure.colorbar(image, ax=figure.axes, shrink=0.6 / rows, label="weight from a row's token to a column's")
