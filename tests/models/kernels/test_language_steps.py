"""The language models' training steps, lowered for an H100. Causal attention must not use the fused kernel."""

from unittest import mock

import jax
import numpy as np
import pytest

from bertjax.core.types import Tokens
from bertjax.models import kernels
from bertjax.models.baselines.language_head import TranslationInputs
from bertjax.models.kernels.hopper import attention
from bertjax.recipes.lookup import find_recipe
from bertjax.tasks.translation import smoothed_cross_entropy


def select_hopper_backend(name, dtype):
    return kernels.Backend("plain" if name == "plain" else "pallas", is_gpu=True)


@pytest.mark.parametrize(("recipe", "attention_kernels"), [("gpt", 0), ("transformer", 1), ("elmo", 0), ("ulmfit", 0)])
def test_only_transformer_encoder_uses_fused_attention_kernel(recipe, attention_kernels):
    has_blocks = recipe in ("gpt", "transformer")
    experiment = find_recipe(recipe).set({"model.layers": 1} | ({"model.dtype": "bfloat16"} if has_blocks else {}))
    model, ones_BL = experiment.task.build_module(experiment.model.build()), np.ones((4, 64), np.int32)
    tokens = Tokens(ones_BL, ones_BL, ones_BL, ones_BL, ones_BL[:, :1])
    inputs = TranslationInputs(tokens, tokens) if recipe == "transformer" else tokens

    def compute_loss(params, key):
        outputs = model.apply(params, inputs, train=True, rngs={"dropout": key})
        return sum(
            smoothed_cross_entropy(logits, ones_BL, 0.1).sum() for logits in getattr(outputs, "logits", [outputs])
        )

    with mock.patch.object(kernels, "select_backend", select_hopper_backend):
        params = jax.eval_shape(model.init, jax.random.key(0), inputs)
        with mock.patch.object(attention, "flash_attention", wraps=attention.flash_attention) as mock_attention:
            traced = jax.jit(jax.grad(compute_loss)).trace(params, jax.random.key(0))
    assert mock_attention.call_count == attention_kernels
    assert ("@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == has_blocks
