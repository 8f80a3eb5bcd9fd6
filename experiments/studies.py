"""The studies of docs/studies.md and speed.md. Run one with `bertjax study NAME --data PATH --out DIR`."""

import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

import bertjax
from bertjax.data.labeled.splits import read_splits
from bertjax.data.labeled.table_writer import open_table_writer
from bertjax.data.readers import read_documents
from bertjax.recipes import CONTINUED, ablations
from bertjax.recipes.lookup import find_recipe
from bertjax.runs.study import Study, Trial

SMALL_BERT = "sentence-transformers/all-MiniLM-L6-v2"
SCHEDULE = {"epochs": "auto", "batch_size": "auto", "rate": "auto"}  # BERT fine-tuning hyperparameters.


def schedule(trial: Trial) -> dict[str, Any]:
    paths = {"epochs": "train.epochs", "batch_size": "train.batch_size", "rate": "train.learning_rate"}
    return {path: trial.options[name] for name, path in paths.items() if trial.options[name] != "auto"}


def classify(trial: Trial, **model: Any) -> dict:
    """Fine-tune on CLINC150 or the user's table, then time one query at a time."""
    data, task = trial.options["data"], trial.options["task"]
    splits = read_splits(task, data)
    split = "test" if "test" in splits.names and splits["test"][0].label is not None else None
    overrides = model.pop("set", {}) | {"train.seed": trial.seed}
    run = bertjax.finetune(task=task, data=data, split=split, workdir=trial.workdir / "run", set=overrides, **model)

    loaded_model, queries = bertjax.load(run), splits[splits.names[0]]
    inputs = [
        query.text if query.pair is None else (query.text, query.pair) for query in queries[:: len(queries) // 50 + 1]
    ]
    passes = [[timed(loaded_model.predict, query) for query in inputs] for _ in range(8)]
    seconds = statistics.median(map(min, *passes))  # The minimum per query excludes compilation and system load.
    return run | {"latency_ms": 1e3 * seconds, "million_parameters": run["parameters"] / 1e6}


def timed(function: Callable, *arguments: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def pretrained(trial: Trial, name: str, **arguments: Any) -> dict:
    """Return a pre-training run that several trials share. The first caller trains it while holding a file lock."""
    trial.shared.mkdir(exist_ok=True)
    with FileLock(trial.shared / f"{name}.lock"):
        return bertjax.pretrain(workdir=trial.shared / name, **arguments)


def tagged(trial: Trial) -> Path:
    """The corpus as JSON Lines, with the entities that the tagger finds."""
    trial.shared.mkdir(exist_ok=True)
    text_path, tagged_path = trial.shared / "text.jsonl", trial.shared / "tagged.jsonl"
    with FileLock(trial.shared / "tagged.lock"):
        if not tagged_path.exists():
            with open_table_writer(text_path, ["text"]) as write_row:
                for document in read_documents(trial.options["text"]):
                    write_row({"text": document.text})
            bertjax.predict(model=trial.options["tagger"], input=text_path, out=tagged_path)
    return tagged_path


def intents(trial: Trial, model: str) -> dict:
    if not model.startswith(("bert", "ernie")):
        return classify(trial, recipe=model)
    init = trial.options["bert"]
    if model != "bert":  # The same text, steps and learning rate: only the masking differs.
        stages = [{"start": 0, "set": ["task.masking.unit=word"]}, {"start": 0.3, "set": ["task.masking.unit=entity"]}]
        recipe = CONTINUED.set({"train.steps": trial.options["steps"], "train.batch_size": 32})
        recipe = recipe.set({"task.stages": stages if model.startswith("ernie") else []})
        init = pretrained(trial, model.split()[0], text=tagged(trial), init=init, recipe=recipe)
    return classify(trial, init=init, set=schedule(trial))


INTENTS = Study(
    title="Intent classification",
    run=intents,
    grid={"model": ["bert", "xgboost", "textcnn", "lstm", "bert continued", "ernie continued"]},
    show=["accuracy", "precision", "recall", "seconds", "latency_ms", "million_parameters"],
    seeds=3,
    options={"data": None, "task": "clinc150", "bert": SMALL_BERT, "text": None, "tagger": None, "steps": 1000}
    | SCHEDULE,
)


def depth(trial: Trial, model: str, layers: int, heads: int | None = None) -> dict:
    if model == "lstm":
        return classify(trial, recipe="lstm", set={"model.layers": layers})
    overrides = {"model.layers": layers, "model.kept_heads": heads} | schedule(trial)
    return classify(trial, init=trial.options["bert"], set=overrides)


DEPTH = Study(
    title="Depth and heads on short queries",
    run=depth,
    grid=[
        *({"model": "bert", "layers": layers, "heads": 12} for layers in (6, 4, 2, 1)),
        *({"model": "bert", "layers": 6, "heads": heads} for heads in (6, 2)),
        *({"model": "lstm", "layers": layers} for layers in (1, 2, 4)),
    ],
    show=["accuracy", "latency_ms", "million_parameters"],
    seeds=3,
    # A fixed learning rate, because the default depends on the model size.
    options={"data": None, "task": "clinc150", "bert": SMALL_BERT} | SCHEDULE | {"rate": 1e-4},
)


CHANGES: dict[str, Callable] = {
    "none": lambda recipe: recipe,
    "no nsp": ablations.without_nsp,
    "left to right": ablations.left_to_right,
    **{
        f"masks {mask}/{random}/{100 - mask - random}": partial(ablations.with_masks, mask=mask, random=random)
        for mask, random in ((100, 0), (80, 20), (80, 0), (0, 80), (0, 100))
    },
    "half the layers": lambda recipe: recipe.set({"model.layers": max(1, recipe.model.layers // 2)}),
    "twice the layers": lambda recipe: recipe.set({"model.layers": 2 * recipe.model.layers}),
}


def ablation(trial: Trial, change: str) -> dict:
    """Each seed has its own pre-training, so the standard deviation covers both stages."""
    options, frozen = trial.options, change == "frozen"
    name = "none" if frozen else change
    recipe = find_recipe(options["recipe"]).set(options["set"].split())
    recipe = recipe.set({"train.steps": options["steps"], "train.seed": trial.seed, "train.eval_every": 10**6})
    run_name = re.sub(r"\W", "_", f"{name} {trial.seed}")
    init = pretrained(trial, run_name, store=options["store"], recipe=CHANGES[name](recipe))
    # Identical fine-tuning for all: no auxiliary LM loss, and a learning rate that is independent of model size.
    overrides = {"task.head.lm_weight": 0} | schedule(trial)
    if frozen:
        del overrides["train.learning_rate"]
    metrics = {"mlm_loss": init["mlm_loss"]} if "mlm_loss" in init else {}
    return classify(trial, init=init, features="mix" if frozen else None, set=overrides) | metrics


ABLATIONS = Study(
    title="The paper's ablations",
    run=ablation,
    grid={"change": [*CHANGES, "frozen"]},
    show=["accuracy", "mlm_loss", "million_parameters"],
    seeds=3,
    options={"data": None, "task": "clinc150", "store": None, "recipe": "bert_tiny_fast", "steps": 1000, "set": ""}
    | SCHEDULE
    | {"rate": 1e-3},
)


def downstream(trial: Trial, model: str) -> dict:
    """Fine-tune an encoder that time_to_quality.py exported."""
    overrides = {"train.seed": trial.seed} | schedule(trial)
    arguments = {name: trial.options[name] for name in ("task", "data")} | {"split": "test", "set": overrides}
    run = bertjax.finetune(init=Path(trial.options["models"], model), workdir=trial.workdir / "run", **arguments)
    return {"score": run[run["main"]]}


DOWNSTREAM = Study(
    title="Does a lower loss fine-tune better?",
    run=downstream,
    grid={"model": ["plain_100s", "fast_25s", "modern_40s", "fast_100s", "plain_400s"]},
    show=["score"],
    seeds=3,
    options={"data": None, "task": "clinc150", "models": None} | SCHEDULE | {"rate": 1e-3},
)
