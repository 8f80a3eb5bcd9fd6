import json

import pytest
from labeled_examples import LEARN, interrupt_at_step, sentences, write_model

import bertjax
from bertjax.core.errors import BertjaxError


@pytest.fixture
def glue(tmp_path):
    for name, count in [("SST-2/train", 200), ("SST-2/dev", 33), ("QNLI/dev", 1)]:
        (path := tmp_path / f"glue/{name}.tsv").parent.mkdir(parents=True, exist_ok=True)
        rows = (f"{' '.join(words)}\t{int(key == 'red')}\n" for words, key in sentences(count, seed=count))
        path.write_text("sentence\tlabel\n" + "".join(rows))
    return {"data": tmp_path / "glue", "workdir": tmp_path / "runs"}


def test_learning_rate_is_selected_without_dev_and_finished_runs_are_skipped(glue, tmp_path):
    overrides = {path: value for path, value in LEARN.items() if path != "train.learning_rate"}
    arguments = glue | {"init": write_model(tmp_path / "init"), "rate": [0, 3e-3], "set": overrides}
    with interrupt_at_step(20):
        bertjax.suite(**arguments)
    result = bertjax.suite(**glue)  # With the saved --init, --rate and --set.
    sst2 = result["tasks"]["sst2"]
    assert (sst2["learning_rate"], sst2["split"], sst2["examples"], sst2["train_examples"]) == (3e-3, "dev", 33, 200)
    assert json.loads((tmp_path / "runs/sst2/trial_0/report.json").read_text())["split"] == "held_out"
    assert (result["skipped"]["qnli"], result["skipped"]["rte"]) == ("no train split", "no files")
    assert result["text"].splitlines()[1].split() == ["sst2", "accuracy", "200", "0.003", "100.0", "92.7", "93.5"]

    logs = {path: path.read_text() for path in tmp_path.glob("runs/*/*/metrics.jsonl")}
    assert len(logs) == 3
    assert bertjax.suite(**arguments) == result
    assert logs == {path: path.read_text() for path in logs}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"task": ["qnli", "rte"]}, "holds none"), ({"task": ["sst"]}, "Did you mean sst2"), ({"name": "x"}, "no suite")],
)
def test_invalid_arguments_raise(glue, change, message):
    with pytest.raises(BertjaxError, match=message):
        bertjax.suite(**glue | change)
