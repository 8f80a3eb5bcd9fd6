"""Fetches each step's metrics with a delay, so that the devices never wait for the host."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from bertjax.core.errors import TrainingError
from bertjax.core.log import create_progress_bar, log_info
from bertjax.core.types import Array
from bertjax.training.checkpoint_metadata import TrainingTotals
from bertjax.training.device_stats import compute_mfu
from bertjax.training.metrics_writer import EVAL_METRIC_PREFIX, MetricsWriter
from bertjax.training.schedule import TrainingPlan
from bertjax.training.signals import send_heartbeat

STEPS_IN_FLIGHT = 2
MAX_NON_FINITE_STEPS = 10


class PendingStep(NamedTuple):
    step: int  # Counted from 1.
    metrics: Mapping[str, Array]
    learning_rate: float
    token_count: int
    flops: float


class TrainingMonitor:
    def __init__(self, log_directory: Path, plan: TrainingPlan, step: int, totals: TrainingTotals) -> None:
        self.plan, self.totals = plan, totals
        self._metrics_writer = MetricsWriter(log_directory, step)
        self._progress_bar = create_progress_bar(total=plan.config.steps, initial=step, unit="step", smoothing=0.05)
        self._queue: deque[PendingStep] = deque()
        self._logged_totals, self._flops = totals, 0.0
        self._non_finite_step_count = 0
        self._last_step_time = time.perf_counter()

    def enqueue_step(self, pending_step: PendingStep) -> None:
        for value in pending_step.metrics.values():
            value.copy_to_host_async()
        self._queue.append(pending_step)
        if len(self._queue) > STEPS_IN_FLIGHT:
            self._fetch_oldest_step()
            self.log_step({})

    def drain_queue(self) -> None:
        """Wait for every queued step. The caller logs the last with `log_step`, which can add eval metrics."""
        while len(self._queue) > 1:
            self._fetch_oldest_step()
            self.log_step({})
        self._fetch_oldest_step()

    @contextlib.contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the block from the training time. Call `drain_queue` first."""
        yield
        self._last_step_time = time.perf_counter()

    def log_step(self, eval_metrics: Mapping[str, float]) -> None:
        pending_step, config = self._latest_step, self.plan.config
        row = self._latest_metrics | {EVAL_METRIC_PREFIX + name: value for name, value in eval_metrics.items()}
        if eval_metrics:
            log_info(
                f"step {pending_step.step:,}, held out: "
                + ", ".join(f"{name} {value:.3f}" for name, value in eval_metrics.items())
            )
        if not (eval_metrics or pending_step.step % config.log_every == 0 or pending_step.step in (1, config.steps)):
            return
        seconds = self.totals.seconds - self._logged_totals.seconds
        row["tokens_per_s"] = (self.totals.tokens - self._logged_totals.tokens) / seconds
        postfix = f"loss {row['loss']:.3f}, {row['tokens_per_s']:,.0f} tokens/s"
        if mfu := compute_mfu(self._flops / seconds, self.plan.device_count):
            row["mfu"] = mfu
            postfix += f", MFU {mfu:.0%}"
        self._metrics_writer.write_metrics(pending_step.step, row | self.totals._asdict())
        self._progress_bar.set_postfix_str(postfix, refresh=False)
        self._logged_totals, self._flops = self.totals, 0.0

    def _fetch_oldest_step(self) -> None:
        pending_step = self._latest_step = self._queue.popleft()
        values = self._latest_metrics = {name: float(value) for name, value in pending_step.metrics.items()}
        values["learning_rate"] = pending_step.learning_rate
        previous_time, self._last_step_time = self._last_step_time, time.perf_counter()
        self.totals = TrainingTotals(
            self.totals.tokens + pending_step.token_count, self.totals.seconds + self._last_step_time - previous_time
        )
        self._flops += pending_step.flops
        self._progress_bar.update()
        send_heartbeat()

        self._non_finite_step_count = 0 if all(map(math.isfinite, values.values())) else self._non_finite_step_count + 1
        if self._non_finite_step_count == 1:
            log_info(f"Step {pending_step.step:,} was skipped: loss={values['loss']}, grad_norm={values['grad_norm']}.")
        if self._non_finite_step_count == MAX_NON_FINITE_STEPS:
            loss_names = [name for name in values if name.endswith("_loss") and not math.isfinite(values[name])]
            quantity = " and ".join(loss_names) or "gradient, though not the loss,"
            raise make_divergence_error(
                self.plan, f"The {quantity} was not finite for {MAX_NON_FINITE_STEPS} steps", pending_step.step
            )

    def close(self) -> None:
        self._progress_bar.close()
        self._metrics_writer.close()


def make_divergence_error(plan: TrainingPlan, reason: str, step: int) -> TrainingError:
    return TrainingError(
        f"{reason} at step {step:,}, so training stopped. No checkpoint contains such an update. "
        f"Restart with train.learning_rate below {plan.config.learning_rate:g}, or with a longer train.warmup."
    )
