"""SQuAD's exact match and F1 (Rajpurkar et al. 2016 and 2018)."""

import collections
import re
import string
from collections.abc import Sequence

import numpy as np

from bertjax.data.labeled.examples import QuestionExample

_PUNCTUATION_REMOVAL_TABLE = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def compute_answer_metrics(question: QuestionExample, predicted: str, allow_unanswerable: bool) -> tuple[float, float]:
    """Return exact match and F1, each maximized over the gold answers."""
    words = _normalize_answer(predicted)
    golds = [_normalize_answer(answer.text) for answer in question.label or ()]
    if allow_unanswerable:
        # Only SQuAD 2.0 drops gold answers that normalize to empty, and gives F1 credit for an empty prediction.
        golds = [gold for gold in golds if gold]
        if not golds:
            return float(not words), float(not words)
    return float(words in golds), max((_compute_token_f1(words, gold) for gold in golds), default=0.0)


def find_best_null_threshold(
    examples: Sequence[QuestionExample], answers: Sequence[str], null_odds: Sequence[float]
) -> float:
    """Find the threshold that maximizes F1 when questions whose null odds exceed it are answered with "".

    Args:
        answers: Each question's best span, whether or not it outscores the null answer.
        null_odds: The null answer's score minus that span's score.
    """
    gains_N = [
        compute_answer_metrics(question, answer, True)[1] - compute_answer_metrics(question, "", True)[1]
        for question, answer in zip(examples, answers, strict=True)
    ]
    odds_U, inverse_N = np.unique(
        np.nan_to_num(np.asarray(null_odds, float), posinf=1e9, neginf=-1e9), return_inverse=True
    )
    cumulative_gains = np.cumsum([0, *np.bincount(inverse_N, gains_N)])
    # Use midpoints, so that rounding cannot move a question across the threshold.
    thresholds = np.array([odds_U[0] - 1, *(odds_U[:-1] + odds_U[1:]) / 2, odds_U[-1] + 1])
    return float(min(thresholds[cumulative_gains >= cumulative_gains.max() - 1e-9], key=abs))


def _normalize_answer(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION_REMOVAL_TABLE)).split()


def _compute_token_f1(words: list[str], gold: list[str]) -> float:
    overlap_count = (collections.Counter(words) & collections.Counter(gold)).total()
    return 2 * overlap_count / (len(words) + len(gold)) if overlap_count else 0.0
