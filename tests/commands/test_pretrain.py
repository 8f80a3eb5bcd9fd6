import json
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_model import QUICK, SPECIALS, assert_close, write_topics

import bertjax
from bertjax.core.errors import BertjaxError, TrainingError
from bertjax.recipes import BERT_TINY
from bertjax.recipes.finetuning import FINETUNE
from bertjax.runs.run_directory import RunDirectory
from bertjax.training.checkpoint_metadata import CheckpointMetadata
from bertjax.training.checkpoints import CheckpointWriter
from bertjax.training.metrics_writer import read_metrics
from bertjax.training.trainer import Trainer


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("topics"))


@pytest.fixture(scope="module")
def finished(topics, tmp_path_factory):
    return pretrain(topics, tmp_path_factory.mktemp("run"), profile=True)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def nothing_compiles(monkeypatch):
    monkeypatch.setattr(Trainer, "__init__", lambda *_: pytest.fail("The refusal came too late."))


def pretrain(topics, workdir, set=(), **options):
    return bertjax.pretrain(**topics | {"recipe": "bert_tiny"} | options, workdir=workdir, set=QUICK | dict(set))


def read_contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_run_writes_config_metrics_report_plot_and_profile(finished):
    run = RunDirectory(finished)
    assert (finished["step"], finished.devices, run.latest_step) == (6, 4, 6)
    assert json.loads(run.report_path.read_text()) | {"workdir": finished.workdir} == finished
    assert run.read_experiment() == BERT_TINY.set(QUICK | {"model.vocab_size": 65})
    assert run.read_run_config()["versions"]["jax"] == jax.__version__
    rows = read_metrics(run.path)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[0]["loss"] == pytest.approx(np.log(65) + np.log(2), abs=0.05)
    assert rows[0]["loss"] == pytest.approx(rows[0]["mlm_loss"] + rows[0]["nsp_loss"])
    assert rows[-1]["held_out_mlm_loss"] == finished.mlm_loss
    assert 0.9 * 6 * 8 * 32 < finished.tokens <= 6 * 8 * 32
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for name in ("loss", "mlm_loss", "nsp_loss", "learning_rate", "grad_norm"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx([row[name] for row in rows])
    assert (run.path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert list(run.path.glob("tensorboard/**/*.xplane.pb"))


def test_finished_run_is_not_retrained(topics, finished, copy):
    before = read_contents(copy / "checkpoints"), read_metrics(copy)
    assert pretrain(topics, copy) == finished | {"workdir": str(copy)}
    assert (read_contents(copy / "checkpoints"), read_metrics(copy)) == before


def test_resume_with_recipe_retains_saved_config_and_removes_partial_files(topics, finished, copy):
    (copy / ".loss.png.99999999.partial").touch()
    assert bertjax.pretrain(**topics, recipe="bert_tiny", workdir=copy) == finished | {"workdir": str(copy)}
    assert not list(copy.glob(".*.partial"))


def test_moved_run_is_extended_from_its_saved_config(copy):
    assert bertjax.pretrain(workdir=copy, set={"train.steps": 8}).step == 8
    assert [row["step"] for row in read_metrics(copy)] == list(range(1, 9))


@pytest.mark.usefixtures("nothing_compiles")
@pytest.mark.parametrize(
    ("setting", "value"),
    [("model.width", 32), ("train.batch_size", 16), ("train.seed", 1), ("task.masking.rate", 0.3), ("train.steps", 3)],
)
def test_a_changed_setting_is_refused_by_name(topics, copy, setting, value):
    before = read_contents(copy)
    with pytest.raises(BertjaxError, match=setting):
        pretrain(topics, copy, {setting: value})
    assert read_contents(copy) == before


@pytest.mark.usefixtures("nothing_compiles")
def test_a_changed_corpus_or_vocabulary_is_refused_by_name(topics, copy, tmp_path):
    before, other = read_contents(copy), write_topics(tmp_path / "other", words=61, seed=1)
    with pytest.raises(BertjaxError, match="corpus has changed"):
        pretrain(topics, copy, text=other["text"])
    with pytest.raises(BertjaxError, match="vocabulary has changed"):
        pretrain(topics, copy, vocab=other["vocab"])
    with pytest.raises(BertjaxError, match="vocabulary has changed"):
        pretrain(topics, copy, vocab=None, vocab_kind="unigram")
    bertjax.prepare(other["text"], topics["vocab"], tmp_path / "store")
    with pytest.raises(BertjaxError, match="corpus has changed"):
        pretrain(topics, copy, text=(), store=tmp_path / "store")
    assert read_contents(copy) == before


@pytest.mark.usefixtures("nothing_compiles")
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"text": "no_such_file.txt"}, "no_such_file.txt"),
        ({"set": {"train.batch_size": 6}}, "train.batch_size=8"),
        ({"set": {"train.microbatches": 3}}, "train.batch_size=12"),
        ({"set": {"model.vocab_size": 20}}, "beyond the table"),
        ({"set": {"task.max_length": 128}}, "model.max_positions"),
        ({"set": {"model.pooler": False}}, "task.pairs=none"),
        ({"set": {"model.kernels": "cudnn"}}, "NVIDIA"),
        ({"recipe": "bert_tini"}, "Did you mean bert_tiny"),
        ({"budget": "2h"}, "decides the number of steps"),
        ({"init": "./no/such/model"}, "no/such/model"),
        ({"set": {"train.select": "mlm_los"}}, "Did you mean mlm_loss"),
        ({"set": {"train.patience": 2}}, "train.select"),
        ({"hardware": "H100"}, "--dry_run"),
        ({"layuot": "lines"}, "Did you mean layout"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(topics, tmp_path, options, said):
    with pytest.raises(BertjaxError, match=said):
        pretrain(topics, tmp_path, **options)


def test_dry_run_writes_nothing_and_finetuning_recipe_is_rejected(topics, tmp_path):
    estimate = bertjax.pretrain(topics["text"], recipe="bert_tiny", dry_run=True, workdir=tmp_path / "run")
    assert estimate.epochs == pytest.approx(20_000 * 32 * 128 / (topics["text"].stat().st_size / 4.5), rel=0.05)
    with pytest.raises(BertjaxError, match="bertjax finetune"):
        bertjax.pretrain(topics["text"], recipe=FINETUNE, workdir=tmp_path / "run")
    with pytest.raises(BertjaxError, match="needs --workdir"):
        bertjax.pretrain(topics["text"])
    assert not list(tmp_path.iterdir())


def test_workdir_is_reusable_after_a_rejected_corpus(topics, tmp_path):
    (tmp_path / "lone.txt").write_text("One sentence of a lone document.\n" * 200)
    with pytest.raises(BertjaxError, match=r"task\.pairs=none"):
        pretrain({"text": tmp_path / "lone.txt"}, tmp_path / "run")
    with pytest.raises(BertjaxError, match="no checkpoint yet"):
        bertjax.pretrain(workdir=tmp_path / "run")
    run = pretrain({"text": topics["text"]}, tmp_path / "run", {"train.steps": 1})
    assert "w17" in bertjax.load(run).tokenizer.tokens


@pytest.mark.usefixtures("nothing_compiles")
def test_other_peoples_files_and_running_runs_are_safe(topics, copy, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(BertjaxError, match="is not a run"):
        pretrain(topics, tmp_path)
    assert (tmp_path / "config.json").read_text() == "{}"
    with pytest.raises(BertjaxError, match="typo"):
        pretrain(topics, tmp_path / "failed", text="typo")
    bertjax.prepare(**topics, out=tmp_path / "failed" / "store")
    with pytest.raises(BertjaxError, match="its store would be lost"):
        pretrain(topics, tmp_path / "failed")
    with RunDirectory(copy).acquire_run_lock(), pytest.raises(BertjaxError, match="Another run"):
        pretrain(topics, copy)
    with pytest.raises(BertjaxError, match="lies inside"):
        pretrain(topics, tmp_path / "inner", text=tmp_path)


def test_step_that_exceeds_memory_raises(topics, tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.training.trainer.get_host_memory_bytes", lambda: 10_000)
    with pytest.raises(BertjaxError, match=r"train\.microbatches=4"):
        pretrain(topics, tmp_path, {"train.microbatches": 1})


def test_corrupt_checkpoint_error_names_its_path(copy):
    for path in copy.glob("checkpoints/6/params/**/d/*"):
        path.write_bytes(b"")
    with pytest.raises(BertjaxError, match=r"checkpoints/6 is damaged"):
        _ = bertjax.load(copy).params


def test_divergence_stops_the_run_with_finite_checkpoints(topics, tmp_path):
    overrides = {"train.learning_rate": 1e30, "train.steps": 40, "train.checkpoint_every": 1, "train.eval_every": 99}
    with pytest.raises(TrainingError, match="not finite"):
        pretrain(topics, tmp_path, overrides)
    assert read_metrics(tmp_path)[-1]["loss"] is None
    assert all(
        np.isfinite(leaf).all()
        for leaf in jax.tree.leaves(bertjax.load(f"{tmp_path}@{RunDirectory(tmp_path).latest_step}").params)
    )
    with pytest.raises(BertjaxError, match="has not finished"):
        bertjax.load(tmp_path)


def test_unfinished_run_opens_only_at_a_named_step(topics, finished, copy, tmp_path):
    config = json.loads((copy / "config.json").read_text())
    config["train"]["steps"] = 60
    (copy / "config.json").write_text(json.dumps(config))
    (copy / "report.json").unlink()
    for use_model in (
        lambda: bertjax.load(copy),
        lambda: bertjax.export(copy, out=tmp_path / "export"),
        lambda: bertjax.predict(model=copy, input=topics["text"], out=tmp_path / "out.npy"),
        lambda: bertjax.evaluate(task="mlm", model=copy, data=topics["text"]),
        lambda: pretrain(topics, tmp_path / "child", init=copy),
    ):
        with pytest.raises(BertjaxError, match=r"step 6 of 60.*copy@6"):
            use_model()
    assert_close(bertjax.load(f"{copy}@6").params, bertjax.load(finished).params, 0)


def test_non_finite_weights_are_rejected(finished, copy):
    params = bertjax.load(finished).params
    params["mlm"]["bias"] = np.full_like(params["mlm"]["bias"], np.nan)
    with CheckpointWriter(copy / "checkpoints", BERT_TINY.train, 6) as writer:
        writer.save_checkpoint(7, params, metadata=CheckpointMetadata())
    with pytest.raises(BertjaxError, match="not finite"):
        _ = bertjax.load(f"{copy}@7").params


def test_init_loads_weights_and_can_add_words(topics, finished, tmp_path):
    (tmp_path / "words.txt").write_text("\ufeffzygote\r\n")
    options = {"init": finished, "add_words": tmp_path / "words.txt", "workdir": tmp_path / "run"}
    overrides = {"train.steps": 1, "train.learning_rate": 0, "task.max_length": 32}
    run = bertjax.pretrain(topics["text"], **options, set=overrides)
    old, new = bertjax.load(finished), bertjax.load(run)
    assert new.tokenize(["w0 zygote"]) == [[2, 5, 65, 3]]
    assert_close(
        jax.tree.map(lambda extended, original: extended[: len(original)], new.params, old.params), old.params, 0
    )
    assert bertjax.pretrain(topics["text"], **options, set=overrides) == run


@pytest.mark.usefixtures("nothing_compiles")
def test_init_refuses_another_shape_or_vocabulary(topics, finished, tmp_path):
    with pytest.raises(BertjaxError, match=r"model\.layers=2 contradicts"):
        pretrain(topics, tmp_path / "run", {"model.layers": 2}, init=finished)
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIALS, *(f"w{index}" for index in range(999))]))
    with pytest.raises(BertjaxError, match="different vocabularies"):
        pretrain(topics, tmp_path / "run", init=finished, vocab=tmp_path / "vocab.txt")


