"""The trainer's `Task` interface for every fine-tuning task type."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.core.errors import TrainingError
from bertjax.core.types import Array, Batch, Module, Stage
from bertjax.data.sequence_packing import PackingLayout, pack_best_fit, pack_sequences
from bertjax.tasks.finetuning.batches import LabeledDataset, bucket_lengths
from bertjax.tasks.finetuning.config import LabeledTaskConfig
from bertjax.tasks.finetuning.losses import compute_task_losses
from bertjax.tasks.finetuning.processor import PredictionResult, collect_sequences

# Called with the examples and their predictions.
MetricsFunction = Callable[[Sequence[Any], Sequence[Any]], Mapping[str, float]]


class LabeledTask:
    """Trains on `dataset` and evaluates on `examples`.

    Attributes:
        results: The result for each example from the most recent evaluation.
    """

    def __init__(
        self,
        config: LabeledTaskConfig,
        dataset: LabeledDataset,
        examples: Sequence[Any],
        metrics_function: MetricsFunction,
    ) -> None:
        self.config, self.dataset, self.processor, self.examples, self.metrics_function = (
            config,
            dataset,
            dataset.processor,
            examples,
            metrics_function,
        )
        self.results: list[PredictionResult] = []
        self._encoded_examples = self.processor.encode_examples(examples)
        self._sequences = collect_sequences(self._encoded_examples)
        self._batch_plans = list(self._plan_eval_batches(np.array([len(sequence.ids) for sequence in self._sequences])))

    def _plan_eval_batches(self, lengths_N: Array) -> Iterator[tuple[Array, PackingLayout, tuple[int, int, int]]]:
        """Yield each eval batch's sequence indices, layout and shape. The shape follows training's, to bound memory."""
        row_count, train_length, _ = self.dataset.shape
        length = max(
            train_length, -(-int(lengths_N.max()) // self.dataset.length_multiple) * self.dataset.length_multiple
        )
        max_sequences_per_row = -(-length // int(lengths_N.min()) // 4) * 4 if self.dataset.use_packing else 1
        rows_N, sequence_indices_N, starts_N = layout = pack_best_fit(lengths_N, length, max_sequences_per_row)
        for first_row in range(0, layout.row_count, row_count):
            indices = np.flatnonzero((first_row <= rows_N) & (rows_N < first_row + row_count))
            if not self.dataset.use_packing:
                length = min(length, int(bucket_lengths(lengths_N[indices].max())))
            yield (
                indices,
                PackingLayout(rows_N[indices] - first_row, sequence_indices_N[indices], starts_N[indices]),
                (row_count, length, max_sequences_per_row),
            )

    def stages(self) -> list[Stage]:
        return [Stage(0, self.dataset)]

    def model(self, encoder: Module) -> Module:
        return self.config.build_module(encoder)

    def losses(self, outputs: Array, batch: Batch) -> dict[str, Array]:
        return compute_task_losses(self.config.head, outputs, batch)

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        for indices, layout, shape in self._batch_plans:
            yield Batch(
                pack_sequences(
                    [self._sequences[index] for index in indices], layout, shape, self.processor.tokenizer.pad_id
                ),
                {},
                {},
            )

    def measure(self, outputs: Array, batch: Batch) -> Array:
        return outputs

    def score(self, measured: Iterable[tuple[Array, Batch]]) -> Mapping[str, float]:
        logits: list[Array] = [None] * len(self._sequences)
        for (indices, layout, _), (outputs, _) in zip(self._batch_plans, measured, strict=True):
            for index, row, sequence_index, start in zip(indices, *layout, strict=True):
                token_slice = slice(start, start + len(self._sequences[index].ids))
                logits[index] = outputs[row, token_slice if self.config.head.per_token else sequence_index]
        if not all(np.isfinite(sequence_logits).all() for sequence_logits in logits):
            raise TrainingError(
                "Training diverged: the held-out logits are not finite. Train again with a lower train.learning_rate."
            )
        self.results = self.processor.decode_results(self.examples, self._encoded_examples, logits)
        return self.metrics_function(self.examples, [self.processor.get_prediction(result) for result in self.results])
