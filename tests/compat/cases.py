"""The calls that wrote `release.tar.xz`, and the outputs that are compared. The generator and the tests share them.

Paths are relative to the archive's root. Everything here uses the documented interface of the release, so an edit that
is needed to keep the tests passing means that users' programs break too.
"""

import json
from pathlib import Path

import numpy as np

import bertjax

RELEASE_COMMIT = "d751e42"
GENERATION_DIRECTORY = "/tmp/bertjax-fixtures"  # The prefix of every absolute path in the archive.
HOST_NAME = "host"  # In the names of TensorBoard event files.
DEVICE_COUNT = 4  # Dropout masks depend on it. It equals that of tests/conftest.py.
INTERRUPTED_STEP = 114
ARCHIVE_PATH = Path(__file__).with_name("release.tar.xz")
EXPECTED_PATH = Path(__file__).with_name("expected.json")

TEXTS = ["The red fox sees a café.", "A quiet heron follows the blue kite, 日本 and Zoë."]
PAIRS = [(TEXTS[0], "A green otter paints the lamp."), ("The green owl finds a drum.", "A red moth sees the bridge.")]
CORPUS = {"text": "data/corpus.txt", "layout": "sentences"}

VOCABULARIES = {
    "wordpiece": {"kind": "wordpiece", "size": 100},
    "wordpiece_cased": {"kind": "wordpiece", "size": 100, "cased": True},
    "unigram": {"kind": "unigram", "size": 60},
    "bpe": {"kind": "bpe", "size": 100},
}
VOCABULARY_PATHS = {name: f"vocabularies/{name}" for name in VOCABULARIES} | {"word_level": "runs/word2vec"}
STORES = {
    "wordpiece": CORPUS | {"vocab": "vocabularies/wordpiece", "phrases": "data/phrases.txt", "held_out": 0.1},
    "unigram": CORPUS | {"vocab": "vocabularies/unigram"},
}