def test_budget_is_converted_to_steps_once(topics, tmp_path, monkeypatch):
    overrides = {path: value for path, value in QUICK.items() if path != "train.steps"} | {"task.stages": []}
    time_plan = Trainer.time_plan
    monkeypatch.setattr(Trainer, "time_plan", lambda trainer, plan, _: 360 + time_plan(trainer, plan, 0.01))
    assert bertjax.pretrain(**topics, workdir=tmp_path, set=overrides, budget="1h").step == 9
    monkeypatch.setattr(Trainer, "time_plan", lambda *_: 36.0)
    assert bertjax.pretrain(**topics, workdir=tmp_path, set=overrides, budget="1h").step == 9
    assert bertjax.pretrain(**topics, workdir=tmp_path, recipe="bert_tiny_fast", set=overrides).step == 9
    # With --budget and no --recipe, a fast recipe is the default.
    assert RunDirectory(tmp_path).read_experiment().train.optimizer == "muon"


def test_max_epochs_ends_a_run_before_its_budget(topics, tmp_path, monkeypatch):
    overrides = {path: value for path, value in QUICK.items() if path != "train.steps"} | {"task.stages": []}
    monkeypatch.setattr(Trainer, "time_plan", lambda *_: 36.0)
    capped = overrides | {"train.max_epochs": 0.1}
    run = bertjax.pretrain(**topics, workdir=tmp_path / "capped", set=capped, budget="1h")
    audit = bertjax.inspect(RunDirectory(run).store_directory, recipe="bert_tiny_fast", set=capped)
    assert audit["epochs"] == pytest.approx(0.1, abs=0.01)
    assert run.step == pytest.approx(0.1 * audit["rows_per_epoch"] / 8, abs=1)


