"""The TPU supervisor, tested against a fake gcloud whose workers are directories."""

import json
import re
import shlex
import shutil
import stat
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from cluster import fake_gcloud
from tiny_model import QUICK, write_topics

import bertjax
from bertjax.cluster import bundle, gcloud, tpu
from bertjax.cluster.command import JobError
from bertjax.core.errors import ConfigError

COMMAND = ["pretrain", "--store", "gs://b/store", "--workdir=gs://b/run"]
SLICE = {"name": "bert", "zone": "z", "accelerator_type": "v5litepod-16"}
QUEUE = ["CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING/CREATING", "ACTIVE", "ACTIVE/READY"]


class Cloud:
    def __init__(self, folder, trainer):
        self.folder, self.trainer = folder, trainer
        folder.mkdir()
        (folder / "gcloud").write_text(f"#!{sys.executable} -IS\n" + Path(fake_gcloud.__file__).read_text())
        (folder / "gcloud").chmod(0o755)
        (folder / "python3").symlink_to(sys.executable)
        self.values = {"slice": None, "life": [], "lives": [["READY"]], "workers": 1, "failures": {}, "calls": []}
        self.set()

    def set(self, **values):
        (self.folder / "cloud.json").write_text(json.dumps(self.values | values))

    def already_has(self, *life, queued=False, labels=None):
        self.set(slice={"name": "bert", "type": "v5litepod-16", "labels": labels or {}, "queued": queued}, life=life)

    def launch(self, command=COMMAND, **options):
        try:
            return bertjax.launch("tpu", command, **SLICE | {"python": str(self.trainer.path)} | options)
        finally:
            self.values = json.loads((self.folder / "cloud.json").read_text())

    def changes(self):
        return " ".join(call[3] for call in self.values["calls"] if call[3] in ("create", "delete", "start"))


