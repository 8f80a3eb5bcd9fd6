"""Stop signals, their synchronization across hosts, and the watchdog for stalled steps."""

import contextlib
import math
import signal
import threading
from collections import deque
from collections.abc import Iterator

import jax
import numpy as np

from bertjax.core.types import Array
from bertjax.training.distributed import abort_process
from bertjax.training.sharding import DeviceMesh

REDUCTIONS_IN_FLIGHT = 2
_heartbeat_event = threading.Event()


@contextlib.contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Record the first SIGINT or SIGTERM, so that the loop can save. A second one reaches the original handler."""
    received_signals: list[int] = []
    # Python lets only the main thread handle signals.
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def restore_handlers() -> None:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        restore_handlers()

    original_handlers = {signal_number: signal.signal(signal_number, record_signal) for signal_number in signal_numbers}
    try:
        yield received_signals
    finally:
        restore_handlers()


class StopSignalReducer:
    """Hosts receive signals and reach the checkpoint interval at different steps, but must save at the same step."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._reduce_max = jax.jit(lambda signals_B2: signals_B2.max(axis=0), out_shardings=mesh.replicated_sharding)
        self._queue: deque[Array] = deque()

    def reduce_signals(self, signal_number: int, is_checkpoint_due: bool) -> tuple[int, bool]:
        """The maximum of each argument over all hosts, delayed by `REDUCTIONS_IN_FLIGHT` so that no device waits."""
        if jax.process_count() == 1:
            return signal_number, is_checkpoint_due
        local_signals_B2 = np.tile(
            np.array([signal_number, is_checkpoint_due], np.int32), (len(self._mesh.jax_mesh.local_devices), 1)
        )
        self._queue.append(self._reduce_max(self._mesh.shard_batch(local_signals_B2)))
        if len(self._queue) <= REDUCTIONS_IN_FLIGHT:
            return 0, False
        signal_number, is_checkpoint_due = self._queue.popleft().tolist()
        if is_checkpoint_due:
            self._queue.clear()  # The queued results would request the same checkpoint again.
        return signal_number, bool(is_checkpoint_due)


def send_heartbeat() -> None:
    """Reset the idle timer of `run_watchdog`."""
    _heartbeat_event.set()


@contextlib.contextmanager
def run_watchdog(timeout_minutes: float | None) -> Iterator[None]:
    """Abort when the time since the last heartbeat exceeds `timeout_minutes` and 5 times the longest earlier gap."""
    timeout_seconds, exit_event = 60 * (timeout_minutes or math.inf), threading.Event()
    poll_seconds = min(1.0, timeout_seconds / 10)

    def poll_heartbeat() -> None:
        # Counted in polls, so that time does not advance while the process is suspended.
        idle_seconds = max_idle_seconds = 0.0
        while not exit_event.wait(poll_seconds):
            idle_seconds += poll_seconds
            if _heartbeat_event.is_set():
                _heartbeat_event.clear()
                idle_seconds, max_idle_seconds = 0.0, max(max_idle_seconds, idle_seconds)
            elif idle_seconds > max(timeout_seconds, 5 * max_idle_seconds):
                abort_process(
                    f"Watchdog timeout: no training or evaluation steps completed in {idle_seconds / 60:.3g} minutes "
                    f"(train.stall_minutes={timeout_minutes:g}). A device, a disk or a peer host has stalled. "
                    "The same command resumes the run. If steps take this long, increase train.stall_minutes."
                )

    threading.Thread(target=poll_heartbeat, daemon=True).start()
    try:
        yield
    finally:
        exit_event.set()
