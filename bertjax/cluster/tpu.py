"""Supervises a job on a Cloud TPU slice: acquires the slice, starts the job on every worker, and polls it."""

import json
import secrets
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax.cluster.bundle import JobBundle
from bertjax.cluster.command import GRACE_SECONDS, JobError, combine_exit_codes, raise_unless_restartable
from bertjax.cluster.gcloud import GcloudError, SliceStatus, TpuSlice, run_gcloud
from bertjax.cluster.worker import BUSY_EXIT_CODE, STATUS_PREFIX
from bertjax.core.config import require
from bertjax.core.errors import RESTART_EXIT_CODE
from bertjax.core.log import log_info
from bertjax.core.temporary import create_temporary_directory

POLL_INTERVAL_SECONDS = 30.0
RETRY_TIMEOUT_SECONDS = 3600.0  # For a transient slice state, or for repeated gcloud errors.
PEER_GRACE_SECONDS = 60  # From SIGTERM to SIGKILL, for workers whose peer has stopped.

QUEUED_STATES = {"ACCEPTED", "WAITING_FOR_RESOURCES"}  # Queueing can take days, and is not billed.
TRANSIENT_STATES = {
    *("CREATING", "PROVISIONING", "ACTIVE", "SUSPENDING", "DELETING"),
    *("STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "STOPPING"),
}
PREEMPTED_STATES = {"PREEMPTED", "TERMINATED", "SUSPENDED"}  # Terminal states: the slice must be recreated.


@dataclass
class TpuSupervisor:
    tpu_slice: TpuSlice
    bundle: JobBundle
    max_restarts: int
    keep_slice: bool

    restart_count: int = 0
    has_created_slice: bool = False  # By this invocation, not by an earlier one for the same job.
    has_started_job: bool = False
    replacement_deadline: float | None = None  # Set by the first failed request for a replacement slice.

    def render_script(self) -> str:
        tpu_slice, bundle = self.tpu_slice, self.bundle
        steps = {
            "Look for the slice, now and before each look at the job.": tpu_slice.make_list_commands(),
            "Create it if it is absent, and again after a preemption.": [tpu_slice.make_create_command(bundle.job_id)],
            "If the job is not running there already, install it once the slice is READY.": [
                tpu_slice.make_ssh_command(bundle.make_worker_command("stop", PEER_GRACE_SECONDS)),
                tpu_slice.make_upload_command(Path(bundle.archive_name)),
                tpu_slice.make_ssh_command(bundle.make_install_script()),
            ],
            "Start the job, detached.": [tpu_slice.make_ssh_command(bundle.make_worker_command("start", "ATTEMPT"))],
            f"Read its log and exit code every {POLL_INTERVAL_SECONDS:g} seconds.": [
                tpu_slice.make_ssh_command(bundle.make_worker_command("status"))
            ],
            "At the end, delete the slice if this job created it.": []
            if self.keep_slice
            else [tpu_slice.make_delete_command(tpu_slice.queued)],
        }
        lines = [f"# Each worker runs: {json.dumps(shlex.join(bundle.command), ensure_ascii=False)}"]
        lines += [
            f"# {bundle.archive_name} holds the code, that command and its variables: {', '.join(bundle.env) or '-'}"
        ]
        for description, commands in steps.items():
            lines += ["", f"# {description}", *map(shlex.join, commands)] if commands else []
        return "\n".join(lines)

    def run_with_restarts(self) -> dict[str, Any]:
        slice_status = self.tpu_slice.get_status()
        accelerator_type = slice_status.node_spec.get("acceleratorType", self.tpu_slice.accelerator_type).rpartition(
            "/"
        )[2]
        require(
            accelerator_type == self.tpu_slice.accelerator_type,
            f"The slice {self.tpu_slice.name} exists and is a {accelerator_type}. "
            "Choose another --name or --accelerator_type.",
        )
        try:
            self._supervise_job(slice_status)
        except KeyboardInterrupt:
            log_info("Stopping the job after it saves. A second Ctrl-C leaves the job and the slice unchanged.")
            self._stop_job(GRACE_SECONDS)
            self._release_slice()
            raise
        except JobError:
            self._release_slice()
            raise
        return {"slice": self.tpu_slice.name, "restarts": self.restart_count, "deleted": self._release_slice()}

    def _supervise_job(self, slice_status: SliceStatus) -> None:
        while True:
            slice_status = self._acquire_slice(slice_status)
            exit_code = self._run_attempt(slice_status.worker_count)
            if exit_code == 0:
                return
            raise_unless_restartable(exit_code, self.restart_count, self.max_restarts)
            self.restart_count += 1
            log_info(f"The job was cut short. Restart {self.restart_count} of {self.max_restarts}.")
            slice_status = self._get_slice_status()

    def _acquire_slice(self, slice_status: SliceStatus) -> SliceStatus:
        """Create, start or replace the slice as its state requires, and wait until it is READY."""
        tpu_slice, previous_state, state_start_time = self.tpu_slice, None, 0.0
        # A slice that was stopped or deleted before this invocation may be started or created again.
        is_initial_state = not self.has_started_job
        is_replacing = is_create_pending = False
        self.replacement_deadline = None
        while (state := slice_status.state) != "READY":
            if state != previous_state:
                previous_state, state_start_time = state, time.monotonic()
                log_info(f"{tpu_slice.name} is {state}.")
            request_state = slice_status.queued_resource.get("state", {})
            is_stopped_by_user = state in ("ABSENT", "STOPPED") or (
                state == "SUSPENDED" and request_state.get("stateInitiator") == "USER"
            )
            if state == "ABSENT" and is_create_pending:  # A failed `create` leaves no slice, or removes it later.
                is_create_pending = not self._try_replacement(slice_status)
            elif is_stopped_by_user and not is_initial_state:
                raise JobError(f"Someone stopped or removed {tpu_slice.name}. The same command resumes the job.")
            elif state == "ABSENT":
                self.has_created_slice = True
                run_gcloud(tpu_slice.make_create_command(self.bundle.job_id))
            elif state == "STOPPED":
                run_gcloud(tpu_slice.make_command("tpu-vm", "start", tpu_slice.name))
            elif state in PREEMPTED_STATES:
                is_replacing, is_create_pending = True, not self._try_replacement(slice_status)
            elif state == "FAILED":
                reason = request_state.get("failedData", {}).get("error", {}).get("message", "no reason is given")
                message = f"The request for {tpu_slice.name} failed: {reason}"
                # This invocation's first request may be invalid.
                if not (is_replacing or self.has_started_job or is_initial_state):
                    raise JobError(message)
                if is_initial_state:
                    log_info(message)
                else:
                    self._record_replacement_failure(message)
                is_create_pending = not self._try_replacement(slice_status)
            elif state not in QUEUED_STATES | TRANSIENT_STATES or (
                state in TRANSIENT_STATES and time.monotonic() - state_start_time > RETRY_TIMEOUT_SECONDS
            ):
                raise JobError(
                    f"{tpu_slice.name} is {state}, and is not becoming READY. Inspect it in the Cloud console."
                )
            is_initial_state = is_initial_state and state in ("STOPPING", "SUSPENDING", "DELETING")
            time.sleep(POLL_INTERVAL_SECONDS)
            slice_status = self._get_slice_status()
        return slice_status

    def _try_replacement(self, slice_status: SliceStatus) -> bool:
        """Delete the slice, if it exists, and request another. Returns whether gcloud accepted the request."""
        exists = slice_status.state != "ABSENT"
        if exists and slice_status.job_id != self.bundle.job_id:
            raise JobError(
                f"{self.tpu_slice.name} is {slice_status.state}, and is not this job's to delete. "
                "Delete it manually or choose another --name, then rerun the command to resume."
            )
        self.has_created_slice = True
        try:
            if exists:
                run_gcloud(self.tpu_slice.make_delete_command(bool(slice_status.queued_resource)))
            run_gcloud(self.tpu_slice.make_create_command(self.bundle.job_id))
        except GcloudError as error:
            self._record_replacement_failure(str(error))
            return False
        return True

    def _record_replacement_failure(self, message: str) -> None:
        """Count one restart per `RETRY_TIMEOUT_SECONDS` of failed requests, and raise `JobError` after the last.

        The error's code is ignored: a zone without capacity reports RESOURCE_EXHAUSTED, and sometimes INTERNAL.
        """
        now = time.monotonic()
        if self.replacement_deadline is None:
            self.replacement_deadline = now + RETRY_TIMEOUT_SECONDS
        elif now > self.replacement_deadline:
            if self.restart_count >= self.max_restarts:
                raise JobError(
                    f"{message}\nNo replacement for {self.tpu_slice.name} was allocated "
                    f"within --restarts {self.max_restarts}. "
                    "The same command resumes the job, also in another --zone.",
                    RESTART_EXIT_CODE,
                )
            self.restart_count += 1
            self.replacement_deadline = now + RETRY_TIMEOUT_SECONDS
            log_info(f"No replacement has been allocated yet. Restart {self.restart_count} of {self.max_restarts}.")
        log_info(f"{message}\nRetrying the request.")

    def _run_attempt(self, worker_count: int) -> int:
        """Start the job or attach to it, and poll until it has an exit code."""
        try:
            if self.has_started_job or self._fetch_initial_exit_codes(worker_count) != [None] * worker_count:
                self._start_job(worker_count)
            else:
                log_info("The job is running already.")
        except GcloudError as error:
            if error.status == BUSY_EXIT_CODE:
                self.keep_slice = True
                raise JobError(f"Another job is running on {self.tpu_slice.name}. Choose another --name.", 2) from None
            if not self.has_started_job and self._get_slice_status().state == "READY":
                self.keep_slice |= not self.has_created_slice  # The job may be running there.
                raise
            log_info(str(error))  # The slice was preempted, or the error may be transient.
            self.has_started_job = True
            return RESTART_EXIT_CODE
        self.has_started_job = True

        while True:
            try:
                exit_codes = _retry_until_timeout(lambda: self._poll_exit_codes(worker_count))
            except GcloudError:
                self.keep_slice = True  # The job may still be running, with only this machine disconnected.
                raise
            exit_code = combine_exit_codes(exit_code for exit_code in exit_codes if exit_code is not None)
            if exit_code or None not in exit_codes:
                return exit_code
            time.sleep(POLL_INTERVAL_SECONDS)

    def _fetch_initial_exit_codes(self, worker_count: int) -> list[int | None]:
        """A new slice may reject ssh connections at first. Retry, because it may have been queued for days."""
        try:
            return self._fetch_exit_codes(worker_count)
        except GcloudError as error:
            log_info(f"{error}\nRetrying.")
            return _retry_until_timeout(lambda: self._poll_exit_codes(worker_count), RETRY_TIMEOUT_SECONDS / 6)

    def _poll_exit_codes(self, worker_count: int) -> list[int | None]:
        return (
            self._fetch_exit_codes(worker_count)
            if self.tpu_slice.get_status().state == "READY"
            else [RESTART_EXIT_CODE]
        )

    def _start_job(self, worker_count: int) -> None:
        log_info(f"Installing on {worker_count} worker{'s' * (worker_count > 1)}.")
        self.tpu_slice.run_on_workers(self.bundle.make_worker_command("stop", PEER_GRACE_SECONDS))
        with create_temporary_directory("bertjax-bundle-") as directory:
            run_gcloud(self.tpu_slice.make_upload_command(self.bundle.write_archive(directory, worker_count)))
        self.tpu_slice.run_on_workers(self.bundle.make_install_script())
        self.tpu_slice.run_on_workers(self.bundle.make_worker_command("start", secrets.token_hex(8)))
        log_info("Started. The job continues if this terminal closes, and the same command reattaches to it.")

    def _fetch_exit_codes(self, worker_count: int) -> list[int | None]:
        """Each worker's exit code, or None while it runs. Prints the log lines written since the last call."""
        outputs, exit_codes = self.tpu_slice.run_on_workers(self.bundle.make_worker_command("status")), []
        for worker_index in range(worker_count):
            _, separator, response = outputs.get(worker_index, "").rpartition(STATUS_PREFIX)
            status: dict[str, Any] = (
                json.loads(response.partition("\n")[0]) if separator else {"code": RESTART_EXIT_CODE, "log": ""}
            )
            for line in filter(str.strip, status["log"].splitlines()):
                log_info(f"[{worker_index}] {line}")
            exit_codes.append(status["code"])
        return exit_codes

    def _get_slice_status(self) -> SliceStatus:
        return _retry_until_timeout(self.tpu_slice.get_status)

    def _stop_job(self, grace_seconds: int) -> None:
        try:
            if (slice_status := self.tpu_slice.get_status()).state == "READY":
                self.tpu_slice.run_on_workers(self.bundle.make_worker_command("stop", grace_seconds))
                self._fetch_exit_codes(slice_status.worker_count)
        except GcloudError as error:
            log_info(str(error))

    def _release_slice(self) -> bool:
        """Whether the slice was deleted."""
        name = self.tpu_slice.name
        try:
            slice_status = self.tpu_slice.get_status()
            if slice_status.job_id == self.bundle.job_id and not self.keep_slice:
                log_info(f"Deleting {name}.")
                run_gcloud(self.tpu_slice.make_delete_command(bool(slice_status.queued_resource)))
                return True
            if slice_status.state != "ABSENT":
                log_info(
                    f"{name} was not deleted, and may be billed until you run: "
                    f"{shlex.join(self.tpu_slice.make_delete_command(bool(slice_status.queued_resource)))}"
                )
        except GcloudError as error:
            log_info(
                f"{error}\n{name} may still exist, and be billed until you run: "
                f"{shlex.join(self.tpu_slice.make_delete_command(self.tpu_slice.queued))}"
            )
        return False


def _retry_until_timeout[Result](operation: Callable[[], Result], timeout_seconds: float | None = None) -> Result:
    deadline = time.monotonic() + (RETRY_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds)
    while True:
        try:
            return operation()
        except GcloudError as error:
            if time.monotonic() > deadline:
                raise
            log_info(f"{error}\nRetrying in {POLL_INTERVAL_SECONDS:g} s.")
            time.sleep(POLL_INTERVAL_SECONDS)
