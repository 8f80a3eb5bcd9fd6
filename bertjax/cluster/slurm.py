"""A Slurm batch script that saves a checkpoint before its time limit and requeues itself."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bertjax.cluster.command import SIGNAL_EXIT_CODES, JobError, find_executable
from bertjax.core.config import require
from bertjax.core.errors import RESTART_EXIT_CODE
from bertjax.core.files import write_atomically

SCRIPT_HEADER = "#!/bin/bash\n# Written by `bertjax launch slurm`.\n"
_SCRIPT_TEMPLATE = """
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export BERTJAX_COORDINATOR=$first_node:$((20000 + SLURM_JOB_ID % 10000)) BERTJAX_PROCESSES=$SLURM_NTASKS
# srun reports only the highest exit code, so a task whose failure would happen again leaves its code here.
export BERTJAX_FAILURE=$PWD/.bertjax-$SLURM_JOB_ID.failure

may_restart() {{ (($1 == {restart} || ($1 >= {signalled.start} && $1 < {signalled.stop}))); }}
task() {{
    trap : TERM  # The trainer gets the signal too. Wait while it saves.
    export BERTJAX_PROCESS_ID=$SLURM_PROCID {device}
    {command}
    code=$?
    ((code == 0)) || may_restart $code || echo $code > "$BERTJAX_FAILURE"
    exit $code
}}
export -f may_restart task

srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c task
code=$?
if [[ -e $BERTJAX_FAILURE ]]; then
    code=$(head -n 1 "$BERTJAX_FAILURE")
    rm "$BERTJAX_FAILURE"
elif ((code == 253)); then  # srun's own code.
    echo "Out of memory. Ask for more, as in --sbatch_flag=--mem=200G." >&2
elif may_restart $code && ((${{SLURM_RESTART_COUNT:-0}} < {restarts})); then
    echo "Stopped with code $code. Back into the queue." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    arguments: Sequence[str]
    name: str
    nodes: int
    gpus: int
    processes: int
    cpus: int
    time_limit: str
    grace_seconds: int
    max_restarts: int
    sbatch_flags: Sequence[str]
    setup: Sequence[str]

    def __post_init__(self) -> None:
        require(
            _parse_time_limit(self.time_limit) > self.grace_seconds,
            f"--time {self.time_limit} must be longer than the --grace of {self.grace_seconds} seconds, "
            "which is reserved for saving a checkpoint.",
        )
        for option in self.sbatch_flags:
            require(
                option.startswith("--") and option.isprintable() and "\\" not in option,
                f"--sbatch_flag {option!r} must be one of sbatch's long options, as in --sbatch_flag=--account=lab.",
            )

    def render_script(self) -> str:
        options = [
            *(f"--job-name={self.name}", f"--nodes={self.nodes}", f"--ntasks={self.nodes * self.processes}"),
            f"--ntasks-per-node={self.processes}",
            # Not --gpus-per-task, which would renumber each task's GPU.
            *([f"--gpus-per-node={self.gpus}"] if self.gpus else []),
            *(f"--cpus-per-task={self.cpus}", f"--time={self.time_limit}", f"--signal=TERM@{self.grace_seconds}"),
            *("--requeue", "--output=%x-%j.log", "--open-mode=append", *self.sbatch_flags),
        ]
        body = _SCRIPT_TEMPLATE.format(
            command=shlex.join([sys.executable, "-m", "bertjax", *self.arguments]),
            device="BERTJAX_ACCELERATOR=gpu BERTJAX_LOCAL_DEVICE=$SLURM_LOCALID" if self.gpus else "JAX_PLATFORMS=cpu",
            restart=RESTART_EXIT_CODE,
            signalled=SIGNAL_EXIT_CODES,
            restarts=self.max_restarts,
        )
        setup = ["", "set -e", *self.setup, "set +e"] if self.setup else []
        return SCRIPT_HEADER + "\n".join([*(f"#SBATCH {shlex.quote(option)}" for option in options), *setup, body])

    def submit_script(self) -> dict[str, str]:
        sbatch, path = find_executable("sbatch", "Run this on the cluster's login node"), Path(f"{self.name}.sbatch")
        require(
            not path.exists() or path.read_bytes().startswith(SCRIPT_HEADER.encode()),
            f"{path} exists, and bertjax did not write it. Move it, or choose another --name.",
        )
        write_atomically(path, self.render_script())
        result = subprocess.run([sbatch, "--parsable", path], capture_output=True, text=True)
        if result.returncode:
            raise JobError(f"sbatch rejected {path}: {result.stderr.strip()}", 2)
        job_id = result.stdout.split()[-1].partition(";")[0]
        return {"job": job_id, "script": str(path), "log": f"{self.name}-{job_id}.log"}


def _parse_time_limit(time_limit: str) -> int:
    """The limit in seconds. Rejects Slurm's ambiguous formats, in which 12 and 12:00 both mean 12 minutes."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", time_limit, re.ASCII)
    require(match, f"--time {time_limit} must be written as HH:MM:SS or DAYS-HH:MM:SS.")
    assert match
    return sum(
        int(count or 0) * unit_seconds for count, unit_seconds in zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    )
