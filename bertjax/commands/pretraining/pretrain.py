"""`bertjax pretrain`: raw text or a store to a trained model."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from bertjax.commands.finetuning.ancestry import collect_digests
from bertjax.commands.finetuning.training_record import write_digests
from bertjax.commands.pretraining.corpus import CorpusSources, prepare_corpus
from bertjax.commands.pretraining.leakage import exclude_training_text
from bertjax.commands.pretraining.validation import validate_experiment
from bertjax.commands.pretraining.word_vectors import train_word_vectors
from bertjax.core.files import write_json
from bertjax.core.log import log_info
from bertjax.runs.experiment import Experiment
from bertjax.runs.initialization import build_initial_params, resolve_initialization, resolve_vocab_size
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train import run_training
from bertjax.tasks.corpus import CorpusTask
from bertjax.tasks.word_vectors.config import WindowConfig
from bertjax.training.schedule import TrainingPlan
from bertjax.training.sharding import DeviceMesh


def run_pretraining(
    experiment: Experiment,
    sources: CorpusSources,
    run_directory: RunDirectory,
    *,
    overridden_paths: Collection[str] = (),
    deadline: float | None = None,
    profile: bool = False,
) -> dict[str, Any]:
    """Start or resume a run. The caller must hold the lock on `run_directory`.

    `overridden_paths` lists the user's overrides. A new run chooses its step count to finish at `deadline`, a
    `time.monotonic` value.
    """
    # Validate everything that does not depend on the corpus before reading it.
    mesh, resume_step = DeviceMesh(), run_directory.latest_step
    if not resume_step:
        TrainingPlan(experiment.train, (), mesh.device_count).validate_batch_size()
    initialization = resolve_initialization(experiment, run_directory, overridden_paths)
    experiment, initial_model = initialization.experiment, initialization.initial_model
    validate_experiment(experiment)
    encoder = experiment.model.build()
    backend_description = (
        f" in {encoder.dtype.name}, with {encoder.backend.describe_kernels()}" if hasattr(encoder, "backend") else ""
    )
    log_info(f"Running on {mesh}{backend_description}.")
    if isinstance(experiment.task, WindowConfig):  # These use a word-level vocabulary and write a vectors file.
        return train_word_vectors(
            experiment, sources, initial_model, run_directory, overridden_paths, deadline=deadline, profile=profile
        )

    corpus = prepare_corpus(
        sources, run_directory, experiment.model.vocab_size, initial_model.tokenizer if initial_model else None
    )
    has_saved_vocab_size = (
        bool(resume_step) and experiment.model.vocab_size == run_directory.read_experiment().model.vocab_size
    )
    model_config = resolve_vocab_size(
        experiment.model,
        corpus.tokenizer,
        initial_model,
        has_saved_vocab_size or "model.vocab_size" in overridden_paths,
    )
    experiment = replace(experiment, model=model_config)
    if resume_step:
        run_directory.validate_resume(experiment, corpus.to_json())
    stores = exclude_training_text(
        corpus.stores, corpus.paths, run_directory, initial_model.run if initial_model else None
    )
    task = experiment.task.build(stores, model_config, weights=corpus.weights)
    if initial_model and not resume_step:
        log_info(f"Starting from the weights of {initial_model.name}, with a new optimizer and schedule.")
        _ = initial_model.params  # Load and validate the weights before compilation.
        write_digests(
            run_directory.path, collect_digests(initial_model)
        )  # A later fine-tuning run must not hold these out.

    result = run_training(
        experiment,
        task,
        run_directory,
        data=corpus.to_json(),
        make_initial_params=lambda trainer: build_initial_params(
            trainer, initialization._replace(experiment=experiment), corpus.tokenizer, task.start_values()
        ),
        eval_size=task.held_out_rows,
        on_plan=lambda plan: _log_plan(plan, task),
        deadline=deadline,
        profile=profile,
    )
    report = result.report | dict.fromkeys(experiment.task.get_metric_names(experiment.model)) | result.metrics
    write_json(run_directory.report_path, report)
    return report


def _log_plan(plan: TrainingPlan, task: CorpusTask) -> None:
    for scheduled_stage in plan.schedule_stages():
        log_info(
            f"  From step {scheduled_stage.steps.start:,}: {scheduled_stage.batch_size} "
            f"{task.describe_stage(scheduled_stage.stage)}."
        )
    for warning in dict.fromkeys(task.remarks([scheduled_stage.stage for scheduled_stage in plan.schedule_stages()])):
        log_info(warning)
