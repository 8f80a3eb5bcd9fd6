"""A model reads the columns that it was trained on, in every command and in its export."""

import json

import pytest
from labeled_examples import FILLER, LABELS, LEARN, sentences, write_model

import bertjax
from bertjax.core.errors import BertjaxError
from bertjax.data.labeled.splits import read_splits
from bertjax.models.config import ColumnsConfig, HeadConfig


def write_tickets(path, header, row_count=150):
    """The first column determines the third. The second is noise, and the fourth is an unrelated label."""
    rows = (
        f"{' '.join(words)},{FILLER[index % 11]} {FILLER[index % 7]},{LABELS[key]},{'xy'[index % 2]}\n"
        for index, (words, key) in enumerate(sentences(row_count))
    )
    path.write_text(header + "\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def init(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("init"))


@pytest.fixture(scope="module")
def tickets(init, tmp_path_factory):
    """A run on columns that detection would not choose, its export, and its table."""
    directory = tmp_path_factory.mktemp("tickets")
    data = write_tickets(directory / "tickets.csv", "subject,comment,team,label")
    columns = {"text_column": "subject", "label_column": "team"}
    run = bertjax.finetune(task="classify", data=data, init=init, workdir=directory / "run", set=LEARN, **columns)
    assert run.accuracy > 0.9
    return run, bertjax.export(run, out=directory / "export")["out"], data


@pytest.mark.parametrize("is_exported", [False, True])
def test_predict_and_evaluate_read_the_models_columns(tickets, tmp_path, is_exported):
    run, export, data = tickets
    model = export if is_exported else run
    metrics = bertjax.evaluate(task="classify", data=data, model=model)
    assert (metrics["split"], metrics["examples"], metrics["accuracy"]) == ("held_out", 15, run.accuracy)
    bertjax.predict(model=model, input=data, out=tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert sum(row["prediction"] == row["team"] for row in rows) > 135
    assert bertjax.load(model).predict({"comment": "w1 red", "subject": "w1 blue w2"})["label"] == LABELS["blue"]


def test_evaluate_excludes_training_rows_from_an_edited_training_file(tickets, tmp_path):
    run, _, data = tickets
    (edited := tmp_path / "edited.csv").write_text(data.read_text() + f"blue blue blue w1,w2 w3,{LABELS['blue']},x\n")
    metrics = bertjax.evaluate(task="classify", data=edited, model=run)
    assert (metrics["examples"], metrics.get("seen_in_training", 0)) == (run.examples + 1, 0)
    assert bertjax.evaluate(task="classify", data=edited, model=run, split="all")["examples"] == 151


def test_column_detection_never_selects_a_column_ignored_in_training(tickets):
    model = bertjax.load(tickets[0])
    assert model.predict({"id": 1, "body": "w1 blue w2"})["label"] == LABELS["blue"]
    with pytest.raises(BertjaxError, match=r"reads 'subject'.*--text_column"):
        model.predict({"comment": "w1 blue w2"})
    assert model.predict({"comment": "w1 blue w2"}, text_column="comment")["label"] == LABELS["blue"]


def test_resumed_and_child_runs_read_the_recorded_columns(tickets, tmp_path):
    run, export, data = tickets
    assert bertjax.finetune(task="classify", data=data, workdir=run) == run
    larger_table = write_tickets(tmp_path / "more.csv", "subject,comment,team,label", 180)
    overrides = LEARN | {"train.steps": 1, "train.learning_rate": 0}
    child = bertjax.finetune(task="classify", data=larger_table, init=export, workdir=tmp_path / "run", set=overrides)
    assert (set(child.per_label), child.accuracy > 0.9) == (set(LABELS.values()), True)


def test_pair_model_rejects_single_texts(init, tmp_path):
    data = write_tickets(tmp_path / "pairs.csv", "note,comment,label,group")
    arguments = {"task": "classify", "init": init, "workdir": tmp_path / "run", "set": LEARN}
    run = bertjax.finetune(**arguments, data=data, pair_column="note")
    metrics = bertjax.evaluate(task="classify", data=data, model=run)
    assert (metrics["split"], metrics["accuracy"]) == ("held_out", run.accuracy)
    assert run.accuracy > 0.9
    with pytest.raises(BertjaxError, match="trained on pairs"):
        bertjax.evaluate(task="classify", data=write_tickets(tmp_path / "single.csv", "text,x,label,y"), model=run)
    with pytest.raises(BertjaxError, match="trained on pairs"):
        bertjax.load(run).predict("w1")


@pytest.mark.parametrize("header", ["query,passage", "Question,Context", "query,text"])
def test_query_and_passage_columns_are_detected_as_a_pair(tmp_path, header):
    (tmp_path / "rows.csv").write_text(f"{header},label\nwho is it,it is me,a\nwhere is it,it is here,b\n")
    assert read_splits("classify", tmp_path / "rows.csv")["train"][0][1:3] == ("who is it", "it is me")


def test_longer_unrecognized_text_column_raises(tmp_path):
    rows = "".join(f"query {index},this is the longer text {index},{'ab'[index % 2]}\n" for index in range(9))
    (tmp_path / "rows.csv").write_text("query,snippet,label\n" + rows)
    with pytest.raises(BertjaxError, match="both 'query' and 'snippet'"):
        read_splits("classify", tmp_path / "rows.csv")["train"]
    # A model that recorded no columns was trained on the detected one.
    assert read_splits("classify", tmp_path / "rows.csv", head=HeadConfig())["train"][0][1:3] == ("query 0", None)


def test_ancestor_columns_do_not_override_pair_detection(tmp_path):
    (tmp_path / "rows.csv").write_text("question,sentence,label\nwho,it is me,a\nwhere,it is here,b\n")
    head = HeadConfig(columns=ColumnsConfig(text="sentence", labels=("label",), header=("sentence", "label")))
    assert read_splits("classify", tmp_path / "rows.csv", head=head, is_ancestor=True)["train"][0].pair == "it is me"


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("train.txt", "Ann NNP B-PER\nleft VBD O\n", "2"),
        ("train.jsonl", '{"tokens": ["Ann", "left"], "upos": ["NNP", "VBD"], "ner": ["B-PER", "O"]}\n', "upos"),
    ],
)
def test_tagging_label_column_is_recorded(tmp_path, name, content, column):
    (tmp_path / name).write_text(content)
    head = HeadConfig(form="tagging", columns=read_splits("ner", tmp_path, label_column=column).columns)
    assert read_splits("ner", tmp_path, head=head)["train"][0].label == ("NNP", "VBD")
