"""`bertjax evaluate --task mlm` and `--task lm`: language modeling metrics on a corpus."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bertjax.commands.prepare import prepare
from bertjax.commands.pretraining.leakage import TrainingHistory, remove_leaked_documents
from bertjax.core.config import validate_evaluation_overrides
from bertjax.core.errors import DataError
from bertjax.core.temporary import create_temporary_directory
from bertjax.data.rows import sequences
from bertjax.data.store import Store
from bertjax.data.store.store_files import read_manifest
from bertjax.models.baselines.language_config import LanguageEncoderConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.loading import LoadedModel, open_model
from bertjax.tasks.config import PretrainingConfig
from bertjax.tasks.corpus import CorpusTask, EvalSplit
from bertjax.tasks.language_config import LanguageModelConfig
from bertjax.training.device_stats import enable_compilation_cache
from bertjax.training.sharding import DeviceMesh
from bertjax.training.trainer import make_evaluator

UNLIMITED_TOKENS = 2**62
_OVERRIDABLE_PATHS = ("task.max_length", "task.eval_tokens", "train.batch_size", "model.dtype", "model.kernels")


def evaluate_mlm(
    model: str, data: Sequence[str], split: EvalSplit, overrides: Mapping[str, Any], read_options: Mapping[str, Any]
) -> dict[str, Any]:
    validate_evaluation_overrides(overrides, (*_OVERRIDABLE_PATHS, "task.pairs"))
    loaded_model = open_model(model)
    if "masked-word head" in loaded_model.missing_modules:
        raise DataError(
            f"{loaded_model.name} has no masked-word head, so it cannot fill masks. Choose a pre-trained model."
        )
    model_config, training_task = (
        loaded_model.get_inference_config(),
        loaded_model.run.read_experiment().task if loaded_model.run else PretrainingConfig(),
    )
    with _open_or_prepare_store(data, loaded_model, read_options) as store:
        # Next-sentence pairs require a document with two sentences, and another document for negative samples.
        has_pairs = store.counts["sentences"] > store.counts["documents"] > 1
        config = PretrainingConfig(
            max_length=min(training_task.max_length, model_config.max_positions),
            pairs=training_task.pairs if model_config.pooler and has_pairs else "none",
        )
        task, metrics = _evaluate_store(
            loaded_model, Experiment(model=model_config, task=config), store, split, overrides
        )
        return {"examples": sum(len(sequences(batch)) for batch in task.held_out(1024)), "nsp_accuracy": None} | metrics


def evaluate_lm(
    model: str, data: Sequence[str], split: EvalSplit, overrides: Mapping[str, Any], read_options: Mapping[str, Any]
) -> dict[str, Any]:
    validate_evaluation_overrides(overrides, _OVERRIDABLE_PATHS)
    loaded_model = open_model(model)
    if loaded_model.head or not isinstance(loaded_model.config, LanguageEncoderConfig):
        raise DataError(f"{loaded_model.name} is not a language model. Choose a pre-trained ELMo, ULMFiT or GPT.")
    config = LanguageModelConfig(
        max_length=loaded_model.run.read_experiment().task.max_length if loaded_model.run else loaded_model.max_length
    )
    with _open_or_prepare_store(data, loaded_model, read_options) as store:
        task, metrics = _evaluate_store(
            loaded_model, Experiment(model=loaded_model.get_inference_config(), task=config), store, split, overrides
        )
        return {"examples": task.held_out_rows} | metrics


@contextlib.contextmanager
def _open_or_prepare_store(
    data: Sequence[str], loaded_model: LoadedModel, read_options: Mapping[str, Any]
) -> Iterator[Store]:
    with create_temporary_directory("bertjax-evaluate-") as directory:
        if len(data) == 1 and read_manifest(data[0]):
            store = Store.open(data[0])
            if store.tokenizer.fingerprint != loaded_model.tokenizer.fingerprint:
                raise DataError(
                    f"{data[0]} and {loaded_model.name} have different vocabularies. Give the text as --data."
                )
        else:
            prepare(data, loaded_model.name, directory / "store", **read_options)
            store = Store.open(directory / "store")
        yield store


def _evaluate_store(
    loaded_model: LoadedModel, experiment: Experiment, store: Store, split: EvalSplit, overrides: Mapping[str, Any]
) -> tuple[CorpusTask, dict[str, float]]:
    mesh = DeviceMesh()
    rows_per_device = max(1, (2048 if mesh.first_device.platform == "cpu" else 16384) // experiment.task.max_length)
    experiment = experiment.set(
        {"task.eval_tokens": UNLIMITED_TOKENS, "train.batch_size": mesh.device_count * rows_per_device, **overrides}
    )
    experiment.validate_compatibility()
    if split == "held_out":
        (store,) = remove_leaked_documents(
            [store], TrainingHistory.from_run(loaded_model.run).find_leaked_documents([store])
        )
    task = experiment.task.build([store], experiment.model, scored=split)
    if not task.held_out_rows:
        raise DataError(
            f"No document is held out: the text has fewer than 4 dissimilar documents, or {loaded_model.name} was "
            "trained on "
            "those of its held-out split. Pass other --data, or evaluate all of it with --split all."
        )
    enable_compilation_cache()
    evaluate = make_evaluator(task.model(experiment.model.build()), task, mesh, experiment.train.batch_size)
    return task, evaluate(mesh.replicate_tree(loaded_model.params))
