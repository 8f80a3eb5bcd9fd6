"""Every task type is learned, evaluates each example once, and reproduces its metrics after reloading."""

import json

import jax
import numpy as np
import pytest
from labeled_examples import (
    FILLER,
    KEYS,
    LABELS,
    LEARN,
    interrupt_at_step,
    sentences,
    write_model,
    write_questions,
    write_table,
)

import bertjax
from bertjax.commands import hf_export
from bertjax.commands.finetuning.split_assignment import assign_splits
from bertjax.core.errors import BertjaxError
from bertjax.data.labeled.splits import read_splits
from bertjax.models.config import HeadConfig, ModelConfig
from bertjax.recipes.finetuning import FINETUNE, compute_default_overrides
from bertjax.runs.experiment import Experiment
from bertjax.runs.loading import open_model
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.metrics.prediction_files import read_predictions

TINY = "google/bert_uncased_L-2_H-128_A-2"
REPORT_FILES = ("mistakes.csv", "labels.csv", "confusion.png")


@pytest.fixture(scope="module")
def init(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("init"))


@pytest.fixture(scope="module")
def table(init, tmp_path_factory):
    """The arguments of a finished run on one table."""
    directory = tmp_path_factory.mktemp("table")
    arguments = {
        "task": "classify",
        "data": write_table(directory / "rows.csv", 230),
        "init": init,
        "workdir": directory / "run",
    }
    bertjax.finetune(**arguments, set=LEARN)
    return arguments


def assert_evaluate_reproduces(run, task, data, metric):
    metrics = bertjax.evaluate(task=task, data=data, model=run["workdir"])
    assert (metrics["split"], metrics["examples"]) == (run["split"], run["examples"])
    assert metrics[metric] == pytest.approx(run[metric], abs=1e-4)
    return metrics


def test_classification_learns_and_preserves_label_strings(table):
    run = json.loads((table["workdir"] / "report.json").read_text()) | {"workdir": table["workdir"]}
    assert (run["split"], run["examples"] + run["train_examples"], run["selected_on"]) == ("held_out", 230, None)
    assert run["accuracy"] > 0.9
    assert set(open_model(table["workdir"]).head.labels) == set(LABELS.values())
    assert_evaluate_reproduces(run, "classify", table["data"], "accuracy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"set": LEARN | {"train.seed": 1}}, "train.seed"),
        ({"set": LEARN | {"task.max_length": 64}}, "32 positions"),
        ({"set": LEARN | {"train.select": "acuracy"}}, "Did you mean accuracy"),
        ({"set": {"task.head.labels": ["a"]}}, "comes from"),
        ({"split": "train"}, "is trained on"),
        ({"seeds": 2}, "another run"),
        ({"recipe": "bert_tiny", "init": None}, "for pre-training"),
        ({"task": "mprc"}, "Did you mean mrpc"),
    ],
)
def test_invalid_arguments_raise_and_leave_the_report_unchanged(table, change, message):
    before = (table["workdir"] / "report.json").read_text()
    with pytest.raises(BertjaxError, match=message):
        bertjax.finetune(**table | {"set": LEARN} | change)
    assert (table["workdir"] / "report.json").read_text() == before


def test_resume_rejects_changed_training_data(table, tmp_path):
    with pytest.raises(BertjaxError, match="training data has changed"):
        bertjax.finetune(**table | {"data": write_table(tmp_path / "rows.csv", 230, seed=1)}, set=LEARN)


@pytest.mark.parametrize(
    ("files", "split", "selecting", "reported"),
    [
        (["train"], None, "selection", ["held_out"]),
        (["train", "dev"], None, "selection", ["dev"]),
        (["train", "test"], None, "selection", ["test"]),
        (["train", "dev", "test"], None, "selection", ["dev", "test"]),
        (["train", "dev", "test"], "test", "dev", ["test"]),
        (["train", "dev"], "validation", "selection", ["validation"]),
    ],
)
def test_selection_split_is_disjoint_from_training_and_reported_splits(tmp_path, files, split, selecting, reported):
    for seed, name in enumerate(files):
        write_table(tmp_path / f"{name}.csv", 60, seed)
    splits = read_splits("classify", tmp_path)
    assignment = assign_splits(splits, split, selects_checkpoint=True)
    assert (assignment.selection_split.name, [named_split.name for named_split in assignment.reported_splits]) == (
        selecting,
        reported,
    )
    example_ids = [
        id(example)
        for examples in (
            assignment.train_examples,
            assignment.selection_split[1],
            *dict(assignment.reported_splits).values(),
        )
        for example in examples
    ]
    assert len(example_ids) == len(set(example_ids)) == 60 * len(files)
    assert assign_splits(splits, split, selects_checkpoint=False).selection_split is None


