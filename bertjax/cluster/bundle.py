"""The archive uploaded to each TPU worker: the local source code, pinned requirements and the job."""

import configparser
import contextlib
import hashlib
import io
import json
import re
import shlex
import sys
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from bertjax.core.config import require

PACKAGE_DIRECTORY = Path(__file__).parents[1]
EXTRAS = ("tpu", "gcs", "sentencepiece")


@dataclass(frozen=True, kw_only=True)
class JobBundle:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(repr=False)  # Sent in the archive, so it appears in no command line or log.
    uploads: Sequence[Path]
    setup: Sequence[str]
    python: str | None  # An interpreter on the workers that already has the dependencies.

    def __post_init__(self) -> None:
        for path in self.uploads:
            require(path.exists(), f"--upload {path} does not exist.")
            require(
                not path.is_absolute() and ".." not in path.parts and path.parts[:1] not in ((), ("bertjax",)),
                f"--upload {path} must be a relative path within the current directory, and outside bertjax/.",
            )

    @property
    def job_id(self) -> str:
        """A hash of the arguments, so the same command identifies the same job from any machine."""
        return hashlib.sha256(json.dumps(list(self.arguments)).encode()).hexdigest()[:16]

    @property
    def archive_name(self) -> str:
        return f"bertjax-{self.job_id}.tar.gz"

    @property
    def remote_directory(self) -> str:
        return f".bertjax/{self.job_id}"

    @property
    def command(self) -> list[str]:
        return [self.python or "venv/bin/python", "-m", "bertjax", *self.arguments]

    def write_archive(self, directory: Path, worker_count: int) -> Path:
        coordinator_env = {"BERTJAX_COORDINATOR": "auto"} if worker_count > 1 else {}
        env = {"PYTHONUNBUFFERED": "1", "BERTJAX_ACCELERATOR": "tpu", **coordinator_env, **self.env}
        job = {"command": self.command, "env": env}
        path = directory / self.archive_name
        path.touch(0o600)
        with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
            for upload in self.uploads:
                archive.add(upload)
            archive.add(
                PACKAGE_DIRECTORY, "bertjax", filter=lambda entry: None if "__pycache__" in entry.name else entry
            )
            content, entry = json.dumps(job).encode(), tarfile.TarInfo("job.json")
            entry.size, entry.mode = len(content), 0o600
            archive.addfile(entry, io.BytesIO(content))
        return path

    def make_install_script(self) -> str:
        """A shell script for each worker. The Python of TPU images is too old, so uv installs one."""
        lines = [
            "set -e",
            *self.setup,
            "cd",
            "umask 077",
            f"mkdir -p {self.remote_directory}",
            f"cd {self.remote_directory}",
        ]
        lines += ["rm -rf bertjax", f"tar -xzf ~/{self.archive_name}"]
        if self.python is None:
            lines += [
                "test -x uv/bin/uv || python3 -m pip install --quiet --target uv uv",
                f"uv/bin/uv venv --quiet --clear --python {sys.version_info.major}.{sys.version_info.minor} venv",
                f"uv/bin/uv pip install --quiet --python venv/bin/python {shlex.join(pin_requirements())}",
            ]
        return "\n".join(lines)

    def make_worker_command(self, *arguments: object) -> str:
        """A shell command that runs `worker.py`. It is a no-op on a worker without the job installed."""
        script = f"{self.remote_directory}/bertjax/cluster/worker.py"
        return f"test ! -e {script} || python3 {script} {shlex.join(map(str, arguments))}"


def pin_requirements() -> list[str]:
    """Pin each requirement to its local version, if installed, so that a recreated slice runs the same versions."""
    pinned = []
    for requirement in _read_declared_requirements():
        name = re.split(r"[^\w.\[\],-]", requirement)[0]
        with contextlib.suppress(metadata.PackageNotFoundError):
            requirement = f"{name}=={metadata.version(name.partition('[')[0])}"
        pinned.append(requirement)
    return pinned


def _read_declared_requirements() -> list[str]:
    setup_config = configparser.ConfigParser()
    # In a clone, setup.cfg is as new as the code, and the installed metadata may not be.
    if (
        setup_config.read(PACKAGE_DIRECTORY.parent / "setup.cfg")
        and setup_config.get("metadata", "name", fallback="") == "bertjax"
    ):
        sections = [
            setup_config["options"]["install_requires"],
            *(setup_config["options.extras_require"][extra_name] for extra_name in EXTRAS),
        ]
        return [line for text in sections for line in text.splitlines() if line]
    requirements = (line.partition(";") for line in metadata.requires("bertjax") or ())
    return [
        name.strip()
        for name, _, marker in requirements
        if not marker or any(f'"{extra}"' in marker for extra in EXTRAS)
    ]
