"""Processors for single-label, multi-label, regression and multiple-choice tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.core.types import Array
from bertjax.data.labeled.examples import ChoiceExample, Prediction, TextExample
from bertjax.tasks.finetuning.processor import EncodedExample, PredictionResult, TaskProcessor, softmax


class ClassificationProcessor(TaskProcessor):
    def encode_examples(self, examples: Sequence[TextExample]) -> list[EncodedExample]:
        text_ids = self.tokenizer.encode_labeled(example.text for example in examples)
        pair_ids = self.tokenizer.encode_labeled(example.pair or "" for example in examples)
        pairs = [
            (first, None if example.pair is None else second)
            for example, first, second in zip(examples, text_ids, pair_ids, strict=True)
        ]
        return [EncodedExample((sequence,), index) for index, sequence in enumerate(self.truncate_pairs(pairs))]

    def encode_targets(self, examples: Sequence[Any], encoded_examples: Sequence[EncodedExample]) -> list[Any]:
        if self.head.problem == "regression":
            return [np.float32([example.label]) for example in examples]  # type: ignore[arg-type]
        if self.head.problem == "multi":
            return [np.float32([name in example.label for name in self.head.labels]) for example in examples]  # type: ignore[arg-type]
        label_indices = {name: index for index, name in enumerate(self.head.labels)}
        return [label_indices[example.label] for example in examples]

    def decode_results(
        self, examples: Sequence[TextExample], encoded_examples: Sequence[EncodedExample], logits: Sequence[Array]
    ) -> list[PredictionResult]:
        return [self._decode_logits(np.asarray(logits_C, np.float64)) for logits_C in logits]

    def _decode_logits(self, logits_C: Array) -> PredictionResult:
        names, problem = self.head.labels, self.head.problem
        if problem == "regression":
            return {"label": float(logits_C[0])}
        probabilities_C = softmax(logits_C) if problem == "single" else np.exp(-np.logaddexp(0, -logits_C))
        probabilities = dict(zip(names, probabilities_C.tolist(), strict=True))
        if problem == "multi":
            return {"label": [name for name in names if probabilities[name] > 0.5], "probabilities": probabilities}
        best_label = names[probabilities_C.argmax()]
        return {"label": best_label, "score": probabilities[best_label], "probabilities": probabilities}

    def get_prediction(self, result: PredictionResult) -> Prediction:
        return tuple(result["label"]) if self.head.problem == "multi" else result["label"]


class MultipleChoiceProcessor(TaskProcessor):
    def encode_examples(self, examples: Sequence[ChoiceExample]) -> list[EncodedExample]:
        contexts = self.tokenizer.encode_labeled(example.context for example in examples for _ in example.endings)
        endings = self.tokenizer.encode_labeled(ending for example in examples for ending in example.endings)
        sequences = iter(self.truncate_pairs(list(zip(contexts, endings, strict=True))))
        return [
            EncodedExample(tuple(next(sequences) for _ in example.endings), index)
            for index, example in enumerate(examples)
        ]

    def encode_targets(
        self, examples: Sequence[ChoiceExample], encoded_examples: Sequence[EncodedExample]
    ) -> list[Any]:
        return [example.label for example in examples]

    def decode_results(
        self, examples: Sequence[ChoiceExample], encoded_examples: Sequence[EncodedExample], logits: Sequence[Array]
    ) -> list[PredictionResult]:
        results, remaining_logits = [], iter(logits)
        for example in examples:
            probabilities = softmax([next(remaining_logits)[0] for _ in example.endings]).tolist()
            best_index = probabilities.index(max(probabilities))
            results.append(
                {
                    "label": best_index,
                    "text": example.endings[best_index],
                    "score": probabilities[best_index],
                    "probabilities": probabilities,
                }
            )
        return results
