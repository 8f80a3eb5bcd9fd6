"""The README, the extension examples and the notebooks run, both as the release documented them and as they are now.

The tests are offline: a directory takes precedence over a hub model of the same name, so tiny models stand in for the
published ones. tests/inference/test_notebooks.py checks the notebooks' results with the published models.
"""

import csv
import json
import math
import string
from pathlib import Path

import jax
import numpy as np
import pytest
from compat import input_files, programs
from compat.programs import extract_code_blocks, extract_code_cells, extract_commands, parametrize_programs

import bertjax

ENCODER_NAMES = (
    "google-bert/bert-base-uncased",
    "google/bert_uncased_L-2_H-128_A-2",
    "sentence-transformers/all-MiniLM-L6-v2",
)
TAGGER_NAME = "dslim/bert-base-NER"


@pytest.fixture(scope="module")
def model_directories(release_directory, tmp_path_factory):
    """A Hugging Face directory for each hub name."""
    directory = tmp_path_factory.mktemp("models")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "it", "cat", "bank", ".", *string.ascii_lowercase]
    input_files.write_text(directory / "vocab.txt", "\n".join(tokens + [f"##{c}" for c in string.ascii_lowercase]))
    run = bertjax.pretrain(
        release_directory / "data" / "corpus.txt",
        vocab=directory / "vocab.txt",
        recipe="bert_tiny",
        set=programs.OVERRIDES["pretrain"],
        workdir=directory / "run",
    )
    bertjax.export(run, out=directory / "encoder")
    bertjax.export(release_directory / "runs" / "tagging", out=directory / "tagger")
    return dict.fromkeys(ENCODER_NAMES, directory / "encoder") | {TAGGER_NAME: directory / "tagger"}


@pytest.fixture(autouse=True)
def enter_user_directory(model_directories, tmp_path, monkeypatch):
    """Create every file and model that the programs name."""
    monkeypatch.chdir(tmp_path)
    for name, directory in model_directories.items():
        Path(name).parent.mkdir()
        Path(name).symlink_to(directory)
    input_files.write_corpus(Path("corpus/animals.txt"))
    input_files.write_corpus(Path("other_text/animals.txt"), seed=1)
    input_files.write_labeled_table(Path("reviews.csv"))
    input_files.write_table(Path("new.csv"), ["text"], [["The red fox sees a kite."], ["A blue owl finds the lamp."]])
    for seed, split in enumerate(("train", "dev")):
        rows = [(" ".join(words), int(words[1] == "red")) for words in input_files.sample_sentences(32, seed)]
        input_files.write_table(Path(f"SST-2/{split}.tsv"), ["sentence", "label"], rows, delimiter="\t")


def get_flag(arguments, name):
    return arguments[arguments.index(name) + 1]


def run_and_check_command(arguments):
    result = programs.run_command(arguments)
    if "--workdir" in arguments:
        last_line = Path(get_flag(arguments, "--workdir"), "metrics.jsonl").read_text().splitlines()[-1]
        assert json.loads(last_line)["step"] == result["step"] >= programs.STEP_COUNT
        assert 0 < json.loads(last_line)["loss"] < 10
    elif arguments[0] == "evaluate":
        assert 0 < result["mlm_loss"] < 10
    elif arguments[0] == "predict":
        with open(get_flag(arguments, "--out"), encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        expected = bertjax.load(get_flag(arguments, "--model")).predict([row["text"] for row in rows])
        assert len(rows) == 2
        for row, prediction in zip(rows, expected, strict=True):
            assert row["prediction"] == prediction["label"]
            assert float(row["score"]) == pytest.approx(prediction["score"], abs=1e-4)
    elif arguments[0] == "export":
        transformers, text = pytest.importorskip("transformers"), "The red fox sees a kite."
        (expected,) = transformers.pipeline("text-classification", get_flag(arguments, "--out"), top_k=None)([text])
        actual = bertjax.load(get_flag(arguments, "--model")).predict(text)["probabilities"]
        assert actual == pytest.approx({item["label"]: item["score"] for item in expected}, abs=1e-6)


def read_readme_commands(root):
    return [
        commands for block in extract_code_blocks(root / "README.md", "sh") if (commands := extract_commands(block))
    ]


@parametrize_programs(read_readme_commands)
def test_readme_commands_run(program):
    for arguments in program:
        run_and_check_command(arguments)


@parametrize_programs(lambda root: extract_code_blocks(root / "README.md", "python"))
def test_readme_python_runs(program):
    namespace, ((candidates,), embeddings) = programs.run_cells([program])
    assert namespace["run"].step == programs.STEP_COUNT
    assert [0 < probability < 1 for _, probability in candidates] == [True] * 5
    assert embeddings.shape == (2, 16)


def read_extension_examples(root):
    """Each example's path and source, and the commands that name it there or in docs/extending.md."""
    examples = []
    for path in ("experiments/alibi.py", "experiments/replaced_tokens.py"):
        source = (root / path).read_text("utf-8")
        commands = extract_commands(source + (root / "docs" / "extending.md").read_text("utf-8"))
        examples.append((path, source, tuple(dict.fromkeys(each for each in commands if path in " ".join(each)))))
    return examples


@parametrize_programs(read_extension_examples)
def test_extension_example_trains_and_loads(program):
    path, source, commands = program
    input_files.write_text(Path(path), source)
    for arguments in commands:
        run_and_check_command(arguments)
    run_directory = Path(get_flag(commands[-1], "--workdir"))
    config = json.loads((run_directory / "config.json").read_text())
    assert Path(path).stem in (config["model"]["kind"], config["task"]["kind"])
    assert np.isfinite(bertjax.load(run_directory).embed("The red fox.")).all()


def parametrize_notebook(name):
    return parametrize_programs(lambda root: [extract_code_cells(root / "experiments" / f"{name}.ipynb")])


@parametrize_notebook("tour")
def test_tour_notebook_runs(program):
    namespace, values = programs.run_cells(program)
    assert len(programs.render_html(values)) == 5
    np.testing.assert_allclose(np.diag(namespace["cosines"](-1)), np.ones(4), atol=1e-5)
    assert Path("runs/tour/entities.png").read_bytes().startswith(b"\x89PNG")
    assert "cat" in Path("runs/tour/attention.html").read_text("utf-8")


@parametrize_notebook("pretrain")
def test_pretrain_notebook_runs(program):
    namespace, values = programs.run_cells(program)
    assert programs.render_html(values)[0].startswith("<img")
    assert 0 < namespace["after"] < namespace["before"] < math.inf
    assert Path("runs/adapted_for_transformers/model.safetensors").is_file()


@parametrize_notebook("own_loop")
def test_own_loop_notebook_lowers_the_loss_of_an_unseen_batch(program):
    namespace, _ = programs.run_cells(program)
    device_count, batch_size = namespace["devices"], namespace["size"]
    assert device_count > 1
    batch = namespace["rows"].batch(0, 100 * batch_size, batch_size)
    batch = jax.tree.map(lambda array: array.reshape(device_count, -1, *array.shape[1:]), batch)
    keys = jax.random.split(jax.random.key(0), device_count)
    initial_loss, trained_loss = (
        namespace["on_devices"](model.params, namespace["state"], batch, keys)[2]
        for model in (bertjax.load(ENCODER_NAMES[1]), namespace["bert"])
    )
    assert trained_loss < 0.99 * initial_loss
