"""The base class of task processors, which encode examples and decode logits for training and inference."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.core.types import Array
from bertjax.data.labeled.examples import Prediction
from bertjax.data.sequence_packing import Encoded
from bertjax.models.config import HeadConfig
from bertjax.text.tokenizer import Tokenizer

LogitsFunction = Callable[[list[Encoded]], Sequence[Array]]  # Each sequence's logits: [C], or [tokens, C].
PredictionResult = dict[str, Any]  # JSON-serializable.


class EncodedExample(NamedTuple):
    """The smallest input with a loss: a text, a window of a longer text, or one sequence per multiple-choice ending."""

    sequences: tuple[Encoded, ...]
    origin: Any  # Identifies the source example and window; the type depends on the processor.


@dataclass(frozen=True)
class TaskProcessor(abc.ABC):
    head: HeadConfig
    tokenizer: Tokenizer
    max_length: int

    @abc.abstractmethod
    def encode_examples(self, examples: Sequence[Any]) -> list[EncodedExample]:
        """Tokenize `examples` without reading their labels."""

    @abc.abstractmethod
    def encode_targets(self, examples: Sequence[Any], encoded_examples: Sequence[EncodedExample]) -> list[Any]:
        """Return the training target of each encoded example."""

    @abc.abstractmethod
    def decode_results(
        self, examples: Sequence[Any], encoded_examples: Sequence[EncodedExample], logits: Sequence[Array]
    ) -> list[PredictionResult]:
        """Return a result per example, given the logits of each sequence in `collect_sequences(encoded_examples)`."""

    def get_prediction(self, result: PredictionResult) -> Prediction:
        """Extract the value that metrics are computed on."""
        return result["label"]

    def run_prediction(self, examples: Sequence[Any], compute_logits: LogitsFunction) -> list[PredictionResult]:
        encoded_examples = self.encode_examples(examples)
        return (
            self.decode_results(examples, encoded_examples, compute_logits(collect_sequences(encoded_examples)))
            if examples
            else []
        )

    @property
    def pair_special_count(self) -> int:
        """The number of special tokens in an encoded pair."""
        return self.tokenizer.options.separator_count + 2

    def add_special_tokens(self, first: Sequence[int], second: Sequence[int] | None = None) -> Encoded:
        """Apply the tokenizer's template to a text or a pair."""
        cls_id, sep_id, options = self.tokenizer.cls_id, self.tokenizer.sep_id, self.tokenizer.options
        if second is None:
            return Encoded([cls_id, *first, sep_id])
        if not options.separator_count:
            raise DataError(
                "The tokenizer's post_processor does not make a pair into [CLS] A [SEP] B [SEP], with one or more "
                "separators between A and B. Correct it in tokenizer.json, or use single texts."
            )
        ids = [cls_id, *first, *[sep_id] * options.separator_count, *second, sep_id]
        separators = options.first_segment_separators
        return Encoded(ids, len(ids) if separators is None else 1 + len(first) + separators)

    def truncate_pairs(self, pairs: Sequence[tuple[list[int], list[int] | None]]) -> list[Encoded]:
        """One sequence for each text or pair, truncated as by transformers' `longest_first`."""
        options, sequences, truncated_count = self.tokenizer.options, [], 0

        def truncate_ids(ids: list[int], length: int) -> list[int]:
            return ids[:length] if options.truncation_side == "right" else ids[max(len(ids) - length, 0) :]

        for first, second in pairs:
            capacity = self.max_length - (2 if second is None else self.pair_special_count)
            second_length = len(second or ())
            has_odd_token = options.is_legacy or len(first) > second_length
            first_length = min(len(first), max(capacity - second_length, (capacity + has_odd_token) // 2))
            sequences.append(
                self.add_special_tokens(
                    truncate_ids(first, first_length), second and truncate_ids(second, capacity - first_length)
                )
            )
            truncated_count += len(first) + second_length > capacity
        if truncated_count:
            log_info(
                f"{truncated_count:,} of {len(pairs):,} texts are longer than {self.max_length} tokens, "
                "and were truncated."
            )
        return sequences


def collect_sequences(encoded_examples: Sequence[EncodedExample]) -> list[Encoded]:
    return [sequence for encoded_example in encoded_examples for sequence in encoded_example.sequences]


def get_confidences(results: Sequence[PredictionResult]) -> list[float] | None:
    return [result["score"] for result in results] if "score" in results[0] else None


def softmax(logits: Array, axis: int = -1) -> Array:
    exp_logits = np.exp(np.asarray(logits, np.float64) - np.max(logits, axis, keepdims=True))
    return exp_logits / exp_logits.sum(axis, keepdims=True)