def test_tagging_learns_on_sentences_over_max_length(init, tmp_path):
    for seed, name in enumerate(["train", "dev"]):
        tagged = (
            "".join(f"{word} {f'B-{word}' if word in KEYS else 'O'}\n" for word in words)
            for words, _ in sentences(41, seed, 50)
        )
        (tmp_path / f"{name}.txt").write_text("\n".join(tagged))
    run = bertjax.finetune(task="ner", data=tmp_path, init=init, workdir=tmp_path / "run", set=LEARN)
    assert run.examples == 41
    assert run.f1 > 0.9


def test_squad2_learns_answers_and_unanswerable_questions(init, tmp_path):
    write_questions(tmp_path / "train.json", 120)
    write_questions(tmp_path / "dev.json", 31, seed=1)
    run = bertjax.finetune(task="squad2", data=tmp_path, init=init, workdir=tmp_path / "run", set=LEARN)
    assert run.examples == 31
    assert run.exact_match > 0.9
    metrics = assert_evaluate_reproduces(run, "squad2", tmp_path, "f1")
    assert metrics["tuned"]["selected_on"] == "dev"
    assert metrics["tuned"]["f1"] >= metrics["f1"]


def test_multiple_choice_learns(init, tmp_path):
    def make_row(index):
        endings = {f"ending{k}": f"{FILLER[(index + k) % 12]} {'red' if k == index % 4 else 'blue'}" for k in range(4)}
        return json.dumps({"startphrase": f"w{index % 11} w{index % 7}", **endings, "label": index % 4}) + "\n"

    (tmp_path / "rows.jsonl").write_text("".join(map(make_row, range(150))))
    run = bertjax.finetune(task="swag", data=tmp_path / "rows.jsonl", init=init, workdir=tmp_path / "run", set=LEARN)
    assert run.accuracy == 1
    assert_evaluate_reproduces(run, "swag", tmp_path / "rows.jsonl", "accuracy")


@pytest.mark.parametrize(
    ("labels", "metric"), [([100_000.5, 250_000.5, 900_000.5], "pearson"), (["a|b", "b|c", "a"], "micro_f1")]
)
def test_regression_at_any_scale_and_multi_label_learn(init, tmp_path, labels, metric):
    data = write_table(tmp_path / "rows.csv", 230, labels=dict(zip(KEYS, labels, strict=True)))
    run = bertjax.finetune(
        task="classify", data=data, init=init, workdir=tmp_path / "run", set=LEARN | {"train.steps": 250}
    )
    assert run[metric] > 0.95
    assert run.get("mae", 0) < 50_000
    assert_evaluate_reproduces(run, "classify", data, metric)


def test_frozen_encoder_is_unchanged_and_training_stops_early(table, tmp_path):
    overrides = LEARN | {"train.steps": 400, "train.eval_every": 20, "train.learning_rate": 0.1}
    run = bertjax.finetune(**table | {"workdir": tmp_path}, features="mix", patience=2, set=overrides)
    assert run.best_step == run.step - 40 < 300
    assert (run.selected_on, run.split) == ("selection", "held_out")
    assert run.accuracy > 0.9
    params = open_model(run).params
    jax.tree.map(np.testing.assert_array_equal, params["encoder"], open_model(table["init"]).params["encoder"])
    assert params["mix"].any()
    assert_evaluate_reproduces(run, "classify", table["data"], "accuracy")


