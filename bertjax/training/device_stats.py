"""Device utilization, memory statistics and the location of the compilation cache."""

import contextlib
import os
import resource
import sys
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from bertjax.training.accelerators import get_peak_flops
from bertjax.training.backend import initialize_backend

_PROCESS_CGROUP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def compute_mfu(flops_per_s: float, device_count: int) -> float | None:
    """Model FLOPs utilization (MFU), or None if the device's peak or `flops_per_s` is unknown."""
    peak_flops = get_peak_flops(jax.local_devices()[0].device_kind)
    return flops_per_s / (peak_flops * device_count) if peak_flops and flops_per_s else None


def get_host_memory_bytes() -> int:
    """Physical memory, or the cgroup limit of a container or Slurm job if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):  # Only Linux has control groups.
        cgroup = Path(_PROCESS_CGROUP_FILE.read_text().rpartition("0::/")[2].strip())
        limit_files = (_CGROUP_ROOT / ancestor / "memory.max" for ancestor in (cgroup, *cgroup.parents))
        limits += [int(text) for file in limit_files if file.exists() and (text := file.read_text().strip()) != "max"]
    return min(limits)


def get_peak_memory_gb() -> float:
    """Peak memory use of the first accelerator or, on a CPU, the peak RSS of this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def get_compilation_cache_directory() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bertjax", "programs"))


def enable_compilation_cache() -> None:
    """Enable the persistent compilation cache on accelerators, unless the user has configured a directory.

    A resumed run then starts in seconds, and reuses the kernels that autotuning selected the first time.
    """
    initialize_backend()
    if jax.default_backend() != "cpu" and jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(get_compilation_cache_directory())
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache.
