import csv
import json

import pytest

from bertjax.data.labeled.examples import Answer, ChoiceExample, QuestionExample, TaggingExample, TextExample
from bertjax.tasks.metrics.report import write_report


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_classification_report_has_metrics_interval_and_files(tmp_path, capsys):
    examples = [TextExample(str(n), f"=text {n}", None, ("$_^$", "好")[n % 2]) for n in range(400)]
    predictions = [examples[0].label if n < 160 else example.label for n, example in enumerate(examples)]
    train = [example._replace(text=example.text.upper()) for example in examples[200:]]
    confidences = [n / 400 for n in range(400)]
    report = write_report(
        tmp_path / "new", "classify", examples, predictions, train_examples=train, confidences=confidences
    )
    assert json.loads(json.dumps(report)) == report
    assert (report["accuracy"], report["seen_in_training"], report["score_on_unseen"]) == (0.8, 200, 0.6)
    assert "200 of the 400 scored examples also occur in training" in capsys.readouterr().err
    margin = 1.96 * (0.8 * 0.2 / 400) ** 0.5  # The binomial's normal approximation.
    assert report["interval"] == pytest.approx([0.8 - margin, 0.8 + margin], abs=0.006)
    assert report["per_label"]["好"] == {"precision": 1, "recall": 0.6, "f1": 0.75, "support": 200}
    mistakes = read_csv_rows(tmp_path / "new/mistakes.csv")
    assert (len(mistakes), mistakes[0]["text"], mistakes[0]["gold"]) == (80, "'=text 159", "好")
    assert [row["recall"] for row in read_csv_rows(tmp_path / "new/labels.csv")] == ["1.0", "0.6"]
    assert (tmp_path / "new/confusion.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("task", "examples", "predictions", "worst"),
    [
        ("stsb", [TextExample("a", "x", "y", 1.0), TextExample("b", "x", "z", 2.0)], [1.5, 4.0], ("2.0", "4.0")),
        (
            "classify",
            [TextExample("a", "x", None, ("p", "q")), TextExample("b", "y", None, ())],
            [("p",), ()],
            ('["p", "q"]', '["p"]'),
        ),
        ("swag", [ChoiceExample("a", "He", ("ran", "sat"), 0)], [1], ("ran", "sat")),
        ("squad2", [QuestionExample("a", "Who?", "Ann", (Answer("Ann", 0),))], [""], ('["Ann"]', "")),
        (
            "ner",
            [TaggingExample("a", ("Ann", "Lee"), 0, ("B-PER", "I-PER"))],
            [("B-PER", "O")],
            ("Ann Lee (PER)", "Ann (PER)"),
        ),
    ],
)
def test_every_task_type_lists_worst_error_first(tmp_path, task, examples, predictions, worst):
    report = write_report(tmp_path, task, examples, predictions)
    first_row = read_csv_rows(tmp_path / "mistakes.csv")[0]
    assert (first_row["gold"], first_row["predicted"]) == worst
    assert report["interval"][0] <= report[report["main"]] <= report["interval"][1]
    assert ("CoNLL" in report.get("mode", "")) == (task == "ner")
