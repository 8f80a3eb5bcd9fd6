"""Prunes a trained BERT to its lowest layers and the first attention heads of each."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from bertjax.core.log import log_info
from bertjax.runs.loading import LoadedModel


def prune_model(loaded_model: LoadedModel, requested_config: Any, overridden_paths: Collection[str]) -> LoadedModel:
    """Prune `loaded_model` if the user overrode model.layers or model.kept_heads with a smaller value."""
    original = loaded_model.config
    if not (original.is_bert and requested_config.is_bert):
        return loaded_model
    layer_count = (
        min(original.layers, requested_config.layers) if "model.layers" in overridden_paths else original.layers
    )
    prunes_heads = (
        "model.kept_heads" in overridden_paths
        and (requested_config.kept_heads or original.heads) <= original.live_heads
    )
    config = replace(
        original, layers=layer_count, kept_heads=requested_config.kept_heads if prunes_heads else original.kept_heads
    )
    if config == original:
        return loaded_model
    log_info(
        f"Keeping {layer_count} of the {original.layers} layers of {loaded_model.name}, and {config.live_heads} "
        "heads in each."
    )

    head_slice, pruned_layers = (
        slice(config.all_head_size),
        {f"layer_{index}" for index in range(layer_count, original.layers)},
    )
    flat_params = {
        path: leaf for path, leaf in flatten_dict(loaded_model.params).items() if pruned_layers.isdisjoint(path)
    }
    for path, leaf in flat_params.items():
        if path[-3:] == ("attention", "out", "kernel"):
            flat_params[path] = leaf[head_slice]
        elif {"query", "key", "value"} & set(path):
            flat_params[path] = leaf[..., head_slice]
    flat_params.pop(("mix",), None)  # The layer-mixing weights include pruned layers.
    return replace(loaded_model, config=config).with_params(unflatten_dict(flat_params))
