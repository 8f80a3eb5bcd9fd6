"""`bertjax.bench`: throughput and memory benchmarks."""

from typing import Any, Literal

from bertjax.commands.arguments import Paths, to_path_list
from bertjax.core.config import Overrides, format_suggestion, require
from bertjax.models.config import InferenceDtype
from bertjax.recipes.lookup import find_bert_recipe
from bertjax.runs.experiment import Experiment


def step(
    *,
    recipe: str | Experiment = "bert_base",
    set: Overrides = (),
    lengths: Literal["full", "mixed"] = "full",
    seconds: float = 3.0,
) -> dict[str, Any]:
    """Benchmark the pre-training step.

    Args:
        recipe: The recipe whose first stage is timed.
        set: A config override as path=value, such as train.batch_size=512 or task.max_length=512.
        lengths: One full-length sequence per row, or rows packed with sequences of mixed lengths.
        seconds: Approximate measurement time, after warm-up.
    """
    experiment = find_bert_recipe(recipe, set, "bench step")
    require(0 < seconds <= 3600, f"--seconds {seconds} must be above 0, and at most an hour.")

    from bertjax.commands.benchmarks.step import StepBenchmark

    return StepBenchmark(experiment, lengths).time_steps(seconds)


def data(*, store: Paths, recipe: str | Experiment = "bert_base", set: Overrides = ()) -> dict[str, Any]:
    """Benchmark the input pipeline on one CPU core.

    Args:
        store: A token store directory written by `prepare`.
        recipe: The recipe whose first stage configures the batches.
        set: A config override as path=value, such as task.masking.unit=span.
    """
    experiment = find_bert_recipe(recipe, set, "bench data")

    from bertjax.commands.benchmarks.data import benchmark_data
    from bertjax.data.store import Store

    stores = [Store.open(path) for path in to_path_list(store)]
    return benchmark_data(stores, experiment.task.get_first_stage_config(), batch_size=experiment.train.batch_size)


def kernels(*, rows: int = 512, length: int = 128, width: int = 768, dropout: float = 0.1) -> dict[str, Any]:
    """Verify and benchmark each kernel against its reference implementation.

    Args:
        rows: The batch size.
        length: The sequence length.
        width: The hidden size.
        dropout: The dropout rate.
    """
    require(0 <= dropout < 1, f"--dropout {dropout} must be at least 0 and less than 1.")

    from bertjax.commands.benchmarks.kernels import benchmark_kernels

    return benchmark_kernels(rows=rows, length=length, width=width, dropout=dropout)


def infer(
    *,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    text: Paths = (),
    sentences: int = 10_000,
    onnx: str | None = None,
    batch_size: int = 32,
    dtype: InferenceDtype = "float32",
    rounds: int = 1,
) -> dict[str, Any]:
    """Benchmark sentence embedding against transformers and ONNX Runtime.

    Args:
        model: A Hugging Face directory or a hub name. transformers is also benchmarked if it is installed.
        text: A corpus to sample the sentences from. The default is Python's documentation.
        sentences: The number of sentences in the throughput measurement.
        onnx: The same model for ONNX Runtime: a file, or a directory or hub name that has onnx/model.onnx.
        batch_size: The batch size of the other libraries. Increase it on a GPU.
        dtype: The compute dtype of bertjax and transformers. For mixed, transformers uses bfloat16.
        rounds: The number of runs per library. Each reported metric is the median.
    """
    require(min(sentences, batch_size, rounds) > 0, "--sentences, --batch_size and --rounds must be 1 or more.")

    from bertjax.commands.benchmarks.inference import benchmark_inference

    return benchmark_inference(
        model, to_path_list(text), sentences, onnx, batch_size=batch_size, dtype=dtype, rounds=rounds
    )


def bench(what: str, **options: Any) -> dict[str, Any]:
    """Run the benchmark `what` ("step", "data", "kernels" or "infer") with that function's `options`."""
    benchmarks: dict[str, Any] = {"step": step, "data": data, "kernels": kernels, "infer": infer}
    require(what in benchmarks, f"There is no benchmark {what}. {format_suggestion(what, benchmarks)}")
    return benchmarks[what](**options)
