"""Named experiments, such as `bertjax.recipes.BERT_BASE`."""

import sys
import types
from typing import Any

from bertjax.recipes.ablations import *  # noqa: F403
from bertjax.recipes.baselines import *  # noqa: F403
from bertjax.recipes.finetuning import FINETUNE, FINETUNE_PAPER  # noqa: F401
from bertjax.recipes.language_models import *  # noqa: F403
from bertjax.recipes.lookup import recipes
from bertjax.recipes.pretraining import *  # noqa: F403


class _CallablePackage(types.ModuleType):
    """`bertjax.recipes` is this package, and like every command it is also a function."""

    def __call__(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return recipes(*arguments, **options)


sys.modules[__name__].__class__ = _CallablePackage
