"""`bertjax COMMAND`: parse the flags, make one call, and print its result."""

import json
import sys
from collections.abc import Callable, Sequence
from itertools import dropwhile, takewhile
from typing import NoReturn

import bertjax
from bertjax.cli.formatting import format_result
from bertjax.cli.huge_pages import restart_with_huge_pages
from bertjax.commands.flags import FlagSpec, format_flag_help, get_flag_specs, parse_flags
from bertjax.commands.registry import COMMANDS, COMMON_OPTIONS, resolve_command, split_command
from bertjax.core.errors import BertjaxError, Interrupted
from bertjax.core.user_modules import run_user_file

_TRAINING_COMMANDS = ("pretrain", "finetune", "suite", "evaluate", "study", "bench step")
_HELP_FLAGS = {"--help", "-h", "--helpshort", "--helpfull"}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        print(run_command_line(sys.argv[1:] if arguments is None else arguments), flush=True)
    except (BertjaxError, Interrupted) as error:
        _exit_with_error(str(error), error.exit_code)
    except KeyboardInterrupt:
        _exit_with_error("Interrupted.", 130)
    except BrokenPipeError:  # As after `| head`. Without a stdout, Python does not try to flush it again.
        sys.stdout = None
    except OSError as error:
        _exit_with_error(f"{error}. Check the path, its permissions and the disk's free space.", 2)
    sys.exit(0)


def run_command_line(arguments: Sequence[str]) -> str:
    """Run the command, and return the text to print."""
    command, flag_arguments = split_command(arguments)
    if command == "--version":
        return f"bertjax {bertjax.__version__}"
    if command in ("", "help") or _HELP_FLAGS & set(command.split()):
        table = "\n".join(f"  {name:<15}{_get_summary(resolve_command(name))}" for name in COMMANDS)
        return f"Usage: bertjax COMMAND [flags]\n\n{table}\n\n`bertjax COMMAND --help` shows a command's flags."

    if command in _TRAINING_COMMANDS and not _HELP_FLAGS & set(flag_arguments):
        restart_with_huge_pages(flag_arguments)
    function = resolve_command(command)
    specs = [*get_flag_specs(function), *COMMON_OPTIONS]
    flag_arguments, forwarded_arguments = (
        list(takewhile("--".__ne__, flag_arguments)),
        list(dropwhile("--".__ne__, flag_arguments))[1:],
    )
    if _HELP_FLAGS & set(flag_arguments):
        flagfile = FlagSpec("flagfile", str, None, "A file of more flags, one to a line.")
        return f"Usage: bertjax {command} [flags]\n\n{_get_summary(function)}\n\n{format_flag_help([*specs, flagfile])}"
    parsed_flags = parse_flags(command, specs, flag_arguments, forwarded_arguments)
    as_json = parsed_flags.pop("json", False)
    for file in parsed_flags.pop("definitions", ()):
        run_user_file(file, "definitions")
    result = function(**parsed_flags)
    return json.dumps(result) if as_json else format_result(command, result)


def _get_summary(function: Callable) -> str:
    return (function.__doc__ or "").partition("\n")[0]


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print(f"bertjax: {message}", file=sys.stderr)
    sys.exit(exit_code)
