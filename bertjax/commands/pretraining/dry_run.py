"""`bertjax pretrain --dry_run`: estimates a run's cost. Peak memory comes from the compiler where available."""

import importlib.util
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from bertjax.commands.pretraining.corpus import CorpusSources, resolve_tokenizer
from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.temporary import create_temporary_directory
from bertjax.core.types import Dataset, Stage
from bertjax.data.rows import make_synthetic_batch
from bertjax.data.store import store_files
from bertjax.models.config import ModelConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.config import PretrainingConfig
from bertjax.text.tokenizer import Tokenizer, load_tokenizer
from bertjax.training.accelerators import Accelerator, parse_hardware
from bertjax.training.memory import USABLE_MEMORY_FRACTION, estimate_step_bytes, list_microbatch_counts
from bertjax.training.schedule import TrainingPlan

if TYPE_CHECKING:
    from bertjax.training.offline_compilation import CompiledStep

DEFAULT_HARDWARE = "H100"
# MFU is a maximum x tokens / (tokens + OVERHEAD_TOKENS), for the tokens of one microbatch on one device.
# Hopper's curve is fitted to two BERT-Base measurements (docs/speed.md). The other maximum is an assumption.
HOPPER_MAX_MFU, DEFAULT_MAX_MFU, OVERHEAD_TOKENS = 0.52, 0.35, 2900
DEFAULT_GPU_MEMORY_FRACTION = 0.75  # What JAX allocates unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.

type BatchShapes = Sequence[tuple[PretrainingConfig, int]]  # Each stage's config and global row count.


def estimate_run(
    experiment: Experiment, sources: CorpusSources, *, overridden_paths: Collection[str], hardware: str | None
) -> dict[str, Any]:
    """Return the run's estimated memory, tokens, FLOPs and hours on `hardware`."""
    accelerator, device_count = parse_hardware(hardware or DEFAULT_HARDWARE)
    _require_bert(experiment)
    experiment = _resolve_model(experiment, sources, overridden_paths)
    corpus_tokens = sources.estimate_token_count() or None
    require(
        corpus_tokens or not experiment.train.epochs,
        "train.epochs depends on the corpus's size. Give its --store or --text.",
    )
    experiment.validate_compatibility()
    plan, stage_configs = _make_plan(experiment, corpus_tokens, device_count)
    shapes = [
        (stage_configs[scheduled_stage.stage.start], scheduled_stage.batch_size)
        for scheduled_stage in plan.schedule_stages()
    ]
    memory = _report_memory(experiment, shapes, accelerator, device_count)

    stage_tokens = [
        len(scheduled_stage.steps) * scheduled_stage.batch_size * stage_configs[scheduled_stage.stage.start].max_length
        for scheduled_stage in plan.schedule_stages()
    ]
    flops = sum(
        count * scheduled_stage.stage.flops_per_token
        for scheduled_stage, count in zip(plan.schedule_stages(), stage_tokens, strict=True)
    )
    microbatch_tokens = sum(stage_tokens) / plan.config.steps / device_count / memory["microbatches"]
    max_mfu = HOPPER_MAX_MFU if _has_hopper_kernels(experiment.model, accelerator) else DEFAULT_MAX_MFU
    mfu = max_mfu * microbatch_tokens / (microbatch_tokens + OVERHEAD_TOKENS)
    hours = flops / (mfu * accelerator.teraflops * 1e12 * device_count) / 3600
    return {
        "hardware": f"{device_count} x {accelerator.name}",
        "parameters": count_parameters(experiment.model),
        "vocab_size": experiment.model.vocab_size,
        **memory,
        "steps": plan.config.steps,
        "tokens": sum(stage_tokens),
        "epochs": plan.config.steps * plan.compute_epochs_per_step() if corpus_tokens else None,
        "flops": flops,
        "assumed_mfu": mfu,
        "hours": hours,
        "device_hours": hours * device_count,
    }


def count_parameters(model: ModelConfig) -> int:
    """Include the pre-training heads. Tracing the model would initialize a JAX backend, which blocks on a TPU slice."""
    hidden_size, has_bias = model.width, model.biases
    norm_params, projection_params = hidden_size * (1 + has_bias), hidden_size * (hidden_size + has_bias)
    feed_forward_params = (1 + model.gated) * model.intermediate_size * (hidden_size + has_bias) + hidden_size * (
        model.intermediate_size + has_bias
    )
    embedding_rows = model.vocab_size + model.segments + model.max_positions * (model.positions == "learned")
    head_params = (
        projection_params
        + norm_params
        + model.vocab_size
        + model.pooler * (projection_params + 2 * (hidden_size + has_bias))
    )
    return (
        embedding_rows * hidden_size
        + norm_params
        + model.layers * (4 * projection_params + feed_forward_params + 2 * norm_params)
        + head_params
    )


def _require_bert(experiment: Experiment) -> None:
    require(
        experiment.model.is_bert and isinstance(experiment.task, PretrainingConfig),
        "--dry_run supports the BERT recipes only. Time this one with a short run: --set train.steps=100.",
    )


def _resolve_model(experiment: Experiment, sources: CorpusSources, overridden_paths: Collection[str]) -> Experiment:
    """Apply the architecture of --init and the size of the vocabulary, as a new run would."""
    from bertjax.runs.initialization import resolve_initialization, resolve_vocab_size

    with create_temporary_directory("bertjax-dry-run-") as empty_directory:
        initialization = resolve_initialization(experiment, RunDirectory(empty_directory), overridden_paths)
    store_tokenizers = [_load_store_tokenizer(path) for path in sources.stores]
    tokenizer = resolve_tokenizer(
        sources, store_tokenizers, initialization.initial_model.tokenizer if initialization.initial_model else None
    )
    if tokenizer is None:
        return initialization.experiment  # The run would train a vocabulary of model.vocab_size.
    model = resolve_vocab_size(
        initialization.experiment.model, tokenizer, initialization.initial_model, "model.vocab_size" in overridden_paths
    )
    return replace(initialization.experiment, model=model)


