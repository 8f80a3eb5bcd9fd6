"""Opens a model from a run directory, a Hugging Face directory or the hub."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.core.hub import resolve_model_directory
from bertjax.core.log import log_info
from bertjax.core.metrics import find_direction
from bertjax.core.types import Module, PyTree
from bertjax.models.baselines.language_head import LanguageModel
from bertjax.models.config import HeadConfig, ModelConfig
from bertjax.models.heads import BertForPretraining
from bertjax.models.task_head import EncoderWithTaskHead
from bertjax.pretrained import sentence_transformers, tf_checkpoint
from bertjax.pretrained.headless import HeadlessEncoder
from bertjax.pretrained.hf_config import read_hf_config
from bertjax.pretrained.pooling import Pooling
from bertjax.pretrained.sentence_transformers import read_optional_json
from bertjax.pretrained.task_heads import OutputActivation, parse_head_config, parse_output_activation
from bertjax.pretrained.weights import read_weights
from bertjax.runs.run_directory import RunDirectory
from bertjax.tasks.config import PretrainingConfig
from bertjax.tasks.word_vectors.vectors import WordVectors
from bertjax.text.tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer
from bertjax.training.checkpoint_metadata import read_checkpoint_metadata

_TRAINING_RECORDS = ("trained_on.bin", "training_data.json")  # Optional. An export has them.
_CONFIG_FILE_PATTERNS = [
    "config.json",
    tf_checkpoint.TF_CONFIG_FILE,
    *TOKENIZER_FILES,
    *sentence_transformers.FILE_PATTERNS,
    *_TRAINING_RECORDS,
]
_MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".index", "pytorch_model.bin")


@dataclass
class LoadedModel:
    """A model's config and tokenizer. Weights are loaded lazily."""

    name: str
    config: Any  # An EncoderConfig; a ModelConfig unless the run is of a baseline.
    tokenizer: Tokenizer
    run: RunDirectory | None
    step: int | None = None  # The checkpoint to load. None means `run.selected_step`.
    directory: Path | None = None  # Contains a published model's config files.

    @cached_property
    def head(self) -> HeadConfig | None:
        """The task head's config, or None if the model has no task head."""
        if self.run:
            return getattr(self.run.read_experiment().task, "head", None)
        return parse_head_config(self._read_config_file("config.json"), self.name)

    @cached_property
    def output_activation(self) -> OutputActivation:
        """The activation of a regression head: some cross-encoders output a logit that needs a sigmoid."""
        if self.run or not self.head or (self.head.problem, self.head.output_count) != ("regression", 1):
            return "identity"
        return parse_output_activation(
            self._read_config_file("config.json"),
            self._read_config_file(sentence_transformers.SENTENCE_TRANSFORMERS_CONFIG_FILE),
            self.name,
        )

    @cached_property
    def params(self) -> PyTree:
        """The parameters of `build_module()`, in host memory. The encoder's are under "encoder"."""
        if self.run is None:
            return unflatten_dict(read_weights(self.name, self.config, self.head), sep="/")

        from bertjax.training.checkpoints import load_params  # Orbax takes a second to import.

        step, experiment = self.step or self.run.selected_step, self.run.read_experiment()
        params = load_params(self.run.checkpoint_directory, step, None)
        if not all(np.isfinite(leaf).all() for leaf in flatten_dict(params).values()):
            raise DataError(
                f"The weights of {self.run.root} at step {step:,} are not finite: the run diverged. Name an earlier "
                "checkpoint as RUN@STEP, or train again with a lower train.learning_rate."
            )
        if isinstance(experiment.task, PretrainingConfig) and experiment.task.pairs == "none":
            params.pop("nsp", None)  # This run did not train it.
            if not experiment.init_from:
                params["encoder"].pop("pooler", None)
        return params

    def with_params(self, params: PyTree) -> "LoadedModel":
        """Set parameters that are already in memory, and return `self`."""
        self.params = params
        return self

    @property
    def missing_modules(self) -> list[str]:
        """Which of "pooler", "masked-word head" and "next-sentence head" are not in `params`.

        An architecture that has no pooler lacks neither it nor the next-sentence head.
        """
        params, has_pooler = self.params, getattr(self.config, "pooler", False)
        is_missing = {
            "pooler": has_pooler and "pooler" not in params["encoder"],
            "masked-word head": "mlm" not in params,
            "next-sentence head": has_pooler and "nsp" not in params,
        }
        return [name for name in is_missing if is_missing[name]]

    @cached_property
    def pooling(self) -> Pooling:
        """The pooling of token vectors: from the sentence-transformers config, or else mean pooling."""
        if self.directory is None:
            return Pooling()
        return sentence_transformers.read_pooling(self.name, self.directory, self.config.width, self.tokenizer.cased)

    @cached_property
    def max_length(self) -> Any:
        """The intended maximum sequence length, or None. `config.longest` is the architectural limit."""
        if self.run:
            declared_length = getattr(self.run.read_experiment().task, "max_length", None) if self.head else None
        else:
            declared_length = sentence_transformers.read_max_length(self.directory) if self.directory else None
        return min(
            (
                int(length)
                for length in (declared_length, self.config.longest)
                if isinstance(length, int | float) and length > 0
            ),
            default=None,
        )

    def get_inference_config(self) -> Any:
        """Return a config that matches the loaded weights, with dtype and kernels chosen for the current device."""
        if not isinstance(self.config, ModelConfig):
            return self.config
        # BertForPretraining feeds a pooler to the next-sentence head, so it can have both or neither.
        pooler = "pooler" in self.params["encoder"] and ("nsp" in self.params or "mlm" not in self.params)
        return replace(self.config, pooler=pooler, dtype="auto", kernels="auto", remat=False)

    def build_module(self, config: Any = None) -> Module:
        """Build the Flax module for `params`, with the encoder of `config` (default: `get_inference_config()`)."""
        encoder = (config or self.get_inference_config()).build()
        if self.run and hasattr(task := self.run.read_experiment().task, "build_module"):
            return task.build_module(encoder)
        if self.head:
            return EncoderWithTaskHead(encoder, self.head)
        if hasattr(encoder, "compute_lm_logits"):
            return LanguageModel(encoder)
        return BertForPretraining(encoder) if "mlm" in self.params else HeadlessEncoder(encoder)

    def _read_config_file(self, name: str) -> dict[str, Any]:
        return read_optional_json(self.directory / name) if self.directory else {}


