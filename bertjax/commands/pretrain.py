"""`bertjax.pretrain`: resolves the recipe and the corpus, and starts the pre-training run."""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bertjax.commands.arguments import Paths, parse_duration, to_path_list, validate_read_options
from bertjax.core.config import Overrides, parse_overrides, require, validate_override_paths
from bertjax.core.files import PathLike, is_remote
from bertjax.core.log import log_info
from bertjax.recipes.language_models import make_continued_pretraining_recipe
from bertjax.recipes.lookup import RECIPES, find_recipe
from bertjax.runs.experiment import Experiment
from bertjax.runs.resume_config import resolve_run_config
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.config import CorpusConfig
from bertjax.tasks.word_vectors.config import WindowConfig

if TYPE_CHECKING:
    from bertjax.commands.pretraining.corpus import CorpusSources

DEMO_SECONDS = 110
DEMO_CORPUS_FILE = "python_docs.jsonl"
_LENGTH_PATHS = {"train.steps", "train.epochs"}


class Run(dict[str, Any]):
    """A run's report, accessible by key or attribute. It is path-like, so it can be passed as a model."""

    def __fspath__(self) -> str:
        return self["workdir"]

    def _repr_html_(self) -> str | None:
        """Render the training curves. A dry run and a multi-seed directory have none."""
        from bertjax.inference.visualization import Curves

        return Curves(self)._repr_html_() if "workdir" in self and RunDirectory(self).is_run else None

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def pretrain(
    text: Paths = (),
    *,
    workdir: PathLike | None = None,
    store: Paths = (),
    vocab: PathLike | None = None,
    init: PathLike | None = None,
    recipe: str | Experiment | None = None,
    set: Overrides = (),
    budget: str | float | None = None,
    weight: Sequence[float] = (),
    cased: bool | None = None,
    vocab_kind: Literal["wordpiece", "unigram", "bpe"] | None = None,
    add_words: PathLike | None = None,
    profile: bool = False,
    dry_run: bool = False,
    hardware: str | None = None,
    **read_options: Any,
) -> Run:
    """Pre-train a model on raw text or token stores. Repeat the call to resume.

    Args:
        text: A file, directory, glob or tfds:NAME. With no text and no store, a two-minute demo runs.
        workdir: The run directory, on a disk or at a gs:// path.
        store: A token store directory written by `prepare`.
        vocab: The vocabulary: a file, a model directory or a hub name. By default one is trained on the corpus.
        init: The initial model for continued pre-training, which also sets the architecture and the vocabulary: a hub
            name, a Hugging Face directory or a run.
        recipe: A name from `bertjax recipes`, or file.py:NAME. By default, a fast recipe sized for the hardware and the
            corpus.
        set: A config override as path=value.
        budget: A time budget, such as 2h, from which the step count is derived.
        weight: The mixture weight of each store, in order, with --text first. By default proportional to token count.
        cased: Preserve case. A vocabulary with a tokenizer config determines this itself.
        vocab_kind: The type of vocabulary to train, by default wordpiece. model.vocab_size sets its size.
        add_words: A file of words to add to the vocabulary of --init or --vocab.
        profile: Trace five steps, for TensorBoard's profiler or Perfetto.
        dry_run: Only report the run's memory, tokens, FLOPs and hours. It needs no device and no --workdir.
        hardware: The devices that --dry_run compiles or estimates for, such as 8xH100 or v5e-64.
    """
    start_time, overrides = time.monotonic(), parse_overrides(set)
    budget_seconds = None if budget is None else parse_duration(budget)
    has_length_override = bool(_LENGTH_PATHS & overrides.keys())
    experiment = validate_pretrain_arguments(
        workdir=workdir, init=init, recipe=recipe, set=overrides, budget=budget, dry_run=dry_run, hardware=hardware
    )
    validate_read_options(read_options)
    texts, stores = to_path_list(text), to_path_list(store)

    def make_sources() -> "CorpusSources":
        from bertjax.commands.pretraining.corpus import CorpusSources

        return CorpusSources(
            text=texts,
            stores=stores,
            weights=list(weight) or None,
            vocab=os.fspath(vocab) if vocab else None,
            cased=cased,
            add_words=os.fspath(add_words) if add_words else None,
            vocab_type=vocab_kind,
            read_options=read_options,
        )

    if dry_run:
        assert experiment
        experiment = replace(experiment.set(overrides), init_from=os.fspath(init) if init else experiment.init_from)
        return _estimate_run(experiment, make_sources(), overrides, hardware)
    assert workdir is not None
    run_directory = RunDirectory(workdir)
    for path in texts:
        require(
            is_remote(workdir) or not run_directory.path.resolve().is_relative_to(Path(path).expanduser().resolve()),
            f"--workdir {workdir} lies inside --text {path}, so its files would be read as text. "
            "Choose another --workdir.",
        )
    experiment, overrides, _ = resolve_run_config(run_directory, experiment, overrides)
    if run_directory.is_run and run_directory.latest_step and not weight:
        weight = run_directory.read_run_config()["data"].get("weights") or ()
    if experiment or not init:
        validate_override_paths(experiment or Experiment(), overrides)
    if experiment:
        _require_pretraining_recipe(experiment).set(overrides)  # Validate before the slow JAX import.

    import jax

    from bertjax.commands.pretraining import pretrain as job
    from bertjax.data.demo_corpus import write_demo_corpus
    from bertjax.training.distributed import initialize_distributed

    initialize_distributed()
    sources = make_sources()
    is_demo = not (texts or stores) and (
        not run_directory.latest_step or (run_directory.path / DEMO_CORPUS_FILE).exists()
    )
    require(
        not (is_demo and run_directory.request_path.exists() and not (run_directory.path / DEMO_CORPUS_FILE).exists()),
        f"The run {workdir} has no checkpoint yet. Repeat its command, with the --text or --store.",
    )
    if is_demo and not (recipe or init):
        experiment = experiment or RECIPES["demo"].set(
            {"train.batch_size": -(-32 // jax.device_count()) * jax.device_count()}
        )
        if not (budget_seconds or has_length_override) and jax.default_backend() == "cpu":
            budget_seconds = DEMO_SECONDS
    if init and not experiment:
        experiment = _find_continued_pretraining_recipe(init)
    experiment = (experiment or _select_default_recipe(sources, budget_seconds, bool(init))).set(overrides)
    if init:
        experiment = replace(experiment, init_from=os.fspath(init))

    with run_directory.acquire_run_lock():
        if is_demo and not run_directory.latest_step:
            log_info("No --text was given, so this is a demonstration on Python's own documentation.")
            write_demo_corpus(run_directory.path / DEMO_CORPUS_FILE)
            sources = replace(sources, text=[str(run_directory.path / DEMO_CORPUS_FILE)])
        deadline = start_time + budget_seconds if budget_seconds else None
        overridden_paths = {*overrides, "init_from"} if init else overrides
        report = job.run_pretraining(
            experiment, sources, run_directory, overridden_paths=overridden_paths, deadline=deadline, profile=profile
        )
    if is_demo and jax.process_count() == 1:
        _show_demo(run_directory)
    return Run(report, workdir=str(run_directory.path))


def validate_pretrain_arguments(
    *,
    workdir: PathLike | None = None,
    init: PathLike | None = None,
    recipe: str | Experiment | None = None,
    set: Overrides = (),
    budget: str | float | None = None,
    dry_run: bool = False,
    hardware: str | None = None,
) -> Experiment | None:
    """Reject invalid arguments without reading the run, the data or `init`.

    Returns `recipe` without the overrides. Without a `recipe`, returns the default for `dry_run`, or else None.
    """
    overrides, budget_seconds = parse_overrides(set), None if budget is None else parse_duration(budget)
    require(
        not (budget_seconds and _LENGTH_PATHS & overrides.keys()),
        "--budget decides the number of steps. Omit it, or remove train.steps and train.epochs from --set.",
    )
    if dry_run:
        require(not budget_seconds, "--dry_run reports on the recipe's step count. Omit --budget.")
        recipe = recipe or ("continued" if init else "bert_base")
    else:
        require(hardware is None, "--hardware applies only to --dry_run. Add --dry_run, or omit --hardware.")
        require(workdir is not None, "pretrain needs --workdir. Pass the path of the run directory.")
    if not recipe:
        return None
    experiment = _require_pretraining_recipe(find_recipe(recipe))
    experiment.set(overrides)
    return experiment


def _find_continued_pretraining_recipe(init: PathLike) -> Experiment | None:
    """Return the continued pre-training recipe if `init` is an ELMo, ULMFiT or GPT model."""
    from bertjax.runs.loading import open_model

    loaded_model = open_model(init)
    require(
        loaded_model.config.kind != "word_vectors", f"{init} holds word vectors. Name a model for them in --recipe."
    )
    return make_continued_pretraining_recipe(
        loaded_model.config, loaded_model.run and loaded_model.run.read_experiment().task
    )


def _require_pretraining_recipe(experiment: Experiment) -> Experiment:
    require(
        isinstance(experiment.task, CorpusConfig | WindowConfig),
        f"The recipe's task is {experiment.task.kind}, which does not learn from plain text. "
        "Run it with `bertjax finetune`, or choose a recipe for pre-training from `bertjax recipes`.",
    )
    return experiment


def _estimate_run(
    experiment: Experiment, sources: "CorpusSources", overrides: dict[str, Any], hardware: str | None
) -> Run:
    from bertjax.commands.pretraining.dry_run import estimate_run

    return Run(estimate_run(experiment, sources, overridden_paths=overrides, hardware=hardware))


def _select_default_recipe(sources: "CorpusSources", budget_seconds: float | None, has_init: bool) -> Experiment:
    import jax

    from bertjax.recipes.automatic import select_default_recipe

    name, experiment = select_default_recipe(
        token_count=sources.estimate_token_count(),
        has_accelerator=jax.default_backend() != "cpu",
        device_count=jax.device_count(),
        budget_seconds=budget_seconds,
        has_init=has_init,
    )
    log_info(f"Recipe: {name}, chosen for this corpus and machine. `bertjax recipes` lists the others.")
    return experiment


def _show_demo(run_directory: RunDirectory) -> None:
    from bertjax.data.demo_corpus import DEMO_PROMPTS
    from bertjax.inference.model import load

    bert = load(run_directory.path)
    log_info("")
    for prompt in DEMO_PROMPTS:
        (predictions,) = bert.fill_mask(prompt, top_k=3)
        log_info(f"  {prompt:<58}" + ", ".join(f"{token} {probability:.0%}" for token, probability in predictions))
    log_info(
        f"\nThe loss is plotted in {shlex.quote(str(run_directory.path / 'loss.png'))}. Next, train on your own text:\n"
        "  bertjax pretrain --text my_corpus/ --workdir runs/mine --budget 1h\n"
        "or continue pre-training from the published model:\n"
        "  bertjax pretrain --text my_corpus/ --workdir runs/tuned --init google-bert/bert-base-uncased\n"
    )
