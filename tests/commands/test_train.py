"""The training loop that all tasks share."""

import json
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from fake_task import LEVELS, Headed, Points, Stack, Toy, train_toy
from tiny_model import assert_close

from bertjax.core.errors import ConfigError, Interrupted
from bertjax.runs.run_directory import RunDirectory
from bertjax.training.checkpoints import load_params
from bertjax.training.metrics_writer import read_metrics
from bertjax.training.sharding import DeviceMesh


def make_interrupting_metric(merit):
    return lambda: signal.raise_signal(signal.SIGINT) or merit


def read_losses(workdir):
    return [row["loss"] for row in read_metrics(workdir)]


def test_best_checkpoint_and_early_stopping_persist_across_resume(tmp_path):
    overrides = {"steps": 40, "eval_every": 2, "select": "merit", "patience": 3, "keep_checkpoints": 1}
    expected = train_toy(tmp_path / "whole", Toy([np.nan, 0.5, 0.7, 0.6, 0.7, 0.1, 0.9]), **overrides)
    assert (expected.report["step"], expected.report["best_step"], expected.metrics["merit"]) == (12, 6, 0.7)
    run = RunDirectory(tmp_path / "whole")
    assert (run.checkpoint_steps, run.latest_step, run.selected_step) == ([6, 12], 12, 6)
    assert_close(load_params(run.checkpoint_directory, 6, jax.device_get(expected.params)), expected.params, 0)
    held_out = Points().batch(9, 0, 6)
    errors = Headed(Stack()).apply({"params": expected.params}, held_out.inputs) - held_out.targets["y"]
    assert np.mean(errors**2) == pytest.approx(expected.metrics["y_loss"], rel=1e-5)

    handler = signal.getsignal(signal.SIGINT)
    # As in a notebook: the cell is interrupted, and run again in the same process.
    with pytest.raises(Interrupted, match="step 9") as raised:
        train_toy(tmp_path / "broken", Toy([np.nan, 0.5, 0.7, make_interrupting_metric(0.6)]), **overrides)
    assert (raised.value.exit_code, signal.getsignal(signal.SIGINT)) == (130, handler)
    for metric_values in ([0.7, 0.1, 0.9], [0.9]):  # The second time, the run has finished.
        resumed = train_toy(tmp_path / "broken", Toy(metric_values), **overrides)
        assert (resumed.report["step"], resumed.metrics) == (12, expected.metrics)
        assert_close(resumed.params, expected.params, 0)
    assert read_losses(tmp_path / "broken") == read_losses(tmp_path / "whole")


@pytest.mark.slow
def test_notebook_shows_progress_bar_and_resumes_interrupted_cell(tmp_path):
    pytest.importorskip("ipywidgets")
    manager = pytest.importorskip("jupyter_client").KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(cwd=Path(__file__).parent.parent)
    workdir = str(tmp_path / "run")
    cell = f"import fake_task; print(fake_task.train_toy({workdir!r}, steps=5000, log_every=50).report['step'])"
    messages = []

    def interrupt_on_progress_bar(message):
        messages.append(message["content"])
        if "application/vnd.jupyter.widget-view+json" in message["content"].get("data", ()):
            manager.interrupt_kernel()

    try:
        client = manager.blocking_client()
        client.start_channels()
        client.wait_for_ready(timeout=300)
        first_reply = client.execute_interactive(cell, output_hook=interrupt_on_progress_bar, timeout=600)["content"]
        assert (first_reply["ename"], "Stopped and saved" in first_reply["evalue"]) == ("Interrupted", True)
        second_reply = client.execute_interactive(
            cell, output_hook=lambda m: messages.append(m["content"]), timeout=600
        )
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    output = "".join(message.get("text", "") for message in messages)
    assert (second_reply["content"]["status"], "Resuming" in output, "5000" in output) == ("ok", True, True)


def test_lowest_eval_loss_checkpoint_is_retained_across_resume(tmp_path):
    class Scripted(Toy):
        def score(self, measured):
            return {"y_loss": super().score(measured)["merit"]}

    overrides = {"steps": 6, "eval_every": 1, "checkpoint_every": 1, "keep_checkpoints": 1}
    with pytest.raises(Interrupted, match="step 4"):
        train_toy(tmp_path, Scripted([3, 1, make_interrupting_metric(2), 4]), **overrides)
    train_toy(tmp_path, Scripted([5, 6]), **overrides)
    assert (RunDirectory(tmp_path).checkpoint_steps, RunDirectory(tmp_path).selected_step) == ([2, 6], 6)


