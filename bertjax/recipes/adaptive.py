"""A fine-tuning recipe whose defaults are computed from the model and the data."""

from dataclasses import dataclass, replace

from bertjax.core.config import Overrides, parse_overrides
from bertjax.runs.experiment import Experiment


@dataclass(frozen=True, kw_only=True)
class AdaptiveRecipe(Experiment):
    """Preserves its base recipe through `set` and `dataclasses.replace`, so that unchanged fields keep adapting.

    Attributes:
        base_recipe: The name of the built-in recipe that this is derived from. See `recipes/adaptation.py`.
        overridden_paths: The paths passed to `set`, even if the value did not change.
    """

    base_recipe: str
    overridden_paths: tuple[str, ...] = ()

    def set(self, overrides: Overrides) -> "Experiment":
        parsed_overrides = parse_overrides(overrides)
        paths = tuple(dict.fromkeys([*self.overridden_paths, *parsed_overrides]))
        return replace(self, **vars(self.to_experiment().set(parsed_overrides)), overridden_paths=paths)

    def to_experiment(self) -> Experiment:
        return Experiment(model=self.model, task=self.task, train=self.train, init_from=self.init_from)


def make_adaptive(name: str, experiment: Experiment) -> AdaptiveRecipe:
    """The built-in recipe `name`, with no field overridden."""
    return AdaptiveRecipe(
        model=experiment.model, task=experiment.task, train=experiment.train, init_from=None, base_recipe=name
    )
