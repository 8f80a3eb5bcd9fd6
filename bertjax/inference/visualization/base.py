"""The base class of visualizations: notebook display, and saving as an image or HTML page."""

import base64
import io
import warnings
from html import escape
from pathlib import Path
from typing import Any

from bertjax.core.config import require
from bertjax.core.errors import ConfigError
from bertjax.core.files import PathLike, write_atomically
from bertjax.core.log import log_info

BLUE = "#2f6fd0"
FONT = "font:14px/1.5 system-ui,sans-serif"
# Do not parse dollar signs and backslashes as math.
_LITERAL_TEXT_RC_PARAMS: Any = {"text.parse_math": False, "text.usetex": False}


class Visualization:
    """Renders self-contained HTML without scripts, so that it displays in untrusted notebooks and in email."""

    def _repr_html_(self) -> str:
        raise NotImplementedError

    def _draw_figure(self, figure: Any) -> None:
        """Size and fill a matplotlib figure."""
        raise NotImplementedError

    def save(self, path: PathLike) -> Path:
        """Write a .png, .svg or .pdf image, or a self-contained .html page."""
        path = Path(path).expanduser()
        file_format = path.suffix.lower().lstrip(".")
        require(file_format in ("png", "svg", "pdf", "html", "htm"), f"{path} should end in .png, .svg, .pdf or .html.")
        content = self._render_page() if file_format.startswith("htm") else self._render_image(file_format)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
        return path

    def _render_page(self) -> str:
        return (
            '<!doctype html>\n<html><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<title>{type(self).__name__}</title></head><body style="margin:24px">{self._repr_html_()}</body></html>\n'
        )

    def _render_image(self, file_format: str = "png") -> bytes:
        import matplotlib
        from matplotlib.figure import Figure

        image = io.BytesIO()
        with matplotlib.rc_context(_LITERAL_TEXT_RC_PARAMS), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            figure = Figure(dpi=110)
            self._draw_figure(figure)
            figure.savefig(image, format=file_format, bbox_inches="tight")
        if any("missing from" in str(warning.message) for warning in caught_warnings):
            log_info(
                "matplotlib's font lacks some of the characters. Save an .html page, or set rcParams['font.family']."
            )
        return image.getvalue()


def replace_unprintable(text: object) -> str:
    """Replace control characters and unpaired surrogates, which cannot be rendered, by U+FFFD."""
    return "".join("\ufffd" if (c < " " and c not in "\t\r\n") or "\ud800" <= c <= "\udfff" else c for c in str(text))


def escape_html(text: object) -> str:
    """Escape for HTML. Each dollar sign gets its own span, or Jupyter would typeset the text between two as math."""
    return escape(replace_unprintable(text)).replace("$", "<span>$</span>")


def to_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