@pytest.fixture
def cloud(tmp_path, trainer, monkeypatch):
    cloud = Cloud(tmp_path / "cloud", trainer)
    monkeypatch.setenv("PATH", str(cloud.folder), prepend=":")
    assert shutil.which("gcloud") == str(cloud.folder / "gcloud")
    monkeypatch.setattr(tpu, "POLL_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(tpu, "RETRY_TIMEOUT_SECONDS", 60)
    yield cloud
    fake_gcloud.power_off(cloud.folder, wipe=False)


@pytest.fixture
def interrupt(monkeypatch):
    """Raises in the supervisor when it logs the trainer's first line."""

    def schedule_error(error):
        pending = [error]

        def raise_on_first_line(message):
            if "turn 0" in message and pending:
                raise pending.pop()

        monkeypatch.setattr(tpu, "log_info", raise_on_first_line)

    return schedule_error


def test_queued_spot_slice_is_recreated_after_preemption_and_deleted_on_exit(cloud, trainer, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hush-1")
    preemption_states = ["job", "SUSPENDING/DELETING", "SUSPENDED by SERVICE"]
    cloud.set(lives=[QUEUE + preemption_states, ["ACTIVE/READY"]], workers=2, twice=1)
    trainer.plan("run run", "0 0")
    options = {"queued": True, "spot": True, "project": "p", "env": ["HF_TOKEN", "OTHER=hush-2"]}
    command = [*COMMAND, *trainer.awkward]
    dry_run_output = cloud.launch(command, **options, dry_run=True)["text"]
    assert not cloud.values["calls"]

    assert cloud.launch(command, **options) == {"slice": "bert", "restarts": 1, "deleted": True}
    assert cloud.changes() == "create delete create delete"
    for worker in (0, 1):
        assert trainer.turns(worker) == 2
        assert trainer.arguments(worker, 1) == ["-m", "bertjax", *command]
        expected_env = {
            "BERTJAX_COORDINATOR": "auto",
            "BERTJAX_ACCELERATOR": "tpu",
            "HF_TOKEN": "hush-1",
            "OTHER": "hush-2",
        }
        assert expected_env.items() <= trainer.env(worker, 1).items()
    log = capsys.readouterr().err
    assert log.count("[1] turn 1 of process 1") == 1
    assert "hush" not in log + dry_run_output + json.dumps(cloud.values["calls"])

    # The dry run printed exactly these calls, except for temporary directories and the attempt id.
    actual_calls = {
        re.sub(r"/\S*/(?=bertjax-)| --output-directory=\S+", "", " ".join(call)) for call in cloud.values["calls"]
    }
    expected_calls = " ".join(shlex.split(re.sub(r"(?m)^#.*", "", dry_run_output))).split("gcloud ")[1:]
    assert {re.sub(r"start \w+", "start ATTEMPT", call) for call in actual_calls} == {
        call.strip() for call in expected_calls
    }


@pytest.mark.parametrize(
    ("queued", "loss", "changes"),
    [
        (False, ["PREEMPTED"], "create delete create create delete"),
        (False, ["REPAIRING", "RESTARTING", "READY"], "create delete"),
        (False, ["TERMINATED"], "create delete create create delete"),
        (False, ["REIMAGING", "READY"], "create delete"),
        (True, ["ACTIVE/PREEMPTED"], "create delete create delete"),
    ],
)
def test_job_resumes_after_its_workers_are_lost(cloud, trainer, queued, loss, changes):
    ready = "ACTIVE/READY" if queued else "READY"
    create_failures = {"tpu-vm create": [False, True]}
    cloud.set(lives=[["CREATING", ready, "job", *loss], [ready]], failures=create_failures)
    trainer.plan("run", "0")
    assert cloud.launch(queued=queued)["restarts"] == 1
    assert (cloud.changes(), trainer.turns()) == (changes, 2)


@pytest.mark.parametrize(
    ("life", "message", "changes"),
    [
        (["ACCEPTED", "FAILED"], "failed: No quota", "create delete"),
        (["ACCEPTED", "SUSPENDING", "SUSPENDED by USER"], "Someone stopped or removed", "create delete"),
        (["ACCEPTED", "DELETING", "ABSENT"], "Someone stopped or removed", "create"),
        (["ACTIVE/STOPPING", "ACTIVE/STOPPED"], "Someone stopped or removed", "create delete"),
        (["ACTIVE/DELETING", "ABSENT"], "Someone stopped or removed", "create"),
        (["STATE_UNSPECIFIED"], "is STATE_UNSPECIFIED", "create delete"),
        *[
            ([f"ACTIVE/{state}"], f"is {state}", "create delete")
            for state in ("HIDING", "HIDDEN", "UNHIDING", "UNKNOWN")
        ],
    ],
)
def test_unrecoverable_slice_state_raises(cloud, life, message, changes):
    cloud.set(lives=[life])
    with pytest.raises(JobError, match=message):
        cloud.launch(queued=True)
    assert cloud.changes() == changes


@pytest.mark.parametrize(
    ("queued", "failed_requests", "expected_changes"),
    [
        (True, [["PROVISIONING", "FAILED 8"], ["FAILED 8"]], "create delete " * 4),
        (False, [["no capacity", "CREATING", "DELETING", "ABSENT"]], "create delete create create delete"),
    ],
)
def test_a_replacement_request_is_retried_when_the_zone_has_no_capacity(
    cloud, trainer, queued, failed_requests, expected_changes
):
    ready, preempted = ("ACTIVE/READY", "SUSPENDED by SERVICE") if queued else ("READY", "PREEMPTED")
    cloud.set(lives=[[ready, "job", preempted], *failed_requests, [ready]])
    trainer.plan("run", "0")
    assert cloud.launch(queued=queued, spot=True) == {"slice": "bert", "restarts": 1, "deleted": True}
    assert (cloud.changes(), trainer.turns()) == (expected_changes.strip(), 2)


def test_failed_replacement_requests_use_every_restart_before_the_launch_ends(cloud, monkeypatch):
    monkeypatch.setattr(tpu, "RETRY_TIMEOUT_SECONDS", 0)
    job_id = bundle.JobBundle(arguments=COMMAND, env={}, uploads=[], setup=[], python=None).job_id
    cloud.values["lives"] = [["FAILED 8"]] * 5
    cloud.already_has("SUSPENDED by SERVICE", queued=True, labels={gcloud.JOB_LABEL: job_id})
    with pytest.raises(JobError, match=r"(?s)no more capacity.*--restarts 2") as raised:
        cloud.launch(queued=True, spot=True, restarts=2)
    assert (raised.value.exit_code, cloud.changes()) == (42, "delete" + " create delete" * 4)


def test_a_failed_request_of_an_earlier_launch_is_replaced_once(cloud):
    job_id = bundle.JobBundle(arguments=COMMAND, env={}, uploads=[], setup=[], python=None).job_id
    cloud.values["lives"] = [["FAILED"]]
    cloud.already_has("FAILED 8", queued=True, labels={gcloud.JOB_LABEL: job_id})
    with pytest.raises(JobError, match="No quota"):
        cloud.launch(queued=True)
    assert cloud.changes() == "delete create delete"


def test_only_queued_states_have_no_timeout(cloud, monkeypatch):
    monkeypatch.setattr(tpu, "RETRY_TIMEOUT_SECONDS", 0.01)
    cloud.set(lives=[["WAITING_FOR_RESOURCES"] * 3 + ["PROVISIONING"]])
    with pytest.raises(JobError, match="is PROVISIONING"):
        cloud.launch(queued=True)


def test_preexisting_slice_is_started_and_used_but_never_deleted(cloud, trainer):
    cloud.already_has("STOPPING", "STOPPED")
    trainer.plan("0")
    assert not cloud.launch(env=["A=b"])["deleted"]
    assert cloud.changes() == "start"
    assert "BERTJAX_COORDINATOR" not in trainer.env()  # A single worker needs no coordinator.
    home_directory = cloud.folder / "workers" / "0"
    private_files = [*home_directory.glob("*.tar.gz"), *home_directory.glob(".bertjax/*/job.json")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private_files] == [0o600, 0o600]

    cloud.already_has("PREEMPTED", labels={gcloud.JOB_LABEL: "another"})
    with pytest.raises(JobError, match="not this job's to delete"):
        cloud.launch()
    with pytest.raises(ConfigError, match="is a v5litepod-16"):
        cloud.launch(accelerator_type="v4-8")
    assert cloud.changes() == "start"


@pytest.mark.parametrize(
    ("plan", "code", "turns"),
    [
        (["134 2"], 2, 1),
        (["kill run", "42 42"], 42, 2),
        (["1 run"], 1, 1),
        (["143 143", "255 255"], 255, 2),
    ],
)
def test_restarts_are_bounded_and_only_for_restartable_exit_codes(cloud, trainer, monkeypatch, plan, code, turns):
    monkeypatch.setattr(tpu, "POLL_INTERVAL_SECONDS", 0.3)
    cloud.set(workers=2)
    trainer.plan(*plan)
    with pytest.raises(JobError, match=f"code {code}") as raised:
        cloud.launch(restarts=1)
    assert (raised.value.exit_code, trainer.turns(1), cloud.changes()) == (code, turns, "create delete")


def test_keyboard_interrupt_saves_before_slice_deletion(cloud, trainer, interrupt):
    trainer.plan("run")
    interrupt(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cloud.launch()
    assert (trainer.saved(), cloud.changes()) == (True, "create delete")


def test_job_survives_supervisor_exit_and_same_command_reattaches(cloud, trainer, interrupt, monkeypatch):
    trainer.plan("run")
    interrupt(SystemExit)
    with pytest.raises(SystemExit):
        cloud.launch()
    with pytest.raises(JobError, match="Another job is running"):
        cloud.launch([*COMMAND, "--recipe=bert_large"])
    cloud.set(failures={"tpu-vm ssh": [True, True]})
    with monkeypatch.context() as patch, pytest.raises(JobError, match="unavailable"):
        patch.setattr(tpu, "RETRY_TIMEOUT_SECONDS", 0)
        cloud.launch()
    assert cloud.changes() == "create"

    cloud.set(failures={"tpu-vm ssh": [True, False, True, True], "tpu-vm list": [False, True]})
    monkeypatch.setattr(
        tpu, "log_info", lambda message: "running already" in message and (trainer.folder / "finish").touch()
    )
    assert cloud.launch() == {"slice": "bert", "restarts": 0, "deleted": True}
    assert (trainer.turns(), trainer.saved()) == (1, False)


@pytest.mark.parametrize(
    ("options", "message", "changes"),
    [
        ({"create_flag": ["--runtime-version=v"]}, "unrecognized arguments", "create"),
        ({"setup": ["echo no disk; false"]}, "no disk", "create delete"),
        ({"setup": ["echo no disk; false"], "keep": True}, "no disk", "create"),
        ({"python": "/absent"}, "code 2", "create delete"),
    ],
)
def test_failed_start_reports_cause_and_releases_slice(cloud, options, message, changes):
    with pytest.raises(JobError, match=message):
        cloud.launch(**options)
    assert cloud.changes() == changes


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (["pretrain", "--workdir", "runs/a"], {}, "--workdir runs/a would be on each worker's own disk"),
        (["pretrain", "--store=/mnt/s"], {}, "--shared_disk"),
        (["pretrain", "--workdir=run"], {"shared_disk": True}, "absolute path"),
        (["--workdir=gs://b"], {}, "Give a bertjax command"),
        (["pretrain", "--flagfile=absent"], {}, "Check --flagfile"),
        (COMMAND, {"name": "My TPU"}, "small letters"),
        (COMMAND, {"accelerator_type": "tpu7x-8"}, "launch gke"),
        (COMMAND, {"env": ["BERTJAX_UNSET"]}, "not set here"),
        (COMMAND, {"upload": "/"}, "relative path"),
        (COMMAND, {"create_flag": "--labels=a=b"}, "marks the slice"),
    ],
)
def test_invalid_options_are_rejected_before_any_gcloud_call(cloud, command, options, message):
    with pytest.raises(ConfigError, match=message):
        cloud.launch(command, **options)
    assert not cloud.values["calls"]


def test_requirements_are_pinned_to_local_versions_in_clone_and_wheel(monkeypatch, tmp_path):
    assert {f"jax[tpu]=={metadata.version('jax')}", f"flax=={metadata.version('flax')}"} <= {*bundle.pin_requirements()}
    monkeypatch.setattr(bundle, "PACKAGE_DIRECTORY", tmp_path / "bertjax")
    declared = ["flax>=0.1", 'absent-here>=2; extra == "gcs"', 'torch; extra == "reference"']
    monkeypatch.setattr(metadata, "requires", lambda name: declared)
    assert bundle.pin_requirements() == [f"flax=={metadata.version('flax')}", "absent-here>=2"]


@pytest.mark.slow
def test_uploaded_code_trains_a_model(cloud, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = write_topics(Path("corpus")) | {"workdir": tmp_path / "run", "recipe": "bert_tiny"}
    flags = [f"--{name}={value}" for name, value in options.items()] + [f"--set={p}={v}" for p, v in QUICK.items()]
    Path("run.flags").write_text("\n".join(flags))
    monkeypatch.setattr(tpu, "POLL_INTERVAL_SECONDS", 1)
    cloud.launch(
        "pretrain --flagfile=run.flags",
        python=sys.executable,
        upload="corpus",
        shared_disk=True,
        keep=True,
        env="JAX_PLATFORMS=cpu",
    )
    assert json.loads(Path("run/report.json").read_text())["step"] == QUICK["train.steps"]
    (job_directory,) = cloud.folder.glob("workers/0/.bertjax/*/")
    location_command = [sys.executable, "-c", "import bertjax; print(bertjax.__file__)"]
    assert subprocess.check_output(location_command, cwd=job_directory, text=True).startswith(str(job_directory))
