"""Time the training step of TextCNN and the recurrent models against eager PyTorch, on one device and in one run.

    python experiments/baseline_speed.py textcnn:20 lstm:20 lstm:100

A case is RECIPE:MAX_LENGTH. Both libraries use the same length-bucketed batches, architecture, dropout, gradient
clipping and Adam. PyTorch pads to each batch's longest text and masks the pooling; its LSTM also runs over the padding,
which is faster than packing. Prints one JSON line per case.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable

import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch
from torch import nn

from bertjax.core.types import Batch
from bertjax.data.labeled.examples import TextExample
from bertjax.models.config import HeadConfig
from bertjax.models.task_head import EncoderWithTaskHead
from bertjax.recipes import baselines
from bertjax.runs.experiment import Experiment
from bertjax.tasks.finetuning.batches import LabeledDataset
from bertjax.tasks.finetuning.losses import compute_task_losses
from bertjax.tasks.finetuning.prediction import make_processor
from bertjax.text.word_level import make_word_tokenizer
from bertjax.training.input_pipeline import pad_and_shard_batch
from bertjax.training.sharding import DeviceMesh
from bertjax.training.trainer import Trainer

WORDS, CLASSES = 5000, 150  # About CLINC150's.


class Peer(nn.Module):
    def __init__(self, recipe: Experiment) -> None:
        super().__init__()
        config, width = recipe.model, recipe.model.embedding_width
        self.words = nn.Embedding(config.vocab_size, width)
        self.drop, self.head_drop = nn.Dropout(config.dropout), nn.Dropout(recipe.task.head.dropout)
        self.is_cnn = config.kind == "textcnn"
        if self.is_cnn:
            self.layers = nn.ModuleList(
                nn.Conv1d(width, config.maps, kernel_size, padding=kernel_size // 2) for kernel_size in config.windows
            )
        else:
            self.layers = getattr(nn, config.cell.upper())(width, config.width, bidirectional=True, batch_first=True)
        self.head = nn.Linear(len(config.windows) * config.maps if self.is_cnn else 2 * config.width, CLASSES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.drop(self.words(ids))
        if self.is_cnn:
            x = torch.cat([layer(x.mT)[..., : ids.shape[1]] for layer in self.layers], 1).relu().mT
        else:
            x = self.layers(x)[0]
        return self.head(self.head_drop(x.masked_fill(ids[..., None] == 0, -1e9).max(1).values))


def torch_epoch(recipe: Experiment, batches: list[Batch]) -> Callable[[], None]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model = Peer(recipe).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    arrays = [
        (batch.inputs.ids_BL[:, : batch.inputs.positions_BL.max() + 1], batch.targets["label"]) for batch in batches
    ]
    tensors = [[torch.tensor(array, dtype=torch.int64, device=device) for array in pair] for pair in arrays]

    def run_epoch() -> None:
        for ids, labels in tensors:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids), labels[:, 0])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
        loss.item()

    return run_epoch


def bertjax_epoch(recipe: Experiment, head: HeadConfig, batches: list[Batch]) -> Callable[[], None]:
    mesh, model = DeviceMesh(jax.devices()[:1]), EncoderWithTaskHead(recipe.model.build(), head)
    trainer = Trainer(model, lambda *arguments: compute_task_losses(head, *arguments), recipe.train, mesh, batches[0])
    state, device_batches = (
        trainer.init_state(trainer.init_params(0)),
        [pad_and_shard_batch(host_batch, 1, mesh) for host_batch in batches],
    )

    def run_epoch() -> None:
        nonlocal state
        for batch in device_batches:
            state, _ = trainer.run_step(state, batch, 1e-5, 0)
        jax.block_until_ready(state)

    return run_epoch


def compare(case: str, steps: int, rounds: int) -> dict:
    name, length = case.split(":")
    tokenizer, rng = make_word_tokenizer(f"w{index}" for index in range(WORDS)), np.random.default_rng(0)
    recipe = getattr(baselines, name.upper()).set({"model.vocab_size": tokenizer.size})
    batch_size = recipe.train.batch_size
    head = HeadConfig(labels=tuple(map(str, range(CLASSES))), dropout=recipe.task.head.dropout)
    examples = [
        TextExample(
            "", " ".join(f"w{word}" for word in rng.integers(WORDS, size=word_count)), label=str(rng.integers(CLASSES))
        )
        for word_count in rng.integers(int(length) // 5, int(length), steps * batch_size)
    ]
    dataset = LabeledDataset(
        make_processor(head, tokenizer, 10**6),
        examples,
        batch_size=batch_size,
        shard_count=1,
        use_packing=False,
        length_multiple=8,
    )
    batches = [dataset.batch(0, step * batch_size, batch_size) for step in range(steps)]

    epochs = {"bertjax": bertjax_epoch(recipe, head, batches), "torch": torch_epoch(recipe, batches)}
    times: dict[str, list[float]] = {f"{library}_{clock}": [] for clock in ("ms", "cpu_ms") for library in epochs}
    for _ in range(1 + rounds):  # Interleaved, so that system load affects both. The first round compiles.
        for library, run_epoch in epochs.items():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            run_epoch()
            times[f"{library}_ms"].append(time.perf_counter() - wall_start)
            times[f"{library}_cpu_ms"].append(time.process_time() - cpu_start)
    per_step = {name: round(1000 * statistics.median(values[1:]) / steps, 2) for name, values in times.items()}
    return {"case": case, "device": jax.devices()[0].device_kind} | per_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--steps", type=int, default=20, help="steps in a round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for case in args.cases:
        print(json.dumps(compare(case, args.steps, args.rounds)), flush=True)


if __name__ == "__main__":
    main()
