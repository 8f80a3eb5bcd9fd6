"""Argument types and parsers shared by the commands."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.core.config import format_suggestion, require
from bertjax.core.files import PathLike

Paths = PathLike | Sequence[PathLike]
# Text reader options. Every command that reads text accepts them, and `prepare` documents them.
READ_OPTION_NAMES = ("format", "layout", "text_field", "encoding", "language", "skip_bad")


def to_path_list(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def validate_read_options(options: Mapping[str, Any]) -> None:
    for name in options:
        require(name in READ_OPTION_NAMES, f"There is no argument {name}. {format_suggestion(name, READ_OPTION_NAMES)}")


def parse_duration(duration: str | float) -> float:
    """Return the seconds in "90s", "30m", "1h30m" or "2d". A number is seconds; a string requires a unit."""
    seconds_per_unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    term_pattern = r"(\d+\.?\d*)\s*(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?)\s*"
    if isinstance(duration, str):
        text = duration.strip().lower()
        require(
            re.fullmatch(f"({term_pattern})+", text),
            f"--budget {duration} is not a duration. Write it as 90s, 30m or 2h.",
        )
        duration = sum(float(count) * seconds_per_unit[unit[0]] for count, unit in re.findall(term_pattern, text))
    require(duration > 0, "--budget must be above 0.")
    return duration
