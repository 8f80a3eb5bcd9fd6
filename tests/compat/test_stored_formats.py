"""What the release stored still opens, resumes and predicts as it did there."""

import json
import re
import tarfile
from pathlib import Path

import jax
import pytest
from compat import cases

import bertjax

EXPECTED = json.loads(cases.EXPECTED_PATH.read_text("utf-8"))
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@pytest.fixture(autouse=True)
def enter_release_directory(release_directory, monkeypatch):
    assert jax.device_count() == cases.DEVICE_COUNT
    monkeypatch.chdir(release_directory)


def assert_matches(actual, expected, path="result"):
    """Floats agree to float32 rounding error and all else is equal. `actual` may have gained dictionary keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks {key}"
            assert_matches(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=2e-5, abs=2e-6), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", cases.VOCABULARY_PATHS)
def test_vocabulary_gives_the_same_token_ids(name):
    assert cases.tokenize_texts(name) == EXPECTED["token_ids"][name]


@pytest.mark.parametrize("name", cases.STORES)
def test_store_gives_the_same_counts_and_examples(name):
    assert_matches(cases.inspect_store(name), EXPECTED["stores"][name])


@pytest.mark.parametrize("name", cases.STORES)
def test_repeated_prepare_accepts_the_store_and_leaves_it_unchanged(name):
    def read_store_files():
        return {path: path.read_bytes() for path in Path("stores", name).glob("*.bin")}

    original_files = read_store_files()
    result = bertjax.prepare(out=f"stores/{name}", **cases.STORES[name])
    assert result["tokens"] == EXPECTED["stores"][name]["tokens"]
    assert read_store_files() == original_files != {}


@pytest.mark.parametrize("name", cases.RUNS)
def test_finished_run_gives_the_same_predictions(name):
    assert_matches(cases.compute_predictions(name), EXPECTED["predictions"][name])


@pytest.mark.parametrize("name", cases.RUNS)
def test_repeated_command_reports_the_same_metrics_without_training(name):
    metrics_path = Path("runs", name, "metrics.jsonl")
    original_log = metrics_path.read_bytes()
    assert_matches(cases.execute_run(name), EXPECTED["metrics"][name])
    assert metrics_path.read_bytes() == original_log


@pytest.mark.parametrize("name", cases.UNFINISHED_RUNS)
def test_unfinished_run_resumes_to_the_losses_of_the_uninterrupted_run(name):
    metrics_path = Path("unfinished", name, "metrics.jsonl")
    original_log = metrics_path.read_text()
    assert json.loads(original_log.splitlines()[-1])["step"] == cases.INTERRUPTED_STEP
    result = cases.execute_run(name, "unfinished")
    assert metrics_path.read_text().startswith(original_log)  # It has timings, so a restart from step 0 would differ.
    assert_matches(cases.read_losses(metrics_path.parent), EXPECTED["losses"][name])
    assert_matches(result, EXPECTED["metrics"][name])


def test_study_keeps_its_trials_and_runs_only_new_ones():
    trial_log = []
    assert_matches(cases.execute_study(trial_log), EXPECTED["study"]["cells"])
    assert trial_log == []
    cases.execute_study(trial_log, seeds=3)
    assert [seed for *_, seed in trial_log] == [2] * len(EXPECTED["study"]["cells"])


def test_archive_has_no_machine_path_or_host_name():
    from compression import zstd  # New in Python 3.14; the other tests here also run on 3.12.

    absolute_paths, host_names = set(), set()
    with tarfile.open(cases.ARCHIVE_PATH) as archive:
        for member in archive:
            assert (member.uname, member.gname, member.linkname) == ("", "", "")
            content = archive.extractfile(member).read() if member.isfile() else b""
            # Orbax compresses its metadata and arrays as Zstandard frames.
            frames = [content[match.start() :] for match in re.finditer(re.escape(ZSTD_MAGIC), content)]
            for block in (member.name.encode(), content, *(zstd.ZstdDecompressor().decompress(f) for f in frames)):
                absolute_paths.update(re.findall(rb"(?<![\w./<-])/[a-zA-Z]{3,}/[\w./-]{2,}", block))
            host_names.update(re.findall(r"tfevents\.\d+\.(.*)\.\d+\.\d+$", member.name))
    assert {Path(*Path(path.decode()).parts[:3]) for path in absolute_paths} == {Path(cases.GENERATION_DIRECTORY)}
    assert host_names == {cases.HOST_NAME}
