"""The interfaces between data, models, tasks and the trainer.

Shape suffixes: B batch rows, L sequence length, S packed sequences per row, M masked positions, Q query positions,
D hidden size, F intermediate size, H heads, K head dimension, V vocabulary, C classes, N examples, T concatenated
tokens. The containers are named tuples, so they are pytrees and this module does not import JAX.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

type Array = Any  # NumPy on the host, JAX on a device.
type PyTree = Any
type Module = Any  # A flax.linen.Module.


class Tokens(NamedTuple):
    """Rows of packed sequences, all int32. A sequence is contiguous, and padding comes last."""

    ids_BL: Array
    types_BL: Array  # Segment A is 0 and B is 1.
    positions_BL: Array  # Restart at each packed sequence.
    sequences_BL: Array  # 1-based sequence index, 0 on padding. Attention does not cross sequences.
    starts_BS: Array  # Position of each sequence's [CLS]; 0 in unused entries.
    slots_BM: Array | None = None  # The positions whose outputs are needed; None means all.


class Batch[Inputs](NamedTuple):
    """The leading axis of every leaf is B, so any batch can be sliced and sharded."""

    inputs: Inputs
    targets: Mapping[str, Array]
    weights: Mapping[str, Array]  # float32, one per loss term; 0 on unused positions and padding rows.


class Dataset(Protocol):
    """A dataset whose batch shape varies also has `make_sample_batches`; see training/input_pipeline.py."""

    fingerprint: str  # Hash of corpus, vocabulary, config and batching algorithm. A resume rejects a change.

    def __len__(self) -> int:
        """Rows in one epoch."""

    def batch(self, seed: int, start: int, size: int, rows: slice = ...) -> Batch:
        """This host's `rows` of the batch of `size` rows at global row offset `start`. A pure function."""

    def count_tokens(self, batch: Batch) -> int:
        """Non-padding tokens in a host batch, for throughput."""


class Stage(NamedTuple):
    """A contiguous range of training steps with one batch shape."""

    start: float  # As a fraction of the run's steps.
    dataset: Dataset
    batch_scale: float = 1.0  # Its rows per step, as a multiple of train.batch_size.
    flops_per_token: float = 0.0  # Forward and backward; 0 if unknown.


class Features(NamedTuple):
    tokens_BLD: Array  # [B, M, D] when the inputs set `slots_BM`.
    pooled_BSD: Array
    layers_BLD: tuple[Array, ...] = ()  # The embeddings, then each layer's output, ending with `tokens_BLD`.


class Task(Protocol):
    """An optional attribute `higher_is_better: Mapping[str, bool]` declares the directions of non-standard metrics."""

    def stages(self) -> Sequence[Stage]:
        """The training data, in order. The first stage starts at 0."""

    def held_out(self, batch_size: int) -> Iterable[Batch]:
        """Each evaluation example once. The last batch is padded with rows of weight 0."""

    def model(self, encoder: Module) -> Module:
        """The encoder with this task's head, called as `model(inputs, train=...)`."""

    def losses(self, outputs: PyTree, batch: Batch) -> Mapping[str, Array]:
        """Unreduced, and shaped like `batch.weights`."""

    def measure(self, outputs: PyTree, batch: Batch) -> PyTree:
        """On the device: the per-row statistics that `score` needs."""

    def score(self, measured: Iterable[tuple[PyTree, Batch]]) -> Mapping[str, float]:
        """On the host: the metrics of the entire eval split."""
