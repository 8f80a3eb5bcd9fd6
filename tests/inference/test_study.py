import csv
from dataclasses import replace
from pathlib import Path

import pytest
from tiny_model import QUICK, write_topics

import bertjax
from bertjax.cli.main import run_command_line
from bertjax.core.errors import ConfigError, TrainingError
from bertjax.core.user_modules import run_user_file


def make_study(calls, fails=(), **overrides):
    def trial(trial, size, kind):
        calls.append((size, kind, trial.seed))
        if (size, kind) in fails:
            raise ZeroDivisionError("on purpose")
        return {"score": size + trial.seed / 2, "split": "dev"}

    settings = {"title": "Sizes", "grid": {"size": [1, 2, 9], "kind": ["=a", "<script>"]}, "seeds": 3}
    return bertjax.Study(run=trial, show=["score"], **settings | overrides)


def test_failed_grid_point_is_isolated_and_only_it_is_retried(tmp_path):
    calls = []
    with pytest.raises(TrainingError, match="failed: 3"):
        bertjax.study(make_study(calls, fails=[(1, "<script>")]), out=tmp_path)
    assert len(calls) == 18
    assert "on purpose" in next(tmp_path.rglob("error.txt")).read_text()
    assert [row["seeds"] for row in csv.DictReader((tmp_path / "table.csv").open())] == list("303333")

    calls.clear()
    result = bertjax.study(make_study(calls), out=tmp_path)
    assert calls == [(1, "<script>", seed) for seed in range(3)]
    assert result["cells"][4] == {"size": 9, "kind": "=a", "seeds": 3, "score": 9.5, "score_spread": 0.5}
    # Size 2 exceeds size 1 by exactly the sum of their standard deviations.
    assert [line.count("*") for line in result["text"].splitlines()[2:8]] == [0, 0, 0, 0, 1, 1]
    assert "<script>" not in (tmp_path / "index.html").read_text()
    assert "'=a" in (tmp_path / "table.csv").read_text()
    assert not list(tmp_path.rglob("error.txt"))


def test_slurm_array_tasks_run_each_trial_once(tmp_path, monkeypatch):
    calls = []
    for task in (5, 4):
        for name, value in {"ID": task, "MIN": 4, "MAX": 5, "COUNT": 2}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        bertjax.study(make_study(calls), out=tmp_path)
        assert len(calls) == len(set(calls)) == (9 if task == 5 else 18)


def test_study_loads_from_file_and_directory_rejects_changed_options(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import bertjax\n"
        "MINE = bertjax.Study(title='Mine', run=lambda trial, n: {'x': n * int(trial.options['gain'])},\n"
        "                     grid=[{'n': 7}], show=['x'], options={'gain': None})\n"
    )
    command = ["study", str(tmp_path / "mine.py"), f"--out={tmp_path / 'out'}"]
    with pytest.raises(ConfigError, match="--option gain=VALUE"):
        run_command_line(command)
    assert "21.00" in run_command_line([*command, "--option=gain=3"])
    with pytest.raises(ConfigError, match="holds a study with options"):
        run_command_line([*command, "--option=gain=4"])
    with pytest.raises(ConfigError, match="holds other files"):
        run_command_line([*command, "--option=gain=3", f"--out={tmp_path}"])


def test_ablation_recipes_match_paper_tokens_per_step():
    for name in ("bert_base_no_nsp", "bert_base_left_to_right", "bert_base_80_0_20", "bert_l6_h768_a3"):
        recipe = bertjax.recipes(name)
        assert recipe["train"]["batch_size"] * recipe["task"]["max_length"] == 131_072


@pytest.mark.slow
def test_ablations_run_and_frozen_grid_point_reuses_pretraining(tmp_path):
    study = run_user_file(str(Path(__file__).parents[2] / "experiments" / "studies.py"), "study")["ABLATIONS"]
    bertjax.prepare(**write_topics(tmp_path), out=tmp_path / "store")
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"w{n} w{n % 2},{'ab'[n % 2]}\n" for n in range(60)))
    (tmp_path / "mine.py").write_text(f"from bertjax.recipes import BERT_TINY\nQUICK = BERT_TINY.set({QUICK})")
    options = {"task": "classify", "store": tmp_path / "store", "recipe": f"{tmp_path}/mine.py:QUICK", "steps": 2}
    study = replace(study, grid={"change": ["none", "left to right", "frozen"]}, seeds=1)
    result = bertjax.study(study, data=tmp_path / "a.csv", option=options | {"rate": 5e-3}, out=tmp_path / "out")
    assert [grid_point["accuracy"] > 0.6 for grid_point in result["cells"]] == [True] * 3
    assert len(list((tmp_path / "out" / "shared").glob("*/report.json"))) == 2
