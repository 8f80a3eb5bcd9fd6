"""A run never holds out, or selects on, examples that an ancestor trained on."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from labeled_examples import FILLER, LEARN, interrupt_at_step, write_model

import bertjax
from bertjax.core.errors import BertjaxError
from bertjax.runs.loading import open_model
from bertjax.runs.run_directory import RunDirectory

SETTINGS = LEARN | {"train.steps": 1}
ROWS = [(f"{FILLER[n % 12]} {FILLER[n // 12 % 12]} {FILLER[n // 144]}", "ab"[n * n // 7 % 2]) for n in range(400)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return path


def run_finetune(directory, name, row_count, init, **arguments):
    data = write_rows(directory / f"{name}.csv", ROWS[:row_count])
    return bertjax.finetune(
        task="classify", data=data, init=init, workdir=directory / name, **{"set": SETTINGS} | arguments
    )


def read_scored_rows(path):
    """The row numbers in a file of predictions, or in a run's held-out predictions."""
    path = path / "scores/held_out/predictions.tsv" if path.is_dir() else path
    with path.open() as file:
        return {int(row["index"]) for row in csv.DictReader(file, delimiter="\t")}


def evaluate_held_out_rows(model, data, output_path):
    bertjax.evaluate(task="classify", data=data, model=model, out=output_path)
    return read_scored_rows(output_path)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A finished run on the first 200 rows, and the row numbers that it trained on."""
    directory = tmp_path_factory.mktemp("parent")
    run_finetune(directory, "run", 200, write_model(directory / "init"))
    return directory / "run", {*range(200)} - read_scored_rows(directory / "run")


def test_held_out_split_excludes_ancestor_rows_across_an_export(parent, tmp_path):
    parent_directory, parent_rows = parent
    bertjax.export(parent_directory, out=tmp_path / "export", encoder_only=True)
    child = run_finetune(tmp_path, "child", 230, tmp_path / "export")
    child_held_out = read_scored_rows(tmp_path / "child")
    assert (len(child_held_out), child_held_out & parent_rows) == (23, set())
    shutil.rmtree(tmp_path / "export")

    bertjax.export(child, out=tmp_path / "child_export")
    for model in (child, tmp_path / "child_export"):
        assert evaluate_held_out_rows(model, tmp_path / "child.csv", tmp_path / "scored.tsv") == child_held_out

    # The grandchild trains on none of its ancestors' rows, so only an inherited record identifies them.
    write_rows(tmp_path / "other/train.csv", ROWS[300:])
    write_rows(tmp_path / "other/dev.csv", ROWS[200:260])
    arguments = {"task": "classify", "data": tmp_path / "other", "workdir": tmp_path / "grandchild", "set": SETTINGS}
    grandchild = bertjax.finetune(**arguments, init=child)
    child_rows = {*range(230)} - child_held_out
    assert grandchild.seen_in_training == len(child_rows & {*range(200, 260)}) > 0
    shutil.rmtree(tmp_path / "child")
    old_rows = write_rows(tmp_path / "old.csv", ROWS[:230])
    metrics = bertjax.evaluate(task="classify", data=old_rows, model=grandchild, split="all")
    assert metrics["seen_in_training"] == len(child_rows)


def test_unfinished_run_counts_as_ancestor_and_resumes_without_its_parent(parent, tmp_path):
    parent_rows, arguments = parent[1], {"set": LEARN | {"train.steps": 16, "train.eval_every": 16}, "patience": 2}
    init = shutil.copytree(parent[0], tmp_path / "parent")
    expected = run_finetune(tmp_path, "uninterrupted", 220, init, **arguments)
    with interrupt_at_step(8):
        run_finetune(tmp_path, "child", 220, init, **arguments)
    shutil.rmtree(init)
    run_finetune(tmp_path, "grandchild", 240, f"{tmp_path / 'child'}@{RunDirectory(tmp_path / 'child').latest_step}")
    resumed = run_finetune(tmp_path, "child", 220, init, **arguments)
    jax.tree.map(np.testing.assert_array_equal, open_model(resumed).params, open_model(expected).params)

    held_out = read_scored_rows(tmp_path / "child")
    selection = {*json.loads((tmp_path / "child/training_data.json").read_text())["selection_indices"]}
    assert min(len(held_out), len(selection)) > 10
    assert len(held_out | selection) == 220 - resumed.train_examples
    assert not (held_out | selection) & parent_rows
    assert read_scored_rows(tmp_path / "grandchild") <= held_out | selection | {*range(220, 240)}


@pytest.mark.parametrize("removed_files", [["training_data.json"], ["training_data.json", "trained_on.bin"]])
def test_ancestor_without_split_record_is_still_excluded(parent, tmp_path, removed_files):
    """The first release wrote no training_data.json, and trained_on.bin only when a run finished."""
    init = shutil.copytree(parent[0], tmp_path / "parent")
    for name in removed_files:
        (init / name).unlink()
    run_finetune(tmp_path, "child", 230, init)
    assert not read_scored_rows(tmp_path / "child") & parent[1]
    held_out = evaluate_held_out_rows(init, parent[0].with_suffix(".csv"), tmp_path / "scored.tsv")
    assert held_out == {*range(200)} - parent[1]


def test_data_without_unseen_rows_raises(parent, tmp_path):
    data = write_rows(tmp_path / "seen.csv", [ROWS[index] for index in sorted(parent[1])])
    with pytest.raises(BertjaxError, match="already trained on 180 of them"):
        bertjax.finetune(task="classify", data=data, init=parent[0], workdir=tmp_path / "run")


def test_dev_rows_that_an_ancestor_trained_on_are_excluded_from_selection(parent, tmp_path):
    from bertjax.commands.finetuning.ancestry import collect_digests
    from bertjax.commands.finetuning.split_assignment import assign_splits
    from bertjax.data.labeled.splits import read_splits

    for name, rows in {"train": ROWS[300:], "dev": ROWS[:220], "test": ROWS[220:300]}.items():
        write_rows(tmp_path / f"{name}.csv", rows)
    assignment = assign_splits(read_splits("classify", tmp_path), "test", True, collect_digests(open_model(parent[0])))
    assert {int(example.id) for example in assignment.selection_split.examples} == {*range(220)} - parent[1]


def test_translator_excludes_ancestor_sentences_and_resumes_with_saved_config(tmp_path):
    pytest.importorskip("sacrebleu")
    from bertjax.tasks.translation import TranslationDataset

    def write_parallel_text(name, rows):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.en").write_text("".join(f"{text}\n" for text, _ in rows))
        (tmp_path / name / "train.de").write_text("".join(f"{text.upper()}\n" for text, _ in rows))
        return {"task": "translate", "data": tmp_path / name, "workdir": tmp_path / f"{name}_run"}

    overrides = {"model.layers": 1, "model.width": 16, "model.heads": 2, "model.feed_forward_width": 16}
    overrides |= {"model.vocab_size": 40, "train.steps": 12, "train.batch_size": 4, "task.beam": 1}
    arguments = write_parallel_text("parent", ROWS[:100])
    with interrupt_at_step(7, TranslationDataset):
        bertjax.finetune(**arguments, recipe="transformer_small", set=overrides | {"train.keep_every": 2})
    parent = bertjax.finetune(**arguments, recipe="transformer_small")
    assert {2, 4, 6, 8, 10, 12} <= {*RunDirectory(parent).checkpoint_steps}

    arguments = write_parallel_text("child", ROWS[3:105])  # Every tenth sentence is now one that was trained on.
    child = bertjax.finetune(**arguments, init=parent, set={"train.steps": 1, "train.batch_size": 4, "task.beam": 1})
    indices = json.loads((arguments["workdir"] / "training_data.json").read_text())["held_out_indices"]
    assert len(indices) == child.examples >= 5
    assert {index + 3 for index in indices} <= {*range(9, 100, 10), *range(100, 105)}
    assert child.seen_in_training == 0
    metrics = bertjax.evaluate(task="translate", data=arguments["data"], model=child)
    assert (metrics["examples"], metrics["seen_in_training"]) == (child.examples, 0)
