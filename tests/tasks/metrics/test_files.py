import json

import pytest

import bertjax
from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import ChoiceExample, QuestionExample, TaggingExample, TextExample
from bertjax.tasks.metrics.prediction_files import read_predictions, resolve_submission_path, write_submission

TEXTS = [
    TextExample("0", "one", None, "=a"),
    TextExample("1", "two", None, "007"),
    TextExample("2", "-three", None, "007"),
]
SENTENCES = [
    TaggingExample("0", ("Ann", "Lee", "left"), 0, ("B-PER", "I-PER", "O")),
    TaggingExample("1", ("Go",), 0, ("O",)),
]
CASES = [
    ("classify", TEXTS, ["007", "=a", "NA"]),
    ("classify", [each._replace(label=("a", "b, c")) for each in TEXTS], [("b, c",), (), ("a", "b, c")]),
    ("rte", [TextExample("0", "a", "b"), TextExample("1", "a", "c")], ["not_entailment", "entailment"]),
    ("stsb", [TextExample("0", "a", "b"), TextExample("1", "a", "c")], [0.25, 5.0]),
    ("swag", [ChoiceExample("7", "He", ("ran", "sat")), ChoiceExample("9", "She", ("ran", "sat"))], [1, 0]),
    ("squad2", [QuestionExample(id, "Who?", "x") for id in "abc"], ['-"é",\nx', "", "[1]"]),
    ("ner", SENTENCES, [("B-PER", "O", "O"), ("O",)]),
]


def write_and_read_predictions(folder, name, content, task="classify", examples=TEXTS):
    (folder / name).write_text(content)
    return read_predictions(folder / name, task, examples)


@pytest.mark.parametrize("name", ["folder", "a.json", "a.tsv", "a.csv", "a.jsonl.gz"])
@pytest.mark.parametrize(("task", "examples", "predictions"), CASES)
def test_submission_round_trips(tmp_path, name, task, examples, predictions):
    assert (
        read_predictions(write_submission(tmp_path / name, task, examples, predictions), task, examples) == predictions
    )


def test_submissions_use_official_formats(tmp_path):
    write_submission(tmp_path, "stsb", [TextExample("10", "a", "b"), TextExample("9", "a", "c")], [5.2, 1.23456])
    assert (tmp_path / "STS-B.tsv").read_bytes() == b"index\tprediction\n9\t1.235\n10\t5.0\n"
    assert resolve_submission_path(tmp_path, "mnli", "test_mismatched").name == "MNLI-mm.tsv"
    path = write_submission(tmp_path, "squad", [QuestionExample("q1", "Who?", "=Ann")], ["=Ann"])
    assert json.loads(path.read_text()) == {"q1": "=Ann"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "007\n=a\n007\n"),
        ("list.json", '["007", "=a", "007"]'),
        ("by_id.csv", "Id;Prediction\n2;007\n0;007\n1;=A\n"),
        ("from_1.tsv", "1\t007\n2\t=a\n3\t007\n"),
        ("by_text.csv", "text,label,prediction,score\n'-three,x,007,1\ntwo,x,'=a,1\nextra,x,007,1\none,x,007,1\n"),
        ("again.csv", "label,prediction,new_prediction\nx,y,007\nx,y,=a\nx,y,007\n"),
        ("own_name.csv", "label,bert_preds\nx,007\nx,=a\nx,007\n"),
    ],
)
def test_predictions_match_by_id_text_or_order_and_ignore_gold_column(tmp_path, name, content):
    assert write_and_read_predictions(tmp_path, name, content) == ["007", "=a", "007"]


