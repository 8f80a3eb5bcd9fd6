"""`bertjax bench data`: input pipeline throughput on one CPU core."""

import time
from collections.abc import Sequence
from typing import Any

from bertjax.data.config import RowsConfig
from bertjax.data.planner import ROWS_PER_GROUP
from bertjax.data.rows import Rows
from bertjax.data.store import Store


def benchmark_data(
    stores: Sequence[Store],
    config: RowsConfig,
    *,
    batch_size: int,
    weights: Sequence[float] | None = None,
    step: int = 0,
    seconds: float = 2.0,
) -> dict[str, Any]:
    """Build batches from `step` for about `seconds`. Throughput is non-padding tokens per second of CPU time."""
    start_time = time.perf_counter()
    rows = Rows(stores, config, weights=weights)
    rows.batch(0, step * batch_size, batch_size)
    first_batch_s = time.perf_counter() - start_time

    token_count, row_count, start_time = 0, 0, time.thread_time()
    # At least one group of rows, so that planning is counted even when batches are small.
    while (cpu_seconds := time.thread_time() - start_time) < seconds or row_count < ROWS_PER_GROUP:
        token_count += rows.count_tokens(rows.batch(0, (step + 1) * batch_size + row_count, batch_size))
        row_count += batch_size
    return {
        "tokens_per_s": token_count / cpu_seconds,
        "first_batch_s": first_batch_s,
        "fill": token_count / (row_count * config.max_length),
    }
