"""The models before BERT: six for `finetune`, and two for `pretrain`. docs/baselines.md has their results."""

import math
from typing import Any

from bertjax.models.baselines import config as models
from bertjax.recipes.adaptive import AdaptiveRecipe, make_adaptive
from bertjax.runs.experiment import Experiment
from bertjax.tasks.finetuning.config import LabeledTaskConfig
from bertjax.tasks.word_vectors.config import GloveConfig, Word2VecConfig
from bertjax.training.config import TrainConfig


def _make_classifier_recipe(
    name: str, model: models.WordsConfig, epochs: int, learning_rate: float, head_dropout: float
) -> AdaptiveRecipe:
    experiment = Experiment(model=model, task=LabeledTaskConfig(max_length=512)).set(
        {"train.epochs": epochs, "train.batch_size": 64, "train.learning_rate": learning_rate}
        | {"train.warmup": 0.02, "train.bias_correction": True, "train.epsilon": 1e-8, "train.weight_decay": 0}
        | {"train.keep_checkpoints": 1, "task.head.dropout": head_dropout}
    )
    return make_adaptive(name, experiment)


XGBOOST = Experiment(
    model=models.BoostedTreesConfig(min_count=2),
    task=LabeledTaskConfig(max_length=512),
    train=TrainConfig(steps=100, learning_rate=0.5),
)
MLP = _make_classifier_recipe("mlp", models.MlpConfig(embedding_width=256, word_dropout=0.1), 6, 5e-3, 0.5)
TEXTCNN = _make_classifier_recipe("textcnn", models.TextCnnConfig(dropout=0.2, word_dropout=0.1), 6, 3e-3, 0.5)
LSTM = _make_classifier_recipe(
    "lstm", models.RecurrentConfig(embedding_width=128, dropout=0.3, word_dropout=0.1), 6, 8e-3, 0.4
)
GRU = make_adaptive("gru", LSTM.set({"model.cell": "gru"}))
RNN = make_adaptive("rnn", LSTM.set({"model.cell": "rnn"}))
ESIM = _make_classifier_recipe(
    "esim", models.EsimConfig(embedding_width=100, width=100, dropout=0.2, min_count=2), 5, 3e-3, 0.2
)


def scale_to_dataset_size(experiment: Experiment, example_count: int) -> dict[str, Any]:
    """Training from scratch needs several hundred steps, so a small dataset gets a smaller batch and more epochs."""
    train = experiment.train
    batch_size = train.batch_size if example_count >= 4000 else 16
    epochs = min(math.ceil(400 / math.ceil(example_count / batch_size)), 50)
    return {"train.batch_size": batch_size, "train.epochs": max(epochs, train.epochs or 0)}


_WORD_VECTORS_CONFIG = models.WordVectorsConfig(vocab_size=50_000, min_count=5, embedding_width=100)
# Each step updates the full embedding matrix, so these recipes use few steps with large batches.
_LARGE_BATCH_OVERRIDES = {
    **{"train.bias_correction": True, "train.epsilon": 1e-9, "train.weight_decay": 0, "train.clip_norm": None},
    **{"train.beta2": 0.99, "train.keep_checkpoints": 1},
}
WORD2VEC = Experiment(model=_WORD_VECTORS_CONFIG, task=Word2VecConfig()).set(
    _LARGE_BATCH_OVERRIDES | {"train.epochs": 2, "train.batch_size": 2048, "train.learning_rate": 0.02}
)
# The paper's x_max (`full_count`) of 100 is for billions of words. With millions, most words are undertrained.
GLOVE = Experiment(model=_WORD_VECTORS_CONFIG, task=GloveConfig(full_count=10)).set(
    _LARGE_BATCH_OVERRIDES
    | {"model.add_contexts": True, "train.epochs": 10, "train.batch_size": 2**17, "train.learning_rate": 0.05}
)
