import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest
from huggingface_hub import constants as hub_constants

jax.config.update("jax_num_cpu_devices", 4)  # Commands run as subprocesses keep their one device.

# Compilation is most of the time of these end-to-end tests. The numerical tests keep XLA's optimizations.
UNOPTIMIZED_DIRECTORIES = {"baselines", "cli", "cluster", "commands", "compat", "inference"}


def pytest_configure(config):
    """Share one compilation cache between the tests, their workers and their subprocesses."""
    if not hasattr(config, "workerinput"):
        cache_directory = tempfile.mkdtemp(prefix="bertjax-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache_directory, ignore_errors=True))
        set_jax_option("jax_compilation_cache_dir", cache_directory)
        set_jax_option("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.hookimpl(tryfirst=True)  # Before any fixture compiles.
def pytest_runtest_setup(item):
    set_jax_option("jax_disable_most_optimizations", item.path.parent.name in UNOPTIMIZED_DIRECTORIES)


def set_jax_option(name, value):
    """For this process and its subprocesses."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_addoption(parser):
    parser.addoption(
        "--fail_on_skip",
        action="store_true",
        help="Fail a test that skips for a missing library or data directory. `skipif` markers still skip.",
    )


@pytest.hookimpl(tryfirst=True)  # Before -m deselects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "data" in item.fixturenames and "data" not in getattr(getattr(item, "callspec", None), "params", ()):
            item.add_marker(pytest.mark.real_data)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return convert_skip_to_failure((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_declared = any(marker.args[0] for marker in item.iter_markers("skipif"))
    return report if is_declared else convert_skip_to_failure(report, item.config)


def convert_skip_to_failure(report, config):
    if report.skipped and config.getoption("fail_on_skip") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--fail_on_skip: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def isolate_from_hub(request, monkeypatch, tmp_path_factory):
    """Without the `network` marker, a test and its subprocesses are offline and have an empty hub cache."""
    if not request.node.get_closest_marker("network"):
        cache_directory = str(tmp_path_factory.getbasetemp() / "empty_hub_cache")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", cache_directory)
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", cache_directory)


@pytest.fixture(scope="session")
def data():
    """The directory of real corpora and task files."""
    if not os.environ.get("BERTJAX_DATA"):
        pytest.skip("BERTJAX_DATA is not set")
    return Path(os.environ["BERTJAX_DATA"])
