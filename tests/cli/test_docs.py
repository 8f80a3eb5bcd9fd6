"""Checks the manual's commands, links, paths and generated pages. tests/compat runs the README's commands."""

import re
import runpy
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest

import bertjax
from bertjax.commands.flags import get_flag_specs, parse_flags
from bertjax.commands.registry import COMMON_OPTIONS, resolve_command, split_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STANDARD_TERMS = (
    *("learning rate", "gradient accumulation", "gradient checkpointing", "early stopping", "mixed precision"),
    *("hidden size", "sequence length", "masked language model", "domain adaptation", "hyperparameter"),
)
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@dataclass
class BaseConfig:
    trailing: int = 1  # On the same line.
    # On two lines
    # above.
    leading: str = "# not a comment"
    undocumented: Literal["a", "b"] = "a"  # type: ignore[assignment]

    # Separated by a blank line.

    detached: tuple[int, ...] = (1, 2)


@dataclass
class DerivedConfig(BaseConfig):
    trailing: int = 2


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(ROOT / "docs" / "make_reference.py"))


@pytest.fixture(scope="module")
def settings(generator):
    return [setting for section in generator.collect_settings().values() for setting in section]


def extract_commands(page):
    lines = re.findall(r"^ *bertjax (\w+ [^=].*)", page.read_text("utf-8").replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if " -" in line and " ... " not in line]


def validate_command(arguments):
    command, arguments = split_command(arguments)
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    arguments, forwarded_arguments = arguments[:separator_index], arguments[separator_index + 1 :]
    flags = parse_flags(
        command, [*get_flag_specs(resolve_command(command)), *COMMON_OPTIONS], arguments, forwarded_arguments
    )
    if forwarded_arguments:
        validate_command(forwarded_arguments)
    recipe = flags.get("recipe") or ("finetune" if command == "finetune" else "bert_base")
    if not recipe.startswith("my_"):
        bertjax.recipes(recipe, set=flags.get("set", ()))


@parametrize_pages
def test_commands_and_links_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for arguments in extract_commands(page):
        validate_command(arguments)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_command_extraction_finds_the_main_commands():
    names = {arguments[0] for page in PAGES for arguments in extract_commands(page)}
    assert names >= {"pretrain", "finetune", "launch", "study"}


@parametrize_pages
def test_mentioned_settings_and_source_files_exist(page, settings):
    text = page.read_text("utf-8")
    setting_paths = re.findall(r"(?:`|--set '?)((?:model|task|train)\.[\w.]+)[`=]", text)
    file_names = {"model.safetensors", "train.csv", "train.en", "train.de"}
    known_paths = {setting.path for setting in settings} | file_names
    assert [path for path in setting_paths if path not in known_paths and not path.endswith(".bin")] == []

    packages = "|".join(path.parent.name for path in ROOT.glob("bertjax/*/__init__.py"))
    source_paths = re.findall(rf"[` ]((?:bertjax|experiments|launch|tests|{packages})/[\w/]+\.py)", text)
    assert [path for path in source_paths if not ((ROOT / path).exists() or (ROOT / "bertjax" / path).exists())] == []


def test_readme_links_every_page():
    linked_names = set(re.findall(r"\(docs/(\w+\.md)\)", PAGES[0].read_text("utf-8")))
    assert linked_names == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("term", STANDARD_TERMS)
def test_manual_contains_standard_term(term):
    assert any(term in page.read_text("utf-8").lower() for page in PAGES[1:])


def test_generated_pages_are_current(generator):
    for file_name, expected in generator.render_pages().items():
        assert (ROOT / "docs" / file_name).read_text("utf-8") == expected, "Run python docs/make_reference.py"


def test_every_setting_is_documented(settings):
    undocumented_paths = sorted({setting.path for setting in settings if not setting.meaning})
    assert undocumented_paths == [], "Give each config field a trailing comment, or a comment directly above it"


def test_settings_cover_every_override_path_of_every_recipe(settings):
    def iterate_paths(values, prefix=""):
        for name, value in values.items():
            if isinstance(value, dict):
                yield from iterate_paths(value, f"{prefix}{name}.")
            elif name != "kind":
                yield prefix + name

    expected = {path for name in bertjax.recipes() for path in iterate_paths(bertjax.recipes(name))}
    expected -= {"base_recipe", "overridden_paths"}  # Provenance of fine-tuning recipes, which --set rejects.
    assert {setting.path for setting in settings if "[]" not in setting.path} == expected


def test_descriptions_come_from_adjacent_comments_and_are_inherited(generator):
    assert list(map(generator.format_setting, generator.iterate_settings(DerivedConfig, "x."))) == [
        ("`x.trailing`", "`2`", "On the same line."),
        ("`x.leading`", "`# not a comment`", "On two lines above."),
        ("`x.undocumented`", "`a`", "One of a, b."),
        ("`x.detached`", "`[1,2]`", ""),
    ]
