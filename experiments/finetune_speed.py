"""Times `bertjax finetune` on MRPC against peers/trainer_mrpc.py, from process start to exit.

    python experiments/finetune_speed.py --data glue/MRPC --model sentence-transformers/all-MiniLM-L6-v2

All use the same model, epochs, batch size, learning rate and cores. The peer runs in float32 and with `bf16=True`.
Prints a JSON line for each run, then the ratios of the median times. Download the model first.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(*command: str) -> dict[str, float]:
    """`steps_s` is the training time that the program reports."""
    with tempfile.TemporaryDirectory() as workdir:
        start_time, cpu_before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        process = subprocess.run([*command, f"--workdir={workdir}"], check=True, stdout=subprocess.PIPE, text=True)
        wall_seconds, cpu_seconds = (
            time.perf_counter() - start_time,
            sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before,
        )
    result = json.loads(process.stdout.splitlines()[-1])
    return {
        "wall_s": wall_seconds,
        "cpu_s": cpu_seconds,
        "steps_s": result["seconds"],
        "step": result["step"],
        "accuracy": result["accuracy"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--epochs", default="3")
    parser.add_argument("--batch_size", default="32")
    parser.add_argument("--learning_rate", default="4e-5")
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--peers", nargs="+", choices=["float32", "bf16"], default=["float32", "bf16"])
    parser.add_argument("--rounds", type=int, default=1)
    flags = parser.parse_args()

    hyperparameters = [f"{name}={getattr(flags, name)}" for name in ("epochs", "batch_size", "learning_rate")]
    commands = {
        "bertjax": [sys.executable, "-m", "bertjax", "finetune", "--task=mrpc", f"--init={flags.model}", "--json"]
        + [f"--set=train.{setting}" for setting in hyperparameters],
    }
    peer_command = [flags.peer_python, str(Path(__file__).parent / "peers" / "trainer_mrpc.py")]
    peer_command += [f"--model={flags.model}", *(f"--{setting}" for setting in hyperparameters)]
    commands |= {f"peer_{precision}": peer_command + ["--bf16"] * (precision == "bf16") for precision in flags.peers}
    wall_times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(flags.rounds):
        for name, command in commands.items():
            result = measure(*command, f"--data={flags.data}")
            wall_times[name].append(result["wall_s"])
            print(json.dumps({"who": name} | result), flush=True)
    bertjax_seconds = statistics.median(wall_times.pop("bertjax"))
    print(
        json.dumps(
            {f"speedup_over_{name}": statistics.median(times) / bertjax_seconds for name, times in wall_times.items()}
        )
    )


if __name__ == "__main__":
    main()
