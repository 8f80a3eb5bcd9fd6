"""Pre-training recipes. Each shows only what differs from its parent; docs/recipes.md has their results."""

from bertjax.models.config import MODERNBERT_FIELDS
from bertjax.runs.experiment import Experiment

LONG_SEQUENCE_STAGE = {"start": 0.9, "set": ["task.max_length=512"]}


def _make_size_overrides(layers: int, width: int) -> dict[str, int]:
    return {"model.layers": layers, "model.width": width, "model.heads": width // 64}


def _make_schedule_overrides(steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
    return {"train.steps": steps, "train.batch_size": batch_size, "train.learning_rate": learning_rate}


# Devlin et al. 2019, appendix A.2: a million steps of 131,072 tokens, as 1024 x 128 and, for the last tenth, 256 x 512.
BERT_BASE = Experiment().set({"task.stages": [LONG_SEQUENCE_STAGE]})
BERT_LARGE = BERT_BASE.set(_make_size_overrides(24, 1024))

# The model sizes of Turc et al. 2019, with the same procedure, fewer steps and higher learning rates.
# Without bias correction, Adam's early updates are up to six times too large, which diverges at these learning rates.
_HIGH_LEARNING_RATE_OVERRIDES = {"train.warmup": 0.1, "train.bias_correction": True}
BERT_MEDIUM = BERT_BASE.set(
    _make_size_overrides(8, 512) | _make_schedule_overrides(200_000, 256, 5e-4) | _HIGH_LEARNING_RATE_OVERRIDES
)
BERT_SMALL = BERT_MEDIUM.set(_make_size_overrides(4, 512) | _make_schedule_overrides(100_000, 256, 5e-4))
BERT_MINI = BERT_SMALL.set(
    _make_size_overrides(4, 256) | _make_schedule_overrides(100_000, 128, 1e-3) | {"task.stages": []}
)
BERT_TINY = BERT_MINI.set(_make_size_overrides(2, 128) | _make_schedule_overrides(20_000, 32, 1e-3))

# These overrides keep the checkpoint compatible with standard BERT.
_FAST_OVERRIDES = {
    **{"model.position_start": "neighbours", "model.dropout": 0, "model.attention_dropout": 0},
    **{"task.frequency_bias": True, "train.max_epochs": 40},
    **{"train.optimizer": "muon", "train.beta2": 0.98, "train.bias_correction": True},
    **{"train.warmup": 0.05, "train.decay": 0.6},
}
_DECAYING_MASK_RATE_STAGES = [{"start": 0, "set": ["task.masking.rate=0.3"]}, {"start": 0.8}]
_SHORT_SEQUENCE_OVERRIDES = _FAST_OVERRIDES | {"task.stages": _DECAYING_MASK_RATE_STAGES}
_LONG_SEQUENCE_OVERRIDES = _FAST_OVERRIDES | {"task.stages": [_DECAYING_MASK_RATE_STAGES[0], LONG_SEQUENCE_STAGE]}
BERT_LARGE_FAST = BERT_LARGE.set(_LONG_SEQUENCE_OVERRIDES | _make_schedule_overrides(250_000, 1024, 6e-4))
BERT_BASE_FAST = BERT_BASE.set(_LONG_SEQUENCE_OVERRIDES | _make_schedule_overrides(250_000, 512, 1e-3))
BERT_MEDIUM_FAST = BERT_MEDIUM.set(_LONG_SEQUENCE_OVERRIDES | _make_schedule_overrides(50_000, 256, 2e-3))
BERT_SMALL_FAST = BERT_SMALL.set(_LONG_SEQUENCE_OVERRIDES | _make_schedule_overrides(50_000, 256, 2e-3))
BERT_MINI_FAST = BERT_MINI.set(_SHORT_SEQUENCE_OVERRIDES | _make_schedule_overrides(50_000, 128, 2e-3))
BERT_TINY_FAST = BERT_TINY.set(_SHORT_SEQUENCE_OVERRIDES | _make_schedule_overrides(20_000, 64, 2e-3))


def _make_modern_recipe(fast_recipe: Experiment) -> Experiment:
    """Use ModernBERT's architecture. The intermediate size shrinks to offset the parameters of the gate matrix."""
    intermediate_size = round(fast_recipe.model.intermediate_size * 2 / 3 / 128) * 128
    model_overrides = {f"model.{name}": value for name, value in MODERNBERT_FIELDS.items()} | {
        "model.feed_forward_width": intermediate_size
    }
    return fast_recipe.set(
        model_overrides | {"task.pairs": "none", "train.learning_rate": 1.5 * fast_recipe.train.learning_rate}
    )


BERT_LARGE_MODERN = _make_modern_recipe(BERT_LARGE_FAST)
BERT_BASE_MODERN = _make_modern_recipe(BERT_BASE_FAST)
BERT_MEDIUM_MODERN = _make_modern_recipe(BERT_MEDIUM_FAST)
BERT_SMALL_MODERN = _make_modern_recipe(BERT_SMALL_FAST)
BERT_MINI_MODERN = _make_modern_recipe(BERT_MINI_FAST)
BERT_TINY_MODERN = _make_modern_recipe(BERT_TINY_FAST)

# Sun et al. 2019: BERT-Base, masking single words, then phrases, then entities.
ERNIE = BERT_BASE.set(
    {
        "task.masking.unit": "word",
        "task.stages": [
            {"start": 0.3, "set": ["task.masking.unit=phrase"]},
            {"start": 0.6, "set": ["task.masking.unit=entity"]},
            {"start": 0.9, "set": ["task.masking.unit=entity", "task.max_length=512"]},
        ],
    }
)

# For --init: a low learning rate limits catastrophic forgetting. The architecture comes from the model.
CONTINUED = Experiment().set(
    _make_schedule_overrides(100_000, 64, 5e-5)
    | {"train.max_epochs": 10, "train.warmup": 0.06, "train.bias_correction": True}
)

# The demo, which trains on the standard library's docstrings.
DEMO = BERT_TINY_FAST.set(
    {"model.vocab_size": 2048, "task.max_length": 32, "task.masking.rate": 0.3, "task.stages": []}
    | _make_schedule_overrides(10_000, 32, 3e-3)
)
