"""Progress bars and log messages go to stderr, so that stdout contains only a command's result."""

import sys
import threading
from typing import Any

from tqdm.auto import tqdm

tqdm.set_lock(threading.RLock())  # The default multiprocessing lock would start a resource tracker process.

is_quiet = False  # True on every host except the primary.


def log_info(message: str) -> None:
    """Print `message` to stderr without corrupting an active progress bar."""
    if not is_quiet:
        tqdm.write(message, file=sys.stderr)


def create_progress_bar(**options: Any) -> tqdm:
    """Refreshes every 0.2 s in a terminal or notebook, and every 30 s in a log file."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    options = {"disable": True} | options if is_quiet else options
    return tqdm(
        file=sys.stderr,
        dynamic_ncols=is_interactive,
        mininterval=0.2 if is_interactive else 30,
        maxinterval=60,
        **options,
    )
