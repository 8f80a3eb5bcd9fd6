"""Reads and writes the sentence-transformers files that accompany an encoder."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bertjax.core.errors import BertjaxError, DataError
from bertjax.core.files import read_json, write_json
from bertjax.core.hub import has_file
from bertjax.pretrained.pooling import ACTIVATIONS, POOLING_MODES, Pooling, Projection
from bertjax.pretrained.tensor_files import SAFETENSORS_FILE, read_tensors
from bertjax.text.base import TOKENIZER_CONFIG_FILE

MODULES_FILE, SENTENCE_BERT_CONFIG_FILE, SENTENCE_TRANSFORMERS_CONFIG_FILE = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
FILE_PATTERNS = [MODULES_FILE, SENTENCE_BERT_CONFIG_FILE, SENTENCE_TRANSFORMERS_CONFIG_FILE, "[0-9]_*/config.json"]
# Older files have a flag for each mode, and concatenate the enabled modes in this order.
_LEGACY_MODE_FLAGS = {
    **{"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens"},
    **{"weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken"},
}
# Activations that PyTorch defines outside torch.nn.modules.activation.
_TORCH_MODULE_PATHS = {"Identity": "torch.nn.modules.linear"}


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if has_file(path) else {}


def read_max_length(directory: Path) -> Any:
    """`max_seq_length` of sentence-transformers, or else the tokenizer's `model_max_length`, or None."""
    architectures = read_optional_json(directory / "config.json").get("architectures") or [""]
    # Only embedders and cross-encoders have the file, so other models open from a cache that cannot rule it out.
    may_have_file = "For" not in architectures[0] or architectures[0].endswith("ForSequenceClassification")
    settings = (
        read_optional_json(directory / SENTENCE_BERT_CONFIG_FILE)
        if may_have_file or (directory / SENTENCE_BERT_CONFIG_FILE).is_file()
        else {}
    )
    return settings.get("max_seq_length") or read_optional_json(directory / TOKENIZER_CONFIG_FILE).get(
        "model_max_length"
    )


def read_pooling(model: str, directory: Path, hidden_size: int, cased: bool) -> Pooling:
    """The pooling of `model`, whose config files are in `directory`. Defaults to mean pooling."""
    if not has_file(directory / MODULES_FILE):
        return Pooling()
    if read_optional_json(directory / SENTENCE_BERT_CONFIG_FILE).get("do_lower_case") and cased:
        raise DataError(
            f"{directory / SENTENCE_BERT_CONFIG_FILE} lower-cases text for a cased tokenizer, "
            "which bertjax does not support."
        )
    prompts = read_optional_json(directory / SENTENCE_TRANSFORMERS_CONFIG_FILE)
    if (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")):
        raise DataError(
            f"{directory / SENTENCE_TRANSFORMERS_CONFIG_FILE} puts a prompt before every text, which bertjax does not. "
            "In a copy of the model, set default_prompt_name to null, and begin each text with the prompt."
        )
    try:
        return _read_modules(model, directory, hidden_size)
    except BertjaxError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"Cannot parse {directory / MODULES_FILE} ({error!r}). Download or copy the model again."
        ) from None


def _read_module_config(directory: Path) -> dict[str, Any]:
    if not has_file(directory / "config.json"):
        raise DataError(f"{directory} lacks config.json, which {MODULES_FILE} needs. Download or copy the model again.")
    return read_json(directory / "config.json")


