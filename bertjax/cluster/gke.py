"""A job on a GKE cluster of TPUs. xpk writes its JobSet, which restarts on exit codes 42 and 127 to 255."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from bertjax.cluster.command import GRACE_SECONDS, JobError, find_executable, parse_env_variable
from bertjax.core.config import require

SECRET_NAME_PATTERN = re.compile(r"(^|_)(TOKEN|SECRET|KEY|PASSWORD)(_|$)", re.IGNORECASE)


def make_workload_arguments(
    arguments: Sequence[str], env: Sequence[str], options: dict[str, object], extra_flags: Sequence[str]
) -> list[str]:
    """The arguments for xpk. Each of `options` becomes a flag, unless its value is None."""
    for name, value in map(parse_env_variable, env):
        require(
            value is not None and not SECRET_NAME_PATTERN.search(name),
            f"--env {name} must be NAME=value and not a secret: every user of the cluster can read a job. "
            "Reach buckets through the cluster's service account.",
        )
    command_arguments = [
        "env",
        "BERTJAX_COORDINATOR=auto",
        "BERTJAX_ACCELERATOR=tpu",
        *env,
        "python",
        "-m",
        "bertjax",
        *arguments,
    ]
    # xpk signals only the shell that runs the command, so the trainer must replace that shell with exec.
    command = " ".join(["exec", *map(_quote_argument, command_arguments)])
    options = options | {"termination-grace-period-seconds": GRACE_SECONDS, "command": command}
    return [
        "workload",
        "create",
        *(f"--{flag}={value}" for flag, value in options.items() if value is not None),
        *extra_flags,
    ]


def submit_workload(workload_arguments: Sequence[str]) -> None:
    xpk = find_executable("xpk", "Run `pip install xpk`")
    if exit_code := subprocess.run([xpk, *workload_arguments], stdout=sys.__stderr__).returncode:
        raise JobError(f"xpk exited with code {exit_code}. See its output above for the cause.")


def _quote_argument(argument: str) -> str:
    """Quote for bash, escaping newlines, which break the YAML, and `$`, which Kubernetes expands in $(NAME) and $$."""
    if argument.isprintable() and "$" not in argument:
        return shlex.quote(argument)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in argument.encode(errors="surrogateescape")) + "'"
