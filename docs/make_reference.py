"""Generates reference.md and settings.md from the source. Run `python docs/make_reference.py`."""

import ast
import dataclasses
import functools
import inspect
import io
import json
import pkgutil
import re
import textwrap
import tokenize
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import bertjax
from bertjax.commands.flags import get_flag_specs
from bertjax.commands.registry import COMMANDS, COMMON_OPTIONS
from bertjax.inference.model import MODEL_CLASSES, Model

REFERENCE_INTRODUCTION = """# Command and API reference

Every command is also a function: `bertjax pretrain --text a` is `bertjax.pretrain(text="a")`, and `bertjax bench step`
is `bertjax.bench("step")`. It returns a dictionary, and raises `bertjax.BertjaxError` where the command prints an
error. `docs/make_reference.py` generates this page.

Every command takes `--flagfile`, a file of more flags, and:
"""
SETTINGS_INTRODUCTION = """# Settings

Override any hyperparameter with `--set path=value`, or in Python with `set={"path": value}`. A [recipe](recipes.md)
changes these defaults; `bertjax recipes NAME` prints its values. `docs/make_reference.py` generates this page.
"""
MAX_LISTED_RECIPES = 10
PRAGMA_PATTERN = re.compile(r"#\s*(type:|noqa\b)[^#]*")


class Setting(NamedTuple):
    path: str
    default: str
    meaning: str  # Empty if the field has no comment.
    choices: tuple[str, ...]


@functools.cache
def read_field_comments(config_class: type) -> dict[str, str]:
    """Map each field that the class itself declares to its trailing comment, or else the comment lines above it."""
    source = textwrap.dedent(inspect.getsource(config_class))
    trailing: dict[int, str] = {}
    standalone: dict[int, str] = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            comments = standalone if token.line.lstrip().startswith("#") else trailing
            comments[token.start[0]] = PRAGMA_PATTERN.sub("", token.string).lstrip("#").strip()

    field_comments = {}
    for node in typing.cast(ast.ClassDef, ast.parse(source).body[0]).body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            line_numbers = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            lines = [trailing[number] for number in line_numbers if trailing.get(number)]
            if not lines:
                line_number = node.lineno
                while (line_number := line_number - 1) in standalone:
                    lines.insert(0, standalone[line_number])
            field_comments[node.target.id] = " ".join(lines).strip()
    return field_comments


def get_field_meaning(config_class: type, name: str) -> str:
    """A subclass that redeclares a field without a comment inherits the comment of its base class."""
    comments = (read_field_comments(base).get(name) for base in config_class.__mro__ if dataclasses.is_dataclass(base))
    return next(filter(None, comments), "")


def format_default(field: dataclasses.Field) -> str:
    """The default as it is typed after `--set path=`."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if default is dataclasses.MISSING:
        return "required"
    if default is None:
        return "`none`"
    return f"`{default if default and isinstance(default, str) else json.dumps(default, separators=(',', ':'))}`"


def iterate_settings(config_class: type, prefix: str) -> Iterator[Setting]:
    """Yield the leaf fields of `config_class`. The fields of a tuple's elements get the path `name[].field`."""
    annotations = typing.get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        path, annotation = prefix + field.name, annotations[field.name]
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            yield from iterate_settings(annotation, f"{path}.")
            continue
        arguments = typing.get_args(annotation)
        choices = arguments if typing.get_origin(annotation) is Literal else ()
        yield Setting(path, format_default(field), get_field_meaning(config_class, field.name), choices)
        for element_class in filter(dataclasses.is_dataclass, arguments):
            yield from iterate_settings(element_class, f"{path}[].")  # type: ignore[arg-type]


