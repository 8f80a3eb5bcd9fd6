"""Recipes, studies, models and objectives that a user defines in a Python file."""

import runpy
from collections.abc import Mapping
from pathlib import Path

from bertjax.core.config import require
from bertjax.core.errors import BertjaxError, ConfigError


def find_instances[Value](value_type: type[Value], namespace: Mapping[str, object]) -> dict[str, Value]:
    return {name.lower(): value for name, value in namespace.items() if isinstance(value, value_type)}


def load_definitions[Value](file: str, value_type: type[Value], file_description: str) -> dict[str, Value]:
    """Execute `file` and return its instances of `value_type`, keyed by lowercase name."""
    return find_instances(value_type, run_user_file(file, file_description))


def run_user_file(file: str, file_description: str) -> dict[str, object]:
    require(Path(file).expanduser().is_file(), f"There is no {file_description} file {file}. Check the path.")
    try:
        return runpy.run_path(str(Path(file).expanduser()))
    except BertjaxError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The {file_description} file {file} failed with {error!r}. Run it with Python for the traceback."
        ) from error
