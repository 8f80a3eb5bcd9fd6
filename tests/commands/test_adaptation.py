"""A changed fine-tuning recipe keeps the defaults that adapt to the model and the data."""

from dataclasses import replace

import pytest
from labeled_examples import write_model, write_table

import bertjax
from bertjax.commands.finetuning import finetune as job
from bertjax.models.baselines.language_config import GptConfig
from bertjax.recipes import FINETUNE, FINETUNE_PAPER, GRU, MLP
from bertjax.recipes.language_finetuning import make_finetuning_recipe

GPT = make_finetuning_recipe(GptConfig(layers=1, width=16, heads=2, vocab_size=60), pretrained=False)


class SettingsResolved(Exception):
    """Carries the experiment that would have been trained."""


@pytest.fixture
def resolve_experiment(tmp_path, monkeypatch):
    def raise_experiment(experiment, *_, **__):
        raise SettingsResolved(experiment)

    monkeypatch.setattr(job, "run_training", raise_experiment)
    init, data = write_model(tmp_path / "init"), write_table(tmp_path / "rows.csv", 200)

    def resolve(recipe, **arguments):
        arguments |= {"init": init} if recipe.model.is_bert else {}
        with pytest.raises(SettingsResolved) as raised:
            bertjax.finetune(task="classify", data=data, workdir=tmp_path / "run", recipe=recipe, **arguments)
        return raised.value.args[0]

    return resolve


@pytest.mark.parametrize(
    "recipe", [FINETUNE, FINETUNE_PAPER, MLP, GRU, GPT], ids=["bert", "paper", "mlp", "gru", "gpt"]
)
def test_changing_a_recipe_equals_overriding_it(resolve_experiment, recipe):
    expected = resolve_experiment(recipe, set={"train.seed": 1})
    assert (expected.train.epochs, expected.task.max_length) != (recipe.train.epochs, recipe.task.max_length)
    assert resolve_experiment(recipe.set({"train.seed": 1})) == expected
    assert resolve_experiment(replace(recipe, train=replace(recipe.train, seed=1))) == expected


def test_recipe_fields_take_precedence_over_defaults_but_not_overrides(resolve_experiment):
    def get_hyperparameters(recipe, **arguments):
        train = resolve_experiment(recipe, **arguments).train
        return train.learning_rate, train.epochs or f"{train.steps} steps"

    assert get_hyperparameters(FINETUNE) == (1e-3, 20)
    assert get_hyperparameters(FINETUNE.set({"train.epochs": FINETUNE.train.epochs})) == (1e-3, 3)
    assert get_hyperparameters(replace(FINETUNE, train=replace(FINETUNE.train, learning_rate=1e-5))) == (1e-5, 20)
    assert get_hyperparameters(FINETUNE.set({"train.epochs": 2}).set({"train.steps": 7})) == (1e-3, "7 steps")
    assert get_hyperparameters(FINETUNE.set({"train.steps": 7}), set={"train.epochs": 2}) == (1e-3, 2)
