import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem
from text.samples import made_up_documents, small_tokenizer, stored_documents

from bertjax.commands.prepare import prepare
from bertjax.commands.vocab import vocab
from bertjax.core.errors import ConfigError, DataError
from bertjax.data.readers import read_documents
from bertjax.data.store import Store, builder, store_files, tokenization, workers

TEXTS = [" ".join(sentences) for sentences in made_up_documents(120)]
TOKENIZER = small_tokenizer()


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """One file that is split into many tasks, and forty small files that are grouped into tasks."""
    monkeypatch.setattr(tokenization, "TASK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenization, "MAX_SMALL_FILE_BYTES", 400)
    (directory := tmp_path / "corpus").mkdir()
    write_jsonl(directory / "large.jsonl", TEXTS[:80])
    for index, text in enumerate(TEXTS[80:]):
        write_jsonl(directory / f"small_{index:02d}.jsonl", [text])
    return directory


@pytest.fixture
def tasks_run(monkeypatch):
    names = []
    monkeypatch.setattr(
        workers, "tokenize_task", lambda task, *rest: names.append(task.name) or tokenization.tokenize_task(task, *rest)
    )
    return names


def test_store_contains_each_document_once_in_order(corpus, tmp_path):
    result = prepare(corpus, TOKENIZER, tmp_path / "store")
    store, expected = Store.open(tmp_path / "store"), TOKENIZER.encode(TEXTS)
    held_out_documents = stored_documents(store, ["held_out"])
    assert stored_documents(store, ["train"]) == [ids for ids in expected if ids not in held_out_documents]
    assert (result["documents"], result["sentences"], result["tokens"]) == (120, 360, sum(map(len, expected)))
    assert not (tmp_path / "store" / store_files.STAGING_DIRECTORY_NAME).exists()


def test_skipped_empty_and_duplicate_documents_are_counted(corpus, tmp_path, capsys):
    with (corpus / "large.jsonl").open("a") as file:
        file.write(json.dumps({"text": TEXTS[90].upper()}) + '\n{"text": " "}\n{"text": "Ж"}\n{\n')
    (corpus / "small_00.jsonl").write_text("{cut")
    with pytest.raises(DataError, match=r"large\.jsonl, line 84"):
        prepare(corpus, TOKENIZER, tmp_path / "store")
    result = prepare(corpus, TOKENIZER, tmp_path / "store", skip_bad=True, drop_duplicates=True)
    assert [result[name] for name in ("documents", "dropped_duplicates", "empty", "skipped")] == [120, 1, 1, 2]
    assert result["unknown_rate"] == 1 / result["tokens"]
    assert "Skipped 2 bad record(s)" in capsys.readouterr().err


def test_inferred_layout_is_logged(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    assert prepare(tmp_path / "a.txt", TOKENIZER, tmp_path / "a")["documents"] == 120
    assert "a document per line. If not, give --layout" in capsys.readouterr().err
    assert prepare(tmp_path / "a.txt", TOKENIZER, tmp_path / "b", layout="file")["documents"] == 1
    assert "Assumed" not in capsys.readouterr().err


@pytest.mark.parametrize("shards", [2, 5])  # Two shards are assigned whole files; five are assigned tasks.
def test_sharded_prepare_matches_unsharded_without_duplicate_work(corpus, tmp_path, tasks_run, shards):
    unsharded = prepare(corpus, TOKENIZER, tmp_path / "alone")
    expected = sorted(tasks_run)
    tasks_run.clear()
    for index in reversed(range(shards)):
        with pytest.raises(DataError, match=r"half-written|no store"):
            Store.open(tmp_path / "shared")
        copy = shutil.copytree(corpus, tmp_path / f"host{index}", copy_function=shutil.copy)
        result = prepare(copy, TOKENIZER, tmp_path / "shared", shard=f"{index}/{shards}")
        assert result["finished"] == (index == 0)
    assert sorted(tasks_run) == expected
    assert result["fingerprint"] == unsharded["fingerprint"]


def test_second_concurrent_assembly_leaves_the_store_intact(corpus, tmp_path, monkeypatch):
    assemble = builder.assemble_store

    def assemble_twice(path, list_chunks, *arguments, **options):
        remaining_chunks = list(list_chunks())[:3]  # The chunks that the other host has not yet deleted.
        assemble(path, list_chunks, *arguments, **options)
        assemble(path, lambda: remaining_chunks, *arguments, **options)

    monkeypatch.setattr(builder, "assemble_store", assemble_twice)
    assert prepare(corpus, TOKENIZER, tmp_path / "store")["documents"] == 120


KILLED_SCRIPT = """
import os, sys
from bertjax.data.store import store_files, tokenization
from bertjax.commands.prepare import prepare
print("started", flush=True)
tokenization.TASK_CHARACTERS, tokenization.MAX_SMALL_FILE_BYTES = 1000, 400
publish, calls = store_files.publish_file, []
def publish_then_die(local, target):
    publish(local, target)
    calls.append(target)
    if len(calls) == 5:
        os.kill(os.getpid(), 9)
store_files.publish_file = publish_then_die
prepare(*sys.argv[1:], workers=2)
"""


def test_killed_script_without_main_guard_leaves_no_worker_and_resumes(corpus, tmp_path, tasks_run):
    TOKENIZER.save(tmp_path / "vocab")
    (tmp_path / "script.py").write_text(KILLED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", corpus, tmp_path / "vocab", tmp_path / "store"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # The output ends only when the workers, which share the pipe, have ended too.
    killed = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "started\n")
    with pytest.raises(DataError, match="half-written"):
        Store.open(tmp_path / "store")
    resumed, remaining = prepare(corpus, TOKENIZER, tmp_path / "store"), len(tasks_run)
    assert resumed["fingerprint"] == prepare(corpus, TOKENIZER, tmp_path / "unbroken")["fingerprint"]
    assert len(tasks_run) == 2 * remaining + 5


KILLED_AT_CALL_SCRIPT = """
import os, pkgutil, sys
import bertjax
target, _, condition = sys.argv[1].partition(" ")
owner, _, name = target.rpartition(".")
def kill_process(*_):
    if not condition or os.path.exists(sys.argv[4]):
        os.kill(os.getpid(), 9)
setattr(pkgutil.resolve_name(owner), name, kill_process)
if sys.argv[2] == "vocab":
    bertjax.vocab(sys.argv[3], 100, sys.argv[4])
else:
    bertjax.prepare(sys.argv[3], sys.argv[5], sys.argv[4])
"""


@pytest.mark.parametrize(
    ("command", "killed_at"),
    [
        ("prepare", "bertjax.data.store.store_files.remove_staging_directory"),
        ("prepare", "bertjax.text.base.write_atomically"),
        ("vocab", "os.fsync"),
        ("vocab", "os.fsync in out"),
    ],
)
def test_rerun_removes_temporary_files_of_a_killed_command(tmp_path, monkeypatch, command, killed_at):
    text, out, temporary = write_jsonl(tmp_path / "text.jsonl", TEXTS), tmp_path / "out", tmp_path / "tmp"
    temporary.mkdir()
    TOKENIZER.save(tmp_path / "vocab")
    arguments = [sys.executable, "-c", KILLED_AT_CALL_SCRIPT, killed_at, command, text, out, tmp_path / "vocab"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(temporary)}
    assert subprocess.run(arguments, env=environment, timeout=120).returncode == -signal.SIGKILL

    def list_temporary_files():
        return [*out.glob(".*"), *temporary.iterdir()]

    assert list_temporary_files()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    if command == "vocab":
        vocab(text, 100, out)
    else:
        prepare(text, tmp_path / "vocab", out)
    assert not list_temporary_files()


def test_full_disk_during_assembly_writes_no_manifest_and_preserves_chunks(corpus, tmp_path, tasks_run, monkeypatch):
    publish = store_files.publish_file

    def publish_or_fail(local, target):
        if target.name == "train.sentences.bin":
            raise OSError(28, "No space left on device")
        publish(local, target)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="No space left"):
        patch.setattr(store_files, "publish_file", publish_or_fail)
        prepare(corpus, TOKENIZER, tmp_path / "store")
    assert store_files.read_manifest(tmp_path / "store") is None
    tasks_run.clear()
    assert prepare(corpus, TOKENIZER, tmp_path / "store")["documents"] == 120
    assert not tasks_run


def test_rerun_skips_identical_input_and_rejects_different_input(corpus, tmp_path, tasks_run):
    out = tmp_path / "store"
    fingerprint = prepare(corpus, TOKENIZER, out)["fingerprint"]
    tasks_run.clear()
    moved = corpus.rename(tmp_path / "moved")
    (moved / "large.jsonl").touch()
    assert prepare(moved, out, out)["fingerprint"] == fingerprint
    with pytest.raises(DataError, match="another vocabulary"):
        prepare(moved, small_tokenizer(cased=True), out)
    with pytest.raises(DataError, match="--language en"):
        prepare(moved, TOKENIZER, out, language="de")
    write_jsonl(moved / "large.jsonl", [text.replace("cat", "dog") for text in TEXTS[:80]])
    with pytest.raises(DataError, match="different text"):
        prepare(moved, TOKENIZER, out)
    assert not tasks_run
    assert Store.open(out).fingerprint == fingerprint


def test_non_empty_output_directory_is_rejected_and_unchanged(corpus):
    before = sorted(corpus.iterdir())
    for out in (corpus, corpus / "large.jsonl"):
        with pytest.raises(DataError, match=r"not empty|Cannot write"):
            prepare(corpus, TOKENIZER, out)
    assert sorted(corpus.iterdir()) == before


@pytest.mark.parametrize(
    "options", [{"shard": "2/2"}, {"shard": "1"}, {"workers": 0}, {"held_out": 5}, {"layout": "x"}]
)
def test_invalid_option_raises(corpus, tmp_path, options):
    with pytest.raises(ConfigError, match=f"--{next(iter(options))}"):
        prepare(corpus, TOKENIZER, tmp_path / "store", **options)


def test_character_spans_become_token_spans(tmp_path):
    text = "😀 Title\r\n\r\nThe Green Bridges fell. Cats met the River Bank."
    spans = {name: [text.index(name), text.index(name) + len(name)] for name in ("Green Bridges", "River Bank", "Bank")}
    records = [
        {"text": "No spans here.", "entities": {"hashtags": []}},
        {"text": text, "entities": list(spans.values()), "phrases": [{"start": 2, "end": 7, "label": "X"}]},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    prepare(tmp_path / "a.jsonl", TOKENIZER, tmp_path / "store")
    split = Store.open(tmp_path / "store").train
    for annotation_type, expected in (("entities", ["green bridges", "river bank"]), ("phrases", ["title"])):
        token_spans = split.get_spans(annotation_type)
        assert [
            TOKENIZER.decode(split.read_tokens(np.arange(*span)))
            for span in zip(token_spans.starts, token_spans.ends, strict=True)
        ] == expected


class Bucket(MemoryFileSystem):
    """Mocks Cloud Storage under `etils.epath`."""

    protocol, store, pseudo_dirs = "gs", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs:/"))


def test_bucket_store_is_built_by_shards_and_downloaded_once(corpus, tmp_path, monkeypatch):
    bucket, out = Bucket(), "gs://bucket/stores/a"
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: bucket)
    monkeypatch.setenv("BERTJAX_CACHE", str(tmp_path / "cache"))
    prepare(corpus, TOKENIZER, out, shard="0/2")
    with pytest.raises(DataError, match="half-written"):
        Store.open(out)
    prepare(corpus, TOKENIZER, out, shard="1/2")
    assert not any(store_files.STAGING_DIRECTORY_NAME in name for name in bucket.store)
    store = Store.open(out)
    assert sorted(stored_documents(store)) == sorted(TOKENIZER.encode(TEXTS))
    (store.path / "token_counts.bin").unlink()
    original_inode = (store.path / "train.sentences.bin").stat().st_ino
    assert Store.open(out).token_counts.sum() == store.train.token_count
    assert (store.path / "train.sentences.bin").stat().st_ino == original_inode

    cached = store.path / "train.tokens.00000.bin"
    content = cached.read_bytes()
    cached.write_bytes(content[::-1])
    assert sorted(stored_documents(Store.open(out))) == sorted(TOKENIZER.encode(TEXTS))
    cached.unlink()
    bucket.pipe(f"{out}/{cached.name}", content[::-1])
    with pytest.raises(DataError, match=f"The store {out} is damaged"):
        Store.open(out)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "text"),
    [
        pytest.param("uncased", "wikipedia_en/AA", marks=pytest.mark.slow),
        ("uncased", "multilingual"),
        ("cased", "multilingual"),
        ("multilingual-cased", "multilingual"),
    ],
)
def test_token_ids_of_real_corpora_match_transformers(data, tmp_path, name, text):
    name = f"google-bert/bert-base-{name}"
    reference_tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    prepare(data / text, name, tmp_path, held_out=0)
    actual_documents = stored_documents(Store.open(tmp_path))
    for ids, document in zip(actual_documents, read_documents(data / text), strict=True):
        assert ids == reference_tokenizer(document.text, add_special_tokens=False, verbose=False)["input_ids"]
