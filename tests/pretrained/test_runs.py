"""Training runs, loaded in bertjax and exported to transformers."""

import json

import numpy as np
import pytest
from pretrained.test_heads import assert_same_logits
from pretrained.test_weights import write_model
from tiny_model import QUICK, assert_close, write_topics

import bertjax
from bertjax.core.errors import ConfigError, DataError
from bertjax.models.task_head import fold_target_scaling
from bertjax.runs.loading import open_model

TEXTS = [f"w{index} [E1] w{index % 3} [SEP] w7" for index in range(24)]
ROWS = {
    "single": [{"text": text, "label": ["NA", "007", "b"][i % 3]} for i, text in enumerate(TEXTS)],
    "multi": [{"text": text, "label": ["a", "b", "c"][i % 3 :]} for i, text in enumerate(TEXTS)],
    "regression": [{"text": text, "label": 3 + i / 7} for i, text in enumerate(TEXTS)],
    "ner": [{"tokens": text.split(), "ner_tags": ["B-X", "O", "I-X", "O", "O"]} for text in TEXTS],
    "squad": [
        {"id": str(i), "question": "w1", "context": text, "answers": {"text": ["w7"], "answer_start": [len(text) - 2]}}
        for i, text in enumerate(TEXTS)
    ],
    "swag": [
        {"sent1": text, "sent2": "w2", "label": i % 4} | {f"ending{n}": f"w{n}" for n in range(4)}
        for i, text in enumerate(TEXTS)
    ],
}


def finetune(folder, name, **options):
    (folder / "data").mkdir()
    for split in ("train", "dev"):
        (folder / "data" / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[name]))
    task = name if name in ("ner", "squad", "swag") else "classify"
    overrides = {"train.steps": 2, "train.batch_size": 8, "task.max_length": 32}
    init = write_model(folder, pieces=99)
    (init / "tokenizer_config.json").write_text(json.dumps({"additional_special_tokens": ["[E1]"]}))
    return bertjax.finetune(
        task=task, data=folder / "data", workdir=folder / "run", init=init, set=overrides, **options
    )


@pytest.mark.parametrize("name", ROWS)
def test_exported_finetuning_run_matches_logits_in_transformers(tmp_path, name):
    run, out = finetune(tmp_path, name), tmp_path / "out"
    bertjax.export(run, out=out)
    loaded_model, reloaded_model = open_model(run), open_model(out)
    assert_close(reloaded_model.params, fold_target_scaling(loaded_model.params, loaded_model.head), 0)
    assert (reloaded_model.head.labels, reloaded_model.head.problem) == (
        loaded_model.head.labels,
        loaded_model.head.problem,
    )
    assert (reloaded_model.max_length, reloaded_model.output_activation) == (32, "identity")
    assert_same_logits(run, out)
    if name == "single":
        expected = pytest.importorskip("transformers").pipeline("text-classification", str(out), device="cpu")(TEXTS)
        actual = [{key: result[key] for key in ("label", "score")} for result in bertjax.load(run).predict(TEXTS)]
        assert actual == [pytest.approx(result, abs=1e-5) for result in expected]
    assert f"| {run.main} | {run[run.main]:.4g} |" in (out / "README.md").read_text()


def test_layer_mix_head_requires_encoder_only_export(tmp_path):
    run = finetune(tmp_path, "single", features="mix")
    with pytest.raises(ConfigError, match="--encoder_only"):
        bertjax.export(run, out=tmp_path / "out")
    assert bertjax.export(run, out=tmp_path / "out", encoder_only=True)["architecture"] == "BertModel"


def test_retained_checkpoint_loads_without_untrained_modules(tmp_path):
    overrides = QUICK | {"task.pairs": "none", "train.checkpoint_every": 3, "train.keep_every": 3}
    run = bertjax.pretrain(**write_topics(tmp_path), workdir=tmp_path / "run", recipe="bert_tiny", set=overrides)
    early, last, default = (open_model(run.workdir + suffix) for suffix in ("@3", "@6", ""))
    assert_close(default.params, last.params, 0)
    assert not np.array_equal(early.params["mlm"]["bias"], last.params["mlm"]["bias"])
    assert default.missing_modules == ["pooler", "next-sentence head"]
    with pytest.raises(DataError, match="Available steps: 3, 6"):
        open_model(run.workdir + "@4")
    assert bertjax.export(run, out=tmp_path / "out")["architecture"] == "BertForMaskedLM"
    assert_close(open_model(tmp_path / "out").params, default.params, 0)