def _load_store_tokenizer(path: str) -> Tokenizer:
    """Read only the vocabulary: opening a store in a bucket would download all of it."""
    if store_files.read_manifest(path) is None:
        store_files.fetch_store(path)  # Raises the error that names the cause.
    with create_temporary_directory("bertjax-dry-run-") as directory:
        for file in (store_files.resolve_path(path) / store_files.VOCAB_DIRECTORY_NAME).glob("*"):
            (directory / file.name).write_bytes(file.read_bytes())
        return load_tokenizer(directory)


def _make_plan(
    experiment: Experiment, corpus_tokens: float | None, device_count: int
) -> tuple[TrainingPlan, dict[float, PretrainingConfig]]:
    """Return the run's plan, and each stage's config by the stage's start."""
    task, stages, stage_configs = experiment.task, [], {}
    for stage in task.list_stages():
        config = stage_configs[stage.start] = task.get_stage_config(stage)
        # `TrainingPlan` uses only a dataset's length. An unknown corpus is treated as too large to reach max_epochs.
        dataset = cast(
            Dataset, range(math.ceil((corpus_tokens or 1e18) / (config.max_length - config.special_token_count)))
        )
        flops = experiment.model.compute_flops_per_token(config.max_length, config.masking.rate)
        stages.append(Stage(stage.start, dataset, stage.tokens * task.max_length / config.max_length, flops))
    plan = TrainingPlan(experiment.train, stages, device_count)
    plan.validate_batch_size()
    return plan.resolve_step_count(), stage_configs


def _report_memory(
    experiment: Experiment, shapes: BatchShapes, accelerator: Accelerator, device_count: int
) -> dict[str, Any]:
    """Choose the microbatch count as the trainer does: by an analytic estimate first, and then by compiling."""
    model, train = experiment.model, experiment.train
    gpu_fraction = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", DEFAULT_GPU_MEMORY_FRACTION))
    limit_bytes = USABLE_MEMORY_FRACTION * accelerator.memory_gb * 1e9 * (gpu_fraction if accelerator.chip else 1)
    options: dict[str, Any] = {"parameter_count": count_parameters(model), "device_count": device_count}
    options["fused"] = _has_hopper_kernels(model, accelerator) or model.kernels == "splash"
    options["itemsize"] = 4 if model.dtype in ("float32", "mixed") else 2

    can_compile = bool(accelerator.chip) and _has_cuda_plugin()
    if accelerator.chip and not can_compile:
        log_info(
            "memory_gb is an estimate. With the `cuda` extra installed, --dry_run reports the compiler's peak memory."
        )
    microbatch_counts = (
        [train.microbatches] if train.microbatches else list_microbatch_counts(train.batch_size // device_count)
    )
    details: dict[str, Any] = {"memory_source": "estimate"}
    for microbatch_count in microbatch_counts:
        config = replace(train, microbatches=microbatch_count)
        peak_bytes = max(
            estimate_step_bytes(model, config, row_count=row_count, length=stage.max_length, **options)
            for stage, row_count in shapes
        )
        if can_compile and (peak_bytes <= limit_bytes or microbatch_count == microbatch_counts[-1]):
            log_info(
                f"Compiling the step for {device_count} x {accelerator.name}, with "
                f"train.microbatches={microbatch_count}."
            )
            step = _compile_in_subprocess(replace(experiment, train=config), shapes, accelerator, device_count)
            peak_bytes = step.peak_bytes + 4 * options["parameter_count"] * bool(train.select)
            details = {"memory_source": "compiler", "launches": step.launch_count}
            details["fused_kernels"] = step.fused_kernel_count
        if peak_bytes <= limit_bytes:
            break
    sizes = {"memory_gb": peak_bytes / 1e9, "usable_gb": limit_bytes / 1e9, "device_gb": accelerator.memory_gb}
    return {"microbatches": microbatch_count, **sizes, "fits": peak_bytes <= limit_bytes, **details}


def _has_cuda_plugin() -> bool:
    return any(map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin")))


def _compile_in_subprocess(*arguments: Any) -> "CompiledStep":
    """The subprocess uses only the CPU, so a dry run never allocates on a GPU that this machine may have."""
    from loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1, env={"JAX_PLATFORMS": "cpu"}) as executor:
        return executor.submit(_compile_pretraining_step, *arguments).result()


def _compile_pretraining_step(
    experiment: Experiment, shapes: BatchShapes, accelerator: Accelerator, device_count: int
) -> "CompiledStep":
    from bertjax.models.heads import BertForPretraining
    from bertjax.tasks.pretraining import compute_pretraining_losses
    from bertjax.training.offline_compilation import compile_step, make_compile_only_devices

    row_multiple = device_count * (experiment.train.microbatches or 1)  # The trainer pads each batch to this.
    samples = [
        (
            make_synthetic_batch(stage, experiment.model.vocab_size, 1, 0),
            math.ceil(row_count / row_multiple) * row_multiple,
        )
        for stage, row_count in shapes
    ]
    devices = make_compile_only_devices(accelerator, device_count)
    model = BertForPretraining(experiment.model.build())
    return compile_step(model, compute_pretraining_losses, experiment.train, devices, samples)


def _has_hopper_kernels(model: ModelConfig, accelerator: Accelerator) -> bool:
    is_hopper = accelerator.chip is not None and accelerator.chip.compute_capability == (9, 0)
    return is_hopper and model.kernels in ("auto", "pallas") and model.dtype in ("auto", "bfloat16", "float8")
