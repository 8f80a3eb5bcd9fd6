"""The registry of labeled tasks: each task's type, labels and official metrics."""

import dataclasses
import typing
from typing import Literal

from bertjax.core.config import format_suggestion, require
from bertjax.data.labeled.cells import normalize_name, parse_number

TaskType = Literal["classification", "tagging", "spans", "choice"]
ProblemType = Literal["single_label", "multi_label", "regression"]
OUT_OF_SCOPE_LABEL = "oos"  # CLINC150's label for a query that matches no intent.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """The static properties of a task.

    Attributes:
        labels: The label names in the official files, ordered by their Hugging Face and TFDS class indices.
            Empty if they are inferred from the data.
        label_aliases: The Hugging Face and TFDS names of labels that the official files encode as 0 and 1.
        problem: The classification problem type. None for other task types, or if inferred from the data.
        metrics: The official metrics. A report may include others.
        primary_metric: The metric used for model selection.
        is_pair_task: Whether an example has two texts.
        glue_name: The name of the task's directory and submission file in GLUE.
    """

    task_type: TaskType = "classification"
    labels: tuple[str, ...] = ()
    label_aliases: tuple[str, ...] = ()
    problem: ProblemType | None = "single_label"
    metrics: tuple[str, ...] = ("accuracy",)
    primary_metric: str = "accuracy"
    is_pair_task: bool = False
    glue_name: str | None = None

    def resolve_label(self, name: str) -> str | None:
        """Return the label that `name` matches by name, alias or class index, ignoring case."""
        number = parse_number(name)
        for index, label in enumerate(self.labels):
            aliases = {
                normalize_name(alias)
                for alias in (label, *self.label_aliases[index : index + 1])
                if not alias.isdecimal()
            }
            if number == index or normalize_name(name) in aliases:
                return label
        return None


_BINARY_LABELS = ("0", "1")
_TWO_WAY_NLI_LABELS = ("entailment", "not_entailment")
_THREE_WAY_NLI_LABELS = ("entailment", "neutral", "contradiction")
_ACCURACY_AND_F1 = ("accuracy", "f1")
_SQUAD = TaskSpec(task_type="spans", problem=None, metrics=("exact_match", "f1"), primary_metric="f1")

TASKS: dict[str, TaskSpec] = {
    "cola": TaskSpec(
        labels=_BINARY_LABELS,
        label_aliases=("unacceptable", "acceptable"),
        metrics=("matthews",),
        primary_metric="matthews",
        glue_name="CoLA",
    ),
    "sst2": TaskSpec(labels=_BINARY_LABELS, label_aliases=("negative", "positive"), glue_name="SST-2"),
    "mrpc": TaskSpec(
        labels=_BINARY_LABELS,
        label_aliases=("not_equivalent", "equivalent"),
        metrics=_ACCURACY_AND_F1,
        is_pair_task=True,
        glue_name="MRPC",
    ),
    "stsb": TaskSpec(
        problem="regression",
        metrics=("pearson", "spearman"),
        primary_metric="spearman",
        is_pair_task=True,
        glue_name="STS-B",
    ),
    "qqp": TaskSpec(
        labels=_BINARY_LABELS,
        label_aliases=("not_duplicate", "duplicate"),
        metrics=_ACCURACY_AND_F1,
        primary_metric="f1",
        is_pair_task=True,
        glue_name="QQP",
    ),
    "mnli": TaskSpec(labels=_THREE_WAY_NLI_LABELS, is_pair_task=True, glue_name="MNLI"),
    "qnli": TaskSpec(labels=_TWO_WAY_NLI_LABELS, is_pair_task=True, glue_name="QNLI"),
    "rte": TaskSpec(labels=_TWO_WAY_NLI_LABELS, is_pair_task=True, glue_name="RTE"),
    "wnli": TaskSpec(
        labels=_BINARY_LABELS, label_aliases=("not_entailment", "entailment"), is_pair_task=True, glue_name="WNLI"
    ),
    "snli": TaskSpec(labels=_THREE_WAY_NLI_LABELS, is_pair_task=True),
    "squad": _SQUAD,
    "squad2": _SQUAD,
    "swag": TaskSpec(task_type="choice", problem=None),
    "ner": TaskSpec(task_type="tagging", problem=None, metrics=("f1", "precision", "recall"), primary_metric="f1"),
    "clinc150": TaskSpec(metrics=("accuracy", "oos_recall")),
    "classify": TaskSpec(problem=None, metrics=_ACCURACY_AND_F1),
}


def find_task(name: str) -> TaskSpec:
    require(name in TASKS, f"There is no task {name}. {format_suggestion(name, TASKS)}")
    return TASKS[name]


def parse_problem_type(name: str) -> ProblemType:
    """Accept `multi_label`, `multi-label`, `multilabel` and transformers' `multi_label_classification`."""
    problems = {normalize_name(problem): problem for problem in typing.get_args(ProblemType)}
    normalized_name = normalize_name(name).removesuffix("classification") or "singlelabel"
    require(normalized_name in problems, f"--problem {name} is not known. {format_suggestion(name, problems.values())}")
    return problems[normalized_name]


def get_primary_metric(task: str, problem: ProblemType | None = None) -> str:
    """Return the model selection metric. For `classify`, it depends on `problem`."""
    if task == "classify" and problem in ("multi_label", "regression"):
        return "micro_f1" if problem == "multi_label" else "pearson"
    return find_task(task).primary_metric