def _check_final_model(run: RunDirectory, name: str) -> None:
    config = run.read_experiment().train
    if not run.is_finished:
        raise DataError(
            f"The run {name} has not finished: its newest checkpoint is at step {run.latest_step:,} of "
            f"{config.steps:,}. It is still training, was interrupted, or diverged. Rerun its command to finish it, "
            f"or name an intermediate checkpoint, as in {name}@{run.selected_step}."
        )
    if metric := config.select:
        best = read_checkpoint_metadata(run.checkpoint_directory, run.latest_step).best
        is_inferred = best.step and best.higher_is_better is None
        if is_inferred and find_direction(metric) not in (None, best.get_recorded_direction(metric)):
            log_info(f"An earlier bertjax selected the worst {metric} of {name}. Rerun the run's command to reselect.")


def split_step(name: str) -> tuple[str, int | None]:
    """Split RUN@STEP into location and step. The step is None for any other `name`."""
    match = None if Path(name).expanduser().exists() else re.fullmatch(r"(.+)@([0-9]+)", name)
    return (match[1], int(match[2])) if match else (name, None)


def open_model(model: PathLike, *, allow_unfinished: bool = False) -> LoadedModel:
    """Open a model directory, a hub name, or a run's retained checkpoint such as runs/mini@2000.

    An unfinished run opens only at a named step, or with `allow_unfinished`.
    """
    name = os.fspath(model)
    if Path(name).expanduser().is_file() and not name.endswith(_MODEL_FILE_SUFFIXES):  # Word vectors, as text.
        vectors_config, tokenizer, params = WordVectors.from_file(Path(name).expanduser()).to_model()
        return LoadedModel(name, vectors_config, tokenizer, None).with_params(params)
    location, step = split_step(name)
    run = RunDirectory(location if is_remote(location) else resolve_model_directory(location, _CONFIG_FILE_PATTERNS))
    if run.is_run:
        if not run.latest_step:
            raise DataError(f"The run {location} has no checkpoint yet. Wait for one, or choose another model.")
        if step is not None and step not in (steps := run.checkpoint_steps):
            raise DataError(
                f"{location} has no checkpoint of step {step}. Available steps: {', '.join(map(str, steps))}."
            )
        if step is None and not allow_unfinished:
            _check_final_model(run, location)
        return LoadedModel(name, run.read_experiment().model, load_tokenizer(run.vocab_directory), run, step)
    if step is not None or is_remote(location):
        raise DataError(f"{location} is not a run directory. Only runs support @STEP and bucket URLs.")
    path = next((path for path in (run.config_path, run.path / tf_checkpoint.TF_CONFIG_FILE) if path.is_file()), None)
    if path is None:
        raise DataError(f"{name} has no config.json. Pass a run directory, a Hugging Face directory or a hub name.")
    config, tokenizer = read_hf_config(path), load_tokenizer(name)
    if tokenizer.size > config.vocab_size:
        raise DataError(
            f"The vocabulary of {name} has {tokenizer.size:,} tokens, but its embedding matrix has only "
            f"{config.vocab_size:,} rows. Use the vocabulary that the model was trained with."
        )
    return LoadedModel(name, config, tokenizer, None, directory=path.parent)
