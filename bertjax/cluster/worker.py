"""The part of `launch tpu` that runs on each worker: python3 worker.py start ATTEMPT | status | stop

It runs under the worker's system Python before anything is installed, so it uses only the standard library.
gcloud retries a command after a connection failure, so each action must be idempotent.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO

STATUS_PREFIX = "bertjax-status "  # Distinguishes the response from other output of the login shell.
BUSY_EXIT_CODE = 75  # Another job holds this worker's lock.
LOST_EXIT_CODE = 42  # Reported for a job that ended without an exit code, as after a reboot.
MAX_LOG_BYTES = 1 << 20  # Per status response.


def _try_lock(path: str) -> "IO[str] | None":
    """The locked file, or None if it is locked already. The lock is held while any process has the file open."""
    file = open(path, "a")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _read_file(name: str) -> str:
    return Path(name).read_text() if Path(name).exists() else ""


def _is_running() -> bool:
    return _try_lock("running.lock") is None


def start_job(attempt_id: str) -> None:
    if _read_file("attempt") == attempt_id:
        return
    machine_lock, job_lock = _try_lock("../machine.lock"), _try_lock("running.lock")
    if machine_lock is None or job_lock is None:
        sys.exit(BUSY_EXIT_CODE)
    for name in ("exit_code", "pid"):
        Path(name).unlink(missing_ok=True)
    with open("log", "ab") as log_file:
        subprocess.Popen(
            [sys.executable, "bertjax/cluster/worker.py", "run"],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            pass_fds=(machine_lock.fileno(), job_lock.fileno()),
            start_new_session=True,
        )
    Path("attempt").write_text(attempt_id)


def run_job() -> None:
    job = json.loads(_read_file("job.json"))
    try:
        process = subprocess.Popen(job["command"], env={**os.environ, **job["env"]}, start_new_session=True)
    except OSError as error:
        print(f"Cannot start the job: {error}")
        Path("exit_code").write_text("2")
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Outlive the trainer's checkpoint save during a shutdown.
    Path("pid").write_text(str(process.pid))
    exit_code = process.wait()
    Path("exit_code").write_text(str(128 - exit_code if exit_code < 0 else exit_code))


def print_status() -> None:
    """Print the exit code, or null while the job runs, and the log since the last call."""
    exit_code = None if _is_running() else int(_read_file("exit_code") or LOST_EXIT_CODE)
    with open("log", "ab+") as log_file:
        size = log_file.seek(0, os.SEEK_END)
        log_file.seek(max(min(int(_read_file("shown") or 0), size), size - MAX_LOG_BYTES))
        text = log_file.read().decode(errors="replace")
        Path("shown").write_text(str(log_file.tell()))
    print(STATUS_PREFIX + json.dumps({"code": exit_code, "log": text}))


def stop_job(grace_seconds: str) -> None:
    deadline, last_signal = time.monotonic() + float(grace_seconds), None
    while _is_running():
        signal_number = signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL
        if signal_number != last_signal and (pid := _read_file("pid")):
            try:
                os.kill(int(pid), signal_number)
            except ProcessLookupError:
                return
            last_signal = signal_number
        time.sleep(0.1)


if __name__ == "__main__":
    os.chdir(Path(__file__).resolve().parents[2])
    {"start": start_job, "run": run_job, "status": print_status, "stop": stop_job}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
