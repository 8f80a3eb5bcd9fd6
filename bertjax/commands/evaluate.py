"""`bertjax.evaluate`."""

import os
from pathlib import Path
from typing import Any

from bertjax.commands.arguments import Paths, to_path_list, validate_read_options
from bertjax.commands.language_models import TRANSLATION_TASK
from bertjax.core.config import Overrides, format_suggestion, parse_overrides, require, validate_override_paths
from bertjax.core.files import PathLike
from bertjax.runs.experiment import Experiment

WORD_VECTOR_TASKS = ("word_similarity", "analogies")


def evaluate(
    *,
    task: str,
    data: Paths | Any,
    model: PathLike | None = None,
    predictions: PathLike | None = None,
    split: str | None = None,
    out: PathLike | None = None,
    report: PathLike | None = None,
    set: Overrides = (),
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    problem: str | None = None,
    overwrite: bool = False,
    **read_options: Any,
) -> dict[str, Any]:
    """Compute the metrics of a model or of a prediction file.

    Args:
        task: Any task of `finetune`; mlm for masked language model and next-sentence metrics with the paper's masking;
            lm for a language model's perplexity; or word_similarity or analogies for word vectors.
        data: The task's files, as for `finetune`. For mlm and lm, text as for `pretrain`, or a token store.
        model: A run directory, a Hugging Face directory or a hub name.
        predictions: A file to evaluate instead of a model: a table, one prediction per line, or JSON keyed by id.
        split: The split to evaluate. By default dev, then test, then all. held_out is training's validation split.
        out: An output file or directory for the predictions, in GLUE's or SQuAD's submission format.
        report: An output directory for the largest errors, per-label metrics and the confusion matrix plot.
        set: A config override as path=value, such as task.max_length=512 or task.head.null_threshold=-2.
        text_column: The text column, by name or 1-based index. By default it is detected.
        pair_column: The column of a pair's second text, by name or 1-based index.
        label_column: The label column, by name or 1-based index, or a comma-separated list of binary columns.
        problem: For classify: single_label, multi_label or regression. By default it is inferred from the model or the
            labels.
        overwrite: Replace files at --out and in --report even if they are not unmodified outputs of this command.
    """
    validate_read_options(read_options)
    overrides = parse_overrides(set)
    table_options = {
        "text_column": text_column,
        "pair_column": pair_column,
        "label_column": label_column,
        "problem": problem,
    }
    if task in ("mlm", "lm"):
        _reject_options(task, table_options | {"predictions": predictions, "out": out, "report": report})
        require(model, "evaluate needs --model. Pass a run directory, a Hugging Face directory or a hub name.")
        require(split in (None, "all", "held_out"), f"There is no split {split}. Choose from: all, held_out.")
        validate_override_paths(Experiment(), overrides)

        from bertjax.commands.pretraining.evaluate import evaluate_lm, evaluate_mlm

        eval_split: Any = split or "all"
        return (evaluate_lm if task == "lm" else evaluate_mlm)(
            os.fspath(model or ""), to_path_list(data), eval_split, overrides, read_options
        )

    if task == TRANSLATION_TASK:
        encoding = read_options.pop("encoding", None)
        _reject_options(task, table_options | read_options | {"report": report})
        require((model is None) != (predictions is None), "evaluate needs either --model or --predictions.")
        require(len(to_path_list(data)) == 1, f"{task} takes one --data: a folder of line-aligned files.")

        from bertjax.commands.finetuning.translation import evaluate_translation

        return evaluate_translation(
            to_path_list(data)[0], model, predictions, split, out, overrides, encoding, overwrite
        )

    if task in WORD_VECTOR_TASKS:
        _reject_options(
            task,
            table_options | read_options | {"predictions": predictions, "out": out, "report": report, "split": split},
        )
        require(
            model and len(to_path_list(data)) == 1 and not overrides,
            f"{task} takes a --model, one --data and no --set.",
        )

        from bertjax.commands.pretraining.evaluate_vectors import evaluate_vectors

        return evaluate_vectors(task, os.fspath(model or ""), to_path_list(data)[0])

    from bertjax.data.labeled.task_registry import TASKS

    require(
        task in TASKS,
        f"There is no task {task}. "
        f"{format_suggestion(task, [*TASKS, 'mlm', 'lm', TRANSLATION_TASK, *WORD_VECTOR_TASKS])}",
    )
    require((model is None) != (predictions is None), "evaluate needs either --model or --predictions.")
    _reject_options(task, {name: value for name, value in read_options.items() if name != "encoding"})
    if isinstance(data, list | tuple):
        require(len(data) == 1, f"{task} takes one --data: a directory or a file.")
        (data,) = data

    from bertjax.commands.finetuning.evaluate import OVERRIDABLE_PATHS, evaluate_labeled_task

    for path in overrides:
        require(
            model and path in OVERRIDABLE_PATHS,
            f"{path} has no effect on evaluation. With --model, --set accepts {', '.join(OVERRIDABLE_PATHS)}.",
        )
    return evaluate_labeled_task(
        task,
        data,
        model=os.fspath(model) if model else None,
        predictions=Path(predictions).expanduser() if predictions else None,
        split=split,
        out=Path(out).expanduser() if out else None,
        report=Path(report).expanduser() if report else None,
        overrides=overrides,
        read_options=table_options | read_options,
        overwrite=overwrite,
    )


def _reject_options(task: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        require(value is None, f"--{name} does not apply to --task {task}. Omit it.")
