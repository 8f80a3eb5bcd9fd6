"""Builds the dataset of each pre-training stage. Does not import JAX, so that `inspect` starts quickly."""

from collections.abc import Sequence

from bertjax.core.types import Stage
from bertjax.data.rows import Rows
from bertjax.data.store import Store
from bertjax.models.config import ModelConfig
from bertjax.tasks.config import PretrainingConfig


def make_stages(
    stores: Sequence[Store], config: PretrainingConfig, model_config: ModelConfig, weights: Sequence[float] | None
) -> list[Stage]:
    stages = []
    for stage in config.list_stages():
        stage_config = config.get_stage_config(stage)
        batch_scale = stage.tokens * config.max_length / stage_config.max_length
        flops = model_config.compute_flops_per_token(stage_config.max_length, stage_config.masking.rate)
        stages.append(Stage(stage.start, Rows(stores, stage_config, weights=weights), batch_scale, flops))
    return stages
