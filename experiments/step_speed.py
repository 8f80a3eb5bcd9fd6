"""Time bertjax's training step against PyTorch's, on one device and in one run.

    python experiments/step_speed.py bertjax:base:128 tuned:base:128 hf-eager:base:128

A case is LIBRARY:SIZE:LENGTH, then any of :ragged (mixed lengths), :tokens=N (per step) and, for bertjax, :path=value.
LIBRARY is bertjax or a peer of peers/torch_bert.py. Prints one JSON line per case.
"""

import argparse
import json
from pathlib import Path

from serial_workers import take_turns, wait_for_turn


def split(case: str, tokens: int) -> tuple[list[str], int, dict[str, str]]:
    overrides = dict(field.split("=") for field in case.split(":") if "=" in field)
    return [field for field in case.split(":") if "=" not in field], int(overrides.pop("tokens", tokens)), overrides


def time_bertjax(case: str, tokens: int, seconds: float) -> None:
    from bertjax.commands.benchmarks.step import StepBenchmark
    from bertjax.recipes.lookup import find_recipe

    (_, size, length, *options), tokens, overrides = split(case, tokens)
    batch_overrides = {"task.max_length": length, "train.batch_size": tokens // int(length)}
    benchmark = StepBenchmark(
        find_recipe(f"bert_{size}").set(batch_overrides | overrides), "mixed" if "ragged" in options else "full"
    )
    benchmark.trainer.init_state(benchmark.trainer.init_params(0))  # These compile too.
    wait_for_turn()
    print(json.dumps(benchmark.time_steps(seconds)), flush=True)


def command(case: str, tokens: int, steps: int, seconds: float) -> list[str]:
    fields, tokens, _ = split(case, tokens)
    if fields[0] == "bertjax":
        return [__file__, case, f"--tokens={tokens}", f"--seconds={seconds}", "--worker"]
    peer = Path(__file__).parent / "peers" / "torch_bert.py"
    return [str(peer), ":".join(fields), f"--tokens={tokens}", f"--steps={steps}", "--take_turns"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--tokens", type=int, default=65536, help="token slots per step")
    parser.add_argument("--steps", type=int, default=8, help="steps in each of a peer's three timed rounds")
    parser.add_argument("--seconds", type=float, default=2, help="how long each bertjax case is timed")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        time_bertjax(args.cases[0], args.tokens, args.seconds)
        return
    for index, row in take_turns([command(case, args.tokens, args.steps, args.seconds) for case in args.cases]):
        print(json.dumps(row | {"case": args.cases[index]}), flush=True)


if __name__ == "__main__":
    main()
