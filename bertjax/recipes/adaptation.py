"""Separates a fine-tuning recipe into its values, its overrides and the function that computes its defaults."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bertjax.core.config import diff_configs, flatten_config, require, to_dict
from bertjax.recipes import baselines, finetuning, language_finetuning
from bertjax.recipes.adaptive import AdaptiveRecipe
from bertjax.runs.experiment import Experiment

Adapt = Callable[[Experiment, int], Mapping[str, Any]]  # Maps an experiment and its example count to overrides.
_BASE_RECIPES: dict[str, tuple[Experiment, Adapt]] = {
    recipe.base_recipe: (recipe, adapt)
    for adapt, recipes in (
        (finetuning.compute_default_overrides, [finetuning.FINETUNE]),
        (finetuning.compute_paper_overrides, [finetuning.FINETUNE_PAPER]),
        (baselines.scale_to_dataset_size, [baselines.MLP, baselines.TEXTCNN, baselines.ESIM]),
        (baselines.scale_to_dataset_size, [baselines.RNN, baselines.LSTM, baselines.GRU]),
    )
    for recipe in recipes
}


class ResolvedRecipe(NamedTuple):
    experiment: Experiment
    overrides: dict[str, Any]  # From `Experiment.set`. They are treated like `--set` overrides.
    adapt: Adapt | None


def resolve_recipe(recipe: Experiment) -> ResolvedRecipe:
    """A field that differs from the built-in recipe's is never adapted. A recipe with no such origin is static."""
    if not isinstance(recipe, AdaptiveRecipe):
        return ResolvedRecipe(recipe, {}, None)
    experiment, (base, adapt) = recipe.to_experiment(), _find_base_recipe(recipe)
    values = flatten_config(to_dict(experiment))
    overrides = {path: values[path] for path in recipe.overridden_paths if path in values}
    overrides.pop("train.epochs" if experiment.train.epochs is None else "train.steps", None)  # The unused length.
    changed_paths = diff_configs(base, experiment).keys()

    def adapt_unchanged_fields(experiment: Experiment, example_count: int) -> dict[str, Any]:
        default_overrides = adapt(experiment, example_count)
        return {
            path: value for path, value in default_overrides.items() if path in values and path not in changed_paths
        }

    return ResolvedRecipe(experiment, overrides, adapt_unchanged_fields)


def _find_base_recipe(recipe: AdaptiveRecipe) -> tuple[Experiment, Adapt]:
    if recipe.base_recipe in language_finetuning.RECIPE_NAMES:
        is_pretrained = bool(language_finetuning.RECIPE_NAMES.index(recipe.base_recipe))
        return language_finetuning.make_finetuning_recipe(
            recipe.model, pretrained=is_pretrained
        ), language_finetuning.compute_default_overrides
    require(recipe.base_recipe in _BASE_RECIPES, f"base_recipe={recipe.base_recipe} is not a built-in recipe.")
    return _BASE_RECIPES[recipe.base_recipe]
