"""Validates the example commands in launch/ and docs/cloud.md."""

import re
import shlex
from pathlib import Path

import pytest

from bertjax.cli.main import run_command_line
from bertjax.commands.flags import get_flag_specs, parse_flags
from bertjax.commands.pretrain import pretrain

ROOT = Path(__file__).parents[2]


def read_launch_commands(path):
    text = re.sub(r"\\\n#?", " ", path.read_text())
    return [shlex.split(line) for line in re.findall(r"(?m)^#? +bertjax (launch .*)", text)]


@pytest.mark.parametrize("path", [ROOT / "docs/cloud.md", *sorted(ROOT.glob("launch/*_*.flags"))], ids=lambda p: p.name)
def test_each_example_is_accepted_by_its_launcher_and_by_pretrain(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert read_launch_commands(path)
    for arguments in read_launch_commands(path):
        stdout = run_command_line([*arguments[:2], "--dry_run", *arguments[2:]])
        parsed_flags = parse_flags("pretrain", get_flag_specs(pretrain), arguments[arguments.index("--") + 2 :], [])
        assert f"--recipe={parsed_flags['recipe']}" in stdout
