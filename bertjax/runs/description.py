"""Reads a model's type and head config for `finetune`, without importing JAX or loading weights."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from bertjax.core.errors import BertjaxError
from bertjax.core.files import PathLike, is_remote, read_json
from bertjax.core.hub import resolve_model_directory
from bertjax.models.baselines.language_config import GptConfig
from bertjax.models.config import EncoderConfig, HeadConfig
from bertjax.pretrained.task_heads import parse_head_config
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RunDirectory


class ModelDescription(NamedTuple):
    model: EncoderConfig | None = None  # A config of the model's type, for a run or a published GPT.
    head: HeadConfig | None = None


def read_saved_experiment(model: PathLike) -> Experiment | None:
    """Return the experiment of `model` if it names a run or RUN@STEP, else None."""
    name = os.fspath(model)
    runs = map(RunDirectory, dict.fromkeys((name, re.sub(r"@[0-9]+$", "", name))))
    return next((run.read_experiment() for run in runs if run.is_run and run.latest_step), None)


def read_description(model: PathLike, *, hub: bool) -> ModelDescription:
    """Describe `model`. If `hub` is true, its config.json may be downloaded."""
    name = os.fspath(model)
    if experiment := read_saved_experiment(name):
        return ModelDescription(experiment.model, getattr(experiment.task, "head", None))
    if not is_remote(name) and (hub or Path(name).expanduser().is_dir()):
        with contextlib.suppress(BertjaxError):  # `open_model` reports the error later.
            hf_config = read_json(resolve_model_directory(name, ["config.json"]) / "config.json")
            is_gpt = hf_config.get("model_type") == "openai-gpt"
            return ModelDescription(GptConfig() if is_gpt else None, parse_head_config(hf_config, name))
    return ModelDescription()
