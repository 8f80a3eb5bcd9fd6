import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from tiny_model import SMALL, SMALL_MODERN, write_topics

import bertjax
from bertjax.commands.pretraining import dry_run
from bertjax.commands.pretraining.corpus import CorpusSources
from bertjax.core.errors import BertjaxError, ConfigError
from bertjax.data.store import Store
from bertjax.models.bert import Bert
from bertjax.models.heads import BertForPretraining, compute_parameter_shapes
from bertjax.recipes.pretraining import BERT_BASE, BERT_LARGE, BERT_TINY
from bertjax.tasks.stages import make_stages
from bertjax.training.schedule import TrainingPlan


@pytest.fixture(autouse=True)
def hide_cuda_plugin(request, monkeypatch):
    if request.node.get_closest_marker("cuda"):
        pytest.importorskip("jax_cuda13_plugin")
    else:
        monkeypatch.setattr(dry_run, "_has_cuda_plugin", lambda: False)


def run_dry(recipe=None, hardware=None, **options):
    return bertjax.pretrain(recipe=recipe, dry_run=True, hardware=hardware, **options)


@pytest.mark.parametrize("config", [SMALL, SMALL_MODERN, replace(SMALL, gated=True), replace(SMALL, biases=False)])
def test_parameter_count_matches_model(config):
    shapes = compute_parameter_shapes(BertForPretraining(Bert(config)))
    assert dry_run.count_parameters(config) == sum(leaf.size for leaf in jax.tree.leaves(shapes))


def test_estimates_match_the_bert_paper(monkeypatch):
    monkeypatch.setattr(CorpusSources, "estimate_token_count", lambda self: 3.3e9)
    base = run_dry(BERT_BASE, "v3-32")
    assert base["parameters"] == 110_106_428  # transformers' BertForPreTraining.
    assert run_dry(BERT_LARGE, None)["parameters"] == 336_226_108
    assert base["tokens"] == 10**6 * 256 * 512
    assert base["epochs"] == pytest.approx(40, rel=0.03)  # Devlin et al. 2019, appendix A.2.
    assert base["flops"] == pytest.approx(6 * 85e6 * base["tokens"], rel=0.1)  # 6 FLOPs per layer weight.


@pytest.mark.parametrize(
    ("recipe", "rows", "ms", "gb"),
    [(BERT_BASE, 512, 68.1, 21.0), (BERT_BASE, 64, 11.05, 4.1), (BERT_LARGE, 512, 227, 57.6)],
)
def test_estimates_match_h100_measurements(recipe, rows, ms, gb):
    estimate = run_dry(recipe.set({"train.batch_size": rows, "task.stages": [], "train.microbatches": 1}), "h100")
    assert estimate["hours"] * 3.6e6 / estimate["steps"] == pytest.approx(ms, rel=0.1)
    assert estimate["memory_gb"] == pytest.approx(gb, rel=0.05)


def test_microbatch_count_is_the_minimum_that_fits_unless_set():
    chosen = run_dry(BERT_LARGE, "v5litepod-16")
    fewer = BERT_LARGE.set({"train.microbatches": chosen["microbatches"] // 2})
    assert chosen["fits"] and not run_dry(fewer, "v5litepod-16")["fits"]


@pytest.mark.parametrize("pairs", ["nsp", "none"])
def test_estimated_step_count_matches_training_plan(tmp_path, pairs):
    bertjax.prepare(**write_topics(tmp_path, documents=200), out=tmp_path / "store")
    experiment = BERT_TINY.set({"train.epochs": 100, "task.pairs": pairs})
    stages = make_stages([Store.open(tmp_path / "store")], experiment.task, experiment.model, None)
    expected_steps = TrainingPlan(experiment.train, stages, 1).resolve_step_count().config.steps
    assert run_dry(experiment, store=tmp_path / "store")["steps"] == pytest.approx(expected_steps, rel=0.08)


@pytest.mark.parametrize(
    ("changes", "hardware", "message"),
    [({"train.epochs": 3}, None, "--store"), ({}, "3xH100", "does not split over 3 devices"), ({}, "K80", "8xH100")],
)
def test_invalid_dry_run_raises(changes, hardware, message):
    with pytest.raises(ConfigError, match=message):
        run_dry(BERT_BASE.set(changes), hardware)


def test_dry_run_and_launchers_do_not_import_jax():
    code = "import sys, bertjax.commands.pretraining.dry_run, bertjax.commands.launch; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_microbatch_count_follows_the_memory_that_jax_allocates(monkeypatch):
    recipe = BERT_LARGE.set({"train.batch_size": 512, "task.stages": []})  # It measured 57.6 GB.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.7")
    assert run_dry(recipe, "H100")["microbatches"] == 2
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    assert run_dry(recipe, "H100")["microbatches"] == 1


def test_vocabulary_and_architecture_come_from_the_store_and_the_initial_model(tmp_path):
    corpus = write_topics(tmp_path)
    bertjax.prepare(**corpus, out=tmp_path / "store")
    assert run_dry("bert_base", store=tmp_path / "store")["vocab_size"] == 65
    assert run_dry("bert_base", text=corpus["text"], vocab=corpus["vocab"])["vocab_size"] == 65

    google_release = Path(__file__).parent.parent / "pretrained" / "google_release"
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(bertjax.load(google_release).params))
    assert run_dry(init=google_release, set={"task.max_length": 8})["parameters"] == parameter_count
    with pytest.raises(BertjaxError, match="different vocabularies"):
        run_dry(init=google_release, store=tmp_path / "store")


@pytest.mark.cuda
@pytest.mark.parametrize(("hardware", "has_fused_kernels"), [("8xH100", True), ("A100", False)])
def test_two_layers_compile_for_a_gpu(hardware, has_fused_kernels, monkeypatch):
    recipe = BERT_BASE.set({"model.layers": 2, "train.batch_size": 256, "task.stages": []})
    report = run_dry(recipe, hardware)
    assert report["memory_source"] == "compiler"
    assert (report["fused_kernels"] > 0) == has_fused_kernels
    assert 50 < report["launches"] < 500
    assert report["memory_gb"] > 12 * report["parameters"] / 1e9  # The weights and Adam's two moments.
    monkeypatch.setattr(dry_run, "_has_cuda_plugin", lambda: False)
    assert report["memory_gb"] == pytest.approx(run_dry(recipe, hardware)["memory_gb"], rel=0.5)


@pytest.mark.cuda
@pytest.mark.slow
def test_compiled_memory_of_base_matches_h100_measurement():
    report = run_dry(BERT_BASE.set({"train.batch_size": 512, "task.stages": []}), "H100")
    assert report["memory_gb"] == pytest.approx(21.0, rel=0.03)
