"""The notebooks in experiments/, run from top to bottom."""

import json
import time
from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
FOLDER = Path(__file__).parents[2] / "experiments"


@pytest.fixture(autouse=True)
def this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{FOLDER.parent}:{FOLDER.parent / 'tests'}")


def run_notebook(name, folder, check):
    """The outputs' HTML, after `check` has run as a last cell."""
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    try:
        nbclient.execute(notebook, cwd=folder, timeout=1500)
    finally:
        nbformat.write(notebook, folder / f"{name}.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [html for output in outputs if (html := output.get("data", {}).get("text/html"))]


def test_custom_loop_has_under_40_lines():
    cells = nbformat.read(FOLDER / "own_loop.ipynb", as_version=4).cells
    assert sum(len(cell.source.split("\n")) for cell in cells if cell.cell_type == "code") < 40


@pytest.mark.network
def test_custom_loop_lowers_validation_loss_on_two_devices(tmp_path, monkeypatch):
    check = """
models = (bertjax.load(bert.name), bert)
initial_loss, trained_loss = (eval_loss(model.params, eval_batch, jax.random.key(0))[0] for model in models)
assert devices == 2 and trained_loss < 0.95 * initial_loss, (devices, initial_loss, trained_loss)
"""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    assert run_notebook("own_loop", tmp_path, check)


@pytest.mark.network
@pytest.mark.slow
def test_tour_outputs_support_its_claims(tmp_path):
    check = """
first, last = cosines(0), cosines(-1)
assert first.min() > 0.8 and min(last[0, 1], last[2, 3]) > last[:2, 2:].max() + 0.1, (first, last)
assert attention[layer, head, it, cat] > 0.5
assert [entity["label"] for entity in entities] == ["PER", "PER", "LOC", "ORG"], list(entities)
"""
    pages = run_notebook("tour", tmp_path, check)
    assert len(pages) == 5
    assert ">library</b>" in pages[0]


@pytest.mark.network
@pytest.mark.slow
def test_pretraining_notebook_lowers_both_losses(tmp_path):
    pages = run_notebook(
        "pretrain", tmp_path, "assert run.mlm_loss < run.mlm_floor - 0.3 and after < before - 0.3, dict(run)"
    )
    assert pages[0].startswith("<img")


def test_interrupted_cell_resumes_when_rerun(tmp_path):
    cell = """
import pathlib, bertjax, tiny_model
settings = tiny_model.QUICK | {"train.steps": 400}
run = bertjax.pretrain(**tiny_model.write_topics(pathlib.Path("data")), workdir="run", recipe="bert_tiny", set=settings)
"""
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=tmp_path)
    metrics, messages = tmp_path / "run" / "metrics.jsonl", []
    try:
        request = client.execute(cell, stop_on_error=False)  # Or the kernel aborts a request that follows at once.
        deadline = time.monotonic() + 300
        while not (metrics.exists() and metrics.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.02)
        manager.interrupt_kernel()
        replies = iter(lambda: client.get_shell_msg(timeout=120), None)
        interrupted_reply = next(reply for reply in replies if reply["parent_header"]["msg_id"] == request)
        assert interrupted_reply["content"].get("ename") == "Interrupted", interrupted_reply["content"]
        metrics_before_resume = metrics.read_text()
        assert 0 < metrics_before_resume.count("\n") < 400
        reply = client.execute_interactive(cell, timeout=600, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert metrics.read_text().startswith(metrics_before_resume)  # Including timings, so those steps were not repeated.
    assert [json.loads(line)["step"] for line in metrics.read_text().splitlines()] == list(range(1, 401))
    assert any("400" in str(message["content"]) for message in messages if message["msg_type"] != "execute_input")
