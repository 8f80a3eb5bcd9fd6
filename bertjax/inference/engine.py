"""Runs a model over sequences of any number and length, in a few fixed shapes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from bertjax.core.config import require
from bertjax.core.types import Array, Module, PyTree, Tokens
from bertjax.data.bucketing import BatchPlan, ShapeBucketer
from bertjax.data.sequence_packing import Encoded, pack_sequences
from bertjax.inference.finite import check_finite_outputs
from bertjax.models.config import EncoderConfig, HeadConfig, ModelConfig
from bertjax.models.kernels import get_compiler_options
from bertjax.models.layers import optimize_params_for_inference
from bertjax.training.backend import initialize_backend
from bertjax.training.device_stats import get_compilation_cache_directory

ModelFunction = Callable[[PyTree, Tokens], Array]
ProgressCallback = Callable[[float], Any]  # Called with the fraction of all tokens in each completed batch.

_compilation_lock = threading.Lock()


class InferenceEngine:
    """`engine(sequences)` is each sequence's slice of `function(params, tokens)`, in order.

    Args:
        function: A pure function that returns [B, L, ...] if `per_token`, and otherwise [B, S, ...].
    """

    def __init__(
        self, function: ModelFunction, params: PyTree, config: EncoderConfig, pad_id: int, *, per_token: bool
    ) -> None:
        self.params, self.config, self.pad_id, self.per_token = (
            put_params_on_device(params, config),
            config,
            pad_id,
            per_token,
        )
        self.executables: dict[tuple[int, int, int], ModelFunction] = {}
        param_count = 1 + sum(leaf.size for leaf in jax.tree.leaves(self.params))
        if jax.default_backend() == "cpu":
            import loky

            # Small batches fit in the CPU cache, and one batch per core needs no synchronization.
            self._bucketer, self._thread_count = (
                ShapeBucketer(config.packs, (512,), 1e11 / param_count, config.longest),
                loky.cpu_count(),
            )
            options = {"xla_backend_optimization_level": 1}  # Compiles faster; matmuls are library calls anyway.
        else:
            self._bucketer, self._thread_count = (
                ShapeBucketer(config.packs, (2048, 16384), 1e14 / param_count, config.longest),
                2,
            )
            options = get_compiler_options(jax.default_backend())
        self._function = jax.jit(function, compiler_options=options)

    def __call__(self, sequences: Sequence[Encoded], on_progress: ProgressCallback | None = None) -> list[np.ndarray]:
        lengths_N = np.array([len(sequence.ids) for sequence in sequences], np.int64)
        max_length, token_count = int(lengths_N.max(initial=0)), lengths_N.sum()
        limit = self.config.longest or max_length
        require(max_length <= limit, f"A text has {max_length:,} tokens and the model takes {limit}. Shorten it.")
        results: list[Any] = [None] * len(sequences)

        def run_batch(plan: BatchPlan, executable: ModelFunction) -> float:
            tokens = pack_sequences(
                [sequences[index] for index in plan.indices_N], plan.layout, plan.shape, self.pad_id
            )
            outputs = np.asarray(executable(self.params, tokens))
            is_finite = np.isfinite(outputs).all()
            for index, row, sequence_index, start in zip(plan.indices_N, *plan.layout, strict=True):
                output = outputs[row, slice(start, start + lengths_N[index]) if self.per_token else sequence_index]
                if not is_finite:  # Padding may be non-finite in a healthy model.
                    check_finite_outputs(output)
                results[index] = np.array(output)  # A view would keep the whole batch alive.
            return lengths_N[plan.indices_N].sum() / token_count

        pool = ThreadPoolExecutor(self._thread_count)
        try:
            plans = list(self._bucketer.plan_batches(lengths_N))
            # Lazy, so that compilation overlaps with earlier batches.
            executables = (self._get_executable(plan.shape) for plan in plans)
            for fraction in (pool.map if len(plans) > 1 else map)(run_batch, plans, executables):  # type: ignore[operator]
                if on_progress:
                    on_progress(fraction)
        finally:
            pool.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for pending batches.
        return results

    def _get_executable(self, shape: tuple[int, int, int]) -> ModelFunction:
        if shape not in self.executables:
            rows, length, sequences_per_row = shape
            tokens = Tokens(*(np.zeros((rows, size), np.int32) for size in (*[length] * 4, sequences_per_row)))
            # By default, accelerators round float32 matmul operands to ten mantissa bits or fewer.
            is_full_precision = getattr(self.config, "dtype", None) not in ("bfloat16", "mixed")
            with (
                _compilation_lock,
                _use_compilation_cache(),
                jax.default_matmul_precision("highest" if is_full_precision else None),
            ):
                self.executables[shape] = self._function.lower(self.params, tokens).compile()
        return self.executables[shape]


def make_logits_engine(
    module: Module, params: PyTree, config: EncoderConfig, head: HeadConfig, pad_id: int
) -> InferenceEngine:
    """For an `EncoderWithTaskHead`: each sequence's logits, [tokens, C] for tags and spans and otherwise [C]."""

    def compute_logits(params: PyTree, tokens: Tokens) -> Array:
        return module.apply({"params": params}, tokens)

    return InferenceEngine(compute_logits, params, config, pad_id, per_token=head.per_token)


def make_progress_callback(bar: Any, count: int) -> ProgressCallback:
    """Advances `bar` by slightly less than `count` in total, so that rounding never overshoots its end."""
    return lambda fraction: bar.update(fraction * count * (1 - 1e-9))


def put_params_on_device(params: PyTree, config: EncoderConfig) -> PyTree:
    """Transfer `params` to the device in inference layout. Engines that receive the result share its memory."""
    initialize_backend()
    # A user-defined encoder may read its kernels in any way, so its parameters are not transformed.
    is_builtin = isinstance(config, ModelConfig) and config.kind in ("bert", "gpt", "transformer")
    return jax.device_put(optimize_params_for_inference(params, cast(ModelConfig, config)) if is_builtin else params)


@contextlib.contextmanager
def _use_compilation_cache() -> Iterator[None]:
    """Enable the persistent compilation cache, and restore JAX's config on exit. A user-configured cache is kept."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    overrides = {
        "jax_compilation_cache_dir": get_compilation_cache_directory(),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    previous_values = {name: jax.config.values[name] for name in overrides}

    def apply_jax_config(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply_jax_config(overrides)
    try:
        yield
    finally:
        apply_jax_config(previous_values)
