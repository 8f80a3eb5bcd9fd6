"""Hints for unknown settings, printed results, and the message for an empty corpus."""

import pytest
from tiny_model import write_topics

import bertjax
from bertjax.cli.formatting import format_result
from bertjax.core.config import flatten_config
from bertjax.core.setting_hints import PATHS_BY_FOREIGN_NAME


@pytest.mark.parametrize(
    ("path", "expected_hint"),
    [
        ("train.lr", "train.learning_rate"),
        ("learning_rate", "train.learning_rate"),
        ("model.hidden_size", "model.width"),
        ("train.gradient_checkpointing", "model.remat"),
        ("train.gradient_accumulation_steps", "train.microbatches"),
        ("train.dropout", "model.dropout"),
        ("train.stpes", "train.steps"),
    ],
)
def test_unknown_setting_is_rejected_with_the_right_hint(path, expected_hint):
    with pytest.raises(bertjax.BertjaxError, match=f"Did you mean {expected_hint}"):
        bertjax.recipes("bert_base", set={path: 1})


def test_every_hint_is_a_setting():
    valid_paths = flatten_config(bertjax.recipes("bert_base")).keys() | flatten_config(bertjax.recipes("finetune"))
    assert set(PATHS_BY_FOREIGN_NAME.values()) <= valid_paths


def test_printed_result_is_labeled_and_rounded():
    scores = {"accuracy": 0.861234, "main": "accuracy", "interval": [0.8260001, 0.8904999]}
    text = format_result("finetune", scores | {"selected_on": None, "test": scores})
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        f"{prefix}{line}"
        for prefix in ("", "test.")
        for line in ("accuracy 0.8612", "primary metric accuracy", "accuracy 95% confidence interval 0.826 to 0.8905")
    ]


@pytest.mark.parametrize("content", ["", " \n\n"])
def test_empty_corpus_is_rejected_by_its_file_name(tmp_path, content):
    (path := tmp_path / "blank.txt").write_text(content)
    with pytest.raises(bertjax.BertjaxError, match=r"no text in .*blank\.txt"):
        bertjax.vocab(path, 100, tmp_path / "vocab")
    with pytest.raises(bertjax.BertjaxError, match=r"no text in .*blank\.txt"):
        bertjax.prepare(path, write_topics(tmp_path)["vocab"], tmp_path / "store")
