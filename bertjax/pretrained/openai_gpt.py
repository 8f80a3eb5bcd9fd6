"""Reads OpenAI GPT's config and weights in the format of transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.core.config import from_dict
from bertjax.core.errors import ConfigError, DataError
from bertjax.models.baselines.language_config import GptConfig
from bertjax.models.initializers import INIT_STDDEV
from bertjax.pretrained.convert import FlatParams

MODEL_TYPE = "openai-gpt"
ADDED_TOKEN_COUNT = 4  # Rows for [PAD], [CLS], [SEP] and [MASK], which the published embedding matrix lacks.
_SIZE_FIELDS = {"layers": "n_layer", "width": "n_embd", "heads": "n_head", "max_positions": "n_positions"}
_HF_FIELD_NAMES = _SIZE_FIELDS | {"vocab_size": "vocab_size", "norm_epsilon": "layer_norm_epsilon", "activation": "afn"}


def parse_gpt_config(hf_config: Mapping[str, Any], path: Path) -> GptConfig:
    fields = {field: hf_config[hf_name] for field, hf_name in _HF_FIELD_NAMES.items() if hf_name in hf_config}
    if fields.get("activation") == "gelu":  # For this model, transformers means the tanh form.
        fields["activation"] = "gelu_tanh"
    try:
        return from_dict(
            GptConfig, fields | {"vocab_size": from_dict(GptConfig, fields).vocab_size + ADDED_TOKEN_COUNT}
        )
    except ConfigError as error:
        raise DataError(f"{path} describes a model that bertjax cannot build: {error}") from None


def convert_gpt_weights(tensors: FlatParams, config: GptConfig, model: str, *, has_head: bool) -> FlatParams:
    if has_head:
        raise DataError(f"{model} is a GPT with a task head of transformers. bertjax reads the language model alone.")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    hidden_size, intermediate_size = config.width, config.intermediate_size
    advice = "Check that config.json and the weights belong together, or download the model again."

    def pop_tensor(name: str, *shape: int) -> np.ndarray:
        if name not in tensors or tensors[name].shape != shape or not np.isfinite(tensors[name]).all():
            raise DataError(f"{model} has no finite {name} of shape {shape}. {advice}")
        return tensors.pop(name)

    # As in the paper, the embeddings of the added tokens are randomly initialized.
    added_embeddings = (
        np.random.default_rng(0).normal(0, INIT_STDDEV, (ADDED_TOKEN_COUNT, hidden_size)).astype(np.float32)
    )
    params = {
        "embeddings/words": np.concatenate(
            [pop_tensor("tokens_embed.weight", config.vocab_size - ADDED_TOKEN_COUNT, hidden_size), added_embeddings]
        ),
        "embeddings/positions": pop_tensor("positions_embed.weight", config.max_positions, hidden_size),
    }
    for index in range(config.layers):
        for hf_name, names, input_size, output_size in (
            ("attn.c_attn", ("attention/query", "attention/key", "attention/value"), hidden_size, 3 * hidden_size),
            ("attn.c_proj", ("attention/out",), hidden_size, hidden_size),
            ("mlp.c_fc", ("feed_forward/up",), hidden_size, intermediate_size),
            ("mlp.c_proj", ("feed_forward/down",), intermediate_size, hidden_size),
        ):
            kernels = np.split(pop_tensor(f"h.{index}.{hf_name}.weight", input_size, output_size), len(names), axis=1)
            biases = np.split(pop_tensor(f"h.{index}.{hf_name}.bias", output_size), len(names))
            for name, kernel, bias in zip(names, kernels, biases, strict=True):
                params |= {f"layer_{index}/{name}/kernel": kernel, f"layer_{index}/{name}/bias": bias}
        for hf_name, name in (("ln_1", "attention_norm"), ("ln_2", "feed_forward_norm")):
            params[f"layer_{index}/{name}/scale"] = pop_tensor(f"h.{index}.{hf_name}.weight", hidden_size)
            params[f"layer_{index}/{name}/bias"] = pop_tensor(f"h.{index}.{hf_name}.bias", hidden_size)
    # attn.bias is the causal mask.
    if unexpected := [name for name in tensors if name.startswith("h.") and not name.endswith(".attn.bias")]:
        raise DataError(f"{model} holds {unexpected[0]}, for which its config.json has no place. {advice}")
    return {f"encoder/{name}": tensor for name, tensor in params.items()}
