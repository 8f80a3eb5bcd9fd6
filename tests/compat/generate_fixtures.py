"""Writes `release.tar.xz` and `expected.json` with the code of the release. From the repository's root:

    git worktree add ../release d751e42
    PYTHONPATH=../release:tests python tests/compat/generate_fixtures.py

Run it only to add a case. No file is edited after the release has written it. The host name is replaced while it runs,
and plots, which nothing reads back, are saved at a low resolution.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path
from unittest import mock

import jax
from compat import cases
from compat.input_files import write_task_files
from matplotlib.figure import Figure

import bertjax


def check_release():
    command = ["git", "-C", Path(bertjax.__file__).parent, "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not commit.startswith(cases.RELEASE_COMMIT) or commit.endswith("-dirty"):
        raise SystemExit(f"{bertjax.__file__} is at {commit}. Put a checkout of {cases.RELEASE_COMMIT} on PYTHONPATH.")


def write_unfinished_run(name):
    # These internal names are those of the release, which is the only code that this script runs on.
    from bertjax.core.errors import Interrupted
    from bertjax.training.schedule import learning_rate

    def interrupt_at_step(config, step):
        if step + 1 == cases.INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGINT)
        return learning_rate(config, step)

    with mock.patch("bertjax.training.fit.learning_rate", interrupt_at_step), contextlib.suppress(Interrupted):
        cases.execute_run(name, "unfinished")


def write_fixtures():
    """Fill the working directory, and return the values that the release computes from it."""
    write_task_files(Path("data"))
    for name, arguments in cases.VOCABULARIES.items():
        bertjax.vocab(text=cases.CORPUS["text"], out=cases.VOCABULARY_PATHS[name], **arguments)
    for name, arguments in cases.STORES.items():
        bertjax.prepare(out=f"stores/{name}", **arguments)
    metrics = {name: cases.select_metrics(cases.execute_run(name)) for name in cases.RUNS}
    for name in cases.UNFINISHED_RUNS:
        write_unfinished_run(name)
    return {
        "token_ids": {name: cases.tokenize_texts(name) for name in cases.VOCABULARY_PATHS},
        "stores": {name: cases.inspect_store(name) for name in cases.STORES},
        "metrics": metrics,
        "losses": {name: cases.read_losses(f"runs/{name}") for name in cases.UNFINISHED_RUNS},
        "predictions": {name: cases.compute_predictions(name) for name in cases.RUNS},
        "study": {"cells": cases.execute_study([])},
    }


def write_archive(directory):
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(cases.ARCHIVE_PATH, "w:xz", format=tarfile.GNU_FORMAT) as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


def format_expected_values(expected):
    """JSON with one line for each case."""
    sections = []
    for section, values in expected.items():
        lines = ",\n".join(f'    "{name}": {json.dumps(value)}' for name, value in values.items())
        sections.append(f'  "{section}": {{\n{lines}\n  }}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main():
    check_release()
    jax.config.update("jax_num_cpu_devices", cases.DEVICE_COUNT)
    directory, save_figure = Path(cases.GENERATION_DIRECTORY), Figure.savefig
    directory.mkdir()
    try:
        with (
            contextlib.chdir(directory),
            mock.patch("socket.gethostname", return_value=cases.HOST_NAME),
            mock.patch.object(Figure, "savefig", lambda *args, **kwargs: save_figure(*args, **kwargs | {"dpi": 10})),
        ):
            expected = write_fixtures()
        write_archive(directory)
        cases.EXPECTED_PATH.write_text(format_expected_values(expected), "utf-8")
    finally:
        shutil.rmtree(directory)  # The tests must not find the original files at the stored paths.


if __name__ == "__main__":
    main()
