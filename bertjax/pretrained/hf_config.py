"""Converts between `ModelConfig` and transformers' `config.json`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bertjax.core.config import from_dict, require
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.files import read_json
from bertjax.models.config import MODERNBERT_FIELDS, ROTARY_BASE, HeadConfig, ModelConfig
from bertjax.pretrained import openai_gpt
from bertjax.pretrained.task_heads import parse_head_config

_SIZE_FIELDS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "feed_forward_width": "intermediate_size",
    "max_positions": "max_position_embeddings",
}
_HF_FIELD_NAMES = {
    "bert": _SIZE_FIELDS
    | {"segments": "type_vocab_size", "norm_epsilon": "layer_norm_eps", "activation": "hidden_act"},
    "modernbert": _SIZE_FIELDS | {"norm_epsilon": "norm_eps", "activation": "hidden_activation"},
}
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "gelu_tanh": "gelu_pytorch_tanh"}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def _get_fixed_entries(config: ModelConfig, head: HeadConfig | None) -> dict[str, Any]:
    """Entries with no `ModelConfig` field, and the only values that bertjax supports for them."""
    if not config.pre_norm:
        return {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True}
    return {
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
        "decoder_bias": True,
        "tie_word_embeddings": True,
        # See `make_identity_head_transform`.
        "classifier_activation": "linear" if head else _ACTIVATIONS[config.activation],
        **({"classifier_pooling": "cls"} if head and not head.per_token else {}),
        "layer_types": [_LAYER_TYPES[config.get_attention_window(i) is not None] for i in range(config.layers)],
        "rope_parameters": {
            layer_type: {"rope_type": "default", "rope_theta": ROTARY_BASE} for layer_type in _LAYER_TYPES
        },
        "global_rope_theta": ROTARY_BASE,
        "local_rope_theta": ROTARY_BASE,
    }


def to_hf_config(config: ModelConfig, head: HeadConfig | None = None) -> dict[str, Any]:
    """The `config.json` for transformers. Raises if transformers has no equivalent architecture."""
    model_type = "modernbert" if config.pre_norm else "bert"
    required_fields = (
        MODERNBERT_FIELDS
        if config.pre_norm
        else {"positions": "learned", "gated": False, "biases": True, "window": None}
    )
    unsupported = [
        f"model.{name}={getattr(config, name)}"
        for name, value in required_fields.items()
        if getattr(config, name) != value
    ]
    unsupported += [f"model.kept_heads={config.kept_heads}"] * (config.live_heads < config.heads)
    unsupported += ["model.segments=0"] * (model_type == "bert" and not config.segments)
    require(
        not unsupported,
        f"transformers has no architecture with model.pre_norm={config.pre_norm} and {', '.join(unsupported)}. "
        "It can load models of the bert_*, bert_*_fast and bert_*_modern recipes.",
    )
    if head:
        has_hf_features = head.features == "published" or (head.features == "last" and head.per_token)
        require(
            has_hf_features and (head.per_token or config.pooler or config.pre_norm),
            f"transformers has no {head.form} head with task.head.features={head.features} and "
            f"model.pooler={config.pooler}. Add --encoder_only to export the encoder without it.",
        )
    entries = {
        hf_name: getattr(config, field) for field, hf_name in _HF_FIELD_NAMES[model_type].items()
    } | _get_fixed_entries(config, head)
    entries |= {"model_type": model_type, "intermediate_size": config.intermediate_size}
    entries[_HF_FIELD_NAMES[model_type]["activation"]] = _ACTIVATIONS[config.activation]
    if model_type == "modernbert":
        entries["local_attention"] = 2 * (config.window or config.max_positions)
        entries["global_attn_every_n_layers"] = config.global_every if config.window else 1
    return entries


def read_hf_config(path: Path) -> ModelConfig:
    entries = read_json(path)
    model_type = entries.get("model_type", "bert")
    if model_type == openai_gpt.MODEL_TYPE:
        return openai_gpt.parse_gpt_config(entries, path)
    if model_type not in _HF_FIELD_NAMES:
        raise DataError(
            f"{path} describes a model of type {model_type}. bertjax reads the types {' and '.join(_HF_FIELD_NAMES)}."
        )
    fields = {"activation": "gelu"} | {
        field: entries[name] for field, name in _HF_FIELD_NAMES[model_type].items() if name in entries
    }
    if missing := [name for field, name in _SIZE_FIELDS.items() if field not in fields]:
        raise DataError(
            f"{path} does not define {', '.join(missing)}. It should be a BERT configuration of transformers."
        )
    if fields["activation"] in ("gelu_new", "gelu_pytorch_tanh"):
        fields["activation"] = "gelu_tanh"
    try:
        config = from_dict(ModelConfig, fields)
    except ConfigError as error:
        raise DataError(f"{path} describes a model that bertjax cannot build: {error}") from None
    if model_type == "modernbert":
        config = replace(config, **MODERNBERT_FIELDS)
        if (global_interval := entries.get("global_attn_every_n_layers", 3)) > 1:
            config = replace(config, window=entries.get("local_attention", 128) // 2, global_every=global_interval)
    for name, value in _get_fixed_entries(config, parse_head_config(entries, str(path.parent))).items():
        if entries.get(name, value) != value:
            raise DataError(f"{path} has {name}={entries[name]}. bertjax can only build {name}={value}.")
    return config
