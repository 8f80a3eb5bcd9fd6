"""Extractive question answering over overlapping passage windows (Devlin et al. 2019, sections 4.2 and 4.3)."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bertjax.core.log import log_info
from bertjax.core.types import Array
from bertjax.data.labeled.examples import Prediction, QuestionExample
from bertjax.tasks.finetuning.processor import EncodedExample, PredictionResult, TaskProcessor, softmax

MAX_QUESTION_LENGTH = 64  # In tokens.


class PassageWindow(NamedTuple):
    example_index: int
    offsets_T2: Array  # The character offsets of every token of the passage.
    first: int  # The window covers the passage tokens [first, stop).
    stop: int
    shift: int  # Added to a token's passage index to get its sequence position.


class SpanProcessor(TaskProcessor):
    def encode_examples(self, examples: Sequence[QuestionExample]) -> list[EncodedExample]:
        contexts = list(dict.fromkeys(example.context for example in examples))
        encodings = self.tokenizer.encode_labeled_with_offsets(contexts)
        passages = {
            context: (ids, np.array(offsets, np.int32).reshape(-1, 2))
            for context, (ids, offsets) in zip(contexts, encodings, strict=True)
        }
        questions = self.tokenizer.encode_labeled(example.question for example in examples)
        max_question_length = min(MAX_QUESTION_LENGTH, (self.max_length - self.pair_special_count) // 2)
        if truncated_count := sum(len(question) > max_question_length for question in questions):
            log_info(
                f"{truncated_count:,} of {len(examples):,} questions are longer than {max_question_length} tokens, "
                "and were truncated."
            )
        encoded_examples = []
        for index, (example, question) in enumerate(zip(examples, questions, strict=True)):
            (ids, offsets_T2), question = passages[example.context], question[:max_question_length]
            passage_start = len(question) + self.pair_special_count - 1
            capacity = self.max_length - passage_start - 1
            stride = min(self.head.stride, (capacity + 1) // 2)  # Capped so that short windows also overlap.
            for first in range(0, max(len(ids) - capacity, 0) + stride, stride):
                window = PassageWindow(index, offsets_T2, first, min(first + capacity, len(ids)), passage_start - first)
                encoded_examples.append(
                    EncodedExample((self.add_special_tokens(question, ids[first : window.stop]),), window)
                )
        return encoded_examples

    def encode_targets(
        self, examples: Sequence[QuestionExample], encoded_examples: Sequence[EncodedExample]
    ) -> list[tuple[int, int]]:
        """Return the first and last token positions of the first answer, or [CLS] if the window lacks any of it."""
        return [
            _locate_answer(examples[encoded_example.origin.example_index], encoded_example.origin)
            for encoded_example in encoded_examples
        ]

    def decode_results(
        self, examples: Sequence[QuestionExample], encoded_examples: Sequence[EncodedExample], logits: Sequence[Array]
    ) -> list[PredictionResult]:
        window_logits = zip((encoded_example.origin for encoded_example in encoded_examples), logits, strict=True)
        return [
            self._decode_answer(examples[index].context, *zip(*windows, strict=True))
            for index, windows in groupby(window_logits, lambda item: item[0].example_index)
        ]

    def _decode_answer(
        self, context: str, windows: Sequence[PassageWindow], logits: Sequence[Array]
    ) -> PredictionResult:
        null_result: PredictionResult = {"answer": "", "start": None, "end": None}
        if not windows[0].stop:
            return null_result | {"score": 1.0, "null_odds": 0.0}
        best_windows_T, max_answer_length = _find_max_context_windows(windows), self.head.longest_answer
        candidates = []
        for index, (window, logits_L2) in enumerate(zip(windows, logits, strict=True)):
            starts_T, ends_T = logits_L2[window.first + window.shift : window.stop + window.shift].T
            starts_T = np.where(best_windows_T[window.first : window.stop] == index, starts_T, -np.inf)
            ends_TW = sliding_window_view(np.append(ends_T, np.full(max_answer_length - 1, -np.inf)), max_answer_length)
            span_scores_TW = starts_T[:, None] + ends_TW
            first, end_offset = divmod(int(span_scores_TW.argmax()), max_answer_length)
            candidates.append(
                (span_scores_TW[first, end_offset], index, window.first + first, window.first + first + end_offset)
            )
        best_score, index, first, last = max(candidates, key=lambda candidate: candidate[0])

        null_L2 = min(logits, key=lambda logits_L2: logits_L2[0].sum())
        null_odds = {"null_odds": float(null_L2[0].sum() - best_score)}
        if self.head.null_threshold is not None and null_odds["null_odds"] > self.head.null_threshold:
            return null_result | {"score": float(softmax(null_L2, axis=0)[0].prod())} | null_odds
        window, probabilities_L2 = windows[index], softmax(logits[index], axis=0)
        start, end = int(window.offsets_T2[first, 0]), int(window.offsets_T2[last, 1])
        while context[start : start + 1].isspace() and start < end:  # A SentencePiece token includes its leading space.
            start += 1
        # Include combining marks removed by normalization.
        while end < len(context) and unicodedata.category(context[end]) == "Mn":
            end += 1
        score = float(probabilities_L2[first + window.shift, 0] * probabilities_L2[last + window.shift, 1])
        return {"answer": context[start:end], "start": start, "end": end, "score": score} | null_odds

    def get_prediction(self, result: PredictionResult) -> Prediction:
        return result["answer"]


def _locate_answer(example: QuestionExample, window: PassageWindow) -> tuple[int, int]:
    if not example.label:
        return 0, 0
    text, start = example.label[0]
    first = int(np.searchsorted(window.offsets_T2[:, 1], start, "right"))
    last = int(np.searchsorted(window.offsets_T2[:, 0], start + len(text))) - 1
    return (first + window.shift, last + window.shift) if window.first <= first <= last < window.stop else (0, 0)


def _find_max_context_windows(windows: Sequence[PassageWindow]) -> Array:
    """For each token, find the window in which it has the most context. An answer may start only in that window."""
    best_windows_T, best_scores_T = np.zeros(windows[-1].stop, np.int64), np.full(windows[-1].stop, -1.0)
    for index, window in enumerate(windows):
        token_indices = np.arange(window.first, window.stop)
        context_scores = np.minimum(token_indices - window.first, window.stop - 1 - token_indices) + 0.01 * len(
            token_indices
        )
        is_better = context_scores > best_scores_T[token_indices]
        best_windows_T[token_indices[is_better]], best_scores_T[token_indices[is_better]] = (
            index,
            context_scores[is_better],
        )
    return best_windows_T
