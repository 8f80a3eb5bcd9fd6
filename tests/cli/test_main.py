import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_model import QUICK, write_topics

import bertjax
from bertjax.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def call(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_only_the_flags_of_the_command(call, command):
    exit_code, stdout, _ = call(*command.split(), "--help")
    assert (exit_code, "--json" in stdout, "--vocab_kind" in stdout) == (0, True, command == "pretrain")
    assert callable(getattr(bertjax, command.split()[0]))


@pytest.mark.parametrize(
    "arguments", ["--help", "pretrain --help", "pretrain --workdir=x --set=train.stepz=1", "recipes bert_base"]
)
def test_help_and_usage_errors_do_not_import_heavy_dependencies(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "bertjax", *arguments.split()]
    lines = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "absl" in imported
    assert not imported & {"jax", "numpy", "pyarrow", "tokenizers"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("pretrian", "Did you mean pretrain"),
        ("bench", "bench step"),
        ("pretrain", "needs --workdir"),
        ("pretrain --workdir", "workdir"),
        ("pretrain --workdir x --txet a", "Did you mean --text"),
        ("pretrain --workdir x --text a b", "its own flag"),
        ("pretrain --workdir x --budget soon", "not a duration"),
        ("pretrain --workdir x --recipe missing.py:MINE", "no recipe file"),
        ("pretrain --flagfile nowhere.flags", "flagfile"),
        ("vocab --text a --out b --size many", "size"),
        ("evaluate --task sst3 --data a --model b", "Did you mean sst2"),
        ("vocab --text a --out b --size 0", "--size 0"),
        ("bench data --store a --recipe gpt", "BERT's pre-training recipes"),
        ("bench kernels --dropout 2", "--dropout 2"),
        ("bench step --seconds nan", "--seconds nan"),
        ("recipes --set train.steps=1", "Name it"),
        ("inspect --store nowhere", "no store"),
        ("export --model ./nowhere --out b", "nowhere"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_exit_2(call, arguments, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exit_code, stdout, stderr = call(*arguments.split())
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert said in stderr


def test_flagfile_and_set_override_a_user_defined_recipe(call, tmp_path):
    recipe = "from bertjax.recipes import BERT_MINI\nDEEP = BERT_MINI.set({'model.layers': 9})\n"
    (tmp_path / "mine.py").write_text(recipe)
    (tmp_path / "my.flags").write_bytes(b"# A comment.\r\n--set=train.seed=3\r\n\r\n--json\r\n")
    _, stdout, _ = call(
        "recipes", f"{tmp_path}/mine.py:DEEP", f"--flagfile={tmp_path}/my.flags", "--set", "train.steps=7"
    )
    config = json.loads(stdout)
    assert (config["model"]["layers"], config["train"]["seed"], config["train"]["steps"]) == (9, 3, 7)
    assert bertjax.recipes("bert_large")["model"]["layers"] == 24


@pytest.mark.parametrize("flags", [ROOT / "launch/base.flags", ROOT / "launch/large.flags"], ids=lambda path: path.name)
def test_launch_script_reads_each_flagfile(flags, tmp_path):
    command = [sys.executable, ROOT / "launch/pretrain.py", f"--flagfile={flags}", "--workdir=x", "--set=model.heads=7"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 2
    assert f"model.width={bertjax.recipes('bert_' + flags.stem)['model']['width']} does not split" in process.stderr


def test_vocab_prepare_inspect_and_bench_run_end_to_end(call, tmp_path):
    text = write_topics(tmp_path)["text"]
    assert call("vocab", "--text", text, "--size", 70, "--out", tmp_path / "v")[0] == 0
    prepare_result = json.loads(
        call("prepare", "--text", text, "--vocab", tmp_path / "v", "--out", tmp_path / "s", "--json")[1]
    )
    inspect_result = json.loads(call("inspect", "--store", tmp_path / "s", "--examples", 3, "--json")[1])
    assert (inspect_result["documents"], inspect_result["tokens"], len(inspect_result["examples"])) == (
        60,
        prepare_result["tokens"],
        3,
    )
    assert "[MASK]" in call("inspect", "--store", tmp_path / "s", "--examples", 3)[1]
    assert json.loads(call("bench", "data", "--store", tmp_path / "s", "--json")[1])["fill"] > 0.97
    override_flags = [f"--set={path}={value}" for path, value in (QUICK | {"model.vocab_size": 200}).items()]
    benchmark_result = json.loads(call("bench", "step", "--seconds=0.1", "--json", *override_flags)[1])
    assert benchmark_result["tokens_per_s"] * benchmark_result["step_ms"] / 1000 == pytest.approx(8 * 32)
    assert {"compile_s", "peak_gb", "mfu"} <= benchmark_result.keys()


def test_pretrain_without_text_runs_the_demo(call, tmp_path):
    exit_code, stdout, stderr = call("pretrain", "--workdir", tmp_path, "--set", "train.steps=2", "--json")
    assert (exit_code, json.loads(stdout)["step"]) == (0, 2)
    assert "[MASK]" in stderr
    assert "bertjax pretrain --text" in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="glibc's setting")
def test_training_command_reexecutes_once_with_huge_pages_and_preserves_user_tunables(tmp_path):
    (tmp_path / "show.py").write_text("import os\nprint(os.environ['GLIBC_TUNABLES'])")
    command = [sys.executable, "-m", "bertjax", "pretrain", f"--definitions={tmp_path}/show.py"]
    environment = {name: value for name, value in os.environ.items() if name != "BERTJAX_HUGE_PAGES"}
    environment["GLIBC_TUNABLES"] = user_tunables = "glibc.malloc.top_pad=4096"
    for extra_variables, expected in (
        ({}, f"glibc.malloc.hugetlb=1:{user_tunables}"),
        ({"BERTJAX_HUGE_PAGES": "0"}, user_tunables),
    ):
        assert (
            subprocess.run(command, env=environment | extra_variables, capture_output=True, text=True).stdout
            == f"{expected}\n"
        )
