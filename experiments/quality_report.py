"""The table and the plot of time_to_quality.py's results.

    python experiments/quality_report.py experiments/results/tiny_quality.jsonl --plot docs/time_to_quality.png

For each corpus, name and budget, the hyperparameters with the lowest `tuning_loss` at seed 0 are reported, over all
their seeds.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from bertjax.inference.visualization.comparison import StudyComparison

FAMILIES = ("plain", "fast", "modern, AdamW", "modern")
MARGIN = 0.5  # Losses within this margin of the context-free baseline do not rank recipes reliably.


def chosen(runs: list[dict]) -> tuple[dict, list[dict]]:
    def get_seed_zero_overrides(run: dict) -> dict:
        return run["set"] | {"train.seed": 0}

    tuning_runs = [run for run in runs if run["set"] == get_seed_zero_overrides(run)]
    best = min(tuning_runs, key=lambda run: run.get("tuning_loss", 0))
    grid_point = {name: best[name] for name in ("corpus", "name", "budget")} | {"tried": len(tuning_runs)}
    grid_point |= {"rate": best["set"]["train.learning_rate"], "rows": best["set"]["train.batch_size"]}
    return grid_point, [run for run in runs if get_seed_zero_overrides(run) == best["set"]]


def plot(table: StudyComparison, path: Path) -> None:
    corpora = list(dict.fromkeys(row["corpus"] for row in table))
    figure = Figure((4.8 * len(corpora), 3.8), layout="constrained")
    for axes, corpus in zip(figure.subplots(1, len(corpora), squeeze=False)[0], corpora, strict=True):
        for family in FAMILIES:
            rows = [row for row in table if (row["corpus"], row["name"]) == (corpus, family)]
            points = sorted((row["seconds"], row["mlm_loss"], row["mlm_loss_spread"] or 0) for row in rows)
            axes.errorbar(*zip(*points, strict=True), fmt="o-", capsize=3, label=family)
        baseline_loss = next(row["mlm_floor"] for row in table if row["corpus"] == corpus)
        axes.axhspan(baseline_loss - MARGIN, baseline_loss, color="0.85", label=f"within {MARGIN} of the floor")
        axes.set(title=corpus, xscale="log", xlabel="seconds of training", ylabel="held-out MLM loss")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(FAMILIES) + 1)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    groups = defaultdict(list)
    for run in map(json.loads, args.results.read_text().splitlines()):
        groups[run["corpus"], run["name"], run["budget"]].append(run)
    table = StudyComparison("Time to quality", ["mlm_loss", "mlm_floor", "seconds"], list(map(chosen, groups.values())))
    print(table.to_markdown())
    if args.plot:
        plot(table, args.plot)


if __name__ == "__main__":
    main()
