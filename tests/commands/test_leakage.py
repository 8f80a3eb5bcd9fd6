"""Held-out metrics never include text that a run or an ancestor trains on."""

import json
import random
import shutil

import pytest
from text.samples import stored_documents
from tiny_model import QUICK, SPECIALS

import bertjax
from bertjax.commands.prepare import prepare
from bertjax.core.errors import DataError
from bertjax.data.store import Store
from bertjax.tasks.config import PretrainingConfig
from bertjax.text.tokenizer import WordPiece

WORDS = [f"w{index}" for index in range(200)]
TOKENIZER = WordPiece([*SPECIALS, *WORDS, "##x"])
SETTINGS = QUICK | {"train.steps": 1}


class TaskBuiltError(Exception):
    """Ends `pretrain` before it compiles."""


def make_texts(count, seed):
    rng = random.Random(seed)
    return ["\n".join(" ".join(rng.choices(WORDS, k=9)) for _ in range(4)) for _ in range(count)]


def write_texts(path, texts):
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


def prepare_store(path, texts, held_out=0.25):
    prepare(write_texts(path.with_suffix(".jsonl"), texts), TOKENIZER, path, held_out=held_out)
    return path


def read_bodies(stores, split):
    """The last 27 ids identify a text, whatever precedes them."""
    return {tuple(ids[-27:]) for store in stores for ids in stored_documents(store, [split])}


@pytest.fixture
def get_task_stores(monkeypatch):
    """Calls `pretrain`, and returns the stores that its task would train and evaluate on."""

    def raise_stores(config, stores, model_config, **options):
        raise TaskBuiltError(stores)

    def call_pretrain(**options):
        with monkeypatch.context() as patch, pytest.raises(TaskBuiltError) as raised:
            patch.setattr(PretrainingConfig, "build", raise_stores)
            bertjax.pretrain(recipe="bert_tiny", **{"set": SETTINGS} | options)
        return raised.value.args[0]

    return call_pretrain


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """`parent` trained on the store `first`, and `child` continued it on `second`."""
    directory = tmp_path_factory.mktemp("leakage") / "project"
    directory.mkdir()
    for run, store, seed, init in (("parent", "first", 1, None), ("child", "second", 2, directory / "parent")):
        store_path = prepare_store(directory / store, make_texts(40, seed), held_out=0.1)
        bertjax.pretrain(store=store_path, workdir=directory / run, init=init, recipe="bert_tiny", set=SETTINGS)
    return directory


@pytest.fixture
def project(trained_project, tmp_path):
    """The project at its original path, restored after the test."""
    backup = shutil.copytree(trained_project, tmp_path / "backup")
    yield trained_project
    shutil.rmtree(trained_project, ignore_errors=True)
    shutil.move(backup, trained_project)


def test_overlapping_stores_evaluate_only_on_documents_that_neither_trains_on(tmp_path, get_task_stores):
    shared_texts = make_texts(30, 0)
    paths = [
        prepare_store(tmp_path / "a", shared_texts + make_texts(30, 1)),
        prepare_store(
            tmp_path / "b",
            shared_texts[:15] + [f"w1 w2\n{text}" for text in shared_texts[15:]] + make_texts(30, 2),
            0.4,
        ),
    ]
    stored, stores = [*map(Store.open, paths)], get_task_stores(store=paths, workdir=tmp_path / "run")
    assert read_bodies(stored, "held_out") & read_bodies(stored, "train")
    assert read_bodies(stores, "held_out") == read_bodies(stored, "held_out") - read_bodies(stored, "train") != set()
    for before, after in zip(stored, stores, strict=True):
        assert after.fingerprint == before.fingerprint
        assert stored_documents(after, ["train"]) == stored_documents(before, ["train"])


