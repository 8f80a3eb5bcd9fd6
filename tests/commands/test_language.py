"""The language models and the translator, through the public commands, on synthetic languages."""

import json

import numpy as np
import pytest
from tiny_model import SPECIALS

import bertjax

WORDS = [f"w{index}" for index in range(12)]
SHAPES = {
    "gpt": {"model.layers": 1, "model.width": 16, "model.max_positions": 32, "train.learning_rate": 2e-2},
    "ulmfit": {"model.layers": 2, "model.cells": 24, "model.width": 16, "train.learning_rate": 3e-2},
    "elmo": {"model.cells": 16, "model.width": 32, "model.filters": [8, 16], "train.learning_rate": 2e-2},
}
ENGLISH, GERMAN = ["red", "green", "blue", "black", "white"], ["Rot", "Grün", "Blau", "Schwarz", "Weiß"]


def make_counting_text(first, length):
    return " ".join(WORDS[(first + offset) % 12] for offset in range(length))


@pytest.fixture(
    scope="module",
    params=["gpt", *(pytest.param(model_type, marks=pytest.mark.slow) for model_type in ("ulmfit", "elmo"))],
)
def pretrained(request, tmp_path_factory):
    """The model type, a run on sequences of consecutive words, and its corpus arguments."""
    directory, model_type = tmp_path_factory.mktemp("language"), request.param
    (directory / "vocab.txt").write_text("\n".join(SPECIALS + WORDS))
    # Without the random restarts all documents would be near duplicates, and none could be held out.
    rng = np.random.default_rng(0)
    documents = [
        " ".join(make_counting_text(rng.integers(12), rng.integers(8, 24)) for _ in range(8)) for _ in range(40)
    ]
    (directory / "text.txt").write_text("\n\n".join(documents))
    overrides = SHAPES[model_type] | {"task.max_length": 24, "train.batch_size": 8, "train.steps": 100}
    corpus = {"text": directory / "text.txt", "layout": "sentences"}
    run = bertjax.pretrain(
        **corpus, vocab=directory / "vocab.txt", recipe=f"{model_type}_small", set=overrides, workdir=directory / "run"
    )
    return model_type, run, corpus


def test_language_model_learns_consecutive_words(pretrained):
    model_type, run, _ = pretrained
    # The word after each restart is uniform over 12, which bounds perplexity by 12 ** (1 / 16).
    assert 1.15 < run.perplexity < 2.5 < 11 < run.unigram_perplexity
    model = bertjax.load(run)
    if model_type == "gpt":
        assert model.generate("w3 w4", 6, temperature=0) == make_counting_text(3, 8)
        samples = [model.generate("", 9, temperature=3, seed=seed) for seed in (0, 0, 1)]
        assert samples[0] == samples[1] != samples[2]
        with pytest.raises(bertjax.BertjaxError, match="ask for fewer"):
            model.generate("w1", 31)
    else:
        first_features, second_features = model.features(["w1 w2 w3", "w7 w2 w9"], layers="all")
        np.testing.assert_allclose(first_features[0, 2], second_features[0, 2], atol=1e-5)
        assert np.abs(first_features[-1, 2] - second_features[-1, 2]).max() > 1e-3


def test_evaluate_reproduces_perplexity_and_training_continues_from_init(pretrained, tmp_path):
    _, run, corpus = pretrained
    metrics = bertjax.evaluate(task="lm", model=run, data=corpus["text"], layout="sentences", split="held_out")
    assert metrics["perplexity"] == pytest.approx(run.perplexity, rel=1e-4)
    tuned = bertjax.pretrain(**corpus, init=run, workdir=tmp_path, set={"train.steps": 2, "train.batch_size": 8})
    assert tuned.perplexity < 3.5


def test_each_model_type_uses_its_finetuning_method(pretrained, tmp_path):
    model_type, run, _ = pretrained
    rows = [make_counting_text(first, length) for first in range(12) for length in range(2, 9)]
    (tmp_path / "table.csv").write_text("text,label\n" + "".join(f"{text},{'ab'['w5' in text]}\n" for text in rows))
    overrides = {"train.epochs": 40} | {"elmo": {"task.head.lstm_width": 8}, "gpt": {"train.learning_rate": 5e-3}}.get(
        model_type, {}
    )
    arguments = {"task": "classify", "data": tmp_path / "table.csv", "workdir": tmp_path / "run", "set": overrides}
    assert bertjax.finetune(**arguments, init=run).accuracy > 0.85

    before, after = bertjax.load(run), bertjax.load(tmp_path / "run")
    assert [prediction["label"] for prediction in after.predict(["w2 w3 w4", "w2 w3 w4 w5"])] == ["a", "b"]
    embedding_name = "characters" if model_type == "elmo" else "words"
    is_frozen = np.array_equal(*(model.params["encoder"]["embeddings"][embedding_name] for model in (before, after)))
    assert is_frozen == (model_type == "elmo")
    last_metrics = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert ("next_loss" in last_metrics) == (model_type == "gpt")


