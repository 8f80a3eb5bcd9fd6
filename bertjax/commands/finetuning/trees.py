"""Trains XGBoost trees for `bertjax finetune`, replacing the gradient-based `run_training`."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bertjax.core.config import require
from bertjax.core.errors import ConfigError
from bertjax.core.log import create_progress_bar, log_info
from bertjax.core.types import Array, PyTree
from bertjax.models.baselines.config import BoostedTreesConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.loading import open_model
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train import TrainingResult
from bertjax.tasks.finetuning.batches import LabeledDataset
from bertjax.tasks.finetuning.task import LabeledTask
from bertjax.text.base import concatenate_ids
from bertjax.training.checkpoint_metadata import (
    BestCheckpoint,
    CheckpointMetadata,
    TrainingTotals,
    read_checkpoint_metadata,
)
from bertjax.training.checkpoints import CheckpointWriter
from bertjax.training.metrics_writer import EVAL_METRIC_PREFIX, MetricsWriter
from bertjax.training.sharding import DeviceMesh
from bertjax.training.trainer import make_evaluator

XGBOOST_OBJECTIVES = {"single": "multi:softprob", "multi": "binary:logistic", "regression": "reg:squarederror"}


def train_trees(
    experiment: Experiment,
    task: LabeledTask,
    run_directory: RunDirectory,
    *,
    data: dict[str, Any],
    initial_model: Any,
    save_record: Callable[[], None],
    **_: Any,
) -> TrainingResult:
    """Train on the word weights of `initial_model`. Only the final model is saved, so an interrupted run restarts."""
    config, head, mesh = experiment.train, experiment.task.head, DeviceMesh()
    require(
        head.form == "classification" and head.features == "published" and not config.frozen,
        "xgboost supports only classification and regression of texts and pairs, without --features. Use --recipe "
        "lstm.",
    )
    require(config.epochs is None, "xgboost has no epochs. Use --set train.steps for the boosting rounds.")

    def with_rounds(rounds: int) -> Experiment:
        return replace(experiment, model=replace(experiment.model, rounds=rounds, outputs=head.output_count))

    def evaluate_rounds(rounds: int, params: PyTree) -> dict[str, float]:
        return make_evaluator(task.model(with_rounds(rounds).model.build()), task, mesh, 1)(params)

    if run_directory.latest_step:
        run_directory.validate_resume(with_rounds(run_directory.latest_step), data)
        if config.steps != run_directory.read_experiment().train.steps:
            raise run_directory.make_resume_error("it has finished, so its train.steps cannot change")
        log_info(f"{run_directory.path} finished at round {run_directory.latest_step:,}.")
    else:
        run_directory.write_run_config(with_rounds(1), data=data)  # Marks the directory as a run directory.
        save_record()
        rounds, params, totals = _run_boosting(
            experiment, task.dataset, initial_model.params["encoder"]["bag"]["weights"], evaluate_rounds, run_directory
        )
        run_directory.write_run_config(with_rounds(rounds), data=data)
        task.processor.tokenizer.save(run_directory.vocab_directory)
        with CheckpointWriter(run_directory.checkpoint_directory, config, 0) as writer:
            writer.save_checkpoint(rounds, params, metadata=CheckpointMetadata(totals))

    loaded_model, totals = (
        open_model(run_directory.path),
        read_checkpoint_metadata(run_directory.checkpoint_directory, run_directory.latest_step).totals,
    )
    report = {
        "step": run_directory.latest_step,
        "devices": mesh.device_count,
        "tokens_per_s": totals.tokens / totals.seconds,
    }
    report |= totals._asdict() | {"parameters": int(np.count_nonzero(loaded_model.params["encoder"]["thresholds"]))}
    task.results = []  # They may be those of a later round than the best.
    return TrainingResult(mesh.replicate_tree(loaded_model.params), {}, report, loaded_model.build_module(), mesh)


def _run_boosting(
    experiment: Experiment,
    dataset: LabeledDataset,
    weights_V: Array,
    evaluate: Callable[[int, PyTree], dict[str, float]],
    run_directory: RunDirectory,
) -> tuple[int, PyTree, TrainingTotals]:
    """Return the selected number of boosting rounds, their parameters and the training totals."""
    try:
        import xgboost
    except ImportError:
        raise ConfigError("xgboost is not installed. Run `pip install 'bertjax[baselines]'`.") from None

    model_config, config, head = experiment.model, experiment.train, experiment.task.head
    targets = (np.array(dataset.targets) - head.mean) / head.spread
    matrix = xgboost.DMatrix(compute_bag_matrix(model_config, dataset, weights_V), targets)
    booster_config = {"objective": XGBOOST_OBJECTIVES[head.problem], "base_score": 0.5 * (head.problem == "multi")}
    booster_config |= {"num_class": head.output_count} if head.problem == "single" else {}
    booster_config |= {
        "max_depth": model_config.depth,
        "min_child_weight": model_config.min_child_weight,
        "seed": config.seed,
    }
    booster_config |= {
        "eta": config.learning_rate,
        "colsample_bytree": model_config.column_share,
        "max_bin": model_config.bins,
    }
    booster_config["max_delta_step"] = 2  # With many classes, early Hessians are tiny and leaves overshoot.
    booster = xgboost.Booster(booster_config, [matrix])

    def export_params(rounds: int) -> PyTree:
        encoder = booster_to_params(booster[:rounds], model_config.depth) | {"bag": {"weights": weights_V}}
        identity = {
            "kernel": np.eye(head.output_count, dtype=np.float32),
            "bias": np.zeros(head.output_count, np.float32),
        }
        return {"encoder": encoder, "head": identity}

    log_info(
        f"{matrix.num_row():,} examples, {len(weights_V):,} words, {config.steps:,} rounds of {head.output_count} "
        "trees."
    )
    best, seconds, eval_interval = BestCheckpoint(), 0.0, config.eval_every or math.ceil(config.steps / 10)
    with contextlib.closing(MetricsWriter(run_directory.path, 0)) as metrics_writer:
        for step in create_progress_bar(iterable=range(1, config.steps + 1), unit=" rounds", leave=False):
            start_time = time.perf_counter()
            booster.update(matrix, step - 1)
            seconds += time.perf_counter() - start_time
            if step % eval_interval and step < config.steps:
                continue
            metrics = evaluate(step, jax.device_put(export_params(step))) if config.select else {}
            loss = float(booster.eval(matrix).rpartition(":")[2])
            metrics_writer.write_metrics(
                step, {"loss": loss} | {EVAL_METRIC_PREFIX + name: value for name, value in metrics.items()}
            )
            best = best.with_evaluation(step, metrics, config.select) if config.select else BestCheckpoint(step)
            if best.since >= (config.patience or math.inf):
                break
    return best.step, export_params(best.step), TrainingTotals(step * int(dataset.max_lengths_U.sum()), seconds)


def compute_bag_matrix(config: BoostedTreesConfig, dataset: LabeledDataset, weights_V: Array) -> Any:
    """Return the bag-of-words features of all examples as a sparse array [N, P x V]."""
    import scipy.sparse

    segments: list[Sequence[int]] = []
    for ((ids, second),), _ in dataset.encoded_examples:
        segments += ids[: second or len(ids)], ids[second or len(ids) :]
    ids_T, lengths = concatenate_ids(segments)
    features = scipy.sparse.csr_array(
        (weights_V[ids_T], (np.repeat(np.arange(len(segments)), lengths), ids_T)), (len(segments), len(weights_V))
    )
    features.eliminate_zeros()
    if config.weighting == "tfidf":
        features.data /= np.repeat(np.sqrt((features * features).sum(axis=1)), np.diff(features.indptr))
    return features.reshape(len(segments) // 2, -1).tocsr()


def booster_to_params(booster: Any, depth: int) -> PyTree:
    """Convert `booster` to complete trees of `depth`. A shallower leaf becomes a subtree with constant leaves."""
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    root_indices_T = np.cumsum([0] + [len(tree["left_children"]) for tree in trees[:-1]])[:, None]
    left_children, right_children, columns, values, default_left = (
        np.concatenate([tree[name] for tree in trees])
        for name in ("left_children", "right_children", "split_indices", "split_conditions", "default_left")
    )
    levels = [root_indices_T]
    for _ in range(depth):
        nodes_TN = levels[-1]
        children = [
            np.where(left_children[nodes_TN] < 0, nodes_TN, root_indices_T + side[nodes_TN])
            for side in (left_children, right_children)
        ]
        levels.append(np.stack(children, axis=-1).reshape(len(trees), -1))
    branches_TN = np.hstack(levels[:-1])
    is_branch_TN = left_children[branches_TN] >= 0
    arrays = {
        "columns": columns[branches_TN] * is_branch_TN,
        # A threshold equals a training feature value, so a margin keeps rounding from flipping the comparison.
        "thresholds": (values - 1e-5 * abs(values))[branches_TN] * is_branch_TN,
        "absent_right": 1 - default_left[branches_TN],
        "leaves": values[levels[-1]],
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}