def test_reads_tags_from_conll_or_entity_spans(tmp_path):
    expected = [("B-PER", "I-PER", "O"), ("O",)]
    assert (
        write_and_read_predictions(
            tmp_path, "a.txt", "-DOCSTART- O O\n\nAnn O B-PER\nLee O I-PER\nleft O O\n\nGo O O\n", "ner", SENTENCES
        )
        == expected
    )
    entities = [{"label": "PER", "text": "Ann Lee", "start": 0, "end": 7}]
    records = [{"text": "Go", "entities": []}, {"text": "Ann Lee left", "entities": entities}]
    assert (
        write_and_read_predictions(tmp_path, "a.jsonl", "\n".join(map(json.dumps, records)), "ner", SENTENCES)
        == expected
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prediction\n007\n", "1 predictions for 3 examples"),
        ("index,prediction\n0,007\n1,007\n2,007\n3,007\n", "4 predictions for 3 examples"),
        ("id,prediction\n0,007\n1,007\n7,007\n", "none for the id 2"),
        ("id,prediction\n0,007\n1,007\n1,007\n", "comes twice"),
        ("id,prediction\n0,007\n1,\n2,007\n", "line 3"),
        ("text,prediction\nfour,007\nfive,007\nsix,007\n", "other texts"),
        ("prediction\nLABEL_0\nLABEL_1\nLABEL_0\n", "the data's own names"),
        ("text,id,remark\na,b,c\n", "column called prediction"),
    ],
)
def test_mismatched_prediction_file_raises(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        write_and_read_predictions(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    "content", ["text,prediction\ntwo,007\none,=a\nThree,007", "id,text,prediction\n0,two,007\n1,one,=a\n2,Three,007"]
)
def test_reordered_rows_are_not_matched_by_position(tmp_path, content):
    with pytest.raises(DataError, match="line 2 is another example's"):
        write_and_read_predictions(tmp_path, "a.csv", content)


def test_multi_hot_and_iob1_predictions_are_normalized_like_labels(tmp_path):
    examples = [example._replace(label=("1", "2")) for example in TEXTS[:2]]
    assert write_and_read_predictions(tmp_path, "a.json", "[[0, 1, 1], [1, 0, 0]]", examples=examples) == [
        ("1", "2"),
        ("0",),
    ]
    for first_tag, expected in (("I-PER", ("B-PER", "I-PER", "O")), ("B-PER", ("B-PER", "I-PER", "O"))):
        assert (
            write_and_read_predictions(
                tmp_path, "a.txt", f"Ann {first_tag}\nLee I-PER\nleft O\n\nGo O", "ner", SENTENCES
            )[0]
            == expected
        )
    assert write_and_read_predictions(tmp_path, "a.txt", "Ann B-PER\nLee O\nleft O\n\nGo I-PER", "ner", SENTENCES)[
        1
    ] == ("I-PER",)


@pytest.mark.parametrize("output", ["out", "report"])
def test_evaluate_never_overwrites_its_inputs(tmp_path, output):
    files = {"data": tmp_path / "labels.csv", "predictions": tmp_path / "predictions.tsv"}
    contents = "text,label\ngood one,a\nbad one,b\n", "prediction\tnote\na\tkeep\nb\tthis\n"
    for path, content in zip(files.values(), contents, strict=True):
        path.write_text(content)
    with pytest.raises(bertjax.BertjaxError, match="would be lost"):
        bertjax.evaluate(task="classify", **files, **{output: tmp_path}, overwrite=True)
    assert tuple(path.read_text() for path in files.values()) == contents


@pytest.mark.parametrize("name", ["predictions.tsv", "mistakes.csv", "labels.csv", "confusion.png"])
def test_evaluate_replaces_only_its_own_unmodified_outputs(tmp_path, name):
    (tmp_path / "gold.csv").write_text("text,label\ngood one,a\nbad one,b\n")
    (tmp_path / "guesses.txt").write_text("a\na\n")
    (output_directory := tmp_path / "output").mkdir()
    arguments = {"task": "classify", "data": tmp_path / "gold.csv", "predictions": tmp_path / "guesses.txt"}
    arguments |= {"out": output_directory, "report": output_directory}
    (output_directory / name).write_text("user data")
    with pytest.raises(bertjax.BertjaxError, match=f"{name} exists.*--overwrite"):
        bertjax.evaluate(**arguments)
    assert [path.read_text() for path in output_directory.iterdir()] == ["user data"]
    assert bertjax.evaluate(**arguments, overwrite=True) == bertjax.evaluate(**arguments)
    assert (output_directory / name).read_bytes() != b"user data"
