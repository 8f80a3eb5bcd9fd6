"""`bertjax inspect`."""

from collections.abc import Sequence
from typing import Any

from bertjax.commands.arguments import Paths, to_path_list
from bertjax.core.config import Overrides, require
from bertjax.recipes.lookup import find_bert_recipe
from bertjax.runs.experiment import Experiment


def inspect(
    store: Paths,
    *,
    recipe: str | Experiment = "bert_base",
    set: Overrides = (),
    examples: int = 0,
    weight: Sequence[float] = (),
) -> dict[str, Any]:
    """Audit a token store, and show examples exactly as the model receives them.

    Args:
        store: A token store directory written by `prepare`.
        recipe: The recipe whose first stage configures the batches.
        set: A config override as path=value.
        examples: The number of sequences to show.
        weight: The mixture weight of each store, in order.
    """
    experiment = find_bert_recipe(recipe, set, "inspect")
    require(examples >= 0, f"--examples {examples} must be 0 or more.")

    from bertjax.data.inspection import inspect_store
    from bertjax.data.store import Store
    from bertjax.tasks.stages import make_stages
    from bertjax.training.schedule import TrainingPlan

    stores, task, weights = [Store.open(path) for path in to_path_list(store)], experiment.task, list(weight) or None
    train_config = (
        TrainingPlan(experiment.train, make_stages(stores, task, experiment.model, weights), device_count=1)
        .resolve_step_count()
        .config
    )
    return inspect_store(
        stores,
        task.get_first_stage_config(),
        batch_size=train_config.batch_size,
        steps=train_config.steps,
        seed=train_config.seed,
        examples=examples,
        weights=weights,
    )
