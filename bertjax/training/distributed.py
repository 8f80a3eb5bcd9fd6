"""Multi-process initialization, synchronization and failure handling. A single process needs no special case."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import distributed  # The key-value store has no public API. Orbax uses this import too.
from jax.experimental import multihost_utils

from bertjax.core import log
from bertjax.core.config import require
from bertjax.core.errors import RESTART_EXIT_CODE, BertjaxError, ConfigError
from bertjax.training.backend import initialize_backend
from bertjax.training.compilation_cache import synchronize_cache_hits

FAILURE_BARRIER_TIMEOUT_SECONDS = 30  # How long a failed process waits for its peers to fail too.
_key_counter = itertools.count()


def initialize_distributed() -> None:
    """Join the job that the environment describes, if any. Call this before any JAX device query."""
    if not jax.distributed.is_initialized() and (cluster_options := _read_cluster_environment()) is not None:
        jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM, and ignores SIGINT.
        try:
            jax.distributed.initialize(**cluster_options)
        except (ValueError, RuntimeError) as error:
            raise ConfigError(
                f"jax.distributed.initialize failed: {error} Set BERTJAX_COORDINATOR=host:port, BERTJAX_PROCESSES "
                "and BERTJAX_PROCESS_ID in each process, or BERTJAX_COORDINATOR=none for independent runs."
            ) from None
        _initialize_backend_or_exit()
        if get_process_count() > 1:
            ctypes.CDLL(None).signal(signal.SIGABRT, _handle_sigabrt)
            _redirect_native_stdout()
    else:
        initialize_backend()
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        f"This is one of {jax.process_count()} hosts of a TPU slice. Set BERTJAX_COORDINATOR=auto on all of them.",
    )
    if get_process_count() > 1:
        synchronize_cache_hits(_wait_for_value)
    log.is_quiet = not is_primary_host()


def _initialize_backend_or_exit() -> None:
    """An orderly exit would wait for peers that are waiting for this process's devices, and end in an abort."""
    try:
        initialize_backend()
    except ConfigError as error:
        if distributed.global_state.num_processes > 1:
            abort_process(str(error), error.exit_code)
        raise


def _redirect_native_stdout() -> None:
    """Gloo, the CPU collectives library, logs each connection to stdout, which is reserved for the result."""
    if sys.stdout is sys.__stdout__:
        print(end="", flush=True)
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _handle_sigabrt(_signal_number: int) -> None:
    """JAX's runtime aborts when it loses a peer, before a Python-level signal handler could run."""
    abort_process("Lost another process, or the runtime failed: see above. Rerun the command on every host to resume.")


def _read_cluster_environment() -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None for a single-process run."""
    env = os.environ
    is_distributed = (
        max(_read_int_variable("SLURM_STEP_NUM_TASKS", 1), _read_int_variable("OMPI_COMM_WORLD_SIZE", 1)) > 1
    )
    is_distributed |= "," in env.get("TPU_WORKER_HOSTNAMES", "")
    coordinator = env.get("BERTJAX_COORDINATOR") or ("auto" if is_distributed else "none")
    options: dict[str, Any] = {}
    if env.get("BERTJAX_LOCAL_DEVICE"):
        options["local_device_ids"] = [_read_int_variable("BERTJAX_LOCAL_DEVICE")]
    elif coordinator == "auto" and _read_int_variable("SLURM_STEP_NUM_TASKS", 1) == _read_int_variable(
        "SLURM_STEP_NUM_NODES", 0
    ):
        options["local_device_ids"] = []  # A node's only task uses all its GPUs; JAX would assign it one.
    if coordinator in ("auto", "none"):
        require(
            env.get("BERTJAX_COORDINATOR") or _read_int_variable("BERTJAX_PROCESSES", 1) == 1,
            "BERTJAX_PROCESSES is set without BERTJAX_COORDINATOR. Set that to the host:port of process 0.",
        )
        return options if coordinator == "auto" else None

    address = re.fullmatch(r"(.+):([0-9]{1,5})", coordinator)
    if not address or not 0 < int(address[2]) < 2**16:
        raise ConfigError(f"BERTJAX_COORDINATOR={coordinator} must be host:port, auto or none.")
    process_count, process_index = _read_int_variable("BERTJAX_PROCESSES"), _read_int_variable("BERTJAX_PROCESS_ID")
    require(
        process_index < process_count,
        f"BERTJAX_PROCESS_ID={process_index} must be below BERTJAX_PROCESSES={process_count}: it counts from 0.",
    )
    if re.fullmatch(r"localhost|127(\.\d+){3}|\[::1\]", address[1]):
        options["coordinator_bind_address"] = coordinator  # Otherwise it listens on every interface.
    options |= {"coordinator_address": coordinator, "num_processes": process_count, "process_id": process_index}
    return options | {"cluster_detection_method": "deactivate"}


def _read_int_variable(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    require(text.isdecimal(), f"{name}={text} must be a whole number.")
    return int(text)


def get_process_count() -> int:
    return jax.process_count()


def is_primary_host() -> bool:
    """Process 0, which logs and writes every file except the other hosts' checkpoint shards."""
    return jax.process_index() == 0


