"""Generates a command's absl flags from its function's signature and docstring, so that they stay consistent."""

import inspect
import re
import textwrap
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from absl import flags

from bertjax.commands.arguments import READ_OPTION_NAMES
from bertjax.commands.prepare import prepare
from bertjax.core.config import format_suggestion, require
from bertjax.core.errors import ConfigError


class FlagSpec(NamedTuple):
    name: str
    annotation: Any
    default: Any
    help: str

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def help_text(self) -> str:
        value_type, is_repeated = _unwrap_annotation(self.annotation)
        notes = (
            [f"One of {', '.join(typing.get_args(value_type))}."] if typing.get_origin(value_type) is Literal else []
        )
        notes += ["Required."] if self.required else [f"Default: {self.default}."] if self.default else []
        return " ".join([self.help, *notes, *["May be repeated."] * is_repeated])


def get_flag_specs(function: Callable) -> list[FlagSpec]:
    section = (inspect.getdoc(function) or "").partition("Args:\n")[2].partition("\n\n")[0]
    help_by_name = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE))
    specs = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            specs += [spec for spec in get_flag_specs(prepare) if spec.name in READ_OPTION_NAMES]
        else:
            specs.append(FlagSpec(name, parameter.annotation, parameter.default, " ".join(help_by_name[name].split())))
    return specs


def parse_flags(
    command: str, options: list[FlagSpec], arguments: Sequence[str], forwarded_arguments: list[str]
) -> dict[str, Any]:
    """Return the supplied flag values by name. `forwarded_arguments` is the command that followed `--`."""
    flag_values = flags.FlagValues()
    for spec in options:
        _define_flag(spec, flag_values)
    try:
        positional_arguments = flag_values([command, *map(_normalize_flag_name, arguments)])[1:]
    except flags.UnrecognizedFlagError as error:
        flag_names = [f"--{spec.name}" for spec in options]
        raise ConfigError(
            f"{command} has no flag --{error.flagname}. {format_suggestion('--' + error.flagname, flag_names)}"
        ) from None
    except (flags.Error, UnicodeError) as error:
        raise ConfigError(f"{str(error).rstrip('.')}. See `bertjax {command} --help`.") from None
    parsed_flags = {spec.name: flag_values[spec.name].value for spec in options if flag_values[spec.name].present}
    if positional_arguments and options[0].name == "name":
        parsed_flags["name"] = positional_arguments.pop(0)
    if forwarded_arguments and options[0].name == "command":
        parsed_flags["command"], forwarded_arguments = forwarded_arguments, []
    positional_arguments += forwarded_arguments
    require(
        not positional_arguments,
        f"{command} does not accept the positional arguments {' '.join(positional_arguments[:3])}. "
        "Give each value its own flag, as in --text a.txt --text b.txt, and put a glob in quotes.",
    )
    for spec in options:
        is_given = parsed_flags.get(spec.name) not in (None, "", [])
        require(is_given or not spec.required, f"{command} needs --{spec.name}. {spec.help}")
    return parsed_flags


def format_flag_help(options: Iterable[FlagSpec]) -> str:
    return "\n".join(
        textwrap.fill(spec.help_text, 100, initial_indent=f"  --{spec.name:<17} ", subsequent_indent=" " * 22)
        for spec in options
    )


def _unwrap_annotation(annotation: Any) -> tuple[Any, bool]:
    """Return the type of one value, and whether the flag may be repeated."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    members = typing.get_args(annotation) if is_union else (annotation,)
    for member in members:
        if typing.get_origin(member) in (Sequence, Iterable):
            return _unwrap_annotation(typing.get_args(member)[0])[0], True
    return members[0], False


def _define_flag(spec: FlagSpec, flag_values: flags.FlagValues) -> None:
    value_type, is_repeated = _unwrap_annotation(spec.annotation)
    if value_type is bool:
        flags.DEFINE_bool(spec.name, None, spec.help, flag_values=flag_values)
        return
    parser: flags.ArgumentParser = flags.ArgumentParser()
    if typing.get_origin(value_type) is Literal:
        parser = flags.EnumParser(typing.get_args(value_type), case_sensitive=False)
    elif value_type in (int, float):
        parser = flags.IntegerParser() if value_type is int else flags.FloatParser()
    if is_repeated:
        flags.DEFINE_multi(parser, flags.ArgumentSerializer(), spec.name, None, spec.help, flag_values=flag_values)
    else:
        flags.DEFINE(parser, spec.name, None, spec.help, flag_values=flag_values)


def _normalize_flag_name(argument: str) -> str:
    return re.sub(r"^--([\w-]+)", lambda match: "--" + match[1].replace("-", "_"), argument)
