"""Re-executes the process with glibc's huge pages enabled, which can be configured only at process start.

On a CPU, XLA maps new temporary memory in every step. With 4 kB pages, page faults take a third of the step time.
"""

import os
import sys
from collections.abc import Sequence

HUGE_PAGES_VARIABLE = "BERTJAX_HUGE_PAGES"  # Set to 0 by the user, or to 1 here.


def restart_with_huge_pages(flags: Sequence[str]) -> None:
    """Do nothing unless the process's command line ends with `flags`, as when a notebook calls `main`."""
    if (
        sys.platform != "linux"
        or HUGE_PAGES_VARIABLE in os.environ
        or not flags
        or sys.orig_argv[-len(flags) :] != list(flags)
    ):
        return
    # The last value of a tunable takes precedence, so the user's come last.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    os.execve(
        sys.executable,
        [sys.executable, *sys.orig_argv[1:]],
        os.environ | {HUGE_PAGES_VARIABLE: "1", "GLIBC_TUNABLES": tunables},
    )
