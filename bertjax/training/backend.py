"""Initializes JAX's backend, and raises an error where JAX would fall back from an accelerator to the CPU."""

import logging
import os
from importlib import metadata
from pathlib import Path

import jax

from bertjax.core.errors import ConfigError
from bertjax.training.compilation_cache import disable_remote_xla_caches

_FILESYSTEM_ROOT = Path("/")
_NVIDIA_PCI_VENDOR, _DISPLAY_PCI_CLASS = "0x10de", "0x03"
_REMEDIES = {
    "gpu": "bertjax[cuda] needs NVIDIA driver 580 and compute capability 7.5, or later; bertjax[cuda12] needs driver "
    "525. Check `nvidia-smi`.",
    "tpu": "Install bertjax[tpu], and check that no other process is using the TPU.",
}


def initialize_backend() -> None:
    """Call this before the first compilation. Further calls repeat only the checks."""
    disable_remote_xla_caches()
    expected_platform, causes = _get_expected_platform(), []

    def capture_cause(record: logging.LogRecord) -> bool:
        """JAX logs the exception of a plugin that fails to load, and continues without the plugin."""
        if expected_platform and record.exc_info:
            causes.append(str(record.exc_info[1]))
            return False
        # This warning would report the plugin that failed as not installed.
        return not (expected_platform and "Falling back to" in record.getMessage())

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(capture_cause)
    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS=cuda finds no device file.
        raise _make_backend_error(expected_platform, [*causes, str(error)]) from None
    finally:
        logger.removeFilter(capture_cause)
    if platform == "cpu" and expected_platform:
        raise _make_backend_error(expected_platform, causes)


def _get_expected_platform() -> str | None:
    """The accelerator that this process must use, "gpu" or "tpu", or None if it may run on the CPU."""
    requested_platforms = (jax.config.values["jax_platform_name"] or jax.config.values["jax_platforms"] or "").split(
        ","
    )
    if requested_platforms[0] == "cpu":
        return None
    if requested_platforms[0] == "tpu":  # JAX requests it by default where it finds libtpu and a TPU.
        return "tpu"
    if requested_platforms in (["cuda"], ["gpu"]):
        return "gpu"
    if allocated_platform := os.environ.get("BERTJAX_ACCELERATOR"):  # Set by the launchers.
        return allocated_platform
    is_gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # Slurm sets the last.
    return "gpu" if not is_gpu_hidden and _has_nvidia_gpu() and _has_cuda_plugin() else None


def _has_nvidia_gpu() -> bool:
    if any(_FILESYSTEM_ROOT.glob("dev/nvidia[0-9]*")) or (_FILESYSTEM_ROOT / "usr/lib/wsl/lib/nvidia-smi").exists():
        return True
    # Without NVIDIA's kernel module a GPU has no device file. A GPU that is bound to that module or to vfio-pci and
    # has no device file here belongs to another container or to a virtual machine.
    return any(
        vendor_file.read_text().startswith(_NVIDIA_PCI_VENDOR)
        and vendor_file.with_name("class").read_text().startswith(_DISPLAY_PCI_CLASS)
        and vendor_file.with_name("driver").resolve().name not in ("nvidia", "vfio-pci")
        for vendor_file in _FILESYSTEM_ROOT.glob("sys/bus/pci/devices/*/vendor")
    )


def _has_cuda_plugin() -> bool:
    return any(name.startswith("xla_cuda") for name in metadata.entry_points(group="jax_plugins").names)


def _make_backend_error(platform: str | None, causes: list[str]) -> ConfigError:
    cause = " ".join(" ".join(causes).split()).rstrip(".")
    if not cause:
        is_plugin_missing = platform == "gpu" and not _has_cuda_plugin()
        cause = "its CUDA plugin is not installed" if is_plugin_missing else "it found no such device"
    sentences = [
        f"JAX did not initialize the {platform or 'requested'} backend ({cause}).",
        _REMEDIES.get(platform or ""),
        "To run on the CPU, set JAX_PLATFORMS=cpu.",
    ]
    return ConfigError(" ".join(filter(None, sentences)))
