"""Resolves recipe names."""

from typing import Any

from bertjax.core.config import Overrides, format_suggestion, require, to_dict
from bertjax.core.user_modules import find_instances, load_definitions
from bertjax.recipes import ablations, baselines, finetuning, language_models, pretraining
from bertjax.recipes.adaptive import AdaptiveRecipe
from bertjax.runs.experiment import Experiment

RECIPES = {
    name: recipe
    for module in (pretraining, ablations, finetuning, baselines, language_models)
    for name, recipe in find_instances(Experiment, vars(module)).items()
}


def find_recipe(recipe: str | Experiment) -> Experiment:
    """Return a built-in recipe by name, or a user-defined recipe by `file.py:NAME`."""
    if isinstance(recipe, Experiment):
        return recipe
    file, _, name = recipe.rpartition(":")
    require(not name.endswith(".py"), f"Specify which recipe to take from {recipe}, as in {recipe}:NAME.")
    available_recipes = load_definitions(file, Experiment, "recipe") if file else RECIPES
    require(
        name.lower() in available_recipes,
        f"There is no recipe {recipe}. {format_suggestion(name.lower(), available_recipes)}",
    )
    return available_recipes[name.lower()]


def find_bert_recipe(recipe: str | Experiment, overrides: Overrides, command: str) -> Experiment:
    experiment = find_recipe(recipe).set(overrides)
    require(
        experiment.task.kind == "pretraining", f"{command} takes BERT's pre-training recipes only. Change --recipe."
    )
    return experiment


def recipes(name: str | None = None, *, set: Overrides = ()) -> dict[str, Any]:
    """List the recipes, or show the full config of one.

    Args:
        name: A recipe, or file.py:NAME.
        set: A config override as path=value, to preview its effect.
    """
    if name:
        recipe = find_recipe(name).set(set)
        return to_dict(recipe.to_experiment() if isinstance(recipe, AdaptiveRecipe) else recipe)
    require(not set, "--set changes one recipe. Name it, as in `bertjax recipes bert_base --set train.steps=10`.")
    return {name: _summarize_recipe(name, recipe) for name, recipe in RECIPES.items()}


def _summarize_recipe(name: str, recipe: Experiment) -> str:
    train = recipe.train
    length = f"{train.epochs:>8g} epochs" if train.epochs else f"{train.steps:>9,} steps"
    architecture = (
        f"{recipe.model.layers} layers of {recipe.model.width}" if recipe.model.kind == "bert" else recipe.model.kind
    )
    architecture = "the shape of --init" if name.startswith(("continued", "finetune")) else architecture
    batch = f"{train.batch_size:>4} x {getattr(recipe.task, 'max_length', 1):<3}"
    return f"{length} of {batch}  {train.optimizer:<5} {train.learning_rate:<7g} {architecture}"