def collect_settings() -> dict[str, list[Setting]]:
    """Map a heading to the settings of each config class that a built-in recipe uses."""
    experiments = {name: getattr(bertjax.recipes, name.upper()) for name in bertjax.recipes()}
    first_experiment = next(iter(experiments.values()))
    sections: dict[str, list[Setting]] = {}
    for field in dataclasses.fields(first_experiment):
        if not dataclasses.is_dataclass(getattr(first_experiment, field.name)):
            meaning = get_field_meaning(type(first_experiment), field.name)
            sections.setdefault("Top level", []).append(Setting(field.name, format_default(field), meaning, ()))
            continue
        recipes_by_class: dict[type, list[str]] = {}
        for name, experiment in experiments.items():
            recipes_by_class.setdefault(type(getattr(experiment, field.name)), []).append(name)
        for config_class, names in recipes_by_class.items():
            listed = ", ".join(names) if len(names) <= MAX_LISTED_RECIPES else f"{names[0]} and others"
            heading = field.name if len(recipes_by_class) == 1 else f"{field.name}: {listed}"
            sections[heading] = list(iterate_settings(config_class, f"{field.name}."))
    # The sections that most runs use come first: the first of each field, then the rest.
    common = {heading.partition(":")[0]: heading for heading in reversed(sections)}.values()
    return dict(sorted(sections.items(), key=lambda item: item[0] not in common))


def format_setting(setting: Setting) -> tuple[str, str, str]:
    is_described = all(re.search(rf"\b{choice}\b", setting.meaning) for choice in setting.choices)
    choices = "" if is_described else f" One of {', '.join(setting.choices)}."
    return f"`{setting.path}`", setting.default, (setting.meaning + choices).strip()


def render_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
    for row in rows:
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
    yield ""


def render_deduplicated_table(
    section: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]], first_sections: dict[tuple[str, ...], str]
) -> Iterator[str]:
    """Render the rows that are new to `first_sections`, and name the section that has each of the others."""
    rows_by_section: dict[str, list[tuple[str, ...]]] = {}
    for row in rows:
        rows_by_section.setdefault(first_sections.setdefault(row, section), []).append(row)
    if section in rows_by_section:
        yield from render_table(header, rows_by_section.pop(section))
    for earlier_section, repeated_rows in rows_by_section.items():
        yield f"As for {earlier_section}: {', '.join(row[0] for row in repeated_rows)}.\n"


def render_settings() -> Iterator[str]:
    yield SETTINGS_INTRODUCTION
    first_sections: dict[tuple[str, ...], str] = {}
    for heading, settings in collect_settings().items():
        yield f"## {heading}\n"
        section = re.split("[, ]", heading.rpartition(": ")[2])[0]
        rows = map(format_setting, settings)
        yield from render_deduplicated_table(f"`{section}`", ("Path", "Default", "Meaning"), rows, first_sections)


def get_summary(value: object) -> str:
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())


def format_flags(flag_specs: Iterable[Any], prefix: str = "--") -> list[tuple[str, str]]:
    return [(f"`{prefix}{spec.name}`", spec.help_text) for spec in flag_specs]


def iterate_members(model_class: type) -> Iterator[tuple[str, str]]:
    for name, member in vars(model_class).items():
        if name.startswith("_"):
            continue
        if callable(member):
            parameters = list(inspect.signature(member).parameters.values())[1:]
            name += str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
        yield f"`{name}`", get_summary(member)


def render_reference() -> Iterator[str]:
    yield REFERENCE_INTRODUCTION
    yield from render_table(("Flag", "Meaning"), format_flags(COMMON_OPTIONS))
    first_sections: dict[tuple[str, ...], str] = {}
    for command, qualified_name in COMMANDS.items():
        function = pkgutil.resolve_name(qualified_name)
        yield f"## {command}\n\n{get_summary(function)}\n"
        rows = format_flags(get_flag_specs(function))
        yield from render_deduplicated_table(f"`{command}`", ("Flag", "Meaning"), rows, first_sections)
    yield f"## bertjax.load\n\n{get_summary(bertjax.load)} Returns a `Model` or one of the classes below it.\n"
    yield from render_table(("Parameter", "Meaning"), format_flags(get_flag_specs(bertjax.load), prefix=""))
    for model_class in (Model, *map(pkgutil.resolve_name, MODEL_CLASSES.values())):
        yield f"### {model_class.__name__}\n"
        yield from render_table(("Member", "Meaning"), iterate_members(model_class))


def render_pages() -> dict[str, str]:
    return {"reference.md": "\n".join(render_reference()), "settings.md": "\n".join(render_settings())}


if __name__ == "__main__":
    for file_name, text in render_pages().items():
        Path(__file__).with_name(file_name).write_text(text, "utf-8")