def write_color_corpus(folder):
    """Write a parallel corpus whose German side lists the colors in reverse order."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 600), ("val", 16), ("test", 16)):
        rows = [rng.permutation(5)[: rng.integers(3, 6)] for _ in range(count)]
        (folder / f"{split}.en").write_text("".join(" ".join(ENGLISH[i] for i in row) + ".\n" for row in rows))
        (folder / f"{split}.de").write_text(
            "".join(" ".join(GERMAN[i] for i in row[::-1]) + "!\n" for row in rows), "utf-8"
        )


def test_translator_learns_and_commands_report_consistent_bleu(tmp_path):
    pytest.importorskip("sacrebleu")
    write_color_corpus(tmp_path)
    architecture = {"model.layers": 1, "model.width": 32, "model.feed_forward_width": 64, "model.dropout": 0}
    overrides = architecture | {
        "model.vocab_size": 120,
        "train.steps": 300,
        "train.batch_size": 32,
        "train.learning_rate": 1e-2,
    }
    task = {"task": "translate", "data": tmp_path}
    run = bertjax.finetune(**task, workdir=tmp_path / "run", set=overrides)
    assert run.bleu > 0.9

    metrics = bertjax.evaluate(**task, model=run, split="test")
    assert metrics["bleu"] > 0.9
    train_sources, test_sources = ((tmp_path / name).read_text().splitlines() for name in ("train.en", "test.en"))
    assert metrics.pop("seen_in_training") == sum(source in train_sources for source in test_sources) > 0
    for out in (tmp_path / "out" / "test.txt", tmp_path / "out" / "test.csv"):
        bertjax.predict(model=run, input=tmp_path / "test.en", out=out)
        assert bertjax.evaluate(**task, predictions=out, split="test") == metrics
    model, text = bertjax.load(run), "red white blue black."
    assert model.predict(text) == "Schwarz Blau Weiß Rot!"
    assert model.predict(["", text, "red " * 20])[:2] == ["", "Schwarz Blau Weiß Rot!"]
    with pytest.raises(bertjax.BertjaxError, match="one sentence at a time"):
        model.predict("red " * 600)


def test_bleu_of_predictions_file_matches_sacrebleu(tmp_path):
    sacrebleu = pytest.importorskip("sacrebleu")
    write_color_corpus(tmp_path)
    references = (tmp_path / "val.de").read_text("utf-8").splitlines()
    lines = ["", *(line.replace("Rot", "rot") for line in references[1:])]
    (tmp_path / "mine").write_text("\r\n".join(lines), "utf-8-sig")
    metrics = bertjax.evaluate(task="translate", data=tmp_path, predictions=tmp_path / "mine")
    assert 0 < metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(lines, [references]).score / 100)
    with pytest.raises(bertjax.BertjaxError, match="600 translations for 16"):
        bertjax.evaluate(task="translate", data=tmp_path, predictions=tmp_path / "train.de")


def test_evaluate_does_not_overwrite_other_files(tmp_path):
    pytest.importorskip("sacrebleu")
    (data_directory := tmp_path / "data").mkdir()
    write_color_corpus(data_directory)
    (tmp_path / "mine").write_text("Rot!\n" * 16)
    (tmp_path / "translations.txt").write_text("user data")
    arguments = {"task": "translate", "data": data_directory, "predictions": tmp_path / "mine"}
    for output_path in (tmp_path, tmp_path / "translations.txt"):
        with pytest.raises(bertjax.BertjaxError, match="--overwrite"):
            bertjax.evaluate(**arguments, out=output_path)
    for output_path in (tmp_path / "mine", data_directory / "train.de"):
        with pytest.raises(bertjax.BertjaxError, match="is the input too"):
            bertjax.evaluate(**arguments, out=output_path, overwrite=True)
    assert (tmp_path / "translations.txt").read_text() == "user data"
    bertjax.evaluate(**arguments, out=tmp_path, overwrite=True)
    bertjax.evaluate(**arguments, out=tmp_path)
    assert (tmp_path / "translations.txt").read_text() == "Rot!\n" * 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "translate", "recipe": "gpt"}, "needs the recipe transformer"),
        ({"task": "sst2", "recipe": "transformer"}, "for --task translate"),
        ({"task": "translate", "set": ["task.beam=0"]}, "task.beam=0"),
        ({"task": "sst2", "recipe": "gpt", "set": ["model.pre_norm=true"]}, "is for BERT"),
    ],
)
def test_recipe_incompatible_with_task_raises(tmp_path, arguments, message):
    with pytest.raises(bertjax.BertjaxError, match=message):
        bertjax.finetune(data=tmp_path, workdir=tmp_path / "run", **arguments)


def test_language_model_initializes_from_word_vectors_and_accepts_added_words(pretrained, tmp_path):
    model_type, run, corpus = pretrained
    (tmp_path / "vectors.txt").write_text("w1 1 2\nw2 1 2\nw3 -1 0\n")
    no_update_overrides = {"train.batch_size": 8, "train.steps": 1, "train.learning_rate": 0}
    arguments = {
        "recipe": f"{model_type}_small",
        "set": SHAPES[model_type] | {"task.max_length": 24} | no_update_overrides,
    }
    arguments |= {"init": tmp_path / "vectors.txt", "vocab": run, "workdir": tmp_path / "started"}
    initialized = bertjax.pretrain(**corpus, **arguments)

    def get_embedding(run):
        return np.asarray(
            bertjax.load(run).params["encoder"]["softmax" if model_type == "elmo" else "embeddings"]["words"]
        )

    w1, w2, w3 = get_embedding(initialized)[6:9]
    assert list(w1[:2]) == list(w2[:2]) != list(w3[:2])
    (tmp_path / "vectors.txt").unlink()
    assert bertjax.pretrain(**corpus, **arguments).perplexity == initialized.perplexity

    (tmp_path / "words.txt").write_text("zebra")
    extended = bertjax.pretrain(
        **corpus, init=run, add_words=tmp_path / "words.txt", set=no_update_overrides, workdir=tmp_path / "more"
    )
    np.testing.assert_array_equal(
        get_embedding(extended), [*get_embedding(run), get_embedding(run)[SPECIALS.index("[UNK]")]]
    )
