"""Compile the training step for NVIDIA GPUs on a machine that has none. It needs JAX's CUDA plugin."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

from bertjax.core.types import Batch, Module
from bertjax.models.kernels.device import set_target_device
from bertjax.training.accelerators import Accelerator
from bertjax.training.config import TrainConfig
from bertjax.training.sharding import DeviceMesh
from bertjax.training.step import LossFunction
from bertjax.training.trainer import Trainer

_KERNEL_LAUNCH = re.compile(r" (?:fusion|custom-call|copy)\(")


class CompiledStep(NamedTuple):
    """The maximum of each value over the compiled batch shapes. Autotuning needs a GPU, so it is skipped."""

    peak_bytes: int  # On each device.
    launch_count: int
    fused_kernel_count: int  # The launches of Pallas kernels.


def make_compile_only_devices(accelerator: Accelerator, device_count: int) -> Sequence[jax.Device]:
    chip = accelerator.chip
    assert chip is not None
    major, minor = chip.compute_capability
    shared_bytes = chip.shared_memory_kib << 10
    # An xla.GpuTargetConfigProto. The clock rate and bandwidth affect only XLA's cost model.
    target_config = f"""
        gpu_device_info {{
          cuda_compute_capability {{
            major: {major} minor: {minor} {"feature_extension: ACCELERATED_FEATURES" * (major >= 9)}
          }}
          core_count: {chip.core_count} fpus_per_core: 128 clock_rate_ghz: 1.7
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152 shared_memory_per_core: {shared_bytes}
          shared_memory_per_block_optin: {shared_bytes - 1024}
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: {int(chip.terabytes_per_second * 1e12)} l2_cache_size: {40 << 20}
          device_memory_size: {int(accelerator.memory_gb * 1e9)}
        }}
        platform_name: "CUDA" device_description_str: "NVIDIA {accelerator.name}"
        dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}"""
    jax.devices()  # Registers the CUDA plugin.
    topology = f"1x1x{device_count}"
    return topologies.get_topology_desc(platform="cuda", target_config=target_config, topology=topology).devices


def compile_step(
    model: Module,
    losses: LossFunction,
    config: TrainConfig,
    devices: Sequence[jax.Device],
    samples: Sequence[tuple[Batch, int]],
) -> CompiledStep:
    """Each of `samples` is a batch of any size and the global row count to compile it for."""
    mesh = DeviceMesh(devices)

    def make_abstract_batch(batch: Batch, row_count: int) -> Batch:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((row_count, *leaf.shape[1:]), leaf.dtype, sharding=mesh.batch_sharding),
            batch,
        )

    with set_target_device(mesh.first_device):
        trainer = Trainer(model, losses, config, mesh, samples[0][0])
        trainer.start_compilation([make_abstract_batch(*sample) for sample in samples])
    hlo_modules = [str(executable.as_text()) for executable in trainer.get_executables()]
    return CompiledStep(
        peak_bytes=trainer.get_peak_bytes(),
        launch_count=max(map(_count_launches, hlo_modules)),
        fused_kernel_count=max(hlo_text.count('custom_call_target="mosaic_gpu') for hlo_text in hlo_modules),
    )


def _count_launches(hlo_text: str) -> int:
    """Instructions inside a fused computation belong to its one launch. A loop's body counts once."""
    fused_names = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo_text))
    computations = (text for text in hlo_text.split("\n\n") if text.partition(" ")[0] not in fused_names)
    return sum(len(_KERNEL_LAUNCH.findall(text)) for text in computations)
