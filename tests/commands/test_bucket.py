"""Run directories at gs:// paths. A local directory mocks Cloud Storage for both epath and TensorStore."""

import io
import shutil
import signal
from pathlib import Path

import aiohttp
import pytest
import tensorstore
from etils.epath import backend, gpath
from fake_task import Toy, train_toy
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from gcsfs.retry import validate_response
from orbax.checkpoint._src.path import gcs_utils
from tiny_model import QUICK, assert_close, write_topics

import bertjax
from bertjax.core.errors import ConfigError, Interrupted, TrainingError
from bertjax.data.store.store_files import put_file
from bertjax.runs import remote_sync as run_copy
from bertjax.runs.run_directory import RunDirectory
from bertjax.training.metrics_writer import read_metrics

RUN = "gs://bucket/runs/a"


class Upload(io.BytesIO):
    """An object appears atomically when its upload completes."""

    def __init__(self, path):
        self.path = path

    def close(self):
        if not self.closed:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            put_file(self.getvalue(), self.path)
        super().close()


class Objects(LocalFileSystem):
    def _open(self, path, mode="rb", **_):
        return Upload(Path(path)) if "w" in mode else super()._open(path, mode)


class Bucket(DirFileSystem):
    def _join(self, path):
        return super()._join(path.removeprefix("gs://") if isinstance(path, str) else path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The local directory that backs `RUN`."""
    (tmp_path / "bucket" / "runs").mkdir(parents=True)
    filesystem = Bucket(str(tmp_path), Objects())
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: filesystem)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": to_local_path(path)})

    def to_local_path(path):
        return f"{tmp_path}/{str(path).removeprefix('gs://')}"

    def require_local_spec(original_open):
        def open_locally(spec, *args, **options):
            text = str(spec.to_json() if hasattr(spec, "to_json") else spec)
            assert not any(word in text for word in ("gs://", "'gcs")), text
            return original_open(spec, *args, **options)

        return open_locally

    for name in ("_get_storage_client", "_get_storage_control_client"):
        monkeypatch.setattr(gcs_utils, name, lambda: pytest.fail("Orbax went round the stand-in."))
    monkeypatch.setattr(tensorstore, "open", require_local_spec(tensorstore.open))
    monkeypatch.setattr(tensorstore.KvStore, "open", require_local_spec(tensorstore.KvStore.open))
    monkeypatch.setattr(run_copy, "LEASE_SECONDS", 1.0)
    monkeypatch.setenv("BERTJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "bucket" / "runs" / "a"


def test_bucket_run_resumes_from_last_committed_checkpoint(folder, tmp_path):
    overrides = {"checkpoint_every": 1, "eval_every": 3, "keep_checkpoints": 2}
    with pytest.raises(Interrupted):
        train_toy(RUN, Toy([lambda: signal.raise_signal(signal.SIGTERM) or 0]), **overrides)
    assert RunDirectory(RUN).checkpoint_steps == [3, 4]
    # As after a preemption during a save: the step's files are uncommitted, and the lease remains.
    (folder / "checkpoints/4/commit_success.txt").unlink()
    (folder / ".owner.lock").write_text("a dead process")
    assert RunDirectory(RUN).latest_step == 3
    assert_close(train_toy(RUN, **overrides).params, train_toy(tmp_path / "local", **overrides).params, 0)
    assert [row["step"] for row in read_metrics(folder)] == [1, 2, 3, 4, 5, 6]
    assert RunDirectory(RUN).checkpoint_steps == [5, 6]


def test_lease_prevents_concurrent_writers(folder):
    with (
        RunDirectory(RUN).acquire_run_lock(),
        pytest.raises(ConfigError, match="Another run"),
        RunDirectory(RUN).acquire_run_lock(),
    ):
        pass
    run = RunDirectory(RUN)
    with pytest.raises(TrainingError, match="taken over"), run.acquire_run_lock():
        run.report_path.write_text("{}")
        (folder / ".owner.lock").write_text("a run that took this one for dead")
    assert not (folder / "report.json").exists()


def fail_requests(monkeypatch, is_failing, error):
    """Raise `error`, as gcsfs does after its retries, whenever a path and a mode satisfy `is_failing`."""
    open_object = Objects._open

    def open_or_fail(self, path, mode="rb", **options):
        if is_failing(path, mode):
            raise error
        return open_object(self, path, mode, **options)

    monkeypatch.setattr(Objects, "_open", open_or_fail)


def make_http_error(status):
    with pytest.raises(Exception, match=r"^$|Backend|Forbidden") as raised:
        validate_response(status, b'{"error": {"message": "Backend Error"}}', "bucket/object")
    return raised.value


@pytest.mark.parametrize("status", [429, 502, 503])
@pytest.mark.parametrize("name", ["report.json", ".owner.lock"])
def test_transient_error_in_an_upload_or_a_lease_check_exits_with_the_restart_code(folder, monkeypatch, name, status):
    run = RunDirectory(RUN)
    with pytest.raises(TrainingError, match="Cannot reach") as raised, run.acquire_run_lock():
        run.report_path.write_text("{}")
        fail_requests(monkeypatch, lambda path, mode: path.endswith(name), make_http_error(status))
    assert raised.value.exit_code == 42


@pytest.mark.parametrize("error", [TimeoutError(), aiohttp.ServerDisconnectedError(), make_http_error(502)])
def test_transient_error_while_acquiring_the_lease_exits_with_the_restart_code(folder, monkeypatch, error):
    fail_requests(monkeypatch, lambda path, mode: path.endswith(".owner.lock"), error)
    with pytest.raises(TrainingError, match="Cannot reach") as raised, RunDirectory(RUN).acquire_run_lock():
        pass
    assert raised.value.exit_code == 42


@pytest.mark.parametrize(
    ("error", "exit_code"),
    [
        (make_http_error(503), 42),
        (ValueError("ABORTED: Error writing gs://bucket/d/0: All 32 retry attempts failed"), 42),
        (ValueError("INVALID_ARGUMENT: Error writing gs://bucket/d/0"), 1),
    ],
)
def test_error_in_a_save_exits_with_the_restart_code_if_transient(folder, monkeypatch, error, exit_code):
    with monkeypatch.context() as patch, pytest.raises(TrainingError) as raised:
        fail_requests(patch, lambda path, mode: "checkpoints/4" in path and "spent" in path and "w" in mode, error)
        train_toy(RUN, checkpoint_every=2)
    assert (raised.value.exit_code, RunDirectory(RUN).checkpoint_steps) == (exit_code, [2])
    if exit_code == 42 and not isinstance(error, ValueError):
        assert train_toy(RUN).report["step"] == 6


def test_bucket_run_is_extended_without_local_cache(folder, tmp_path):
    options = write_topics(tmp_path / "text") | {"recipe": "bert_tiny"}
    assert bertjax.pretrain(**options, workdir=RUN, set=QUICK).workdir == RUN
    assert {"config.json", "report.json", "loss.png", "tensorboard", "vocab", "store"} < {
        p.name for p in folder.iterdir()
    }
    shutil.rmtree(tmp_path / "cache")
    assert bertjax.pretrain(workdir=RUN, set={"train.steps": 8}).step == 8
    assert_close(bertjax.load(RUN).params, bertjax.load(folder).params, 0)
