import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import Answer, ChoiceExample, QuestionExample, TaggingExample, TextExample
from bertjax.data.labeled.splits import read_splits
from bertjax.data.labeled.tags import to_iob2
from bertjax.tasks.metrics.prediction_files import read_predictions
from bertjax.tasks.metrics.task_metrics import (
    compare_predictions,
    compute_task_metrics,
    extract_entities,
    find_best_null_threshold,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # The reference implementations warn about empty classes.
quick = settings(max_examples=40, deadline=None, derandomize=True)


def make_text_examples(labels):
    return [TextExample(str(n), "text", None, label) for n, label in enumerate(labels)]


def make_gold_and_prediction_strategy(values, least=1):
    return st.lists(st.tuples(values, values), min_size=least, max_size=25).map(
        lambda pairs: [*zip(*pairs, strict=True)]
    )


def compute_sklearn_metrics(golds, predictions, **options):
    actual = pytest.importorskip("sklearn.metrics").precision_recall_fscore_support(golds, predictions, **options)
    return dict(zip(("precision", "recall", "f1"), actual, strict=False))


@quick
@given(make_gold_and_prediction_strategy(st.sampled_from("abcd")))
def test_single_label_metrics_match_scikit_learn(case):
    metrics = pytest.importorskip("sklearn.metrics")
    expected = {"accuracy": metrics.accuracy_score(*case), "matthews": metrics.matthews_corrcoef(*case)}
    assert compute_task_metrics("classify", make_text_examples(case[0]), case[1]) == pytest.approx(
        expected | compute_sklearn_metrics(*case, average="macro")
    )


@quick
@given(make_gold_and_prediction_strategy(st.sampled_from("01")))
def test_mrpc_f1_uses_positive_class(case):
    actual = compute_task_metrics("mrpc", make_text_examples(case[0]), case[1])
    assert actual["f1"] == pytest.approx(compute_sklearn_metrics(*case, labels=["1"], average="micro")["f1"])
    assert actual["macro_f1"] == pytest.approx(compute_sklearn_metrics(*case, average="macro")["f1"])


@quick
@given(make_gold_and_prediction_strategy(st.sets(st.sampled_from("abc")).map(tuple)))
def test_multi_label_metrics_match_scikit_learn(case):
    golds, predictions = ([("a", "b", "c"), *values] for values in case)
    arrays = [np.array([[name in names for name in "abc"] for names in values]) for values in (golds, predictions)]
    expected = {f"micro_{name}": value for name, value in compute_sklearn_metrics(*arrays, average="micro").items()}
    expected |= compute_sklearn_metrics(*arrays, average="macro") | {"accuracy": np.equal(*arrays).all(axis=1).mean()}
    assert compute_task_metrics("classify", make_text_examples(golds), predictions) == pytest.approx(expected)


@quick
@given(make_gold_and_prediction_strategy(st.integers(0, 12).map(lambda n: n / 3), least=2))
def test_correlations_match_scipy_and_are_zero_for_constant_input(case):
    stats = pytest.importorskip("scipy.stats")
    actual = compute_task_metrics("stsb", make_text_examples(case[0]), case[1])
    expected = np.nan_to_num([stats.pearsonr(*case)[0], stats.spearmanr(*case)[0]])
    assert [actual["pearson"], actual["spearman"]] == pytest.approx(expected, abs=1e-9)


def make_tag_strategy(prefixes):
    return st.sampled_from(["O", *(f"{prefix}-{entity_type}" for prefix in prefixes for entity_type in ("PER", "A-B"))])


@quick
@given(st.lists(make_gold_and_prediction_strategy(make_tag_strategy("BI")), min_size=1, max_size=4))
def test_entity_metrics_match_seqeval_in_lenient_and_strict_modes(cases):
    metrics, scheme = pytest.importorskip("seqeval.metrics"), pytest.importorskip("seqeval.scheme")
    golds, predictions = [list(to_iob2(gold)) for gold, _ in cases], [list(predicted) for _, predicted in cases]
    actual = compute_task_metrics(
        "ner", [TaggingExample("", tuple(gold), 0, tuple(gold)) for gold in golds], predictions
    )
    expected = {
        name: getattr(metrics, f"{name}_score")(golds, predictions)
        for name in ("f1", "precision", "recall", "accuracy")
    }
    strict = metrics.f1_score(golds, predictions, mode="strict", scheme=scheme.IOB2)
    assert actual == pytest.approx(expected | {"strict_f1": strict})


@quick
@given(st.lists(make_tag_strategy("BIES"), max_size=12))
def test_entity_extraction_matches_seqeval(sequence):
    expected = pytest.importorskip("seqeval.metrics.sequence_labeling").get_entities(sequence)
    assert (
        extract_entities(sequence)
        == [(entity_type, start, last + 1) for entity_type, start, last in expected]
        == extract_entities(to_iob2(sequence))
    )


def test_unprefixed_tags_are_scored_per_word():
    actual = compute_task_metrics(
        "ner", [TaggingExample("", ("a",) * 4, 0, ("NOUN", "NOUN", "INTJ", "SYM"))], [("NOUN", "VERB", "INTJ", "SYM")]
    )
    assert actual["f1"] == actual["accuracy"] == 0.75


def test_clinc150_accuracy_excludes_out_of_scope_queries():
    actual = compute_task_metrics(
        "clinc150", make_text_examples(["a", "b", "oos", "oos", "oos", "oos"]), ["a", "oos", "oos", "a", "a", "b"]
    )
    assert (actual["accuracy"], actual["oos_recall"]) == (0.5, 0.25)
    assert compute_task_metrics("swag", [ChoiceExample("", "", ("a", "b"), 1)] * 4, [1, 0, 1, 1]) == {"accuracy": 0.75}


@pytest.mark.parametrize(
    ("task", "golds", "predictions"),
    [("classify", "aabcc", "abbca"), ("stsb", [1.0, 2.0, 2.0, 4.0, 0.5], [0.0, 3.0, 1.0, 3.0, 2.0])],
)
def test_integer_weights_equal_repeated_examples(task, golds, predictions):
    weights_N = np.array([2, 1, 0, 3, 1])
    copies = (np.repeat([*values], weights_N).tolist() for values in (golds, predictions))
    expected = compute_task_metrics(task, make_text_examples(next(copies)), next(copies))
    assert compare_predictions(task, make_text_examples(golds), predictions).compute_metrics(
        weights_N
    ) == pytest.approx(expected)


def make_question(*answers):
    return QuestionExample("", "", "", tuple(Answer(answer, 0) for answer in answers))


def test_answer_is_normalized_and_scored_against_best_gold():
    assert compute_task_metrics("squad", [make_question("a dog", "The red, red fox")], ["RED fox."]) == {
        "exact_match": 0,
        "f1": 0.8,
    }
    assert compute_task_metrics("squad", [make_question("the")], [""]) == {"exact_match": 1, "f1": 0}
    assert compute_task_metrics("squad2", [make_question("the")], [""]) == {"exact_match": 1, "f1": 1}


@quick
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["x", "x y", "z"]), st.integers(-3, 3)), min_size=1))
def test_best_null_threshold_maximizes_f1(cases):
    examples = [make_question(*["x"] * answerable) for answerable, _, _ in cases]

    def compute_f1(threshold):
        return compute_task_metrics("squad2", examples, ["" if odds > threshold else text for _, text, odds in cases])[
            "f1"
        ]

    _, answers, null_odds = zip(*cases, strict=True)
    assert compute_f1(find_best_null_threshold(examples, answers, null_odds)) == pytest.approx(
        max(map(compute_f1, range(-4, 4)))
    )


@pytest.mark.parametrize(
    ("task", "golds", "predictions", "message"),
    [
        ("sst2", "01", "0", "1 predictions for 2"),
        ("sst2", [None], "0", "no labels"),
        ("sst2", "0", ["LABEL_0"], "none of sst2's"),
        ("stsb", [1.0], [np.nan], "not a finite"),
    ],
)
def test_invalid_metric_inputs_raise(task, golds, predictions, message):
    with pytest.raises(DataError, match=message):
        compute_task_metrics(task, make_text_examples(golds), predictions)


@pytest.mark.parametrize(
    ("task", "name", "expected"),
    [
        ("squad", "v1.1-bert-ensemble", [86.206, 92.196]),
        ("squad2", "v2.0-bert-single", [78.742, 81.775, 74.106, 80.182, 83.364]),
    ],
)
def test_published_bert_predictions_reproduce_published_metrics(data, task, name, expected):
    examples = read_splits(task, data / "squad")["dev"]
    predictions = read_predictions(data / f"squad/predictions-dev-{name}.json.gz", task, examples)
    assert [round(100 * value, 3) for value in compute_task_metrics(task, examples, predictions).values()] == expected
