import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.core.config import diff_configs, from_dict, to_dict
from bertjax.core.errors import ConfigError
from bertjax.recipes import BERT_BASE
from bertjax.recipes.lookup import RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_survives_serialization_round_trip(name):
    assert from_dict(type(RECIPES[name]), to_dict(RECIPES[name])) == RECIPES[name]
    RECIPES[name].validate_compatibility()


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 10**9), st.floats(0, 10), st.booleans(), st.sampled_from([str, str.upper, str.lower]))
def test_string_overrides_equal_python_overrides(steps, rate, remat, spell):
    values = {"train.steps": steps, "train.learning_rate": rate, "model.remat": remat, "train.clip_norm": None}
    parsed = BERT_BASE.set([f"{path} = {spell(str(value))}" for path, value in values.items()])
    assert parsed == BERT_BASE.set(values)
    assert (parsed.train.steps, parsed.train.learning_rate, parsed.model.remat) == (steps, rate, remat)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("train.step=5", "Did you mean train.steps"),
        ("train.steps", "has no value"),
        ("train.steps=many", "must be a number"),
        ("train.steps=1.5", "whole number"),
        ("train.steps=0", "above 0"),
        ("train.learning_rate=nan", "must be a number"),
        ("train.warmup=10000", "share of train.steps"),
        ("train.optimizer=adam", "Did you mean adamw"),
        ("model.remat=maybe", "true or false"),
        ("model.heads=5", "does not split"),
        ('task.stages=[{"begin": 0.5}]', r"task.stages\[0\].begin"),
        ('task.stages=[{"start": 0.5, "set": ["task.max_lenght=8"]}]', "Did you mean max_length"),
    ],
)
def test_invalid_override_raises_descriptive_error(override, said):
    with pytest.raises(ConfigError, match=said):
        BERT_BASE.set([override])


def test_dependent_fields_can_be_overridden_together():
    overridden = BERT_BASE.set(["model.heads=5", "model.width=1e2"])
    assert diff_configs(BERT_BASE, overridden) == {"model.heads": (12, 5), "model.width": (768, 100)}


def test_explicit_override_applies_to_every_stage():
    assert BERT_BASE.task.stages
    assert BERT_BASE.set({"task.max_length": 64}).task.stages == ()
    task = RECIPES["bert_base_fast"].set({"task.masking.rate": 0.2}).task
    stages = [task.get_stage_config(stage) for stage in task.list_stages()]
    assert {stage.masking.rate for stage in stages} == {0.2}
    assert stages[-1].max_length == 512
