"""`evaluate` on labeled tasks, with external models and prediction files."""

import json

import pytest
from labeled_examples import sentences, write_model, write_table

import bertjax
from bertjax.core.errors import BertjaxError
from bertjax.models.config import HeadConfig


@pytest.fixture(scope="module")
def rte(tmp_path_factory):
    directory = tmp_path_factory.mktemp("RTE")
    rows = [f"{index}\t{' '.join(words)}\t{key}" for index, (words, key) in enumerate(sentences(37))]
    labels = [f"\t{'not_' * (index % 3 > 0)}entailment" for index in range(37)]
    (directory / "dev.tsv").write_text(
        "\n".join(["index\tsentence1\tsentence2\tlabel", *map(str.__add__, rows, labels)])
    )
    (directory / "test.tsv").write_text("\n".join(["index\tsentence1\tsentence2", *rows[:20]]))
    return directory


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), HeadConfig(labels=("LABEL_0", "LABEL_1")))


def test_labels_match_by_name_and_prediction_files_reproduce_model_metrics(rte, unnamed, tmp_path):
    swapped_model = write_model(tmp_path / "turned", HeadConfig(labels=("NOT_ENTAILMENT", "Entailment")))
    overrides = {"task.head.labels": ["entailment", "not_entailment"]}
    metrics = bertjax.evaluate(
        task="rte", data=rte, model=unnamed, set=overrides, out=tmp_path / "dev.tsv", report=tmp_path
    )
    assert metrics["examples"] == 37
    assert bertjax.evaluate(task="rte", data=rte, predictions=metrics["out"])["accuracy"] == metrics["accuracy"]
    assert len((tmp_path / "mistakes.csv").read_text().splitlines()) == 1 + round(37 * (1 - metrics["accuracy"]))
    assert bertjax.evaluate(task="rte", data=rte, model=swapped_model)["accuracy"] == pytest.approx(
        1 - metrics["accuracy"]
    )

    submission = bertjax.evaluate(task="rte", data=rte, model=swapped_model, split="test", out=tmp_path / "glue")
    assert submission == {"task": "rte", "split": "test", "examples": 20, "out": str(tmp_path / "glue/RTE.tsv")}
    assert len((tmp_path / "glue/RTE.tsv").read_text().splitlines()) == 21


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "not those of rte"),
        ({"model": None}, "either --model or --predictions"),
        ({"split": "test"}, "no labels"),
        ({"split": "train"}, "no train split"),
        ({"set": {"train.steps": 3}}, "no effect"),
        ({"set": {"task.head.labels": ["a"]}}, "2 outputs"),
        ({"layout": "sentences"}, "does not apply"),
        ({"task": "mlm", "out": "x"}, "does not apply"),
    ],
)
def test_invalid_arguments_raise(rte, unnamed, change, message):
    with pytest.raises(BertjaxError, match=message):
        bertjax.evaluate(**{"task": "rte", "data": rte, "model": unnamed} | change)


def test_incompatible_model_or_output_over_input_raises(rte, unnamed, tmp_path):
    rows = write_table(tmp_path / "rows.csv", 9)
    for arguments, message in [
        ({"model": unnamed}, "knows only LABEL_0"),
        ({"model": write_model(tmp_path / "bare")}, "no head"),
        ({"model": write_model(tmp_path / "spans", HeadConfig(form="spans"))}, "head for spans"),
        ({"model": unnamed, "out": rows}, "would be lost"),
        ({"task": "rte", "data": rte, "model": unnamed, "out": rte / "dev.tsv"}, "would be lost"),
    ]:
        with pytest.raises(BertjaxError, match=message):
            bertjax.evaluate(**{"task": "classify", "data": rows} | arguments)


@pytest.mark.parametrize(
    ("task", "file", "expected"),
    [("squad", "v1.1-bert-ensemble", [0.86206, 0.92196]), ("squad2", "v2.0-bert-single", [0.78742, 0.81775])],
)
def test_published_squad_predictions_reproduce_published_metrics(data, tmp_path, task, file, expected):
    predictions = data / f"squad/predictions-dev-{file}.json.gz"
    result = bertjax.evaluate(task=task, data=data / "squad", predictions=predictions, out=tmp_path)
    assert [result["exact_match"], result["f1"]] == pytest.approx(expected, abs=1e-5)
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == result["examples"]