def test_multi_seed_run_reports_mean_and_std_and_resumes_with_saved_arguments(table, tmp_path):
    with interrupt_at_step(7):
        bertjax.finetune(**table | {"workdir": tmp_path}, seeds=2, set=LEARN | {"train.steps": 12})
    assert not (tmp_path / "seed_1").exists()
    run = bertjax.finetune(task="classify", data=table["data"], workdir=tmp_path)
    reports = [json.loads((tmp_path / f"seed_{seed}/report.json").read_text()) for seed in (0, 1)]
    assert [report["step"] for report in reports] == [12, 12]
    scores = [report["f1"] for report in reports]
    assert run.f1 == pytest.approx(np.mean(scores))
    assert run.spread["f1"] == pytest.approx(np.std(scores, ddof=1))
    assert run.spread["f1"] > 0


def test_resume_with_saved_config_is_bitwise_identical(init, tmp_path):
    for seed, name in enumerate(["train", "dev", "test"]):
        write_table(tmp_path / "data" / f"{name}.csv", 60, seed)
    overrides = {"train.steps": 24, "model.dropout": 0.1, "train.layer_decay": 0.8, "train.keep_every": 4}
    overrides |= {"task.max_length": 32, "train.eval_every": 24}
    task = {"task": "classify", "data": tmp_path / "data"}
    arguments = task | {"init": init, "split": "test", "patience": 3, "set": LEARN | overrides}
    expected = bertjax.finetune(**arguments, workdir=tmp_path / "uninterrupted")
    with interrupt_at_step(12):
        bertjax.finetune(**arguments, workdir=tmp_path / "run")
    assert RunDirectory(tmp_path / "run").latest_step < 24
    resumed = bertjax.finetune(**task, workdir=tmp_path / "run")
    assert (resumed.split, resumed.selected_on, resumed.accuracy) == ("test", "dev", expected.accuracy)
    assert {4, 8, 12, 16, 20, 24} <= {*RunDirectory(resumed).checkpoint_steps}
    jax.tree.map(np.testing.assert_array_equal, open_model(resumed).params, open_model(expected).params)


def test_diverged_model_raises_in_training_inference_and_export(table, tmp_path):
    overrides = LEARN | {"train.steps": 1, "train.warmup": 0, "train.learning_rate": 1e30}
    with pytest.raises(BertjaxError, match="not finite"):
        bertjax.finetune(**table | {"workdir": tmp_path}, set=overrides)
    assert not (tmp_path / "report.json").exists()

    model = bertjax.load(table["workdir"])
    model.params = jax.tree.map(lambda weights: weights * 1e30, model.params)
    for method in (model.predict, model.embed):
        with pytest.raises(BertjaxError, match="not finite"):
            method("w1 red")
    loaded_model = open_model(table["workdir"]).with_params(jax.device_get(model.params))
    with pytest.raises(BertjaxError, match="not finite"):
        hf_export.write_model(loaded_model, tmp_path / "export")


@pytest.mark.parametrize(("names", "kept"), [(("b", "NA", "007"), True), (("x", "y", "z"), False)])
def test_initial_head_is_reused_only_for_the_same_labels(table, tmp_path, names, kept):
    initial_model = open_model(write_model(tmp_path / "init", HeadConfig(labels=names)))
    arguments = table | {"init": initial_model.name, "workdir": tmp_path / "run"}
    finetuned = open_model(bertjax.finetune(**arguments, set={"train.steps": 1, "train.learning_rate": 0}))
    assert (finetuned.head.labels == names) == kept
    assert np.array_equal(finetuned.params["head"]["kernel"], initial_model.params["head"]["kernel"]) == kept


def test_encoder_without_packing_learns_the_same_task(table, tmp_path):
    from bertjax.models.baselines.config import TextCnnConfig

    recipe = Experiment(model=TextCnnConfig(embedding_width=8, maps=8), task=FINETUNE.task, train=FINETUNE.train)
    overrides = {"train.steps": 60, "train.learning_rate": 0.03}
    run = bertjax.finetune(task="classify", data=table["data"], recipe=recipe, workdir=tmp_path, set=overrides)
    assert run.accuracy > 0.9
    assert_evaluate_reproduces(run, "classify", table["data"], "accuracy")


def test_default_learning_rate_matches_paper_and_increases_for_small_models():
    def compute_defaults(layers, width, example_count):
        return compute_default_overrides(
            Experiment(
                model=ModelConfig(layers=layers, width=width, heads=2), task=FINETUNE.task, train=FINETUNE.train
            ),
            example_count,
        )

    learning_rates = [
        compute_defaults(*shape, 10_000)["train.learning_rate"] for shape in [(24, 1024), (12, 768), (6, 384), (2, 128)]
    ]
    assert 2e-5 <= learning_rates[0] < learning_rates[1] <= 5e-5 < learning_rates[2] < learning_rates[3]
    assert compute_defaults(12, 768, 300)["train.epochs"] > compute_defaults(12, 768, 100_000)["train.epochs"] == 3


