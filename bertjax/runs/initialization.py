"""Resolves the architecture and initial parameters of a run."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.types import Array, PyTree
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.models.config import ARCHITECTURE_FIELDS, ModelConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.identity import check_initial_model, compute_weights_fingerprint, resolve_model_name
from bertjax.runs.loading import LoadedModel, open_model
from bertjax.runs.pruning import prune_model
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.word_vectors.vectors import WordVectors
from bertjax.text.tokenizer import Tokenizer, load_tokenizer
from bertjax.training.trainer import Trainer

# Path suffixes of the parameters that have one row per token.
_PER_TOKEN_PARAM_SUFFIXES = ("/words", "mlm/bias", "word_bias")


class Initialization(NamedTuple):
    experiment: Experiment  # With the architecture of `initial_model` and the name to record for --init.
    initial_model: LoadedModel | None = None  # The model to continue training.
    vectors_model: LoadedModel | None = None  # Alternatively, word vectors for a new embedding matrix.


def resolve_initialization(
    experiment: Experiment, run_directory: RunDirectory, overridden_paths: Collection[str]
) -> Initialization:
    """Open `experiment.init_from` and adopt its architecture. `overridden_paths` are the user's overrides."""
    if experiment.init_from is None:
        return Initialization(experiment)
    initial_model = _open_initial_model(experiment.init_from, run_directory, overridden_paths)
    experiment = replace(experiment, init_from=initial_model.name)
    if isinstance(initial_model.config, WordVectorsConfig) and not isinstance(experiment.model, WordVectorsConfig):
        return Initialization(experiment, vectors_model=initial_model)
    if initial_model.run is run_directory:
        # The override may have been only the upper limit of a trained vocabulary.
        overridden_paths = {*overridden_paths} - {"model.vocab_size"}
    initial_model = prune_model(initial_model, experiment.model, overridden_paths)
    model_config = _adopt_architecture(experiment.model, initial_model, overridden_paths)
    return Initialization(
        replace(experiment, model=model_config, task=experiment.task.suited_to(model_config, overridden_paths)),
        initial_model,
    )


def _open_initial_model(name: str, run_directory: RunDirectory, overridden_paths: Collection[str]) -> LoadedModel:
    """Open the --init model. Its `name` is the one to record: for a local directory, the absolute path."""
    if run_directory.latest_step:  # A resume continues from the run's own checkpoint.
        return LoadedModel(
            check_initial_model(name, run_directory, overridden_paths),
            run_directory.read_experiment().model,
            load_tokenizer(run_directory.vocab_directory),
            run_directory,
        )
    initial_model = open_model(resolve_model_name(name))
    run_directory.provenance["init_fingerprint"] = compute_weights_fingerprint(initial_model)
    return initial_model


def _adopt_architecture(config: Any, initial_model: LoadedModel, overridden_paths: Collection[str]) -> Any:
    """Return `config` with the architecture of `initial_model`, retaining the recipe's dropout and precision."""
    initial_config = initial_model.config
    if initial_config.is_bert and config.kind == ModelConfig.kind:  # A BERT recipe adopts a user-defined subclass.
        config = type(initial_config)(**vars(initial_config) | vars(config))
    require(
        initial_config.kind == config.kind or (config.is_bert and initial_config.kind == ModelConfig.kind),
        f"{initial_model.name} has model.kind={initial_config.kind}, but the recipe has model.kind={config.kind}. "
        "Change --recipe or --init.",
    )
    if isinstance(initial_config, ModelConfig):
        field_names = [
            name for name in vars(initial_config) if name in ARCHITECTURE_FIELDS or not hasattr(ModelConfig, name)
        ]
    else:
        field_names = getattr(initial_config, "architecture", vars(initial_config))
    for name in field_names:
        value = getattr(initial_config, name)
        require(
            f"model.{name}" not in overridden_paths or getattr(config, name) == value,
            f"model.{name}={getattr(config, name)} contradicts {initial_model.name}, which has {value}. Remove the "
            "override.",
        )
    return replace(config, **{name: getattr(initial_config, name) for name in field_names})


def resolve_vocab_size(
    config: ModelConfig, tokenizer: Tokenizer, initial_model: LoadedModel | None, is_size_overridden: bool
) -> ModelConfig:
    if initial_model:
        return replace(config, vocab_size=max(config.vocab_size, tokenizer.size))  # Only --add_words increases it.
    require(
        not is_size_overridden or tokenizer.size <= config.vocab_size,
        f"The vocabulary has ids up to {tokenizer.size - 1:,}, beyond the table of model.vocab_size="
        f"{config.vocab_size}. Remove that --set to size the embedding matrix from the vocabulary.",
    )
    return config if is_size_overridden else replace(config, vocab_size=tokenizer.size)


def build_initial_params(
    trainer: Trainer, initialization: Initialization, tokenizer: Tokenizer, default_params: Mapping[str, Array]
) -> PyTree:
    """Return the initial model's parameters. Missing ones come from `default_params`, or are randomly initialized."""
    abstract_params = flatten_dict(trainer.abstract_state.params, sep="/")
    loaded_params = _extend_embeddings(initialization.initial_model, tokenizer) if initialization.initial_model else {}
    flat_params = {
        name: leaf
        for name, leaf in loaded_params.items()
        if name in abstract_params and leaf.shape == abstract_params[name].shape
    }
    flat_params |= initialization.experiment.model.compute_constant_params(tokenizer.tokens)
    if missing_paths := abstract_params.keys() - flat_params.keys():
        if initialization.initial_model:
            module_names = sorted({name.removeprefix("encoder/").partition("/")[0] for name in missing_paths})
            log_info(
                f"{initialization.initial_model.name} lacks weights in {', '.join(module_names)}; those start from "
                "random values."
            )
        flat_params = (
            flatten_dict(trainer.init_params(initialization.experiment.train.seed), sep="/")
            | dict(default_params)
            | flat_params
        )
    if initialization.vectors_model:
        vectors = WordVectors.from_model(
            initialization.vectors_model.config,
            initialization.vectors_model.tokenizer,
            initialization.vectors_model.params,
        )
        flat_params |= {
            name: vectors.initialize_embedding(flat_params[name], tokenizer)
            for name in abstract_params
            if name.endswith("/words")
        }
    return unflatten_dict({name: flat_params[name] for name in abstract_params}, sep="/")


def _extend_embeddings(initial_model: LoadedModel, new_tokenizer: Tokenizer) -> dict[str, Array]:
    """Initialize each added token's row to the mean of the rows of its subwords in the old vocabulary."""
    flat_params, old_tokenizer = flatten_dict(initial_model.params, sep="/"), initial_model.tokenizer
    if subword_ids := old_tokenizer.encode(token.lstrip("▁") for token in new_tokenizer.tokens[old_tokenizer.size :]):
        for name in [name for name in flat_params if name.endswith(_PER_TOKEN_PARAM_SUFFIXES)]:
            embedding = np.asarray(flat_params[name])
            added_rows = [embedding[ids].mean(axis=0) for ids in subword_ids]
            flat_params[name] = np.concatenate(
                [embedding[: old_tokenizer.size], added_rows, embedding[new_tokenizer.size :]]
            )
    return flat_params