# With fewer steps, the outputs hardly depend on the inputs. The final rate keeps the updates after a resume large.
_TRAIN = {"train.steps": 120, "train.batch_size": 8, "train.learning_rate": 0.01, "train.final_rate": 0.5}
_TRAIN |= {"train.log_every": 2, "train.eval_every": 40, "train.keep_checkpoints": 1}
_FLOAT32 = {"model.dtype": "float32"}  # The default depends on the CPU's instruction set.
_SHAPE = {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.max_positions": 32}
_BERT = _SHAPE | {"task.eval_tokens": 256}
_WORD_VECTORS = {"model.embedding_width": 4, "model.min_count": 1}
_RECURRENT = {"model.embedding_width": 4, "model.width": 4}
_STORE = {"store": "stores/wordpiece"}


def _make_pretraining_call(recipe, overrides, source=_STORE):
    return "pretrain", source | {"recipe": recipe, "set": _TRAIN | _FLOAT32 | {"task.max_length": 24} | overrides}


def _make_finetuning_call(task, data, overrides=_FLOAT32, **arguments):
    if init := arguments.get("init", None if "recipe" in arguments else "bert"):
        # A run records this path. It does not exist when the tests run, and a resume must not need it.
        arguments["init"] = f"{GENERATION_DIRECTORY}/runs/{init}"
    return "finetune", {"task": task, "data": f"data/{data}", "set": _TRAIN | overrides} | arguments


# Each run's command and arguments, less `workdir`. A run comes after the one that initializes it.
RUNS = {
    "bert": _make_pretraining_call("bert_tiny", _BERT | {"model.vocab_size": 100, "train.keep_every": 60}, CORPUS),
    "modern": _make_pretraining_call(
        "bert_tiny_modern",
        _BERT
        | {"model.layers": 2, "model.feed_forward_width": 16, "model.window": 4, "model.position_start": "random"}
        | {"task.masking.unit": "phrase"},
    ),
    "gpt": _make_pretraining_call("gpt_small", _SHAPE),
    "ulmfit": _make_pretraining_call("ulmfit_small", {"model.layers": 2, "model.cells": 6, "model.width": 4}),
    "elmo": _make_pretraining_call("elmo_small", {"model.cells": 4, "model.width": 8, "model.filters": [2, 4]}),
    "word2vec": ("pretrain", CORPUS | {"recipe": "word2vec", "set": _TRAIN | _WORD_VECTORS | {"task.subsample": 1}}),
    "glove": ("pretrain", {"store": "runs/word2vec/store", "recipe": "glove", "set": _TRAIN | _WORD_VECTORS}),
    "single_label": _make_finetuning_call("classify", "single_label.csv"),
    "multi_label": _make_finetuning_call("classify", "multi_label.csv", init="modern"),
    "regression": _make_finetuning_call("classify", "regression.csv"),
    "frozen_features": _make_finetuning_call("classify", "pairs.csv", features="mix", patience=9),
    "tagging": _make_finetuning_call("ner", "tagging"),
    "spans": _make_finetuning_call("squad2", "spans"),
    "multiple_choice": _make_finetuning_call("swag", "multiple_choice"),
    "xgboost": _make_finetuning_call(
        "classify", "single_label.csv", {"train.learning_rate": 0.3, "train.steps": 10}, recipe="xgboost"
    ),
    "mlp": _make_finetuning_call("classify", "single_label.csv", {"model.embedding_width": 4}, recipe="mlp"),
    "textcnn": _make_finetuning_call(
        "classify", "single_label.csv", {"model.maps": 2}, recipe="textcnn", init="word2vec"
    ),
    "rnn": _make_finetuning_call(
        "classify", "single_label.csv", _RECURRENT | _FLOAT32 | {"model.pooling": "attention"}, recipe="rnn"
    ),
    "lstm": _make_finetuning_call("classify", "single_label.csv", _RECURRENT | _FLOAT32, recipe="lstm"),
    "gru": _make_finetuning_call("ner", "tagging", _RECURRENT | _FLOAT32, recipe="gru"),
    "esim": _make_finetuning_call("classify", "pairs.csv", _RECURRENT, recipe="esim"),
    "gpt_classifier": _make_finetuning_call("classify", "single_label.csv", init="gpt"),
    "ulmfit_classifier": _make_finetuning_call(
        "classify", "single_label.csv", _FLOAT32 | {"model.classifier_width": 4}, init="ulmfit"
    ),
    "elmo_classifier": _make_finetuning_call(
        "classify",
        "single_label.csv",
        _FLOAT32 | {"task.head.lstm_layers": 1, "task.head.lstm_width": 4, "task.head.word_width": 4},
        init="elmo",
    ),
    "transformer": _make_finetuning_call(
        "translate",
        "translation",
        _SHAPE
        | _FLOAT32
        | {"model.width": 16, "model.feed_forward_width": 16, "model.vocab_size": 60, "model.dropout": 0}
        | {"task.max_length": 16, "train.steps": 150, "train.batch_size": 32},
        recipe="transformer_small",
    ),
}
# These also have a copy under `unfinished/`, which got SIGINT at INTERRUPTED_STEP.
UNFINISHED_RUNS = ("bert", "modern", "single_label", "tagging")

_PREDICTION_INPUTS = {
    "regression": PAIRS,
    "frozen_features": PAIRS,
    "esim": PAIRS,
    "spans": [("Who sees a lamp?", "The red fox sees a lamp. A blue owl paints the drum.")],
    "multiple_choice": [("The red fox", ["sees a kite.", "paints the drum.", "finds a café.", "follows the lamp."])],
    "transformer": ["red fox drum", "blue otter kite"],
}


def execute_run(name, parent="runs"):
    """Start or resume the run in `parent/name`, and return its result."""
    command, arguments = RUNS[name]
    return getattr(bertjax, command)(**arguments, workdir=f"{parent}/{name}")


def execute_study(trial_log, seeds=2):
    """Start or resume the study, and append the settings of each trial that runs to `trial_log`."""

    def run_trial(trial, depth, name):
        trial_log.append((depth, name, trial.seed))
        return {"score": trial.options["gain"] * depth + len(name) + trial.seed / 2}

    grid = {"depth": [1, 3], "name": ["a b", "c/d.e"]}
    study = bertjax.Study(title="Depth", run=run_trial, grid=grid, show=["score"], options={"gain": 2})
    return bertjax.study(study, out="study", seeds=seeds)["cells"]


def tokenize_texts(name):
    from bertjax.text.tokenizer import load_tokenizer

    return convert_to_json(list(load_tokenizer(VOCABULARY_PATHS[name]).encode(TEXTS)))


def inspect_store(name):
    overrides = {"task.max_length": 24} | ({"task.masking.unit": "phrase"} if "phrases" in STORES[name] else {})
    result = bertjax.inspect(store=f"stores/{name}", recipe="bert_tiny", set=overrides, examples=3)
    example_keys = ("input_ids", "token_type_ids", "masked_positions", "masked_ids", "is_next")
    examples = [{key: example[key] for key in example_keys} for example in result["examples"]]
    return {key: result[key] for key in ("documents", "sentences", "tokens", "unknown_rate")} | {"examples": examples}


def compute_predictions(name):
    model = bertjax.load(f"runs/{name}")
    if RUNS[name][0] == "finetune":
        return convert_to_json(model.predict(_PREDICTION_INPUTS.get(name, TEXTS)))
    if name in ("word2vec", "glove"):
        return convert_to_json({"vector": model.vector("fox"), "neighbours": model.neighbours("fox", top_k=3)})
    outputs = {"embed": model.embed(TEXTS)}
    if name in ("bert", "modern"):
        outputs["fill_mask"] = model.fill_mask("The red [MASK] sees a kite.", top_k=3)
    if name == "bert":
        outputs["next_sentence"] = model.next_sentence(*TEXTS)
        outputs["embed_at_step_60"] = bertjax.load("runs/bert@60").embed(TEXTS)
    if name == "gpt":
        outputs["generate"] = model.generate("The red", 4, temperature=0)
    return convert_to_json(outputs)


def select_metrics(result):
    """The entries of a run's result that do not depend on time or paths."""
    keys = ("step", "examples", "mlm_loss", "nsp_accuracy", "perplexity", "loss", "accuracy", "f1", "rmse", "bleu")
    return {key: result[key] for key in keys if key in result}


def read_losses(run_directory):
    """The step, training loss and gradient norm of each logged step after INTERRUPTED_STEP."""
    rows = map(json.loads, Path(run_directory, "metrics.jsonl").read_text("utf-8").splitlines())
    return [[row["step"], row["loss"], row["grad_norm"]] for row in rows if row["step"] > INTERRUPTED_STEP]


def convert_to_json(value):
    return json.loads(json.dumps(value, default=lambda array: np.asarray(array).tolist()))