@pytest.mark.slow
@pytest.mark.network
def test_defaults_reach_high_accuracy_on_300_sms_spam_rows(data, tmp_path):
    import pandas

    rows = read_splits("classify", data / "sms_spam")["train"]
    for name, split_rows in {"train": rows[:300], "test": rows[-1500:]}.items():
        pandas.DataFrame([(row.text, row.label) for row in split_rows], columns=["text", "label"]).to_csv(
            tmp_path / f"{name}.csv"
        )
    run = bertjax.finetune(task="classify", data=tmp_path, init=TINY, workdir=tmp_path / "run")
    print(run)
    assert run.accuracy > 0.96


def compute_reference_metric(task, metric, examples, predictions):
    """With scikit-learn, SciPy, seqeval and transformers' copy of the official SQuAD script."""
    labels = [example.label for example in examples]
    if task in ("squad", "squad2"):
        squad = pytest.importorskip("transformers.data.metrics.squad_metrics")
        answers = [[answer.text for answer in label if squad.normalize_answer(answer.text)] or [""] for label in labels]
        pairs = zip(answers, predictions, strict=True)
        return np.mean([max(squad.compute_f1(text, prediction) for text in texts) for texts, prediction in pairs])
    if task == "ner":
        return pytest.importorskip("seqeval.metrics").f1_score([*map(list, labels)], [*map(list, predictions)])
    if metric == "spearman":
        return pytest.importorskip("scipy.stats").spearmanr(labels, predictions).statistic
    sklearn = pytest.importorskip("sklearn.metrics")
    if metric == "f1":
        return sklearn.f1_score(labels, predictions, pos_label="1")
    if metric == "matthews":
        return sklearn.matthews_corrcoef(labels, predictions)
    return sklearn.accuracy_score(labels, predictions, sample_weight=[label != "oos" for label in labels])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "path", "examples"),
    [
        *[
            ("cola", "glue/CoLA", 1043),
            ("sst2", "glue/SST-2", 872),
            ("mrpc", "glue/MRPC", 408),
            ("rte", "glue/RTE", 277),
        ],
        *[("stsb", "glue/STS-B", 1500), ("wnli", "glue/WNLI", 71), ("mnli", "glue/MNLI", 9815), ("snli", "snli", 9842)],
        *[("qqp", "glue/QQP", None), ("qnli", "glue/QNLI/dev.tsv.gz", None), ("swag", "swag/val.part.csv.gz", None)],
        *[("swag", "codah/fold_0", 556), ("ner", "conll2003", 3250), ("clinc150", "clinc150", 3100)],
        *[("squad", "xquad/xquad.en.json.gz", None), ("squad2", "squad", 11873)],
    ],
)
def test_every_task_runs_on_its_real_files(data, init, tmp_path, task, path, examples):
    run = bertjax.finetune(task=task, data=data / path, init=init, workdir=tmp_path, set={"train.steps": 2})
    assert run.examples == examples if examples else run.split == "held_out"
    (submission,) = (path for path in (tmp_path / "scores" / run.split).iterdir() if path.name not in REPORT_FILES)
    examples = assign_splits(read_splits(task, data / path), None, selects_checkpoint=False).reported_splits[0].examples
    predictions = read_predictions(submission, task, examples)
    assert run[run.main] == pytest.approx(compute_reference_metric(task, run.main, examples, predictions), abs=1e-3)


def test_training_rows_are_detected_in_an_edited_table(table, tmp_path):
    header, *rows = table["data"].read_text().splitlines(keepends=True)
    (tmp_path / "edited.csv").write_text(header + "".join(reversed(rows[1:])))
    metrics = bertjax.evaluate(task="classify", model=table["workdir"], data=tmp_path / "edited.csv", split="all")
    train_count = json.loads((table["workdir"] / "report.json").read_text())["train_examples"]
    assert metrics["seen_in_training"] in (train_count, train_count - 1)
