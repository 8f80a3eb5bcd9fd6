"""Runs a multi-process job on this machine, connected over loopback."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

from bertjax.cluster.command import GRACE_SECONDS, combine_exit_codes, raise_on_signals, raise_unless_restartable
from bertjax.core.log import log_info

PEER_EXIT_TIMEOUT_SECONDS = 3  # After one process fails, time for its peers to exit with their own codes.


@dataclass(frozen=True)
class LocalJob:
    arguments: Sequence[str]
    process_count: int
    cpu_devices: int | None
    max_restarts: int

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "bertjax", *self.arguments, "--json"]

    def make_environments(self, port: int | str) -> list[dict[str, str]]:
        cpu_env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(self.cpu_devices)} if self.cpu_devices else {}
        if self.process_count == 1:  # A single process uses every device.
            return [cpu_env]
        shared_env = {"BERTJAX_COORDINATOR": f"127.0.0.1:{port}", "BERTJAX_PROCESSES": str(self.process_count)}
        gpu_env = {"BERTJAX_ACCELERATOR": "gpu"}
        return [
            shared_env
            | {"BERTJAX_PROCESS_ID": str(index)}
            | (cpu_env or gpu_env | {"BERTJAX_LOCAL_DEVICE": str(index)})
            for index in range(self.process_count)
        ]

    def render_script(self) -> str:
        lines = [
            " ".join([*(f"{name}={value}" for name, value in environment.items()), shlex.join(self.command), "&"])
            for environment in self.make_environments(_find_free_port())
        ]
        return "\n".join([*lines, "wait"])

    def run_with_restarts(self) -> dict[str, Any]:
        """Returns the result of process 0."""
        restart_count = 0
        while True:
            with tempfile.TemporaryFile() as output, raise_on_signals(signal.SIGTERM, signal.SIGHUP):
                exit_code = self._run_attempt(output)
                output.seek(0)
                stdout = output.read().decode(errors="replace").strip()
            if exit_code == 0:
                last_line = stdout.rpartition("\n")[2]  # The collectives library also prints to stdout.
                return (json.loads(last_line) if last_line.startswith("{") else {"text": stdout}) | {
                    "restarts": restart_count
                }
            raise_unless_restartable(exit_code, restart_count, self.max_restarts)
            restart_count += 1
            log_info(f"A process stopped with code {exit_code}. Restart {restart_count} of {self.max_restarts}.")

    def _run_attempt(self, output: IO[bytes]) -> int:
        processes: list[subprocess.Popen] = []
        try:
            for environment in self.make_environments(_find_free_port()):
                # A new session, or the process would get two signals on Ctrl-C, and the second cancels the save.
                processes.append(
                    subprocess.Popen(
                        self.command,
                        env=os.environ | environment,
                        stdout=subprocess.DEVNULL if processes else output,
                        start_new_session=True,
                    )
                )
            while None in (exit_codes := [process.poll() for process in processes]) and not any(exit_codes):
                time.sleep(0.1)
            _wait_for_exit(processes, PEER_EXIT_TIMEOUT_SECONDS)
        except KeyboardInterrupt:
            for process in processes:
                process.terminate()
            _wait_for_exit(processes, GRACE_SECONDS)
            raise
        else:
            return_codes = [process.returncode for process in processes if process.poll() is not None]
            exit_code = combine_exit_codes(
                128 - exit_code if exit_code < 0 else exit_code for exit_code in return_codes
            )
            if exit_code == 128 + signal.SIGTERM:  # All have saved, but process 0 may still be writing reports.
                _wait_for_exit(processes, GRACE_SECONDS / 10)
            return exit_code
        finally:
            for process in processes:  # Without its peers, a process can no longer save.
                process.kill()
                process.wait()


def _wait_for_exit(processes: Sequence[subprocess.Popen], timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline and any(process.poll() is None for process in processes):
        time.sleep(0.1)


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
