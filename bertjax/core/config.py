"""Overrides, serializes and compares configs, which are frozen dataclasses of JSON-compatible values."""

import dataclasses
import difflib
import functools
import json
import math
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

from bertjax.core.errors import ConfigError
from bertjax.core.setting_hints import PATHS_BY_FOREIGN_NAME

_get_type_hints = functools.cache(typing.get_type_hints)
Overrides = Mapping[str, Any] | Iterable[str]  # {"train.steps": 10} or ["train.steps=10"]


class RegisteredConfig:
    """Base class of polymorphic configs, such as an encoder's. Each is serialized with its `kind`.

    Defining a subclass registers it. Deserialization never imports a module.
    """

    kind: ClassVar[str]  # By default the class's name.

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)
        _CONFIG_CLASSES[cls.kind] = cls


_CONFIG_CLASSES: dict[str, type[RegisteredConfig]] = {}


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """The suffix of an error message about an unknown `name`: the closest of `choices`, or all of them."""
    names = list(choices)
    matches = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(names)}."


def _require_choice(value: str, choices: Collection[str], message: str) -> None:
    if value not in choices:  # Not `require`: suggestions are slow, and every recipe runs this at import.
        raise ConfigError(f"{message} {format_suggestion(value, choices)}")


def to_dict(config: Any) -> dict[str, Any]:
    """`config` after a JSON round trip."""

    def get_field_values(value: Any) -> dict[str, Any]:
        type_tag = {"kind": value.kind} if isinstance(value, RegisteredConfig) else {}
        return type_tag | {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    return json.loads(json.dumps(config, default=get_field_values))


def from_dict[Config](config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """The inverse of `to_dict`. Missing fields take their defaults."""
    return _convert_value(values, config_class, "")


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as {"train.steps": 10, ...}."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten_config(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def diff_configs(old: Any, new: Any) -> dict[str, tuple[Any, Any]]:
    old_values, new_values = flatten_config(to_dict(old)), flatten_config(to_dict(new))
    return {path: (old_values.get(path), value) for path, value in new_values.items() if old_values.get(path) != value}


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for item in [overrides] if isinstance(overrides, str) else overrides:
        path, separator, value = item.partition("=")
        require(separator, f"--set {item} has no value. Write it as path=value, such as train.steps=1000.")
        parsed[path.strip()] = value.strip()
    return parsed


def validate_override_paths(config: Any, paths: Iterable[str]) -> None:
    valid_paths = flatten_config(to_dict(config))
    for path in paths:
        if path not in valid_paths:
            name = path.rpartition(".")[2].lower()
            # Another library's name, or ours in the wrong section, is a better hint than a similar spelling.
            hints = [
                valid_path
                for valid_path in valid_paths
                if valid_path == PATHS_BY_FOREIGN_NAME.get(name) or valid_path.rpartition(".")[2] == name
            ]
            hint = f"Did you mean {' or '.join(hints)}?" if hints else format_suggestion(path, valid_paths)
            raise ConfigError(f"There is no setting {path}. {hint}")


def validate_evaluation_overrides(paths: Iterable[str], allowed: Collection[str]) -> None:
    for path in paths:
        require(path in allowed, f"{path} has no effect on a score. `evaluate` takes {', '.join(allowed)}.")


def apply_overrides[Config](config: Config, overrides: Overrides) -> Config:
    """A copy with all `overrides` applied before validation, so that dependent fields can change together."""
    values, parsed_overrides = to_dict(config), parse_overrides(overrides)
    validate_override_paths(config, parsed_overrides)
    for path, value in parsed_overrides.items():
        *parents, name = path.split(".")
        section = values
        for parent in parents:
            section = section[parent]
        section[name] = value
    return from_dict(type(config), values)


def _convert_value(value: Any, annotation: Any, path: str) -> Any:
    """Convert `value`, which is JSON or the text of a `--set` override, to the type `annotation`."""
    annotation = annotation.__bound__ if isinstance(annotation, TypeVar) else annotation
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):  # Only `X | None` is used.
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
        return _convert_value(value, arguments[0], path)
    if origin is Literal:
        choice = str(value).lower()
        _require_choice(choice, arguments, f"{path}={value} is not known.")
        return choice
    if annotation is str:
        return str(value)
    if annotation is Any:
        return value
    parsed = _parse_literal(value) if isinstance(value, str) else value
    if dataclasses.is_dataclass(annotation) and isinstance(annotation, type):
        if isinstance(parsed, annotation):
            return parsed
        require(isinstance(parsed, Mapping), f"{path or 'The settings'} must be a JSON object, not {value}.")
        return _build_dataclass(annotation, dict(parsed), f"{path}." if path else "")
    if origin is tuple:
        require(isinstance(parsed, list | tuple), f"{path}={value} must be a JSON list, such as [].")
        return tuple(_convert_value(item, arguments[0], f"{path}[{index}]") for index, item in enumerate(parsed))
    if annotation is bool:
        require(parsed in (True, False), f"{path}={value} must be true or false.")
        return bool(parsed)
    is_number = hasattr(parsed, "__float__") and not isinstance(parsed, bool) and math.isfinite(parsed)
    require(is_number, f"{path}={value} must be a number.")
    require(annotation is float or parsed == int(parsed), f"{path}={value} must be a whole number.")
    return annotation(parsed)


def _build_dataclass(config_class: Any, values: dict[str, Any], prefix: str) -> Any:
    if issubclass(config_class, RegisteredConfig):
        name = values.pop("kind", config_class.kind)
        require(
            isinstance(name, str) and issubclass(_CONFIG_CLASSES.get(name, object), config_class),
            f"{prefix}kind={name} is not known. For a custom class, import its file or pass the file as --definitions.",
        )
        config_class = _CONFIG_CLASSES[name]
    type_hints, fields = (
        _get_type_hints(config_class),
        {field.name: field for field in dataclasses.fields(config_class)},
    )
    for name in values:
        _require_choice(name, fields, f"There is no setting {prefix}{name}.")
    for name, field in fields.items():
        is_required = field.default is field.default_factory is dataclasses.MISSING
        require(name in values or not is_required, f"{prefix}{name} must be given.")
    return config_class(
        **{name: _convert_value(item, type_hints[name], prefix + name) for name, item in values.items()}
    )


def _parse_literal(text: str) -> Any:
    for parse in (int, float, json.loads, lambda text: json.loads(text.lower())):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
