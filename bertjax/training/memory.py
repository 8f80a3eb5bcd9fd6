"""Analytical estimates of the per-device memory of a BERT training step. Does not import JAX.

With fused kernels, they are within 3% of three peaks measured on an H100: Base and Large at 65,536 tokens, 21.0 and
57.6 GB, and Base at 8,192, 4.1 GB. The other terms count the activations saved for the backward pass.
"""

import math

from bertjax.models.config import ModelConfig
from bertjax.training.config import TrainConfig

USABLE_MEMORY_FRACTION = 0.9  # The remainder is for evaluation, prefetched batches and fragmentation.


def estimate_state_bytes(train: TrainConfig, parameter_count: int, device_count: int) -> float:
    """Parameters, gradients and optimizer moments, in float32. A step all-gathers sharded parameters."""
    moment_count = 1 if train.optimizer in ("adagrad", "sgd") else 2
    best_copy_fraction = bool(train.select) / (device_count if train.sharding == "all" else 1)
    return (
        4
        * parameter_count
        * (2 + best_copy_fraction + moment_count / (1 if train.sharding == "none" else device_count))
    )


def estimate_activation_bytes(
    model: ModelConfig, row_count: int, length: int, *, fused: bool = True, itemsize: int = 2
) -> float:
    """For one microbatch on one device. Unless `fused`, attention also saves its probabilities."""
    layer_bytes = itemsize * (8 * model.width + (2 + model.gated) * model.intermediate_size)
    if not fused:
        layer_bytes += model.heads * length * (4 + itemsize) + 2 * itemsize * model.intermediate_size
    return (
        row_count
        * length
        * (layer_bytes + model.layers * 2 * itemsize * model.width if model.remat else model.layers * layer_bytes)
    )


def estimate_step_bytes(
    model: ModelConfig,
    train: TrainConfig,
    *,
    parameter_count: int,
    row_count: int,
    length: int,
    device_count: int,
    fused: bool = True,
    itemsize: int = 2,
) -> float:
    """Peak bytes per device, for a global batch of `row_count` x `length` tokens on `device_count` devices."""
    microbatch_count = train.microbatches or 1
    activation_bytes = estimate_activation_bytes(
        model, math.ceil(row_count / device_count / microbatch_count), length, fused=fused, itemsize=itemsize
    )
    accumulator_bytes = 4 * parameter_count * (microbatch_count > 1)
    return estimate_state_bytes(train, parameter_count, device_count) + accumulator_bytes + activation_bytes


def list_microbatch_counts(row_count: int) -> list[int]:
    """Candidate microbatch counts, in ascending order, for `row_count` rows per device."""
    return [2**power for power in range(max(row_count - 1, 0).bit_length())] + [max(row_count, 1)]
