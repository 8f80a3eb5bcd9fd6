"""Times each command and the equivalent Python call, on inputs at scale 1 and scale 10.

    python experiments/timings.py --text books/ --table SST-2/train.tsv

--text is a corpus of 20 MB or more, and --table has at least 20,000 rows of a text and a label. A command's time
runs from the start of its process to its end. The Python calls share one process, as in a notebook, and each is timed
the first time. --peer also times peers/transformers_jobs.py in both ways. Prints a JSON line for each.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from peers import transformers_jobs

import bertjax
from bertjax.data.labeled.splits import read_splits
from bertjax.data.labeled.table_writer import open_table_writer
from bertjax.data.readers import read_documents

CHARACTERS, ROWS, STEPS = 2_000_000, 2000, 20  # The sizes at scale 1.
LIBRARIES = {"bertjax": bertjax, "peer": transformers_jobs}
PROGRAMS = {"bertjax": ["-m", "bertjax"], "peer": [transformers_jobs.__file__]}


def write_inputs(text: Path, table: Path, scale: int) -> list[str]:
    """Write text.jsonl and table.csv, and return the table's texts."""
    remaining_length = scale * CHARACTERS
    with open_table_writer(Path("text.jsonl"), ["text"]) as write_row:
        for document in read_documents(text):
            write_row({"text": (excerpt := document.text[: min(remaining_length, CHARACTERS // 20)])})
            if (remaining_length := remaining_length - len(excerpt)) <= 0:
                break
    splits = read_splits("classify", table)
    examples = splits[splits.names[0]][: scale * ROWS]
    with open_table_writer(Path("table.csv"), ["text", "label"]) as write_row:
        for example in examples:
            write_row({"text": example.text, "label": example.label})
    return [example.text for example in examples]


def jobs(scale: int, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    vocab, store, run, tuned = (f"{folder}/{name}" for name in ("vocab", "store", "run", "tuned"))
    yield "vocab", {"text": "text.jsonl", "size": 4096, "out": vocab}
    yield "prepare", {"text": "text.jsonl", "vocab": vocab, "out": store}
    yield "inspect", {"store": store}
    yield (
        "pretrain",
        {"store": store, "recipe": "bert_tiny_fast", "set": f"train.steps={scale * STEPS}", "workdir": run},
    )
    yield "finetune", {"task": "classify", "data": "table.csv", "init": run, "set": "train.epochs=1", "workdir": tuned}
    yield "evaluate", {"task": "classify", "data": "table.csv", "model": tuned}
    yield "predict", {"model": tuned, "input": "table.csv", "out": f"{folder}/labels.csv"}
    yield "export", {"model": tuned, "out": f"{folder}/exported"}


def command(who: str, name: str, arguments: dict[str, Any]) -> None:
    flags = [f"--{flag}={value}" for flag, value in arguments.items()]
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if who == "peer" else {}  # bertjax sets this itself.
    command_line = [sys.executable, *PROGRAMS[who], name, *flags]
    subprocess.run(command_line, check=True, stdout=subprocess.DEVNULL, env=os.environ | huge_pages)


def calls(who: str, scale: int, texts: list[str]) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yield each job's name, its interface and the call to time."""
    os.environ["XDG_CACHE_HOME"] = str(Path("command_cache").resolve())  # Start with an empty compilation cache.
    for name, arguments in jobs(scale, f"{who}_command"):
        if hasattr(LIBRARIES[who], name):
            yield name, "command", partial(command, who, name, arguments)
    os.environ["XDG_CACHE_HOME"] = str(Path("python_cache").resolve())
    for name, arguments in jobs(scale, f"{who}_python"):
        if hasattr(LIBRARIES[who], name):
            yield name, "python", partial(getattr(LIBRARIES[who], name), **arguments)
    for method in ("tokenize", "embed", "features", "predict"):
        yield f"load().{method}", "python", partial(getattr(LIBRARIES[who].load(f"{who}_python/tuned"), method), texts)


def report(who: str, scale: int, what: str, through: str, work: Callable[[], Any]) -> None:
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        work()
    seconds = round(time.perf_counter() - start_time, 2)
    print(json.dumps({"who": who, "what": what, "through": through, "scale": scale, "seconds": seconds}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--table", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--peer", action="store_true", help="needs torch, transformers and accelerate")
    args = parser.parse_args()
    for name in ("--help", "recipes"):
        report("bertjax", 1, name, "command", partial(command, "bertjax", name, {}))
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            texts = write_inputs(args.text, args.table, scale)
            for who in LIBRARIES if args.peer else ["bertjax"]:
                for call in calls(who, scale, texts):
                    report(who, scale, *call)


if __name__ == "__main__":
    main()
