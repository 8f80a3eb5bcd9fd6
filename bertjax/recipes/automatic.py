"""Selects the pre-training recipe when --recipe is omitted."""

from bertjax.recipes.lookup import RECIPES
from bertjax.runs.experiment import Experiment

# For each model size, the minimum corpus size in tokens and the minimum --budget in accelerator-seconds.
_MIN_TOKENS_AND_SECONDS = {"base": (400e6, 7200), "medium": (60e6, 900), "small": (15e6, 240), "mini": (0, 0)}
_SMALL_VOCAB_SIZE = 4096  # With a larger vocabulary, the output layer dominates a tiny model's FLOPs.


def select_default_recipe(
    *, token_count: float, has_accelerator: bool, device_count: int, budget_seconds: float | None, has_init: bool
) -> tuple[str, Experiment]:
    """Return the name and the config of a fast recipe sized for the corpus and the hardware."""
    if has_init:
        name = "continued"
    elif has_accelerator:
        eligible_sizes = (
            size
            for size, (min_tokens, min_seconds) in _MIN_TOKENS_AND_SECONDS.items()
            if token_count >= min_tokens and (budget_seconds is None or budget_seconds * device_count >= min_seconds)
        )
        name = f"bert_{next(eligible_sizes)}_fast"
    else:
        name = "bert_tiny_fast"
    recipe = RECIPES[name]
    batch_size = 16 if has_init and not has_accelerator else recipe.train.batch_size
    overrides = {"train.batch_size": -(-batch_size // device_count) * device_count}
    if not has_init and (not has_accelerator or token_count < _MIN_TOKENS_AND_SECONDS["small"][0]):
        overrides["model.vocab_size"] = _SMALL_VOCAB_SIZE
    return name, recipe.set(overrides)
