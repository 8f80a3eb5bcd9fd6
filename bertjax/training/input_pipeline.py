"""Prefetches each step's batch and shards it across the devices.

A dataset whose batch shape varies, or whose `size` counts examples instead of rows, has an additional method:
`make_sample_batches(size)` returns batches in the shapes to precompile, if any. Such a dataset always builds the
global batch, whose row count need not be divisible by the device count.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from bertjax.core.types import Batch, PyTree
from bertjax.training.schedule import ScheduledStage, TrainingPlan
from bertjax.training.sharding import DeviceMesh


class DeviceBatch(NamedTuple):
    batch: Batch
    token_count: int
    flops: float


def count_rows(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])


def pad_and_shard_batch(batch: Batch, batch_multiple: int, mesh: DeviceMesh) -> Batch:
    """Pad the global `batch` to a multiple of `batch_multiple` rows and shard it over `mesh`.

    Padding rows repeat the last row and have loss weight 0.
    """
    if padding_row_count := -count_rows(batch) % batch_multiple:

        def pad_rows(tree: PyTree, mode: Any) -> PyTree:
            return jax.tree.map(
                lambda leaf: np.pad(leaf, [(0, padding_row_count)] + [(0, 0)] * (leaf.ndim - 1), mode), tree
            )

        batch = Batch(
            pad_rows(batch.inputs, "edge"), pad_rows(batch.targets, "edge"), pad_rows(batch.weights, "constant")
        )
    local_rows = mesh.get_local_row_slice(count_rows(batch))
    return mesh.shard_batch(jax.tree.map(lambda leaf: leaf[local_rows], batch))


def load_step_batch(plan: TrainingPlan, scheduled_stage: ScheduledStage, step: int, mesh: DeviceMesh) -> DeviceBatch:
    dataset, batch_size, seed = scheduled_stage.stage.dataset, scheduled_stage.batch_size, plan.config.seed
    start = scheduled_stage.row_offset + (step - scheduled_stage.steps.start) * batch_size
    if (
        jax.process_count() > 1
        and batch_size % plan.batch_multiple == 0
        and not hasattr(dataset, "make_sample_batches")
    ):
        local_batch = dataset.batch(seed, start, batch_size, mesh.get_local_row_slice(batch_size))
        token_count, batch = dataset.count_tokens(local_batch) * jax.process_count(), mesh.shard_batch(local_batch)
    else:
        global_batch = dataset.batch(seed, start, batch_size)
        token_count, batch = (
            dataset.count_tokens(global_batch),
            pad_and_shard_batch(global_batch, plan.batch_multiple, mesh),
        )
    return DeviceBatch(batch, token_count, token_count * scheduled_stage.stage.flops_per_token)


def iterate_batches(first_step: int, plan: TrainingPlan, mesh: DeviceMesh) -> Iterator[DeviceBatch]:
    stage_steps = (
        (scheduled_stage, step)
        for scheduled_stage in plan.schedule_stages()
        for step in range(max(first_step, scheduled_stage.steps.start), scheduled_stage.steps.stop)
    )
    return prefetch_map(lambda stage_step: load_step_batch(plan, stage_step[0], stage_step[1], mesh), stage_steps)


def load_sample_batches(plan: TrainingPlan, mesh: DeviceMesh, first_step: int = 0) -> list[Batch]:
    """Sample batches of each stage that ends after `first_step`, for precompilation."""
    batches = []
    for scheduled_stage in plan.schedule_stages():
        if scheduled_stage.steps.stop > first_step:
            batches.append(
                load_step_batch(plan, scheduled_stage, max(first_step, scheduled_stage.steps.start), mesh).batch
            )
            if make_samples := getattr(scheduled_stage.stage.dataset, "make_sample_batches", None):
                batches += [
                    pad_and_shard_batch(batch, plan.batch_multiple, mesh)
                    for batch in make_samples(scheduled_stage.batch_size)
                ]
    return batches


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], depth: int = 4
) -> Iterator[Result]:
    """`map(function, items)`, computed in threads up to `depth` items ahead."""
    with ThreadPoolExecutor(2) as pool:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > depth:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
