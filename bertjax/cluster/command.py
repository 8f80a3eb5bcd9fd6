"""Command validation and exit code handling, shared by the launchers."""

import contextlib
import re
import shlex
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence

from absl import flags

from bertjax.core.config import require
from bertjax.core.errors import RESTART_EXIT_CODE, BertjaxError, ConfigError, Interrupted
from bertjax.core.files import is_remote

SIGNAL_EXIT_CODES = range(128, 255)
GRACE_SECONDS = 300  # From SIGTERM to SIGKILL: time to finish a step and save.


class JobError(BertjaxError):
    """The job or its scheduler failed."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def expand_command(command: str | Sequence[str]) -> list[str]:
    """The arguments after `bertjax`, with flag files expanded, because other hosts do not have them."""
    arguments = shlex.split(command) if isinstance(command, str) else [str(argument) for argument in command]
    arguments = arguments[arguments[:1] == ["bertjax"] :]
    require(
        arguments and re.fullmatch(r"[a-z]+", arguments[0]) and arguments[0] not in ("launch", "python"),
        "Give a bertjax command after --, as in: -- pretrain --store STORE --workdir RUN",
    )
    try:
        return flags.FlagValues().read_flags_from_files(arguments)
    except (flags.Error, UnicodeError) as error:
        raise ConfigError(f"{error}. Check --flagfile.") from None


def require_shared_directories(arguments: Sequence[str], *, mounted: bool, flag: str) -> None:
    """Reject directories on a worker's local disk, which starts empty and is deleted after the job."""
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=True):
        if match := re.fullmatch(r"--?(workdir|store|out)(?:=(.*))?", argument, re.DOTALL):
            path = next_argument if match[2] is None else match[2]
            require(
                is_remote(path) or (mounted and path.startswith("/")),
                f"--{match[1]} {path} would be on each worker's own disk, which starts empty and is deleted with "
                f"the worker. Give a gs:// path or, with {flag}, an absolute path on a disk that all workers mount.",
            )


def validate_job_name(name: str) -> None:
    require(
        re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name),
        f"--name {name} must be up to 40 small letters, digits and hyphens, and begin with a letter.",
    )


def parse_env_variable(item: str) -> tuple[str, str | None]:
    """Parse NAME=value or NAME. The error message omits `item`, which may contain a secret."""
    name, separator, value = item.partition("=")
    require(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII), "An --env does not begin with a variable's name.")
    return name, value if separator else None


def find_executable(name: str, remedy: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise ConfigError(f"{name} is not on the PATH. {remedy}, or add --dry_run to see what would run.")
    return path


def is_restartable(exit_code: int) -> bool:
    """Invalid input, divergence and a full disk would recur after a restart."""
    return exit_code == RESTART_EXIT_CODE or exit_code in SIGNAL_EXIT_CODES


def combine_exit_codes(codes: Iterable[int]) -> int:
    """A non-restartable failure takes precedence over the aborts that it causes in peer processes."""
    failures = [code for code in codes if code]
    return min(failures, key=is_restartable, default=0)


def raise_unless_restartable(exit_code: int, restart_count: int, max_restarts: int) -> None:
    if not is_restartable(exit_code):
        raise JobError(
            f"The job exited with code {exit_code}, which a restart would not fix. See its log for the cause.",
            exit_code,
        )
    if restart_count >= max_restarts:
        raise JobError(
            f"The job stopped with code {exit_code} after {restart_count} restarts. The same command resumes it.",
            exit_code,
        )


@contextlib.contextmanager
def raise_on_signals(*signal_numbers: signal.Signals) -> Iterator[None]:
    """Raise `Interrupted` on `signal_numbers`, so that the launcher can stop its job."""

    def raise_interrupted(number: int, frame: object) -> None:
        raise Interrupted("Stopped. The same command resumes the job.", number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    # An ignored signal, such as SIGHUP under nohup, stays ignored.
    handled_signals = [
        number for number in signal_numbers if is_main_thread and signal.getsignal(number) != signal.SIG_IGN
    ]
    original_handlers = {number: signal.signal(number, raise_interrupted) for number in handled_signals}
    try:
        yield
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)
