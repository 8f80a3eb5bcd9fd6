"""The compiled train and eval steps of one model on one task, used by `fit`, `bench step` and `--budget`."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from bertjax.core.errors import ConfigError
from bertjax.core.types import Array, Batch, Module, PyTree, Task
from bertjax.training.config import TrainConfig
from bertjax.training.device_stats import get_host_memory_bytes
from bertjax.training.distributed import run_on_primary_and_broadcast
from bertjax.training.input_pipeline import (
    count_rows,
    load_sample_batches,
    load_step_batch,
    pad_and_shard_batch,
    prefetch_map,
)
from bertjax.training.layerwise_decay import compute_layer_depths, compute_layerwise_learning_rates
from bertjax.training.memory import USABLE_MEMORY_FRACTION
from bertjax.training.schedule import TrainingPlan
from bertjax.training.sharding import DeviceMesh, get_shardings
from bertjax.training.signals import send_heartbeat
from bertjax.training.step import DATA_AXIS, LossFunction, TrainState


def _get_batch_shapes(batch: Batch) -> tuple:
    return tuple(leaf.shape for leaf in jax.tree.leaves(batch))


class Trainer:
    def __init__(
        self, model: Module, loss_function: LossFunction, config: TrainConfig, mesh: DeviceMesh, sample_batch: Batch
    ) -> None:
        """`sample_batch` supplies only the input shapes and dtypes for initialization."""
        self.model, self.loss_function, self.config, self.mesh = model, loss_function, config, mesh
        sample_inputs = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), sample_batch.inputs)
        init_params = jax.jit(lambda seed: model.init(jax.random.key(seed), sample_inputs)["params"])
        create_state = partial(TrainState.create, config=config)
        step, params, opt_state = jax.eval_shape(create_state, init_params.eval_shape(np.uint32(0)))
        self.abstract_state = TrainState(
            mesh.make_abstract_tree(step),
            mesh.make_abstract_tree(params, shard=config.sharding == "all"),
            mesh.make_abstract_tree(opt_state, shard=config.sharding != "none"),
        )
        self.parameter_count: int = sum(leaf.size for leaf in jax.tree.leaves(params))
        self._jit_init_params = jax.jit(init_params, out_shardings=get_shardings(self.abstract_state.params))
        self._jit_init_state = jax.jit(create_state, out_shardings=get_shardings(self.abstract_state))
        self._max_depth = max(jax.tree.leaves(compute_layer_depths(params)))
        self.set_microbatch_count(config.microbatches)

    def set_microbatch_count(self, microbatch_count: int | None) -> None:
        """Set the gradient accumulation count. Existing states remain valid, and the step is recompiled."""
        self.config = replace(self.config, microbatches=microbatch_count)
        self.jit_step = self.mesh.jit_train_step(self.model, self.loss_function, self.config, self.abstract_state)
        self._executables: dict[tuple, Future] = {}

    def init_params(self, seed: int) -> PyTree:
        return self._jit_init_params(np.uint32(seed))

    def init_state(self, params: PyTree) -> TrainState:
        """The state gets a copy of `params`, because each step donates its buffers."""
        return self._jit_init_state(self.mesh.put_tree(params, self.abstract_state.params))

    def start_compilation(self, batches: Sequence[Batch]) -> None:
        """Compile the step for each batch shape in parallel threads. `run_step` waits for the result."""
        pool = ThreadPoolExecutor()
        for batch in batches:
            if _get_batch_shapes(batch) not in self._executables:
                lowered = self.jit_step.lower(
                    self.abstract_state, batch, self._compute_learning_rates(0, 1), np.uint32(0)
                )
                self._executables[_get_batch_shapes(batch)] = pool.submit(lowered.compile)
        pool.shutdown(wait=False)

    def wait_for_compilation(self) -> None:
        # An accelerator raises an out-of-memory error, but on a CPU the process would be killed.
        if self.get_peak_bytes() * len(self.mesh.jax_mesh.local_devices) > get_host_memory_bytes() and self._is_on_cpu:
            raise MemoryError

    def get_executables(self) -> list[jax.stages.Compiled]:
        """Wait for the compilations that `start_compilation` has started."""
        return [future.result() for future in self._executables.values()]

    def get_peak_bytes(self) -> int:
        """Per-device peak memory of the largest executable so far."""
        analyses = [executable.memory_analysis() for executable in self.get_executables()]
        return max(
            (analysis.temp_size_in_bytes + analysis.argument_size_in_bytes for analysis in analyses if analysis),
            default=0,
        )

    @property
    def memory_limit_bytes(self) -> float:
        """Per-device memory limit of a step. CPU devices share half of the host's memory."""
        if self._is_on_cpu:
            return get_host_memory_bytes() / 2 / len(self.mesh.jax_mesh.local_devices)
        return USABLE_MEMORY_FRACTION * (self.mesh.first_device.memory_stats() or {}).get("bytes_limit", math.inf)

    def fits_in_memory(self) -> bool:
        """Whether every executable so far fits in memory, together with a copy of the best parameters."""
        try:
            return (
                self.get_peak_bytes() + 4 * self.parameter_count * bool(self.config.select) <= self.memory_limit_bytes
            )
        except jax.errors.JaxRuntimeError as error:  # The TPU compiler rejects an executable that exceeds memory.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return False

    @property
    def _is_on_cpu(self) -> bool:
        return self.mesh.first_device.platform == "cpu"

    def run_step(
        self, state: TrainState, batch: Batch, learning_rate: float, seed: int, completed_fraction: float = 1.0
    ) -> tuple[TrainState, dict[str, Array]]:
        """Dispatch one update asynchronously, compiling first if the batch shape is new. `state` is donated.

        `completed_fraction` is the fraction of the steps completed, for `train.unfreeze`.
        """
        if (shapes := _get_batch_shapes(batch)) not in self._executables:
            self.start_compilation([batch])
        return self._executables[shapes].result()(
            state, batch, self._compute_learning_rates(learning_rate, completed_fraction), np.uint32(seed)
        )

    def _compute_learning_rates(self, learning_rate: float, completed_fraction: float) -> Array:
        return compute_layerwise_learning_rates(self.config, learning_rate, self._max_depth, completed_fraction)

    def time_step(self, state: TrainState, batch: Batch, seconds: float) -> tuple[TrainState, float]:
        """Seconds per step: the median of three rounds, which together take about `seconds`."""

        def time_steps(step_count: int) -> float:
            nonlocal state
            start = time.perf_counter()
            for _ in range(step_count):
                state, _ = self.run_step(state, batch, learning_rate=1e-5, seed=0)
            jax.block_until_ready(state)
            send_heartbeat()
            return (time.perf_counter() - start) / step_count

        time_steps(1)
        estimated_seconds = time_steps(2)
        step_count = run_on_primary_and_broadcast(lambda: max(1, round(seconds / 3 / estimated_seconds)))
        median = statistics.median(time_steps(step_count) for _ in range(3))
        return state, median

    def time_plan(self, plan: TrainingPlan, seconds: float) -> float:
        """Mean seconds per step over the stages of `plan`, timed on temporary parameters."""
        plan = plan.with_steps(10**6)  # Large enough that rounding drops no stage.
        self.start_compilation(load_sample_batches(plan, self.mesh))
        state, mean_seconds = self.init_state(self.init_params(0)), 0.0
        self.wait_for_compilation()
        for scheduled_stage in plan.schedule_stages():
            batch = load_step_batch(plan, scheduled_stage, scheduled_stage.steps.start, self.mesh).batch
            state, step_seconds = self.time_step(state, batch, seconds)
            mean_seconds += step_seconds * len(scheduled_stage.steps) / plan.config.steps
        return mean_seconds


