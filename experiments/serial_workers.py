"""Worker processes that compile in parallel, and then run serially with exclusive use of the device."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence


def wait_for_turn() -> None:
    """Signal that this worker has compiled, and block until the parent starts it."""
    print("ready", flush=True)
    input()


def take_turns(commands: Sequence[Sequence[str]], *, quiet: bool = True) -> Iterator[tuple[int, dict]]:
    """Yield each worker's index and JSON lines. With `quiet`, no worker starts until all have compiled."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # As bertjax's commands do, and for peers too.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, *command], env=environment, **pipes) for command in commands]

    def is_ready(worker: subprocess.Popen) -> bool:
        return any(line == "ready\n" for line in worker.stdout)

    try:
        readiness = map(is_ready, workers)
        for index, (worker, ready) in enumerate(zip(workers, list(readiness) if quiet else readiness, strict=True)):
            if ready:
                print(file=worker.stdin, flush=True)
                yield from ((index, json.loads(line)) for line in worker.stdout if line.startswith("{"))
            if worker.wait():
                print(f"Failed: {' '.join(commands[index])[:300]}", file=sys.stderr, flush=True)
    finally:
        for worker in workers:
            worker.kill()
