"""A user-defined attention variant and objective, each in one file, run through the commands."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny_model import QUICK, SMALL, build, packed_batch, run_command, write_topics

import bertjax
from bertjax.core.user_modules import run_user_file
from bertjax.models.heads import BertForPretraining
from bertjax.runs.initialization import _adopt_architecture
from bertjax.runs.loading import LoadedModel

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
ALIBI, REPLACED = str(EXPERIMENTS / "alibi.py"), str(EXPERIMENTS / "replaced_tokens.py")


@pytest.fixture(scope="module")
def alibi():
    return run_user_file(ALIBI, "recipe")["AlibiConfig"]


def test_attention_variant_applies_when_last_layer_computes_only_masked_positions(alibi):
    baseline, params = build(SMALL)
    tokens = packed_batch(rows=2).inputs

    def compute_hidden(model, tokens):
        return model.apply({"params": params}, tokens).words.hidden_BMD

    flat, steep = (BertForPretraining(alibi(**vars(SMALL), steepness=steepness).build()) for steepness in (0, 8))
    np.testing.assert_allclose(compute_hidden(flat, tokens), compute_hidden(baseline, tokens), atol=1e-4)
    expected = np.take_along_axis(
        compute_hidden(steep, tokens._replace(slots_BM=None)), tokens.slots_BM[..., None], axis=1
    )
    np.testing.assert_allclose(compute_hidden(steep, tokens), expected, atol=1e-4)
    assert np.abs(expected - compute_hidden(baseline, tokens)).max() > 0.01


def test_init_preserves_variant_and_variant_initializes_from_bert(alibi):
    variant = alibi(**vars(SMALL), steepness=3)
    recipe = replace(SMALL, layers=9, dropout=0.3)
    assert _adopt_architecture(recipe, LoadedModel("run", variant, None, None), ()) == replace(variant, dropout=0.3)
    assert _adopt_architecture(replace(variant, layers=9), LoadedModel("hub", SMALL, None, None), ()) == variant
    with pytest.raises(bertjax.BertjaxError, match=r"model\.steepness=1 contradicts"):
        _adopt_architecture(replace(variant, steepness=1), LoadedModel("run", variant, None, None), ["model.steepness"])


def test_custom_objective_trains_and_its_encoder_finetunes(tmp_path):
    corpus = write_topics(tmp_path, words=8)
    (tmp_path / "vocab.txt").write_text((tmp_path / "vocab.txt").read_text() + "\n".join(f"x{n}" for n in range(99)))
    overrides = {path: value for path, value in QUICK.items() if path != "task.eval_tokens"}
    overrides |= {"train.steps": 60, "train.learning_rate": 0.02}
    run = bertjax.pretrain(**corpus, recipe=f"{REPLACED}:TINY", set=overrides, workdir=tmp_path / "run")
    assert run.replaced_loss < 0.2  # The 15% replacement prior alone gives 0.42.
    assert bertjax.load(run).embed("w1 w2").shape == (16,)

    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"w{n} w{n % 2},{'ab'[n % 2]}\n" for n in range(60)))
    arguments = {"task": "classify", "data": tmp_path / "a.csv", "init": run, "workdir": tmp_path / "tuned"}
    assert bertjax.finetune(**arguments, set={"train.learning_rate": 5e-3}).accuracy > 0.8


def test_new_process_requires_definitions_to_load_variant_run(tmp_path):
    run = bertjax.pretrain(**write_topics(tmp_path), recipe=f"{ALIBI}:TINY", set=QUICK, workdir=tmp_path / "run")
    (tmp_path / "input.txt").write_text("w1 w2 w3\n")
    arguments = {"model": run.workdir, "input": tmp_path / "input.txt", "out": tmp_path / "embeddings.npy"}
    with pytest.raises(AssertionError, match="--definitions"):
        run_command("predict", **arguments)
    run_command("predict", **arguments, definitions=ALIBI)
    np.testing.assert_allclose(np.load(arguments["out"]), bertjax.load(run).embed(["w1 w2 w3"]), atol=1e-5)
