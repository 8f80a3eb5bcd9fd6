import csv
import json
import shutil

import numpy as np
import pytest

import bertjax
from bertjax.commands.finetuning import trees
from bertjax.core.errors import ConfigError
from bertjax.tasks.word_vectors.vectors import WordVectors

WORDS = {"good": ["fine", "great", "nice"], "bad": ["awful", "poor", "dire"], "odd": ["weird", "strange", "eerie"]}
FILLER = ["the", "film", "was", "so", "very", "it"]


def write_task_table(path, label=lambda name: name, pairs=False):
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "second"])
        for name in rng.choice(list(WORDS), 200):
            text = " ".join(rng.permutation([rng.choice(WORDS[name]), *rng.choice(FILLER, 4)]))
            other_text = " ".join(rng.choice(FILLER, 5))
            writer.writerow([other_text, label(name), text] if pairs else [text, label(name), ""])
    return {"task": "classify", "data": path, "text_column": "text", "label_column": "label"} | (
        {"pair_column": "second"} if pairs else {}
    )


@pytest.mark.parametrize("recipe", ["mlp", "textcnn", "rnn", "lstm", "gru", "esim"])
def test_recipe_trains_and_run_loads(tmp_path, recipe):
    task = write_task_table(tmp_path / "rows.csv", pairs=recipe == "esim")
    overrides = {"model.embedding_width": 16, "train.steps": 100, "train.learning_rate": 0.02}
    overrides |= {"train.learning_rate": 0.005} if recipe == "rnn" else {}  # An RNN without gates is less stable.
    run = bertjax.finetune(**task, recipe=recipe, workdir=tmp_path / "run", set=overrides)
    assert run.accuracy > 0.9
    text = "the zebra was DIRE"
    assert bertjax.load(run).predict(("it was so", text) if recipe == "esim" else text)["label"] == "bad"
    if recipe == "lstm":
        assert bertjax.evaluate(**task, model=run, split="held_out")["accuracy"] == run.accuracy
        bertjax.predict(model=run, input=task["data"], out=tmp_path / "out.jsonl")
        assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 200


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_tree_predictions_match_xgboost(tmp_path, monkeypatch, problem):
    xgboost = pytest.importorskip("xgboost")
    label = {"single_label": str, "multi_label": lambda name: f"{name},x{len(name)}", "regression": len}[problem]
    task, captured = write_task_table(tmp_path / "train.csv", label, pairs=True), {}
    dev_path = shutil.copy(task["data"], tmp_path / "dev.csv")
    task["data"] = tmp_path
    booster_to_params, compute_bag_matrix = trees.booster_to_params, trees.compute_bag_matrix
    monkeypatch.setattr(
        trees,
        "booster_to_params",
        lambda booster, depth: booster_to_params(captured.setdefault("booster", booster), depth),
    )
    monkeypatch.setattr(
        trees, "compute_bag_matrix", lambda *arguments: captured.setdefault("bags", compute_bag_matrix(*arguments))
    )
    options = {"recipe": "xgboost", "workdir": tmp_path / "run", "problem": problem}
    run = bertjax.finetune(**task, **options, set={"train.steps": 20})
    assert run[run.main] > 0.9

    model = bertjax.load(run)
    with dev_path.open() as file:
        results = model.predict([(row["text"], row["second"]) for row in csv.DictReader(file)])
    actual = [
        [result["label"]] if problem == "regression" else [*result["probabilities"].values()] for result in results
    ]
    expected = captured["booster"].predict(xgboost.DMatrix(captured["bags"])).reshape(200, -1)
    np.testing.assert_allclose(actual, model.head.mean + model.head.spread * expected, atol=1e-5)
    with pytest.raises(ConfigError, match="depth was 3 and is now 5"):
        bertjax.finetune(**task, **options, set={"train.steps": 20, "model.depth": 5})


def test_trees_retain_best_round_and_rerun_is_idempotent(tmp_path):
    pytest.importorskip("xgboost")
    options = write_task_table(tmp_path / "rows.csv") | {
        "recipe": "xgboost",
        "workdir": tmp_path / "run",
        "patience": 1,
    }
    options["set"] = {"model.column_share": 1}
    run = bertjax.finetune(**options)
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert (run.step, run.accuracy, [row["step"] for row in rows]) == (10, 1, [10, 20])
    assert bertjax.finetune(**options) == run
    assert bertjax.finetune(task="classify", data=options["data"], workdir=run) == run
    overlap = bertjax.evaluate(
        task="classify", data=shutil.copy(options["data"], tmp_path / "dev.csv"), model=run, split="all"
    )
    assert overlap["seen_in_training"] == run.train_examples


def test_initialization_from_word_vectors_generalizes_to_unseen_words(tmp_path):
    words = [*WORDS["good"], "Superb", *WORDS["bad"], "lousy", *WORDS["odd"], "uncanny"]
    WordVectors(words, 3 * np.repeat(np.eye(3), 4, axis=0)).save_text(tmp_path / "vectors.txt", "glove")
    options = write_task_table(tmp_path / "rows.csv") | {"recipe": "textcnn", "workdir": tmp_path / "run"}
    options |= {"init": tmp_path / "vectors.txt", "set": {"train.steps": 100, "model.vocab_size": 500}}
    run = bertjax.finetune(**options)
    results = bertjax.load(run).predict([f"it was so {word}" for word in ("superb", "lousy", "uncanny")])
    assert [result["label"] for result in results] == ["good", "bad", "odd"]
    (tmp_path / "vectors.txt").unlink()
    assert bertjax.finetune(**options).accuracy == run.accuracy


def test_recurrent_tagger_uses_context(tmp_path):
    sentences = ["mr O\n{0} B-PER\nleft O\n", "to O\n{0} B-LOC\nnow O\n"]
    lines = [sentence.format(name) for name in ("paris", "york", "sydney") for sentence in sentences] * 20
    for split in ("train", "dev"):
        (tmp_path / f"{split}.conll").write_text("\n".join(lines))
    run = bertjax.finetune(task="ner", data=tmp_path, recipe="gru", workdir=tmp_path / "run", set={"train.steps": 150})
    assert run.f1 == 1
