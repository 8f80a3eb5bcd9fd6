import pytest
from tiny_model import QUICK, run_command, write_topics

import bertjax


def test_small_model_learns_from_context(tmp_path):
    """Each document samples 4 of 60 words, so beating the context-free baseline loss requires context."""
    overrides = QUICK | {"model.width": 32, "train.steps": 400, "train.batch_size": 16, "train.learning_rate": 5e-3}
    overrides |= {"task.eval_tokens": 8192, "train.eval_every": 400, "train.log_every": 100}
    topics = write_topics(tmp_path / "text", documents=600)
    result = bertjax.pretrain(**topics, recipe="bert_tiny", set=overrides, workdir=tmp_path / "run")
    assert result["mlm_floor"] > 3.4  # Unigram frequencies give log(60) = 4.09.
    assert result["mlm_loss"] < result["mlm_floor"] - 0.15


@pytest.mark.slow
def test_tiny_learns_from_context(tmp_path):
    """Each document samples 4 of 500 words, so beating the context-free baseline loss requires context."""
    topics = write_topics(tmp_path / "text", documents=4000, words=500)
    overrides = {"train.steps": 500, "train.batch_size": 16}
    result = run_command("pretrain", **topics, recipe="bert_tiny", set=overrides, workdir=tmp_path / "run")
    assert result["mlm_floor"] == pytest.approx(5.73, abs=0.1)  # The baseline for 500 equiprobable words.
    assert result["mlm_loss"] < 5.0


@pytest.mark.slow
@pytest.mark.network
def test_published_bert_base_predicts_generated_nsp_labels(data):
    text, overrides = data / "wikipedia_en" / "AA" / "wiki_0*", {"task.eval_tokens": 600 * 128, "train.batch_size": 20}
    metrics = bertjax.evaluate(task="mlm", model="google-bert/bert-base-uncased", data=text, set=overrides)
    assert metrics["examples"] >= 600
    assert metrics["nsp_accuracy"] > 0.95
    assert metrics["mlm_loss"] < 2.5
