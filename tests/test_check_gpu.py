"""How experiments/check_gpu.py handles checks that fail or hang. CI runs the real checks with --tiny."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

EXPERIMENTS_DIRECTORY = Path(__file__).parents[1] / "experiments"
SCRIPT = """
import os, subprocess, sys, time
import check_gpu

def start_child(flags):
    fifo_descriptor = os.open(flags.out / "fifo", os.O_WRONLY)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], stdout=fifo_descriptor)
    os.write(fifo_descriptor, b"started")

def raise_error(flags):
    start_child(flags)
    yield {"value": 1}
    raise RuntimeError("injected failure")

def hang(flags):
    start_child(flags)
    yield {"value": 1}
    time.sleep(60)

check_gpu.CHECKS = {
    "passes": lambda flags: [{"passed": True}],
    "mismatches": lambda flags: [{"passed": False}, {"passed": True}],
    "raises": raise_error,
    "hangs": hang,
}
check_gpu.main()
"""


@pytest.fixture
def fifo_descriptor(tmp_path):
    """The read end of a FIFO that reaches end of file only when the check and its child have exited."""
    os.mkfifo(tmp_path / "fifo")
    descriptor = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    yield descriptor
    os.close(descriptor)


def read_fifo(descriptor):
    assert select.select([descriptor], [], [], 20)[0], "A process still holds the FIFO after 20 s."
    return os.read(descriptor, 100)


def start_checks(output_directory, *names, minutes=1):
    (script_path := output_directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, script_path, f"--out={output_directory}", f"--minutes={minutes}", "--only", *names]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(EXPERIMENTS_DIRECTORY)})


def read_results(output_directory):
    results = map(json.loads, (output_directory / "results.jsonl").read_text().splitlines())
    return [{name: value for name, value in result.items() if name != "seconds"} for result in results]


@pytest.mark.parametrize(("name", "status", "exit_code"), [("passes", "passed", 0), ("mismatches", "failed", 1)])
def test_a_check_passes_only_if_all_its_results_do(tmp_path, name, status, exit_code):
    assert start_checks(tmp_path, name).wait() == exit_code
    assert read_results(tmp_path)[-1] == {"check": name, "status": status}


@pytest.mark.parametrize(("name", "status"), [("raises", "failed"), ("hangs", "timed out")])
def test_a_broken_check_keeps_its_results_and_leaves_no_process(tmp_path, fifo_descriptor, name, status):
    assert start_checks(tmp_path, name, "passes", minutes=0.15).wait() == 1
    assert read_results(tmp_path) == [
        {"check": name, "value": 1},
        {"check": name, "status": status},
        {"check": "passes", "passed": True},
        {"check": "passes", "status": "passed"},
    ]
    assert ("injected failure" in (tmp_path / "log.txt").read_text()) == (name == "raises")
    assert [read_fifo(fifo_descriptor), read_fifo(fifo_descriptor)] == [b"started", b""]


def test_no_check_starts_after_the_deadline(tmp_path):
    assert start_checks(tmp_path, "passes", minutes=0).wait() == 1
    assert read_results(tmp_path) == [{"check": "passes", "status": "not run"}]


def test_sigterm_leaves_no_process(tmp_path, fifo_descriptor):
    process = start_checks(tmp_path, "hangs")
    assert read_fifo(fifo_descriptor) == b"started"
    process.terminate()
    assert process.wait() == 143
    assert read_fifo(fifo_descriptor) == b""
