from dataclasses import replace

import jax
import numpy as np
import pytest
from tiny_model import SMALL, build, packed_batch

from bertjax.core.errors import ConfigError
from bertjax.pretrained.hf_config import to_hf_config
from bertjax.runs.loading import LoadedModel
from bertjax.runs.pruning import prune_model


def test_pruned_model_matches_retained_layers_and_heads():
    full_config = replace(SMALL, layers=3, heads=4)
    params, tokens = build(full_config)[1], packed_batch(rows=2).inputs._replace(slots_BM=None)
    loaded_model = LoadedModel("whole", full_config, None, None).with_params(params)
    pruned = prune_model(
        loaded_model, replace(full_config, layers=2, kept_heads=3), ["model.layers", "model.kept_heads"]
    )
    actual = jax.jit(pruned.config.build().apply)({"params": pruned.params["encoder"]}, tokens)

    masked_params = jax.tree.map(np.copy, params["encoder"])
    for index in range(3):
        masked_params[f"layer_{index}"]["attention"]["out"]["kernel"][24:] = 0
    expected = jax.jit(full_config.build().apply)({"params": masked_params}, tokens)
    np.testing.assert_allclose(actual.tokens_BLD, expected.layers_BLD[2], atol=1e-5)
    assert "layer_2" not in pruned.params["encoder"]
    assert prune_model(loaded_model, replace(full_config, layers=2), overridden_paths=[]) is loaded_model
    with pytest.raises(ConfigError, match="kept_heads=3"):
        to_hf_config(pruned.config)
