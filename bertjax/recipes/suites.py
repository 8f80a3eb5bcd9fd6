"""Benchmark suites, with the BERT-Base results reported by Devlin et al. 2019."""

from typing import NamedTuple


class SuiteEntry(NamedTuple):
    task: str
    metric: str
    dev: float | None = None
    test: float | None = None


class Suite(NamedTuple):
    learning_rates: tuple[float, ...]
    entries: tuple[SuiteEntry, ...]  # A task's first entry counts towards the mean.


SUITES = {
    # Section 4.1, and tables 1 and 5. The paper excludes WNLI.
    "glue": Suite(
        (5e-5, 4e-5, 3e-5, 2e-5),
        (
            SuiteEntry("mnli", "accuracy", dev=0.844, test=0.846),
            SuiteEntry("qqp", "f1", test=0.712),
            SuiteEntry("qnli", "accuracy", dev=0.884, test=0.905),
            SuiteEntry("sst2", "accuracy", dev=0.927, test=0.935),
            SuiteEntry("cola", "matthews", test=0.521),
            SuiteEntry("stsb", "spearman", test=0.858),
            SuiteEntry("mrpc", "f1", test=0.889),
            SuiteEntry("mrpc", "accuracy", dev=0.867),
            SuiteEntry("rte", "accuracy", test=0.664),
        ),
    ),
}
