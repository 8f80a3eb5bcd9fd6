"""Resolves the encoder config, tokenizer and initial parameters for fine-tuning."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bertjax.commands.finetuning.embedding_initialization import initialize_word_model
from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.types import PyTree
from bertjax.models.baselines.config import WordsConfig
from bertjax.models.baselines.language_config import LanguageEncoderConfig
from bertjax.models.config import HeadConfig
from bertjax.models.initializers import default_init
from bertjax.runs.experiment import Experiment
from bertjax.runs.initialization import Initialization, resolve_initialization
from bertjax.runs.loading import LoadedModel
from bertjax.runs.run_directory import RunDirectory
from bertjax.text import vocab_training
from bertjax.text.tokenizer import Tokenizer, load_tokenizer
from bertjax.training.trainer import Trainer


class FinetuningInitialization(NamedTuple):
    experiment: Experiment  # With the resolved architecture and vocabulary size.
    tokenizer: Tokenizer
    initial_model: LoadedModel | None  # None means random initialization.


def open_initial_model(experiment: Experiment, run: RunDirectory, pinned: Collection[str]) -> Initialization:
    # For a word-level model, model.vocab_size is only an upper limit.
    upper_limit_paths = {"model.vocab_size"} if isinstance(experiment.model, WordsConfig) else set()
    return resolve_initialization(experiment, run, {*pinned} - upper_limit_paths)


def resolve_finetuning_initialization(
    start: Initialization, run_directory: RunDirectory, texts: Iterable[str], overridden_paths: Collection[str]
) -> FinetuningInitialization:
    """Use the tokenizer and weights of `init_from`, or else a vocabulary trained on `texts` and random weights."""
    experiment, initial_model, vectors_model = start.experiment, start.initial_model, start.vectors_model
    init_name, model_config = experiment.init_from, experiment.model
    if init_name is None and run_directory.latest_step and "model.vocab_size" not in overridden_paths:
        tokenizer = load_tokenizer(run_directory.vocab_directory)
        return FinetuningInitialization(
            replace(experiment, model=replace(model_config, vocab_size=tokenizer.size)), tokenizer, None
        )
    if init_name is None and isinstance(model_config, LanguageEncoderConfig):
        passages = vocab_training.sample_passages(texts, vocab_training.SAMPLE_CHARACTER_COUNT)
        tokenizer = vocab_training.train_wordpiece(passages, model_config.vocab_size, cased=False, strip_accents=False)
        return FinetuningInitialization(
            replace(experiment, model=replace(model_config, vocab_size=tokenizer.size)), tokenizer, None
        )
    if init_name is None:
        require(isinstance(model_config, WordsConfig), "This recipe requires pre-trained weights. Pass --init.")
        return _initialize_from_words(experiment, texts, None, overridden_paths)

    if initial_model:
        return FinetuningInitialization(experiment, initial_model.tokenizer, initial_model)
    require(
        isinstance(model_config, WordsConfig),
        f"{init_name} holds word vectors. Fine-tune them with a recipe such as textcnn or lstm, or start a "
        f"{model_config.kind} model from them with `bertjax pretrain --init`.",
    )
    return _initialize_from_words(experiment, texts, vectors_model, overridden_paths)


def _initialize_from_words(
    experiment: Experiment, texts: Iterable[str], vectors_model: LoadedModel | None, overridden_paths: Collection[str]
) -> FinetuningInitialization:
    initial_model = initialize_word_model(
        experiment.model, texts, vectors_model, overridden_paths, experiment.train.seed
    )
    return FinetuningInitialization(
        replace(experiment, model=initial_model.config), initial_model.tokenizer, initial_model
    )


def is_head_compatible(head: HeadConfig, initial_model: LoadedModel | None) -> bool:
    """Return whether `initial_model` has a head of the same type and with the same label names, in any order."""
    initial_head = initial_model and initial_model.head
    signatures = [
        (config.form, config.problem, config.features, config.lstm_layers, config.lstm_width, sorted(config.labels))
        for config in (head, initial_head)
        if config
    ]
    return len(signatures) == 2 and signatures[0] == signatures[1]


def build_finetuning_params(
    trainer: Trainer, initialization: FinetuningInitialization, head: HeadConfig, bias_C: np.ndarray, seed: int
) -> PyTree:
    """Combine the initial model's parameters with new ones. `bias_C` is the initial bias of a new head."""
    initial_model = initialization.initial_model
    if initial_model is None:
        flat_params = flatten_dict(trainer.init_params(seed), sep="/") | {"head/bias": bias_C}
        return unflatten_dict(
            flat_params | initialization.experiment.model.compute_constant_params(initialization.tokenizer.tokens),
            sep="/",
        )

    reused_modules = ("encoder", "head", "mix", "reader") if is_head_compatible(head, initial_model) else ("encoder",)
    if initial_model.head:
        log_info(
            f"The head of {initial_model.name} is "
            + ("kept." if "head" in reused_modules else "for another task, so a new head is initialized.")
        )
    params = {"head/bias": bias_C} | flatten_dict(
        {k: v for k, v in initial_model.params.items() if k in reused_modules}, sep="/"
    )
    abstract_params = flatten_dict(trainer.abstract_state.params, sep="/")
    # Initialize these directly: `init_params` would compile the model's initializer and sample every weight.
    for index, name in enumerate(("head/kernel", "encoder/pooler/kernel", "encoder/pooler/bias", "mix")):
        if name in abstract_params and name not in params:
            shape, key = abstract_params[name].shape, jax.random.fold_in(jax.random.key(seed), index)
            params[name] = default_init(key, shape) if len(shape) > 1 else np.zeros(shape, np.float32)
    if abstract_params.keys() - params.keys():
        params = flatten_dict(trainer.init_params(seed), sep="/") | params
    return unflatten_dict({name: params[name] for name in abstract_params}, sep="/")
