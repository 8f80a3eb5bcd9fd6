"""Extracts the programs of the documentation, and runs them in this process at a small size."""

import ast
import contextlib
import io
import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

import bertjax

# release_programs/ has unedited copies from the release, at the same relative paths.
ROOTS = {"release": Path(__file__).with_name("release_programs"), "current": Path(__file__).parents[2]}
# The upgrade steps of CHANGELOG.md, which are the only edits that the release's programs get.
UPGRADES = {
    "from bertjax.jobs.demo import": "from bertjax import",
    "from bertjax.api.pictures import": "from bertjax import",
}
STEP_COUNT = 4
_TRAIN_OVERRIDES = {"train.steps": STEP_COUNT, "train.batch_size": 8}
_MODEL_OVERRIDES = {"model.layers": 1, "model.width": 16, "model.heads": 2, "model.max_positions": 64}
OVERRIDES = {"pretrain": _TRAIN_OVERRIDES | _MODEL_OVERRIDES | {"task.max_length": 32}, "finetune": _TRAIN_OVERRIDES}


def parametrize_programs(read_programs):
    """Run the test with each `program` of `read_programs(root)`, once if the release and the checkout have the same."""
    root_names = {}
    for root_name, root in ROOTS.items():
        programs = read_programs(root)
        assert programs, f"{read_programs.__name__} found no program under {root}"
        for program in programs:
            root_names.setdefault(program, []).append(root_name)
    return pytest.mark.parametrize("program", root_names, ids=["+".join(names) for names in root_names.values()])


def extract_code_blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def extract_commands(text):
    """The arguments of each `bertjax` command that starts a line or follows `&&`."""
    lines = re.findall(r"(?:^|&&) *(?:\S*/)?bertjax (\w+ -[^&\n]*)", text.replace("\\\n", " "), re.MULTILINE)
    return tuple(tuple(shlex.split(line, comments=True)) for line in lines)


def extract_code_cells(path):
    text = path.read_text("utf-8")
    for old, new in UPGRADES.items() if path.is_relative_to(ROOTS["release"]) else ():
        text = text.replace(old, new)
    cells = json.loads(text)["cells"]
    return tuple("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def run_command(arguments):
    """Run `python -m bertjax` with small sizes, and return its JSON result."""
    arguments, overrides = list(arguments), dict(OVERRIDES.get(arguments[0], {}))
    assert arguments[0] != "launch", "A documented launch command needs a mock of its scheduler."
    if "--budget" in arguments:  # It excludes train.steps, and the step is timed for a fraction of it.
        arguments[arguments.index("--budget") + 1] = "5m"
        del overrides["train.steps"]
        overrides["train.max_epochs"] = 1
    argv = ["bertjax", *arguments, *(f"--set={path}={value}" for path, value in overrides.items()), "--json"]
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        pytest.raises(SystemExit) as exit_info,
    ):
        runpy.run_module("bertjax", run_name="__main__")
    assert exit_info.value.code == 0, arguments
    return json.loads(stdout.getvalue())


def run_cells(cells):
    """Run Python sources in one namespace with small sizes. Return it, and the value of each top-level expression."""

    def shrink_function(name):
        function = getattr(bertjax, name)
        return lambda *args, set=(), **kwargs: function(*args, set=dict(set) | OVERRIDES[name], **kwargs)

    namespace, values = {}, []
    with mock.patch.multiple(bertjax, **{name: shrink_function(name) for name in OVERRIDES}):
        for statement in (statement for cell in cells for statement in ast.parse(cell).body):
            if isinstance(statement, ast.Expr):
                values.append(eval(compile(ast.Expression(statement.value), "<cell>", "eval"), namespace))
            else:
                exec(compile(ast.Module([statement], []), "<cell>", "exec"), namespace)
    return namespace, values


def render_html(values):
    """What a notebook displays for those of `values` that have a rich representation."""
    return [value._repr_html_() for value in values if hasattr(value, "_repr_html_")]