def test_store_split_by_exact_duplicates_is_filtered_for_near_duplicates(tmp_path, get_task_stores, monkeypatch):
    texts = [f"w{day}\n{text}" for text in make_texts(20, 0) for day in (1, 2)] + make_texts(20, 1)
    monkeypatch.setattr(
        "bertjax.data.store.writer.select_validation_documents", lambda _, statistics, __: statistics.sample_hashes[:15]
    )
    manifest_path = prepare_store(tmp_path / "store", texts) / "store.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["separates_near_duplicates"]
    manifest_path.write_text(json.dumps(manifest))
    stored, stores = (
        [Store.open(tmp_path / "store")],
        get_task_stores(store=tmp_path / "store", workdir=tmp_path / "run"),
    )
    assert read_bodies(stored, "held_out") & read_bodies(stored, "train")
    assert read_bodies(stores, "held_out") == read_bodies(stored, "held_out") - read_bodies(stored, "train") != set()


@pytest.mark.parametrize("change", ["none", "moved project", "deleted parent", "moved without history files"])
def test_extended_corpus_excludes_training_documents_of_all_ancestors(project, tmp_path, get_task_stores, change):
    trained_bodies = read_bodies([Store.open(project / name) for name in ("first", "second")], "train")
    if change.startswith("moved"):
        project = project.rename(tmp_path / "moved")
    if change == "deleted parent":
        shutil.rmtree(project / "parent")
    if change.endswith("without history files"):
        for path in project.glob("*/held_out.json"):
            path.unlink()
    extended_store = prepare_store(tmp_path / "grown", make_texts(40, 1) + make_texts(40, 2) + make_texts(40, 3))
    stored = read_bodies([Store.open(extended_store)], "held_out")
    stores = get_task_stores(store=extended_store, init=project / "child", workdir=tmp_path / "run")
    assert stored & trained_bodies
    assert read_bodies(stores, "held_out") == stored - trained_bodies != set()


def test_added_words_do_not_hide_ancestor_overlap(tmp_path, get_task_stores):
    texts = [text.replace(" ", "x ", 20) for text in make_texts(12, 4)]
    (tmp_path / "words.txt").write_text("\n".join(f"{word}x" for word in WORDS))
    parent_store = prepare_store(tmp_path / "store", texts, held_out=0)
    bertjax.pretrain(store=parent_store, workdir=tmp_path / "parent", recipe="bert_tiny", set=SETTINGS)
    options = {"init": tmp_path / "parent", "add_words": tmp_path / "words.txt", "workdir": tmp_path / "run"}
    (store,) = get_task_stores(text=tmp_path / "store.jsonl", **options)
    assert (Store.open(store.path).held_out.document_count, store.held_out.document_count) == (2, 0)


def test_missing_ancestor_store_allows_only_cached_validation_splits(project, tmp_path, get_task_stores, capsys):
    shutil.rmtree(project / "first")
    (resumed,) = get_task_stores(store=project / "second", init=project / "parent", workdir=project / "child")
    assert resumed.held_out.document_count == 4
    unknown = prepare_store(tmp_path / "unknown", make_texts(20, 5))
    report = bertjax.pretrain(
        store=unknown, init=project / "child", workdir=tmp_path / "run", recipe="bert_tiny", set=SETTINGS
    )
    assert (report["step"], report["mlm_loss"]) == (1, None)
    assert f"{project / 'first'}, which is missing" in capsys.readouterr().err
    with pytest.raises(DataError, match="first, which is missing"):
        bertjax.evaluate(task="mlm", model=project / "child", data=unknown, split="held_out")


def test_evaluate_excludes_held_out_text_that_the_model_trained_on(project, tmp_path):
    options = {"task": "mlm", "model": project / "child", "split": "held_out", "set": {"train.batch_size": 8}}
    expected = bertjax.evaluate(data=project / "first", **options)
    larger_fraction = prepare_store(tmp_path / "larger", make_texts(40, 1), held_out=0.5)
    assert bertjax.evaluate(data=larger_fraction, **options)["mlm_loss"] == expected["mlm_loss"]
    trained_texts = [TOKENIZER.decode(ids) for ids in stored_documents(Store.open(project / "first"), ["train"])]
    with pytest.raises(DataError, match="No document is held out"):
        bertjax.evaluate(data=write_texts(tmp_path / "trained.jsonl", trained_texts), **options)
