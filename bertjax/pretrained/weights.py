"""Loads pre-trained weights strictly: every tensor is validated by name and shape."""

import re

import numpy as np

from bertjax.core.errors import DataError
from bertjax.models.baselines.language_config import GptConfig
from bertjax.models.config import HeadConfig, ModelConfig
from bertjax.pretrained.convert import (
    FlatParams,
    build_weight_mappings,
    from_transformers,
    make_identity_head_transform,
)
from bertjax.pretrained.openai_gpt import convert_gpt_weights
from bertjax.pretrained.tensor_files import read_tensors

_OPTIONAL_MODULES = ("encoder/pooler/", "mlm/", "nsp/")  # A checkpoint may omit any of these entirely.
# Tied copies of other weights, which a checkpoint may omit.
_TIED_WEIGHTS = {
    "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "decoder.weight": "model.embeddings.tok_embeddings.weight",
}


def read_weights(model: str, config: ModelConfig, head: HeadConfig | None) -> FlatParams:
    """Flat float32 parameters from a directory or the hub. An optional module must be complete or absent."""
    if isinstance(config, GptConfig):
        return convert_gpt_weights(read_tensors(model), config, model, has_head=head is not None)
    tensors = {_normalize_tensor_name(name, config): tensor for name, tensor in read_tensors(model).items()}
    for tied_name, original in _TIED_WEIGHTS.items():
        if tied_name in tensors and not np.array_equal(
            tensors[tied_name], tensors.setdefault(original, tensors[tied_name])
        ):
            raise DataError(f"In {model}, {tied_name} differs from {original}. bertjax needs them tied, as in BERT.")

    mappings = build_weight_mappings(config, head)
    # A sequence-level head requires the pooler.
    for prefix in _OPTIONAL_MODULES if head is None or head.per_token else ():
        if not any(mapping.hf_name in tensors for mapping in mappings if mapping.bertjax_names[0].startswith(prefix)):
            mappings = [mapping for mapping in mappings if not mapping.bertjax_names[0].startswith(prefix)]
    advice = "Check that config.json and the weights belong together, or download the model again."
    if missing := [mapping.hf_name for mapping in mappings if mapping.hf_name not in tensors]:
        raise DataError(f"{model} lacks {_format_names(missing)}. {advice}")
    expected_names = {mapping.hf_name for mapping in mappings}
    encoder_names = [name for name in tensors if name.startswith(("bert.", "model.")) and not name.endswith("_ids")]
    if unexpected := [name for name in encoder_names if name not in expected_names]:
        raise DataError(f"{model} holds {_format_names(unexpected)}, for which its config.json has no place. {advice}")
    for mapping in mappings:
        name, tensor = mapping.hf_name, tensors[mapping.hf_name]
        if tensor.shape != mapping.shape:
            raise DataError(f"In {model}, {name} has shape {tensor.shape} and should have {mapping.shape}. {advice}")
        if not np.isfinite(tensor).all():
            raise DataError(f"In {model}, {name} holds values that are not finite. Use another checkpoint.")
        if not mapping.is_transposed:  # On a CPU, JAX would alias the mapped file, which may be overwritten.
            tensors[name] = tensor.copy()
    if head and config.pre_norm:
        for name, identity in make_identity_head_transform(tensors).items():
            if not np.array_equal(tensors.get(name, ()), identity):
                raise DataError(f"{model} has a trained {name} before its classifier. bertjax needs a linear head.")
    return from_transformers(config, tensors, head)


def _normalize_tensor_name(name: str, config: ModelConfig) -> str:
    """Rename the legacy gamma and beta, and add the prefix that a headless encoder's names lack."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    is_headless = re.match(r"(embeddings|encoder|pooler|layers|final_norm)\.", name)
    return ("model." if config.pre_norm else "bert.") + name if is_headless else name


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