def run_on_primary_and_broadcast(function: Callable[[], Any]) -> Any:
    """Call `function` on process 0, without a timeout. Every process gets its JSON result or its `BertjaxError`."""
    if jax.process_count() == 1:
        return function()
    client: Any = distributed.global_state.client
    key = f"bertjax/{next(_key_counter)}"
    if is_primary_host():
        try:
            client.key_value_set(key, json.dumps({"result": function()}))
        except BertjaxError as error:
            client.key_value_set(key, json.dumps({"refusal": str(error), "code": error.exit_code}))
            raise
    response = json.loads(_wait_for_value(key))
    if "refusal" in response:
        primary_error = BertjaxError(response["refusal"])
        primary_error.exit_code = response["code"]
        raise primary_error
    return response["result"]


def _wait_for_value(key: str) -> str:
    client: Any = distributed.global_state.client
    while True:
        try:  # A one-second timeout, so that Python can handle SIGINT between attempts.
            return client.blocking_key_value_get(key, 1000)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def is_true_on_any_host(condition: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.bool_(condition)).any() if jax.process_count() > 1 else condition)


def abort_process(message: str, exit_code: int = RESTART_EXIT_CODE) -> NoReturn:
    """Exit immediately. A normal shutdown would block on an unresponsive device or peer."""
    print(f"bertjax: {message}", file=sys.stderr, flush=True)
    os._exit(exit_code)


def abort_if_peer_lost(error: BaseException | None) -> None:
    """A failed collective means that a peer was lost, unless the cause is an out-of-memory error."""
    is_peer_lost = re.search(r"gloo|nccl|UNAVAILABLE|DEADLINE_EXCEEDED|coordination service", str(error), re.IGNORECASE)
    if (
        get_process_count() > 1
        and is_peer_lost
        and not isinstance(error, BertjaxError)
        and "out of memory" not in str(error).lower()
    ):
        abort_process(f"Lost another process ({str(error)[:200]}). The run resumes if rerun on every host.")


@contextlib.contextmanager
def distributed_context() -> Iterator[None]:
    """Abort on an error that only this process raises, so that its peers detect the failure."""
    initialize_distributed()
    try:
        yield
    except BaseException as error:
        if jax.process_count() > 1:
            abort_if_peer_lost(error)
            client: Any = distributed.global_state.client
            try:
                client.wait_at_barrier(f"bertjax/{next(_key_counter)}", 1000 * FAILURE_BARRIER_TIMEOUT_SECONDS)
            except jax.errors.JaxRuntimeError:
                if not hasattr(error, "exit_code"):
                    sys.excepthook(type(error), error, error.__traceback__)
                abort_process(
                    str(error), getattr(error, "exit_code", 130 if isinstance(error, KeyboardInterrupt) else 1)
                )
        raise
