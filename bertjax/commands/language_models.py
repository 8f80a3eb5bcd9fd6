"""Command logic for language models and translation. JAX is imported only after argument validation."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bertjax.commands.pretrain import Run
from bertjax.core.config import require
from bertjax.core.files import PathLike
from bertjax.models.baselines.language_config import LanguageEncoderConfig
from bertjax.recipes.language_finetuning import make_finetuning_recipe
from bertjax.recipes.lookup import find_recipe
from bertjax.runs.description import read_description, read_saved_experiment
from bertjax.runs.experiment import Experiment
from bertjax.runs.resume_config import resolve_run_config
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.language_config import LanguageModelConfig, TranslationConfig

TRANSLATION_TASK = "translate"


def resolve_language_model_recipe(
    recipe: str | Experiment | None, init: PathLike | None, workdir: PathLike | None, *, allow_download: bool
) -> str | Experiment | None:
    """Return a language model's fine-tuning recipe if `recipe`, `init` or the saved run is one; else `recipe`."""
    saved_experiment = read_saved_experiment(workdir) if workdir else None
    if recipe:
        named_recipe = find_recipe(recipe)
        require(
            not isinstance(named_recipe.task, TranslationConfig),
            "That recipe is for --task translate. Change --task or --recipe.",
        )
        model = named_recipe.model if isinstance(named_recipe.task, LanguageModelConfig) else None
    else:
        model = (
            saved_experiment.model if saved_experiment else init and read_description(init, hub=allow_download).model
        )
    if not isinstance(model, LanguageEncoderConfig):
        return recipe
    return make_finetuning_recipe(model, pretrained=bool(init or (saved_experiment and saved_experiment.init_from)))


def is_translation_model(model: PathLike) -> bool:
    experiment = read_saved_experiment(model)
    return experiment is not None and isinstance(experiment.task, TranslationConfig)


def configure_translator(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    require(
        isinstance(experiment.task, TranslationConfig),
        "--task translate needs the recipe transformer or transformer_small. Change --recipe.",
    )
    uses_early_stopping = str(changes.get("train.patience")).lower() not in ("none", "null")
    experiment = experiment.set(({"train.select": "perplexity"} if uses_early_stopping else {}) | dict(changes))
    require(
        experiment.train.select in (None, "main", "perplexity"),
        "During training a translator is evaluated only by perplexity. Use --set train.select=perplexity.",
    )
    return experiment.set({"train.select": experiment.train.select and "perplexity"})


def finetune_translator(
    data: Any,
    workdir: PathLike,
    init: PathLike | None,
    recipe: Experiment | None,
    overrides: Mapping[str, Any],
    **options: Any,
) -> Run:
    run_directory = RunDirectory(workdir)
    saved_experiment = run_directory.read_experiment() if run_directory.is_run and run_directory.latest_step else None
    if saved_experiment and not isinstance(saved_experiment.task, TranslationConfig):
        raise run_directory.make_resume_error("it is not a translation run")
    base_experiment, overrides, _ = resolve_run_config(run_directory, recipe, overrides)
    experiment = configure_translator(base_experiment or find_recipe("transformer_small"), overrides)
    experiment.validate_compatibility()
    initial_model_name = init or experiment.init_from or (saved_experiment and saved_experiment.init_from)
    experiment = replace(experiment, init_from=os.fspath(initial_model_name) if initial_model_name else None)
    require(isinstance(data, str | os.PathLike), "For translation, --data is a folder of line-aligned files.")

    from bertjax.commands.finetuning.translation import train_translator

    overridden_paths = {*overrides, *(["init_from"] if init else [])}
    with run_directory.acquire_run_lock():
        report = train_translator(
            experiment, os.fspath(data), run_directory, overridden_paths=overridden_paths, **options
        )
    return Run(report, workdir=str(run_directory.root))
