"""The paper's ablations (Devlin et al. 2019, sections 5.1, 5.2 and C.2), at its size and for any other recipe."""

from dataclasses import replace

from bertjax.models.baselines.language_config import GptConfig
from bertjax.recipes.pretraining import BERT_BASE
from bertjax.runs.experiment import Experiment
from bertjax.tasks.language_config import LanguageModelConfig


def without_nsp(recipe: Experiment) -> Experiment:
    return recipe.set({"task.pairs": "none"})


def left_to_right(recipe: Experiment) -> Experiment:
    """GPT's network and objective, with the recipe's size, vocabulary, schedule and tokens per step.

    A language model has no stages, so it uses the maximum sequence length of the recipe's stages.
    """
    copied_fields = ("vocab_size", "layers", "width", "heads", "feed_forward_width", "dropout", "attention_dropout")
    task, max_length = (
        recipe.task,
        max(recipe.task.get_stage_config(stage).max_length for stage in recipe.task.list_stages()),
    )
    return Experiment(
        model=GptConfig(**{name: getattr(recipe.model, name) for name in (*copied_fields, "max_positions")}),
        task=LanguageModelConfig(max_length=max_length, eval_tokens=task.eval_tokens),
        train=replace(recipe.train, batch_size=max(1, recipe.train.batch_size * task.max_length // max_length)),
    )


def with_masks(recipe: Experiment, mask: int, random: int) -> Experiment:
    """Replace `mask` percent of the targets by [MASK] and `random` percent by a random token; keep the rest."""
    return recipe.set({"task.masking.mask_share": mask / 100, "task.masking.random_share": random / 100})


def with_size(recipe: Experiment, layers: int, width: int, heads: int) -> Experiment:
    return recipe.set({"model.layers": layers, "model.width": width, "model.heads": heads})


BERT_BASE_NO_NSP = without_nsp(BERT_BASE)
BERT_BASE_LEFT_TO_RIGHT = left_to_right(BERT_BASE)

# Percentages of masked, randomly replaced and unchanged targets.
BERT_BASE_100_0_0 = with_masks(BERT_BASE, 100, 0)
BERT_BASE_80_20_0 = with_masks(BERT_BASE, 80, 20)
BERT_BASE_80_0_20 = with_masks(BERT_BASE, 80, 0)
BERT_BASE_0_80_20 = with_masks(BERT_BASE, 0, 80)
BERT_BASE_0_100_0 = with_masks(BERT_BASE, 0, 100)

BERT_L3_H768_A12 = with_size(BERT_BASE, 3, 768, 12)
BERT_L6_H768_A3 = with_size(BERT_BASE, 6, 768, 3)
BERT_L6_H768_A12 = with_size(BERT_BASE, 6, 768, 12)
BERT_L12_H1024_A16 = with_size(BERT_BASE, 12, 1024, 16)
