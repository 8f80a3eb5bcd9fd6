"""Formats a command's result for a terminal. `--json` prints it with its own keys and in full."""

import json
import sys
from typing import Any

from bertjax.core.config import flatten_config

_LABELS = {"main": "primary metric", "selected_on": "checkpoint selected on", "spread": "standard deviation"}


def format_result(command: str, result: dict[str, Any]) -> str:
    if command == "inspect":
        from bertjax.data.inspection import render_report

        return render_report(result, use_color=sys.stdout.isatty())
    if "text" in result:  # A preformatted script or table.
        return result["text"]
    fields = flatten_config(result)
    if command != "recipes":  # Its keys are --set paths, and None is a value.
        fields = _label_fields(fields)
    width = max(map(len, fields), default=0)
    return "\n".join(f"{name:<{width}}  {_format_value(value)}" for name, value in fields.items())


def _label_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace terse keys by labels, and leave out per-label metrics and fields that do not apply."""
    labeled_fields = {}
    for path, value in fields.items():
        if value is None or "per_label." in path:
            continue
        if path.rpartition(".")[2] == "interval":
            prefix = path.removesuffix("interval")
            label = f"{prefix}{fields[prefix + 'main']} 95% confidence interval"
            labeled_fields[label] = " to ".join(map(_format_value, value))
        else:
            labeled_fields[".".join(_LABELS.get(key, key) for key in path.split("."))] = value
    return labeled_fields


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value)
