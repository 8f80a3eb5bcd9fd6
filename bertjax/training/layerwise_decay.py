"""Encoder freezing, layer-wise learning-rate decay and gradual unfreezing."""

import re

import jax
import numpy as np

from bertjax.core.types import Array, PyTree
from bertjax.training.config import TrainConfig


def select_trainable_params(params: PyTree, config: TrainConfig) -> PyTree:
    return {name: subtree for name, subtree in params.items() if not (config.frozen and name == "encoder")}


def compute_layer_depths(params: PyTree) -> PyTree:
    """Each parameter's depth below the head (0). `encoder/embeddings` is deepest, followed by `encoder/layer_0`."""
    layer_indices = [int(name[6:]) for name in params.get("encoder", ()) if re.fullmatch(r"layer_\d+", name)]
    max_depth = max(layer_indices, default=-1) + 2
    depth_by_path = {("encoder", "embeddings"): max_depth} | {
        ("encoder", f"layer_{index}"): max_depth - 1 - index for index in layer_indices
    }
    return jax.tree.map_with_path(lambda path, _: depth_by_path.get(tuple(key.key for key in path[:2]), 0), params)


def compute_layerwise_learning_rates(
    config: TrainConfig, learning_rate: float, max_depth: int, completed_fraction: float
) -> Array:
    """The learning rate per depth after `completed_fraction` of the steps, or a scalar if it is uniform."""
    if config.layer_decay == 1 and not config.unfreeze:
        return np.float32(learning_rate)
    depths_N = np.arange(max_depth + 1)
    is_unfrozen_N = completed_fraction * max_depth >= config.unfreeze * depths_N
    return (learning_rate * config.layer_decay**depths_N * is_unfrozen_N).astype(np.float32)
