"""Check a GPU machine before paying for a long job. It needs no network and stops after --minutes.

    python experiments/check_gpu.py --out gpu_check/

The checks run in order of importance, each in its own process:

  kernels    every fused kernel against its reference implementation
  pretrain   pre-training on real text learns, and resumes after SIGKILL to the losses of an uninterrupted run
  step       the training step against the tuned PyTorch peer, in bfloat16 and FP8
  fp8        the same pre-training in FP8 ends within 1% of the bfloat16 loss
  finetune   BERT-Base on MRPC against transformers' Trainer, from process start to exit, with an empty cache
  inference  embeddings against transformers, start-up and compilation included

Each result is appended to OUT/results.jsonl when it is known, and all output goes to OUT/log.txt. The exit status is 1
unless every check passed. The comparisons need the `reference` extra.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

EXPERIMENTS_DIRECTORY = Path(__file__).resolve().parent
MRPC_ROW_COUNTS = {"train": 3668, "dev": 408}
MAX_CHECK_FRACTION = 0.4  # Of --minutes, so that a deadlocked kernel leaves time for the other checks.
FP8_OVERRIDES = {"model.dtype": "float8"}
type Results = Iterator[dict[str, Any]]


def make_command(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", "bertjax", *name.split(), *map(str, arguments), "--json"]


def stream_results(command: list[str]) -> Results:
    """Yield each JSON line that `command` prints, and raise if it fails."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield from (json.loads(line) for line in process.stdout if line.startswith("{"))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def run_script(name: str, *arguments: object) -> Results:
    return stream_results([sys.executable, str(EXPERIMENTS_DIRECTORY / name), *map(str, arguments)])


def run_bertjax(name: str, *arguments: object) -> dict[str, Any]:
    (result,) = stream_results(make_command(name, *arguments))
    return result


def write_synthetic_corpus(path: Path) -> None:
    """Each document has 2 of the 26 one-letter words, so a tiny model learns to use context within 200 steps."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(2000):
            words = generator.sample(string.ascii_uppercase, 2)
            sentences = (" ".join(generator.choices(words, k=8)) + "!" for _ in range(6))
            print(json.dumps({"text": " ".join(sentences)}), file=file)


def get_corpus(flags: argparse.Namespace) -> Path:
    from bertjax.data.demo_corpus import write_demo_corpus

    path = flags.text or flags.scratch / "corpus.jsonl"
    if not flags.text and not path.exists():
        (write_synthetic_corpus if flags.tiny else write_demo_corpus)(path)
    return path


def get_token_store(flags: argparse.Namespace) -> Path:
    import bertjax

    store_directory, vocab_directory = flags.scratch / "store", flags.scratch / "vocab"
    if not store_directory.exists():
        bertjax.vocab(get_corpus(flags), 512 if flags.tiny else 8192, vocab_directory)
        bertjax.prepare(get_corpus(flags), vocab_directory, store_directory)
    return store_directory


def get_model(flags: argparse.Namespace) -> Path:
    """Return --model, or else a BERT-Base with random weights, which runs at the same speed."""
    model_directory = flags.model or flags.scratch / "model"
    if not flags.model and not model_directory.exists():
        from transformers import AutoTokenizer, BertConfig, BertModel

        get_token_store(flags)
        tiny_sizes = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 48, "vocab_size": 512}
        BertModel(BertConfig(**tiny_sizes if flags.tiny else {})).save_pretrained(model_directory)
        AutoTokenizer.from_pretrained(flags.scratch / "vocab").save_pretrained(model_directory)
    return model_directory


def get_mrpc_directory(flags: argparse.Namespace) -> Path:
    """Return --mrpc, or else files of MRPC's format and size: pairs of 20-word spans with arbitrary labels."""
    if flags.mrpc:
        return flags.mrpc
    from bertjax.data.readers import read_documents

    words = (word for document in read_documents([get_corpus(flags)]) for word in document.text.split())
    spans = map(" ".join, itertools.batched(itertools.cycle(words), 20))
    (directory := flags.scratch / "mrpc").mkdir()
    for split, row_count in MRPC_ROW_COUNTS.items():
        indices = range(32 if flags.tiny else row_count)
        rows = [f"{index % 2}\t{index}\t{index}\t{next(spans)}\t{next(spans)}\n" for index in indices]
        (directory / f"{split}.tsv").write_text("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n" + "".join(rows))
    return directory


def make_pretrain_arguments(flags: argparse.Namespace, run_name: str, **overrides: object) -> list[str]:
    """Dropout is on, so that the resume must also restore its RNG state."""
    step_count = 200 if flags.tiny else 1500
    base_overrides = {
        "train.steps": step_count,
        "train.checkpoint_every": step_count // 5,
        "train.eval_every": step_count,
    }
    base_overrides |= {"train.batch_size": 128, "task.stages": [], "model.dropout": 0.1, "model.attention_dropout": 0.1}
    if flags.tiny:
        base_overrides |= {"model.layers": 1, "model.width": 32, "model.heads": 2, "task.max_length": 16}
        base_overrides |= {"train.batch_size": 32, "train.learning_rate": 0.01, "task.eval_tokens": 2**14}
    return [
        *("--recipe=bert_small_fast", f"--store={get_token_store(flags)}", f"--workdir={flags.scratch / run_name}"),
        *(f"--set={path}={value}" for path, value in (base_overrides | overrides).items()),
    ]


def get_pretrain_report(flags: argparse.Namespace, run_name: str, **overrides: object) -> dict[str, Any]:
    """Start or resume the run unless it has finished. Its speed is omitted, because runs can share the GPU."""
    report_path = flags.scratch / run_name / "report.json"
    if not report_path.exists():
        run_bertjax("pretrain", *make_pretrain_arguments(flags, run_name, **overrides))
    report = json.loads(report_path.read_text())
    return {name: report[name] for name in ("step", "tokens", "mlm_loss", "mlm_floor", "mlm_accuracy")}


def read_losses(run_directory: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def check_kernels(flags: argparse.Namespace) -> Results:
    yield run_bertjax("bench kernels", *(["--rows=2", "--length=16", "--width=64"] if flags.tiny else []))


def check_pretrain(flags: argparse.Namespace) -> Results:
    if "fp8" in flags.only and not flags.tiny:  # Neither check measures speed, so they can share the GPU.
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.4"
        subprocess.Popen(make_command("pretrain", *make_pretrain_arguments(flags, "fp8", **FP8_OVERRIDES)))
    report = get_pretrain_report(flags, "uninterrupted")
    config = json.loads((flags.scratch / "uninterrupted" / "config.json").read_text())
    yield report | {"kernels": config["kernels"], "passed": report["mlm_loss"] < report["mlm_floor"]}

    arguments, run_directory = make_pretrain_arguments(flags, "resumed"), flags.scratch / "resumed"
    with subprocess.Popen(make_command("pretrain", *arguments)) as process:
        while process.poll() is None and not any(path.name.isdecimal() for path in run_directory.glob("checkpoints/*")):
            time.sleep(0.01)
        process.kill()
    killed_at_step = max(int(path.name) for path in run_directory.glob("checkpoints/*") if path.name.isdecimal())
    resumed_report = get_pretrain_report(flags, "resumed")
    is_identical = read_losses(run_directory) == read_losses(flags.scratch / "uninterrupted")
    is_identical &= resumed_report["mlm_loss"] == report["mlm_loss"]
    yield {"resumed_from_step": killed_at_step, "passed": is_identical and killed_at_step < report["step"]}


def check_step(flags: argparse.Namespace) -> Results:
    shapes = ["base:128", "base:512:ragged", "base:128:tokens=4096", "large:128"]
    shapes, peer = (["tiny:16:tokens=64"], "hf-eager") if flags.tiny else (shapes, "tuned")
    cases = [f"{library}:{shape}" for shape in shapes for library in (peer, "bertjax")]
    if not flags.tiny:  # Large stays last: it needs the memory that the waiting processes hold.
        cases.insert(-2, "bertjax:base:128:model.dtype=float8")
    speeds = {}
    for result in run_script("step_speed.py", *cases, *(["--steps=1", "--seconds=0.1"] if flags.tiny else [])):
        speeds[result["case"]] = result["tokens_per_s"]
        yield result
    speedups = {
        case: speeds[case] / speeds[peer_case]
        for case in speeds
        if case.startswith("bertjax")
        and (peer_case := case.replace("bertjax", peer).removesuffix(":model.dtype=float8")) in speeds
    }
    yield {"speedups": speedups, "passed": len(speeds) == len(cases)}


def check_fp8(flags: argparse.Namespace) -> Results:
    expected = get_pretrain_report(flags, "uninterrupted")
    report = get_pretrain_report(flags, "fp8", **FP8_OVERRIDES)
    loss_ratio = report["mlm_loss"] / expected["mlm_loss"]
    yield report | {"loss_ratio": loss_ratio, "passed": loss_ratio < (1.1 if flags.tiny else 1.01)}


def check_finetune(flags: argparse.Namespace) -> Results:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(flags.scratch / "empty_cache")
    arguments = [f"--data={get_mrpc_directory(flags)}", f"--model={get_model(flags)}", "--peers=bf16"]
    yield from run_script("finetune_speed.py", *arguments, f"--epochs={1 if flags.tiny else 3}")


def check_inference(flags: argparse.Namespace) -> Results:
    sizes = ["--sentences=20"] if flags.tiny else ["--batch_size=256", "--dtype=bfloat16"]
    result = run_bertjax("bench infer", f"--model={get_model(flags)}", f"--text={get_corpus(flags)}", *sizes)
    yield result | {"passed": result["transformers"]["largest_difference"] < (1e-4 if flags.tiny else 0.1)}


CHECKS: dict[str, Callable[[argparse.Namespace], Results]] = {
    "kernels": check_kernels,
    "pretrain": check_pretrain,
    "step": check_step,
    "fp8": check_fp8,
    "finetune": check_finetune,
    "inference": check_inference,
}


def save_result(output_directory: Path, result: dict[str, Any]) -> None:
    with (output_directory / "results.jsonl").open("a") as file:
        file.write(json.dumps(result) + "\n")


def run_worker(flags: argparse.Namespace) -> bool:
    """Run one check, and return whether all of its results passed."""
    has_passed = True
    for result in CHECKS[flags.worker](flags):
        save_result(flags.out, {"check": flags.worker} | result)
        has_passed &= result.get("passed", True)
    return has_passed


def run_check(name: str, flags: argparse.Namespace, scratch_directory: str, timeout_seconds: float) -> str:
    """Return the check's status. Its process group is killed afterwards, so that nothing keeps the GPU."""
    if timeout_seconds <= 0:
        return "not run"
    # Without --tiny, a GPU that does not initialize must be an error and not a fallback to the CPU.
    environment = os.environ | {"JAX_PLATFORMS": "cpu" if flags.tiny else "cuda,cpu", "HF_HUB_OFFLINE": "1"}
    if flags.tiny:  # Compilation is most of the CPU time.
        environment |= {
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
            "JAX_COMPILATION_CACHE_DIR": f"{scratch_directory}/cache",
        }
        environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *sys.argv, f"--worker={name}", f"--scratch={scratch_directory}"]
    with (flags.out / "log.txt").open("a") as log_file:
        print(f"==== {name}", file=log_file, flush=True)
        process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file, process_group=0)
    try:
        return "failed" if process.wait(timeout_seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a directory for results.jsonl and log.txt")
    parser.add_argument("--text", type=Path, help="a corpus of up to about 100 MB; by default Python's documentation")
    parser.add_argument("--mrpc", type=Path, help="GLUE's MRPC directory; by default synthetic files of its size")
    parser.add_argument("--model", type=Path, help="a Hugging Face BERT directory; by default a random BERT-Base")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS), help="the checks to run")
    parser.add_argument("--minutes", type=float, default=8, help="the timeout for all checks together")
    parser.add_argument("--tiny", action="store_true", help="run on the CPU at tiny sizes, to test this script")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        sys.exit(0 if run_worker(flags) else 1)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that run_check kills its processes.
    flags.out.mkdir(parents=True, exist_ok=True)
    deadline, statuses = time.monotonic() + 60 * flags.minutes, []
    with tempfile.TemporaryDirectory() as scratch_directory:
        for name in flags.only:
            start_time = time.monotonic()
            timeout_seconds = deadline - start_time
            if name != flags.only[-1]:
                timeout_seconds = min(timeout_seconds, MAX_CHECK_FRACTION * 60 * flags.minutes)
            statuses.append(run_check(name, flags, scratch_directory, timeout_seconds))
            seconds = round(time.monotonic() - start_time)
            save_result(flags.out, {"check": name, "status": statuses[-1], "seconds": seconds})
            print(f"{name:<10} {statuses[-1]:<10} {seconds} s", flush=True)
    print(f"The results are in {flags.out / 'results.jsonl'}, and the output in {flags.out / 'log.txt'}.")
    sys.exit(0 if set(statuses) == {"passed"} else 1)


if __name__ == "__main__":
    main()
