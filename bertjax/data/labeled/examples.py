"""The example type of each task type. `label` is None in unlabeled splits."""

from typing import NamedTuple


class TextExample(NamedTuple):
    id: str
    text: str
    pair: str | None = None
    label: str | tuple[str, ...] | float | None = None  # A class name, several class names, or a regression target.


class ChoiceExample(NamedTuple):
    id: str
    context: str
    endings: tuple[str, ...]
    label: int | None = None


class TaggingExample(NamedTuple):
    id: str
    words: tuple[str, ...]
    document: int = 0  # Adjacent sentences with the same document index may be used as context.
    label: tuple[str, ...] | None = None  # One tag per word; entity tags are IOB2.


class Answer(NamedTuple):
    text: str
    start: int  # Character offset in the context.


class QuestionExample(NamedTuple):
    id: str
    question: str
    context: str
    label: tuple[Answer, ...] | None = None  # Empty if the question is unanswerable.


Example = TextExample | ChoiceExample | TaggingExample | QuestionExample
# The input to a metric for one example: a value of its label's type, or an answer string ("" for no answer).
Prediction = str | tuple[str, ...] | float | int
