"""Peak specifications of accelerators, looked up by JAX device kind or `--hardware` name. Does not import JAX."""

import re
from typing import NamedTuple

from bertjax.core.errors import ConfigError


class Chip(NamedTuple):
    """The properties of an NVIDIA GPU that XLA needs to compile for it."""

    compute_capability: tuple[int, int]
    core_count: int  # Streaming multiprocessors.
    shared_memory_kib: int  # Per multiprocessor.
    terabytes_per_second: float


class Accelerator(NamedTuple):
    """One JAX device, from the vendor's data sheet. On TPU v2, v3 and 7x, a device is half a chip."""

    name: str
    teraflops: float  # Dense, in bfloat16.
    memory_gb: float
    device_kinds: tuple[str, ...]  # JAX `device_kind` values or, for a GPU, words that occur in one.
    cores_per_device: int = 1  # Converts the N of a TPU type such as v4-N to a device count.
    chip: Chip | None = None  # None for a TPU.


TPUS = (
    Accelerator("v2", 23, 8, ("TPU v2",)),
    Accelerator("v3", 61.5, 17.2, ("TPU v3",)),
    Accelerator("v4", 275, 34.4, ("TPU v4",), 2),
    Accelerator("v5litepod", 197, 17.2, ("TPU v5 lite", "TPU v5e")),
    Accelerator("v5p", 459, 103, ("TPU v5", "TPU v5p"), 2),
    Accelerator("v6e", 918, 34.4, ("TPU v6 lite", "TPU v6e")),
    Accelerator("tpu7x", 1153.5, 103, ("TPU7x",)),
)
GPUS = (
    Accelerator("A100-40GB", 312, 42.9, ("A100 40GB",), chip=Chip((8, 0), 108, 164, 1.56)),
    Accelerator("A100", 312, 85.9, ("A100",), chip=Chip((8, 0), 108, 164, 2.04)),
    Accelerator("H100", 989, 85.5, ("H100 HBM3",), chip=Chip((9, 0), 132, 228, 3.35)),
    Accelerator("H100-PCIe", 756, 85.5, ("H100 PCIe",), chip=Chip((9, 0), 114, 228, 2.0)),
    Accelerator("H200", 989, 150.8, ("H200",), chip=Chip((9, 0), 132, 228, 4.8)),
    Accelerator("B200", 2250, 180, ("B200",), chip=Chip((10, 0), 148, 228, 8.0)),
    Accelerator("GB200", 2500, 186, ("GB200",), chip=Chip((10, 0), 148, 228, 8.0)),
    Accelerator("L4", 121, 24, ("L4",), chip=Chip((8, 9), 58, 100, 0.3)),
)


def get_peak_flops(device_kind: str) -> float | None:
    """Peak dense bfloat16 FLOP/s, or None for an unknown `device_kind`."""
    words = set(device_kind.replace("-", " ").split())  # Whole words: an L40S is not an L4.
    matches = [tpu for tpu in TPUS if device_kind in tpu.device_kinds]
    matches += [gpu for gpu in GPUS if set(gpu.device_kinds[0].split()) <= words and "NVL" not in words]
    return matches[0].teraflops * 1e12 if matches else None


def parse_hardware(name: str) -> tuple[Accelerator, int]:
    """The accelerator and the number of JAX devices in "8xH100", "L4" or a TPU type such as "v4-32"."""
    normalized_name = name.lower().replace(" ", "").replace("×", "x").replace("v5e-", "v5litepod-")
    for gpu in GPUS:
        if match := re.fullmatch(rf"(?:([1-9]\d{{0,5}})x)?{gpu.name.lower()}", normalized_name):
            return gpu, int(match[1] or 1)
    for tpu in TPUS:
        match = re.fullmatch(rf"(?:tpu-?)?{tpu.name}-([1-9]\d{{0,5}})", normalized_name)
        if match and int(match[1]) % tpu.cores_per_device == 0:
            return tpu, int(match[1]) // tpu.cores_per_device
    raise ConfigError(
        f"--hardware {name} is not known. Specify GPUs as in 8xH100 ({', '.join(gpu.name for gpu in GPUS)}), "
        f"or a TPU type as in v4-32 ({', '.join(tpu.name for tpu in TPUS)})."
    )
