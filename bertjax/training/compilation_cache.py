"""Makes JAX's persistent compilation cache usable in a bucket and in a multi-process job."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
from jax._src import compiler, distributed  # JAX has no public hook for a cache lookup.

from bertjax.core.files import is_remote


def disable_remote_xla_caches() -> None:
    """JAX puts XLA's GPU autotuning cache inside its own cache directory, and XLA cannot open a gs:// path."""
    if is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@functools.cache  # Installs the hook once.
def synchronize_cache_hits(wait_for_value: Callable[[str], str]) -> None:
    """Use a cached multi-process executable only if every one of its processes finds it in the cache.

    On GPUs, each process autotunes a shard of a module and waits up to 24 hours for the other shards, which a process
    with a cache hit never publishes. Only process 0 writes the cache, so hits differ between hosts that do not share
    it. Disabling `xla_gpu_shard_autotuning` instead would let processes order their collectives differently.

    Args:
        wait_for_value: Blocks until a key exists in the job's key-value store, and returns its value.
    """
    read_cache = compiler._cache_read
    client: Any = distributed.global_state.client
    cache_keys_by_module: dict[str, list[str]] = defaultdict(list)

    def read_cache_collectively(
        module_name: str, cache_key: str, compile_options: Any, backend: Any, devices: Any, *arguments: Any
    ) -> tuple[Any, int | None]:
        executable, compile_seconds = read_cache(module_name, cache_key, compile_options, backend, devices, *arguments)
        process_indices = sorted({device.process_index for device in devices})
        if len(process_indices) == 1 or jax.process_index() not in process_indices:
            return executable, compile_seconds

        # A compilation is identified by its order, because its cache key also hashes each host's XLA flags and
        # library versions. A process that compiles a module a second time reads the same votes again.
        module_id = f"{module_name}/{hash(tuple(process_indices))}"
        cache_keys = cache_keys_by_module[module_id]
        is_first_lookup = cache_key not in cache_keys
        if is_first_lookup:
            cache_keys.append(cache_key)
        prefix = f"bertjax/compilation_cache/{module_id}/{cache_keys.index(cache_key)}"
        if is_first_lookup:
            client.key_value_set(f"{prefix}/{jax.process_index()}", "miss" if executable is None else "hit")
        if executable is not None and all(wait_for_value(f"{prefix}/{index}") == "hit" for index in process_indices):
            return executable, compile_seconds
        return None, None

    compiler._cache_read = read_cache_collectively  # type: ignore[assignment]