def _read_modules(model: str, directory: Path, hidden_size: int) -> Pooling:
    modules = json.loads((directory / MODULES_FILE).read_bytes())
    module_types = [module["type"].rpartition(".")[2] for module in modules]
    if module_types == ["Transformer"]:  # A cross-encoder.
        return Pooling()
    normalize = module_types[-1] == "Normalize"
    dense_modules = modules[2 : len(modules) - normalize]
    if module_types != ["Transformer", "Pooling", *["Dense"] * len(dense_modules), *["Normalize"] * normalize]:
        raise DataError(
            f"{directory / MODULES_FILE} lists {', '.join(module_types)}. bertjax supports Transformer and Pooling, "
            "then any Dense modules, then Normalize."
        )
    settings = _read_module_config(directory / modules[1]["path"])
    modes = settings.get("pooling_mode") or [
        mode for mode, flag in _LEGACY_MODE_FLAGS.items() if settings.get(f"pooling_mode_{flag}")
    ]
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not modes or not set(modes) <= set(POOLING_MODES):
        raise DataError(f"{directory} pools by {', '.join(modes) or 'nothing'}. Supported: {', '.join(POOLING_MODES)}.")

    include_prompt = settings.get("include_prompt", True)

    projections, input_size = [], hidden_size * len(modes)
    for path in (module["path"] for module in dense_modules):
        settings, tensors = _read_module_config(directory / path), read_tensors(model, path)
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ACTIVATIONS:
            raise DataError(f"{directory / path} ends in {activation}. Supported: {', '.join(ACTIVATIONS)}.")
        if settings.get("use_residual") or settings.get("module_input_name") not in (None, "sentence_embedding"):
            raise DataError(f"{directory / path} has use_residual or a module_input_name, which is not supported.")
        weight_OI = tensors["linear.weight"]
        if weight_OI.shape[1:] != (input_size,):
            raise DataError(
                f"In {directory / path}, linear.weight has shape {weight_OI.shape}, for {input_size} inputs."
            )
        input_size = len(weight_OI)
        bias_O = tensors["linear.bias"] if settings.get("bias", True) else np.zeros(input_size, np.float32)
        projections.append(Projection(weight_OI.T, bias_O, activation))
    return Pooling(modes, tuple(projections), normalize, include_prompt)


def write_pooling(directory: Path, pooling: Pooling, hidden_size: int, max_length: int, source: Path) -> None:
    """Use the legacy format where possible, since every version reads it. Prompts are copied from `source`."""
    modes: dict[str, Any] = {f"pooling_mode_{flag}": mode in pooling.modes for mode, flag in _LEGACY_MODE_FLAGS.items()}
    if pooling.modes != tuple(mode for mode in POOLING_MODES if mode in pooling.modes):
        modes = {"pooling_mode": pooling.modes}
    module_types = ["Transformer", "Pooling", *["Dense"] * len(pooling.projections), *["Normalize"] * pooling.normalize]
    paths = [f"{index}_{module_type}" if index else "" for index, module_type in enumerate(module_types)]
    for path in paths[1:]:
        (directory / path).mkdir()
    prompts = {"include_prompt": False} if not pooling.include_prompt else {}
    write_json(directory / paths[1] / "config.json", {"word_embedding_dimension": hidden_size} | modes | prompts)
    for path, (kernel_IO, bias_O, activation) in zip(paths[2:], pooling.projections, strict=False):
        function = f"{_TORCH_MODULE_PATHS.get(activation, 'torch.nn.modules.activation')}.{activation}"
        settings = {"in_features": len(kernel_IO), "out_features": len(bias_O), "activation_function": function}
        write_json(directory / path / "config.json", settings | {"bias": True})
        tensors = {"linear.weight": np.ascontiguousarray(kernel_IO.T), "linear.bias": bias_O}
        (directory / path / SAFETENSORS_FILE).write_bytes(safetensors.numpy.save(tensors))
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module_type}"}
        for index, (path, module_type) in enumerate(zip(paths, module_types, strict=True))
    ]
    write_json(directory / MODULES_FILE, modules)
    write_json(directory / SENTENCE_BERT_CONFIG_FILE, {"max_seq_length": max_length, "do_lower_case": False})
    if has_file(source / SENTENCE_TRANSFORMERS_CONFIG_FILE):
        shutil.copyfile(source / SENTENCE_TRANSFORMERS_CONFIG_FILE, directory / SENTENCE_TRANSFORMERS_CONFIG_FILE)
