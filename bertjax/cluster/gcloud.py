"""Builds and runs the `gcloud compute tpus` commands for one slice, and parses its status."""

import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.cluster.command import JobError, find_executable
from bertjax.core.config import require
from bertjax.core.temporary import create_temporary_directory

JOB_LABEL = "bertjax-job"
RUNTIME_VERSIONS = {
    **{"v2": "tpu-ubuntu2204-base", "v3": "tpu-ubuntu2204-base", "v4": "tpu-ubuntu2204-base"},
    **{"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"},
}
GCLOUD_TIMEOUT_SECONDS = 3600  # Creating a large slice takes many minutes.


class GcloudError(JobError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class SliceStatus(NamedTuple):
    """The API's records of a slice. A record that does not exist is an empty dict."""

    queued_resource: dict[str, Any]
    node: dict[str, Any]

    @property
    def node_spec(self) -> dict[str, Any]:
        return (
            self.queued_resource.get("tpu", {}).get("nodeSpec", [{}])[0].get("node", {})
            if self.queued_resource
            else self.node
        )

    @property
    def job_id(self) -> str | None:
        """The job that created it."""
        return self.node_spec.get("labels", {}).get(JOB_LABEL)

    @property
    def state(self) -> str:
        """The state of the queued resource until it is ACTIVE, and then that of the node."""
        if (
            self.queued_resource
            and (state := self.queued_resource.get("state", {}).get("state", "STATE_UNSPECIFIED")) != "ACTIVE"
        ):
            return state
        if self.node:
            return self.node.get("state", "STATE_UNSPECIFIED")
        return "ACTIVE" if self.queued_resource else "ABSENT"

    @property
    def worker_count(self) -> int:
        return len(self.node["networkEndpoints"])


@dataclass(frozen=True, kw_only=True)
class TpuSlice:
    name: str
    zone: str
    project: str | None
    accelerator_type: str
    runtime: str | None
    queued: bool
    spot: bool
    internal_ip: bool
    create_flags: Sequence[str]

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"\w+-\d+", self.accelerator_type) and self.runtime_version,
            f"--accelerator_type {self.accelerator_type} is not known. Write it as in v5litepod-16, with one of "
            f"{', '.join(RUNTIME_VERSIONS)}, or give its --runtime. TPU7x runs through `bertjax launch gke`.",
        )
        for flag in self.create_flags:
            require(
                flag.startswith("--") and not flag.startswith("--labels"),
                f"--create_flag {flag.partition('=')[0]} must be a flag of gcloud's, as in "
                "--create_flag=--network=lab, and not --labels, which marks the slice as this job's.",
            )

    @property
    def runtime_version(self) -> str | None:
        return self.runtime or RUNTIME_VERSIONS.get(self.accelerator_type.partition("-")[0])

    def make_command(self, *arguments: str) -> list[str]:
        project = [f"--project={self.project}"] if self.project else []
        return ["gcloud", "compute", "tpus", *arguments, f"--zone={self.zone}", *project, "--quiet"]

    def make_list_commands(self) -> list[list[str]]:
        """Uses `list`, because `describe` fails identically for an absent slice and a connection error."""
        return [self.make_command(group, "list", "--format=json") for group in ("queued-resources", "tpu-vm")]

    def make_create_command(self, job_id: str) -> list[str]:
        flags = [
            f"--accelerator-type={self.accelerator_type}",
            f"--labels={JOB_LABEL}={job_id}",
            *["--spot"] * self.spot,
        ]
        if self.queued:
            flags += [f"--node-id={self.name}", f"--runtime-version={self.runtime_version}"]
            return self.make_command("queued-resources", "create", self.name, *flags, *self.create_flags)
        return self.make_command(
            "tpu-vm", "create", self.name, *flags, f"--version={self.runtime_version}", *self.create_flags
        )

    def make_delete_command(self, queued: bool) -> list[str]:
        if queued:
            return self.make_command("queued-resources", "delete", self.name, "--force")
        return self.make_command("tpu-vm", "delete", self.name)

    def make_upload_command(self, path: Path) -> list[str]:
        return self.make_command("tpu-vm", "scp", str(path), f"{self.name}:{path.name}", *self._all_workers_flags)

    def make_ssh_command(self, script: str) -> list[str]:
        return self.make_command("tpu-vm", "ssh", self.name, *self._all_workers_flags, f"--command={script}")

    @property
    def _all_workers_flags(self) -> list[str]:
        return ["--worker=all", *["--internal-ip"] * self.internal_ip]

    def get_status(self) -> SliceStatus:
        responses = (json.loads(run_gcloud(command) or "[]") for command in self.make_list_commands())
        return SliceStatus(
            *(
                next((record for record in records if record["name"].endswith(f"/{self.name}")), {})
                for records in responses
            )
        )

    def run_on_workers(self, script: str) -> dict[int, str]:
        """The output of `script` by worker index. It is read from files, because one stream would interleave it."""
        with create_temporary_directory("bertjax-gcloud-") as directory:
            # gcloud 528 checks that --output-directory exists, but always writes to ./None.
            (log_directory := directory / "None").mkdir()

            def read_outputs() -> dict[int, str]:
                return {int(path.stem): path.read_text(errors="replace") for path in log_directory.glob("*.log")}

            try:
                run_gcloud([*self.make_ssh_command(script), f"--output-directory={log_directory}"], cwd=directory)
            except GcloudError as error:
                worker_outputs = dict.fromkeys(text.strip()[-2000:] for text in read_outputs().values())
                raise GcloudError("\n".join([str(error), *worker_outputs]).strip(), error.status) from None
            return read_outputs()


def run_gcloud(command: Sequence[str], cwd: Path | None = None) -> str:
    gcloud, command_name = find_executable("gcloud", "Install the Google Cloud CLI"), " ".join(command[:5])
    try:
        result = subprocess.run(
            [gcloud, *command[1:]],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=GCLOUD_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise GcloudError(f"`{command_name}` timed out after {GCLOUD_TIMEOUT_SECONDS} seconds.") from None
    if result.returncode:
        raise GcloudError(f"`{command_name}` failed: {result.stderr.strip()[-2000:]}", result.returncode)
    return result.stdout
