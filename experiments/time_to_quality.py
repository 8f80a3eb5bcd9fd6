"""Train each recipe for a fixed time, and evaluate all of them on the same validation masks.

    python experiments/time_to_quality.py experiments/results/medium_tuning.jsonl --stores stores/ > new.jsonl

Each line of the plan is a run: `name`, `recipe`, `set`, `corpus` (a store under --stores) and `budget` (training
seconds). Optional keys are `tuned_on` (a store of other text, whose `tuning_loss` selects the learning rate) and
`keep_as` (a directory under --keep). The output is the plan with each run's results, so it can be run again.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from serial_workers import take_turns, wait_for_turn

from bertjax.core.types import PyTree
from bertjax.recipes.lookup import find_recipe
from bertjax.runs.experiment import Experiment
from bertjax.training.schedule import TrainingPlan, compute_learning_rate

if TYPE_CHECKING:  # Only the workers import JAX.
    from bertjax.training.trainer import Trainer

TICKS = 10**6  # The number of virtual steps onto which a time budget is mapped.


def experiment_of(run: dict) -> Experiment:
    return find_recipe(run["recipe"]).set(run["set"])


def program_of(run: dict) -> tuple:
    """Return the compilation key: runs with equal keys can share a `Trainer`."""
    experiment = experiment_of(run)
    train = replace(experiment.train, learning_rate=0, warmup=0, decay=0, seed=0, batch_size=1, steps=1)
    return experiment.model, train, experiment.task.pairs


def train(trainer: "Trainer", plan: TrainingPlan, params: PyTree, budget: float) -> tuple[PyTree, dict]:
    """Return the trained parameters and the run totals. The schedule follows wall time, including batch building."""
    import jax

    from bertjax.training.input_pipeline import iterate_batches

    state, metrics, steps, tokens = jax.block_until_ready(trainer.init_state(params)), None, 0, 0
    start_time = time.perf_counter()
    for scheduled_stage in plan.schedule_stages():
        for device_batch in iterate_batches(scheduled_stage.steps.start, plan, trainer.mesh):
            tick = int((time.perf_counter() - start_time) / budget * TICKS)
            if tick >= scheduled_stage.steps.stop:
                break
            previous_metrics = metrics
            state, metrics = trainer.run_step(
                state, device_batch.batch, compute_learning_rate(plan.config, tick), plan.config.seed
            )
            jax.block_until_ready(previous_metrics)  # Limits asynchronous dispatch to one step ahead of the device.
            steps, tokens = steps + 1, tokens + device_batch.token_count
    jax.block_until_ready(state)
    return state.params, {"seconds": round(time.perf_counter() - start_time, 2), "steps": steps, "tokens": tokens}


def work(runs: list[dict], stores: Path, keep: Path | None) -> None:
    import jax

    from bertjax.commands.hf_export import write_model
    from bertjax.data.store import Store
    from bertjax.runs.initialization import Initialization, build_initial_params
    from bertjax.runs.loading import LoadedModel
    from bertjax.tasks.pretraining import PretrainingTask
    from bertjax.training.input_pipeline import load_sample_batches
    from bertjax.training.sharding import DeviceMesh
    from bertjax.training.trainer import Trainer, make_evaluator

    mesh, trainer, evaluators, prepared = DeviceMesh(), None, {}, []
    for run in runs:
        experiment, store = experiment_of(run), Store.open(stores / run["corpus"])
        model_config = replace(experiment.model, vocab_size=store.tokenizer.size)
        task = PretrainingTask([store], experiment.task, model_config)
        plan = TrainingPlan(experiment.train, task.stages(), mesh.device_count).with_steps(TICKS)
        model = task.model(model_config.build())
        batches = load_sample_batches(plan, mesh)
        trainer = trainer or Trainer(model, task.losses, plan.config, mesh, batches[0])
        trainer.start_compilation(batches)
        for corpus_name in {run["corpus"], run.get("tuned_on", run["corpus"])} - evaluators.keys():
            is_tuning_corpus = corpus_name != run["corpus"]
            eval_task = (
                PretrainingTask([Store.open(stores / corpus_name)], task.config, model_config, scored="all")
                if is_tuning_corpus
                else task
            )
            evaluators[corpus_name] = make_evaluator(model, eval_task, mesh, 128)
        prepared.append((run, task, plan))
    trainer.wait_for_compilation()
    wait_for_turn()

    for run, task, plan in prepared:
        tokenizer = task.stores[0].tokenizer
        initial_params = build_initial_params(
            trainer, Initialization(experiment_of(run)), tokenizer, task.start_values()
        )
        params, totals = train(trainer, plan, initial_params, run["budget"])
        metrics = evaluators[run["corpus"]](params)
        if "tuned_on" in run:
            metrics["tuning_loss"] = evaluators[run["tuned_on"]](params)["mlm_loss"]
        if keep and "keep_as" in run:
            loaded_model = LoadedModel(run["name"], task.model_config, tokenizer, None).with_params(
                jax.device_get(params)
            )
            loaded_model.head = None
            write_model(loaded_model, keep / run["keep_as"], encoder_only=True)
        metrics = {name: round(value, 4) for name, value in metrics.items()}
        print(json.dumps(run | totals | metrics | {"device": str(mesh)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--stores", type=Path, required=True)
    parser.add_argument("--keep", type=Path, help="a new folder for the encoders of the runs that have `keep_as`")
    parser.add_argument("--eager", action="store_true", help="start while others compile, at some cost in timing")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    groups = defaultdict(list)
    for run in map(json.loads, args.plan.read_text().splitlines()):
        groups[program_of(run)].append(run)
    if args.worker is not None:
        work(list(groups.values())[args.worker], args.stores, args.keep)
        return
    commands = [[*sys.argv, f"--worker={index}"] for index in range(len(groups))]
    for _, row in take_turns(commands, quiet=not args.eager):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