def make_evaluator(
    model: Module, task: Task, mesh: DeviceMesh, eval_batch_size: int
) -> Callable[[PyTree], dict[str, float]]:
    """Returns `evaluate(params)`, which computes the eval metrics of `task`, about `eval_batch_size` rows at a time."""

    def compute_batch_statistics(params: PyTree, batch: Batch) -> PyTree:
        outputs = model.apply({"params": params}, batch.inputs, train=False)
        return jax.lax.all_gather(task.measure(outputs, batch), DATA_AXIS, tiled=True)

    jit_statistics, batch_size = (
        mesh.jit_per_device(compute_batch_statistics),
        -(-eval_batch_size // mesh.device_count) * mesh.device_count,
    )

    def evaluate_params(params: PyTree) -> dict[str, float]:
        def dispatch_batch(batch: Batch) -> tuple[PyTree, Batch]:
            return jit_statistics(params, pad_and_shard_batch(batch, mesh.device_count, mesh)), batch

        def fetch_statistics(pending: tuple[PyTree, Batch]) -> tuple[PyTree, Batch]:
            batch_statistics, batch = jax.device_get(pending)
            send_heartbeat()
            return jax.tree.map(lambda leaf: leaf[: count_rows(batch)], batch_statistics), batch

        pending = prefetch_map(fetch_statistics, map(dispatch_batch, task.held_out(batch_size)))
        return dict(task.score(pending))

    return evaluate_params


@contextlib.contextmanager
def translate_oom_errors(config: TrainConfig | Trainer) -> Iterator[None]:
    """Convert out-of-memory errors to `ConfigError`. Pass the trainer if the block may change its microbatch count."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        config = config.config if isinstance(config, Trainer) else config
        raise ConfigError(
            f"A step of train.batch_size={config.batch_size} does not fit in a device's memory. "
            "Gradient accumulation computes the same update in less memory: "
            f"try --set train.microbatches={4 * (config.microbatches or 1)}. "
            "--set model.remat=true (gradient checkpointing) also helps, "
            "and on several devices so does --set train.sharding=all."
        ) from None
