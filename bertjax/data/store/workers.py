"""Runs tokenization tasks in a process pool."""

import collections
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertjax.core.errors import DataError
from bertjax.data.phrase_matcher import PhraseMatcher
from bertjax.data.readers import ReadOptions
from bertjax.data.store.tokenization import TokenizationResult, TokenizationTask, tokenize_task
from bertjax.text.tokenizer import Tokenizer

_BYTES_PER_WORKER = 1_500_000  # Less input than this is tokenized faster than a worker starts.
_SINGLE_THREAD_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Per process, so that the tokenizer's word cache persists across tasks and the matchers are sent only once.
_worker_state: tuple[Tokenizer, ReadOptions, Mapping[str, PhraseMatcher]]


def count_workers(corpus_bytes: int) -> int:
    """One worker per available core, limited by `corpus_bytes`."""
    max_workers = corpus_bytes // _BYTES_PER_WORKER
    if max_workers < 2:
        return 1
    import loky

    return min(loky.cpu_count(), max_workers)


def run_tasks(
    tasks: Iterable[TokenizationTask],
    tokenizer: Tokenizer,
    options: ReadOptions,
    matchers: Mapping[str, PhraseMatcher],
    worker_count: int,
) -> Iterator[tuple[TokenizationTask, TokenizationResult]]:
    """Yield each task with its result, in order. With `worker_count=1`, run in this process."""
    if worker_count == 1:
        yield from ((task, tokenize_task(task, tokenizer, options, matchers)) for task in tasks)
        return

    # Unlike multiprocessing, loky neither forks a process with JAX threads nor re-imports the user's script.
    import loky

    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=_initialize_worker,
        initargs=(tokenizer, options, matchers, os.getpid()),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )
    running: collections.deque[tuple[TokenizationTask, Any]] = collections.deque()
    try:
        for task in tasks:
            running.append((task, pool.submit(_run_task, task)))
            if len(running) > 2 * worker_count:
                yield running[0][0], running.popleft()[1].result()
        while running:
            yield running[0][0], running.popleft()[1].result()
    except loky.BrokenProcessPool as error:
        raise DataError(
            "A worker was killed, most likely for lack of memory. Run the same command with fewer --workers to resume."
        ) from error
    finally:
        pool.shutdown(kill_workers=bool(running))


def _initialize_worker(
    tokenizer: Tokenizer, options: ReadOptions, matchers: Mapping[str, PhraseMatcher], parent_pid: int
) -> None:
    global _worker_state
    _worker_state = tokenizer, options, matchers
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Poll the parent's pid, because a killed parent cannot stop its workers."""
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


def _run_task(task: TokenizationTask) -> TokenizationResult:
    return tokenize_task(task, *_worker_state)