def test_loss_is_minimized_and_keep_every_checkpoints_are_retained(tmp_path):
    overrides = {"steps": 9, "eval_every": 1, "checkpoint_every": 1, "keep_checkpoints": 2, "keep_every": 3}
    result = train_toy(tmp_path, options={"extendable": False}, select="y_loss", **overrides)
    best = min(read_metrics(tmp_path), key=lambda row: row["held_out_y_loss"])
    assert result.report["best_step"] == best["step"]
    assert RunDirectory(tmp_path).checkpoint_steps == sorted({3, 6, 8, 9, best["step"]})
    with pytest.raises(ConfigError, match="has finished"):
        train_toy(tmp_path, select="y_loss", **overrides | {"steps": 12})
    with pytest.raises(ConfigError, match="the points has changed"):
        train_toy(tmp_path, options={"data": {"points": 2}}, select="y_loss", **overrides)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"layer_decay": 0.5}, [1 / 8, 1 / 4, 1 / 2, 1]),
        ({"unfreeze": 0.5}, [3 / 6, 4 / 6, 5 / 6, 1]),  # One layer is unfrozen per step.
        ({"frozen": True}, [0, 0, 0, 1]),
    ],
)
def test_layerwise_decay_and_unfreezing_scale_per_layer_learning_rate(tmp_path, settings, expected):
    class Same(Points):
        def batch(self, seed, start, size, rows=slice(None)):
            return super().batch(0, 0, size, rows)

    # With a constant gradient, each Adam update equals the learning rate. Biases start at 0.
    constant_schedule = {"learning_rate": 1e-5, "decay": 0, "bias_correction": True, "epsilon": 1e-12}
    params = train_toy(tmp_path, Toy(dataset=Same()), **constant_schedule, **settings).params
    update_sizes = [
        np.median(np.abs(layer_params["bias"]))
        for layer_params in (*map(params["encoder"].get, LEVELS), params["head"])
    ]
    assert np.array(update_sizes) / 6e-5 == pytest.approx(expected, rel=0.01, abs=0)


def test_batches_may_vary_in_shape_and_be_indivisible_by_device_count(tmp_path):
    class Ragged(Points):
        def make_sample_batches(self, size):
            return [super().batch(0, 0, 9)]

        def batch(self, seed, start, size):
            return super().batch(seed, start, (3, 9, 14)[start // 8 % 3])

    result = train_toy(tmp_path, Toy(dataset=Ragged()), steps=3, learning_rate=0)
    batches = [Ragged().batch(0, start, 8) for start in (0, 8, 16)]
    apply = jax.jit(Headed(Stack()).apply)
    errors = [np.asarray(apply({"params": result.params}, batch.inputs)) - batch.targets["y"] for batch in batches]
    assert read_losses(tmp_path) == pytest.approx([np.mean(error**2) for error in errors], rel=1e-5)
    assert result.report["tokens"] == 26


def test_batch_size_ramp_preserves_data_order_on_another_device_count(tmp_path, monkeypatch):
    overrides = {"steps": 8, "eval_every": 1}
    train_toy(tmp_path / "whole", Toy(ramp=0.6), **overrides)
    with pytest.raises(Interrupted):
        train_toy(tmp_path / "moved", Toy([make_interrupting_metric(0)], ramp=0.6), **overrides)
    monkeypatch.setattr("bertjax.runs.train.DeviceMesh", lambda: DeviceMesh(jax.devices()[:3]))
    assert train_toy(tmp_path / "moved", Toy(ramp=0.6), **overrides).report["tokens"] == 4 * 5 + 4 * 8
    assert read_losses(tmp_path / "moved") == pytest.approx(read_losses(tmp_path / "whole"), rel=1e-4)

    # A run that records no layout rounded the ramp to its four devices.
    run_config = RunDirectory(tmp_path / "whole").read_run_config()
    del run_config["layout"]
    run_config["train"]["microbatches"] = 1
    (tmp_path / "whole" / "config.json").write_text(json.dumps(run_config))
    assert RunDirectory(tmp_path / "whole").batch_size_rounding == 4
