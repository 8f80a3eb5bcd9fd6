"""Backend initialization, on a mock file system and with a mock CUDA plugin."""

import os
import subprocess
import sys

import jax
import pytest
from jax._src import compiler

from bertjax.core.errors import ConfigError
from bertjax.training import backend, distributed

DEVICE_FILE = {"dev/nvidia3": ""}
PCI_DIRECTORY = "sys/bus/pci/devices/0000:01:00.0"
PCI_GPU = {f"{PCI_DIRECTORY}/vendor": "0x10de\n", f"{PCI_DIRECTORY}/class": "0x030200\n"}
PCI_BRIDGE = PCI_GPU | {f"{PCI_DIRECTORY}/class": "0x068000\n"}
CUDA_PLUGIN = {
    "mock_cuda_plugin.py": "def initialize():\n    raise RuntimeError('cuInit(0) failed: CUDA_ERROR_NO_DEVICE')\n",
    "mock_cuda_plugin-1.dist-info/METADATA": "Name: mock_cuda_plugin\nVersion: 1\n",
    "mock_cuda_plugin-1.dist-info/entry_points.txt": "[jax_plugins]\nxla_cuda13 = mock_cuda_plugin\n",
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


@pytest.fixture
def set_jax_config():
    """Sets JAX config options, and restores every option after the test."""
    original_values = dict(jax.config.values)
    yield jax.config.update
    for name, value in original_values.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.parametrize(
    ("files", "driver", "env", "platforms", "expected_error"),
    [
        (DEVICE_FILE, None, {}, None, "gpu backend .*driver 580 and compute capability 7.5.*cuda12"),
        (DEVICE_FILE, None, {"CUDA_VISIBLE_DEVICES": "3"}, "cuda,cpu", "gpu backend"),
        ({"usr/lib/wsl/lib/nvidia-smi": ""}, None, {}, None, "gpu backend"),
        (PCI_GPU, None, {}, None, "gpu backend"),
        (PCI_GPU, "nouveau", {}, None, "gpu backend"),
        ({}, None, {"BERTJAX_ACCELERATOR": "gpu", "CUDA_VISIBLE_DEVICES": ""}, None, "gpu backend"),
        ({}, None, {"BERTJAX_ACCELERATOR": "tpu"}, None, r"tpu backend .*bertjax\[tpu\]"),
        ({}, None, {}, None, None),
        ({}, None, {}, "cuda,cpu", None),
        ({"dev/nvidiactl": ""}, None, {}, None, None),
        (PCI_GPU, "nvidia", {}, None, None),  # A container without a GPU, on a host that has one.
        (PCI_BRIDGE, None, {}, None, None),
        (DEVICE_FILE, None, {"CUDA_VISIBLE_DEVICES": ""}, None, None),
        (DEVICE_FILE, None, {"BERTJAX_ACCELERATOR": "gpu"}, "cpu", None),
    ],
)
def test_cpu_backend_raises_only_if_an_accelerator_is_expected(
    tmp_path, monkeypatch, set_jax_config, files, driver, env, platforms, expected_error
):
    jax.devices()  # Plugins are discovered once, so the mock plugin is only listed, not loaded.
    write_files(tmp_path, files | CUDA_PLUGIN)
    if driver:
        (tmp_path / PCI_DIRECTORY / "driver").symlink_to(tmp_path / "drivers" / driver)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(backend, "_FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    set_jax_config("jax_platforms", platforms)
    if expected_error:
        with pytest.raises(ConfigError, match=expected_error):
            distributed.initialize_distributed()
    else:
        distributed.initialize_distributed()
    if expected_error and "BERTJAX_ACCELERATOR" not in env:  # A CPU-only installation may ignore the GPU.
        monkeypatch.setattr(backend, "_has_cuda_plugin", lambda: False)
        distributed.initialize_distributed()


def test_cli_reports_plugin_exception_in_one_line_and_exits_2(tmp_path):
    write_files(tmp_path, DEVICE_FILE | CUDA_PLUGIN)
    script = (
        "import pathlib; from bertjax.cli.main import main; from bertjax.training import backend\n"
        "backend._FILESYSTEM_ROOT = pathlib.Path.cwd()\n"
        "main(['pretrain', '--workdir=run', '--set=train.steps=1'])"
    )
    env = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert "cuInit(0) failed: CUDA_ERROR_NO_DEVICE" in result.stderr
    assert not (tmp_path / "run").exists()


def test_an_exception_from_a_registered_backend_becomes_a_config_error(monkeypatch):
    def fail_initialization():
        raise RuntimeError("Unable to initialize backend 'tpu': The TPU is already in use.")

    monkeypatch.setattr(jax, "default_backend", fail_initialization)
    with pytest.raises(ConfigError, match="already in use"):
        distributed.initialize_distributed()


@pytest.mark.parametrize("is_remote", [True, False])
def test_xla_gets_an_autotuning_cache_directory_only_on_a_local_disk(tmp_path, set_jax_config, is_remote):
    set_jax_config("jax_compilation_cache_dir", "gs://bucket/cache" if is_remote else str(tmp_path))
    distributed.initialize_distributed()  # Nothing is compiled, so nothing opens the directory.
    compile_options = compiler.get_compile_options(1, 1)  # It owns the memory of `options`.
    options = compile_options.executable_build_options.debug_options
    expected = "" if is_remote else str(tmp_path / "xla_gpu_per_fusion_autotune_cache_dir")
    assert options.xla_gpu_per_fusion_autotune_cache_dir == expected
