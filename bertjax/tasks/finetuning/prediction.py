"""Predicts labels, entities and answers, given any function that computes logits."""

from collections.abc import Sequence

from bertjax.core.config import require
from bertjax.data.labeled.examples import Example
from bertjax.models.config import HeadConfig
from bertjax.tasks.finetuning.classification import ClassificationProcessor, MultipleChoiceProcessor
from bertjax.tasks.finetuning.processor import LogitsFunction, PredictionResult, TaskProcessor
from bertjax.tasks.finetuning.spans import SpanProcessor
from bertjax.tasks.finetuning.tagging import TaggingProcessor
from bertjax.text.tokenizer import Tokenizer

_PROCESSOR_CLASSES: dict[str, type[TaskProcessor]] = {
    "classification": ClassificationProcessor,
    "choice": MultipleChoiceProcessor,
    "spans": SpanProcessor,
    "tagging": TaggingProcessor,
}
MIN_SEQUENCE_LENGTH = 5  # A pair's three special tokens, plus one token from each text.


def make_processor(head: HeadConfig, tokenizer: Tokenizer, max_length: int) -> TaskProcessor:
    require(
        max_length >= MIN_SEQUENCE_LENGTH,
        f"A length of {max_length} tokens leaves no room for text. Give {MIN_SEQUENCE_LENGTH} or more.",
    )
    return _PROCESSOR_CLASSES[head.form](head, tokenizer, max_length)


def predict_with_head(
    head: HeadConfig, tokenizer: Tokenizer, max_length: int, examples: Sequence[Example], compute_logits: LogitsFunction
) -> list[PredictionResult]:
    """Return a JSON-serializable result per example. `compute_logits` gives [C] or [tokens, C] for each sequence.

    | Task type | Example | Result |
    |---|---|---|
    | Single-label | `TextExample` | `label`, its `score`, and `probabilities` by name |
    | Multi-label | `TextExample` | `label`, a list, and `probabilities` by name |
    | Regression | `TextExample` | `label`, a number |
    | Choice | `ChoiceExample` | `label`, an index; its `text` and `score`; `probabilities` in order |
    | Tagging | `TextExample`, `TaggingExample` | `words`, `tags`, `entities` (label, text, start, end, score) |
    | Spans | `QuestionExample` | `answer` ("" for none), `start`, `end`, `score`, `null_odds` |

    Tagging and spans use windows to cover text of any length. Other types truncate to `max_length` and log a warning.
    """
    return make_processor(head, tokenizer, max_length).run_prediction(examples, compute_logits)