def test_evaluate_reproduces_run_metrics_at_any_batch_size(topics, finished):
    options = {"task": "mlm", "model": finished, "split": "held_out"}
    overrides = {"task.eval_tokens": 512, "train.batch_size": 12}
    from_text = bertjax.evaluate(data=topics["text"], layout="sentences", set=overrides, **options)
    from_store = bertjax.evaluate(
        data=RunDirectory(finished).store_directory, set=overrides | {"train.batch_size": 4}, **options
    )
    for name in ("mlm_loss", "mlm_floor", "mlm_accuracy", "nsp_accuracy"):
        assert from_text[name] == pytest.approx(finished[name], abs=1e-5) == from_store[name]


def test_evaluate_scores_a_single_short_document(finished, tmp_path):
    (tmp_path / "note.txt").write_text("w1 w2 w3 w4 w1 w2 w3 w4 w1 w2.\n")
    metrics = bertjax.evaluate(task="mlm", model=finished, data=tmp_path / "note.txt")
    assert metrics["mlm_loss"] == pytest.approx(np.log(65), abs=0.5)
    assert metrics["nsp_accuracy"] is None
    assert 1 <= metrics["examples"] <= 4  # Padding rows are not examples.


@pytest.mark.slow
def test_held_out_masks_do_not_depend_on_the_recipe(topics, finished, tmp_path):
    overrides = {"train.seed": 5, "task.masking.rate": 0.4, "task.masking.unit": "span", "train.steps": 2}
    run = pretrain(topics, tmp_path, overrides, recipe="bert_tiny_modern")
    assert run.mlm_floor == pytest.approx(finished.mlm_floor, rel=1e-9)  # The baseline depends only on the masks.
    assert run.nsp_accuracy is None

    transformers = pytest.importorskip("transformers")
    for model, architecture in ((run, "ModernBertForMaskedLM"), (finished, "BertForPreTraining")):
        out = tmp_path / architecture
        assert bertjax.export(model, out=out)["architecture"] == architecture
        assert_close(bertjax.load(out).params, bertjax.load(model).params, 0)
        _, loading_info = getattr(transformers, architecture).from_pretrained(out, output_loading_info=True)
        assert not any(loading_info.values())
        (actual,), text = bertjax.load(model).fill_mask("w1 [MASK] w2", top_k=1), "w1 [MASK] w2"
        (expected,) = transformers.pipeline("fill-mask", str(out), device="cpu")(text, top_k=1)
        assert actual == [(expected["token_str"], pytest.approx(expected["score"], abs=1e-5))]
