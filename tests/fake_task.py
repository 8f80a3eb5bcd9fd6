"""A regression task that compiles quickly, for testing the training loop without a real model."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from bertjax.core.types import Batch, Stage
from bertjax.models.config import EncoderConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train import run_training
from bertjax.tasks.config import TaskConfig
from bertjax.training.config import TrainConfig

LEVELS = ("embeddings", "layer_0", "layer_1")


class Stack(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x):
        for name in LEVELS:
            x = jnp.tanh(
                nn.Dense(self.width, name=name, kernel_init=lambda _, shape, *__: jnp.eye(*shape) + 1 / shape[0])(x)
            )
        return x


class Headed(nn.Module):
    encoder: nn.Module

    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(1, name="head", kernel_init=nn.initializers.ones)(self.encoder(x))[:, 0]


@dataclass(frozen=True, kw_only=True)
class ToyModel(EncoderConfig):
    width: int = 8

    def build(self):
        return Stack(self.width)


@dataclass(frozen=True, kw_only=True)
class ToyConfig(TaskConfig):
    pass


class Points:
    fingerprint = "points"

    def __len__(self):
        return 64

    def batch(self, seed, start, size, rows=slice(None)):
        x = np.sin(np.arange(start, start + size)[rows, None] * np.arange(1, 5) + seed).astype(np.float32)
        return Batch(x, {"y": x.sum(1)}, {"y": np.ones(len(x), np.float32)})

    def count_tokens(self, batch):
        return len(batch.inputs)


class Toy:
    """`script` lists the metric "merit" of successive evaluations. A callable entry is called for its value."""

    def __init__(self, script=(), dataset=None, ramp=1.0):
        self.script, self.dataset, self.ramp = list(script), dataset or Points(), ramp

    def stages(self):
        return [Stage(0, self.dataset, self.ramp), Stage(0.5, self.dataset)]

    def held_out(self, batch_size):
        return [Points().batch(9, 0, 6)]

    def model(self, encoder):
        return Headed(encoder)

    def losses(self, outputs, batch):
        return {"y": (outputs - batch.targets["y"]) ** 2}

    def measure(self, outputs, batch):
        return self.losses(outputs, batch)["y"]

    def score(self, measured):
        merit = self.script.pop(0) if self.script else 0.0
        loss = float(np.mean([errors for errors, _ in measured]))
        return {"y_loss": loss, "merit": merit() if callable(merit) else merit}


def train_toy(workdir, task=None, options=(), width=8, **train_overrides):
    config = TrainConfig(
        **{"steps": 6, "batch_size": 8, "learning_rate": 0.03, "warmup": 0, "log_every": 1} | train_overrides
    )
    run_directory = RunDirectory(workdir)
    with run_directory.acquire_run_lock():
        return run_training(
            Experiment(model=ToyModel(width=width), task=ToyConfig(), train=config),
            task or Toy(),
            run_directory,
            **{"data": {"points": 1}, "make_initial_params": lambda trainer: trainer.init_params(0), "plot": False}
            | dict(options),
        )
