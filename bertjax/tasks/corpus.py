"""The interface that `pretrain` requires of a self-supervised objective, in addition to `Task`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from bertjax.core.types import Array, Stage, Task

EvalSplit = Literal["held_out", "all"]


class CorpusTask(Task):
    held_out_rows: int

    def start_values(self) -> Mapping[str, Array]:
        """Return initial values, by parameter path, that are computed from the corpus instead of sampled."""
        return {}

    def describe_stage(self, stage: Stage) -> str:
        """Describe the rows of `stage` for the startup log."""
        return "rows"

    def remarks(self, stages: Sequence[Stage]) -> Iterable[str]:
        """Return the warnings to log before training."""
        if self.held_out_rows:
            return []
        return ["Nothing is held out, so there are no scores: that takes 4 documents, 2 of them unlike any trained on."]
