"""Maps each command's name to its function, for the command line and for the commands that `launch` runs."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from bertjax.commands.flags import FlagSpec
from bertjax.core.config import format_suggestion, require

COMMANDS = {
    "pretrain": "bertjax.commands.pretrain:pretrain",
    "vocab": "bertjax.commands.vocab:vocab",
    "prepare": "bertjax.commands.prepare:prepare",
    "inspect": "bertjax.commands.inspect:inspect",
    "finetune": "bertjax.commands.finetune:finetune",
    "suite": "bertjax.commands.suite:suite",
    "predict": "bertjax.commands.predict:predict",
    "evaluate": "bertjax.commands.evaluate:evaluate",
    "study": "bertjax.commands.study:study",
    "export": "bertjax.commands.export:export",
    "bench step": "bertjax.commands.bench:step",
    "bench data": "bertjax.commands.bench:data",
    "bench kernels": "bertjax.commands.bench:kernels",
    "bench infer": "bertjax.commands.bench:infer",
    **{f"launch {place}": f"bertjax.commands.launch:{place}" for place in ("tpu", "gke", "slurm", "local")},
    "recipes": "bertjax.recipes.lookup:recipes",
}
COMMON_OPTIONS = [
    FlagSpec("json", bool, False, "Print the result as one JSON object."),
    FlagSpec("definitions", Sequence[str], (), "A Python file to run first, for a model or an objective of your own."),
]


def split_command(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the command name (one or two words) and the remaining arguments."""
    word_count = 2 if arguments and arguments[0] in ("bench", "launch") else 1
    return " ".join(arguments[:word_count]), arguments[word_count:]


def resolve_command(command: str) -> Callable[..., dict[str, Any]]:
    require(command in COMMANDS, f"There is no command {command}. {format_suggestion(command, COMMANDS)}")
    return pkgutil.resolve_name(COMMANDS[command])
