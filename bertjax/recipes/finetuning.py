"""Fine-tuning recipes, and their model- and task-dependent defaults. docs/finetuning.md has their results."""

import math
from typing import Any

from bertjax.models.config import ModelConfig
from bertjax.recipes.adaptive import make_adaptive
from bertjax.runs.experiment import Experiment
from bertjax.tasks.finetuning.config import LabeledTaskConfig

# Devlin et al. 2019, appendix A.3, with the optimizer as released. The architecture comes from the model.
FINETUNE_PAPER = make_adaptive(
    "finetune_paper",
    Experiment(task=LabeledTaskConfig()).set(
        {"train.epochs": 3, "train.batch_size": 32, "train.learning_rate": 2e-5, "train.warmup": 0.1}
        | {"train.keep_checkpoints": 1}
    ),
)
# The default recipe; see `compute_default_overrides`. Without bias correction, a short run's updates are too large.
FINETUNE = make_adaptive("finetune", FINETUNE_PAPER.set({"train.bias_correction": True, "train.learning_rate": 4e-5}))

_PAPER_TASK_OVERRIDES: dict[str, dict[str, Any]] = {  # Sections 4.2 to 4.4.
    "squad": {"train.learning_rate": 5e-5},
    "squad2": {"train.learning_rate": 5e-5, "train.batch_size": 48, "train.epochs": 2},
    "swag": {"train.batch_size": 16},
}
_MAX_LENGTH_BY_TASK = {"squad": 384, "squad2": 384, "classify": 512}
MIN_STEPS = 350  # With fewer steps, the variance across seeds is high.
STEPS_PER_LABEL = 25
MAX_EPOCHS = 20


def compute_paper_overrides(experiment: Experiment, example_count: int) -> dict[str, Any]:
    """Return the task-specific overrides of `FINETUNE_PAPER`."""
    task = experiment.task
    max_length = min(_MAX_LENGTH_BY_TASK.get(task.name, task.max_length), experiment.model.longest or math.inf)
    return {"task.max_length": max_length} | _PAPER_TASK_OVERRIDES.get(task.name, {})


def compute_default_overrides(experiment: Experiment, example_count: int) -> dict[str, Any]:
    """Return the overrides of `FINETUNE`.

    Smaller models get a higher learning rate. Small datasets and large label sets get more epochs.
    """
    model, task, train = experiment.model, experiment.task, experiment.train
    batch_size = train.batch_size if example_count >= 2000 else 16
    steps = max(MIN_STEPS, STEPS_PER_LABEL * len(task.head.labels))
    epochs = math.ceil(steps / math.ceil(example_count / batch_size))
    # Fits the best learning rates for Large (2e-5), Base and the smallest models of Turc et al. 2019 (3e-4 and up).
    relative_size = model.layers * model.width / (12 * 768) if isinstance(model, ModelConfig) else 1
    learning_rate = min(train.learning_rate / relative_size**0.65, 1e-3)
    overrides = {
        "task.max_length": compute_paper_overrides(experiment, example_count)["task.max_length"],
        "train.batch_size": batch_size,
        "train.epochs": min(max(epochs, 2 if task.head.form == "spans" else 3), MAX_EPOCHS),
        "train.learning_rate": float(f"{learning_rate:.1g}"),
    }
    if train.frozen:
        overrides |= {"train.learning_rate": 5e-3, "model.dropout": 0, "model.attention_dropout": 0}
    return overrides
