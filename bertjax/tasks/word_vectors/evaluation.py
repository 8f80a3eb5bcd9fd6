"""Word similarity and analogy benchmarks. Items with an out-of-vocabulary word are counted as `skipped`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.data.labeled.examples import TextExample
from bertjax.tasks.metrics.task_metrics import compute_task_metrics
from bertjax.tasks.word_vectors.vectors import WordVectors, read_numbered_lines

COSINES_PER_BLOCK = 2**24


def evaluate_similarity(vectors: WordVectors, path: Path) -> dict[str, float]:
    """Correlate cosines with human ratings, as in WordSim-353: two words and a score per line, after any header."""
    pairs, scores = [], []
    for line_number, fields in _read_records(path):
        if len(fields) == 3 and re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", fields[2]):
            pairs.append(fields[:2])
            scores.append(float(fields[2].replace(",", ".")))
        elif pairs:
            raise DataError(f"{path}, line {line_number}: expected two words and a score. Fix or remove the line.")
        elif line_number < 10:
            log_info(f"{path}, line {line_number}, is not two words and a score, so it is taken for a heading.")
    if not pairs:
        raise DataError(f"{path} has no line with just two words and a score. Give a file such as WordSim-353.")
    rows_N2, valid_indices, counts = _filter_in_vocabulary(vectors, pairs, path)
    cosines_N = np.prod(vectors.unit_vectors_VD[rows_N2], axis=1).sum(axis=1)
    examples = [TextExample(str(index), pairs[index][0], pairs[index][1], scores[index]) for index in valid_indices]
    metrics = compute_task_metrics("stsb", examples, cosines_N.tolist())
    return counts | {name: metrics[name] for name in ("spearman", "pearson")}


def evaluate_analogies(vectors: WordVectors, path: Path) -> dict[str, float]:
    """Mikolov's questions: `a b c d` on a line asks for the word nearest to b - a + c, and `:` begins a heading."""
    questions = []
    for line_number, fields in _read_records(path):
        if len(fields) != 4:
            raise DataError(f"{path}, line {line_number}: expected four words, or a heading that begins with a colon.")
        questions.append(fields)
    rows_N4, _, counts = _filter_in_vocabulary(vectors, questions, path)
    blocks = np.array_split(rows_N4, math.ceil(len(rows_N4) * len(vectors.words) / COSINES_PER_BLOCK))
    correct_count = sum(
        np.sum(vectors.compute_cosines(block[:, :3], (-1, 1, 1)).argmax(axis=1) == block[:, 3]) for block in blocks
    )
    return counts | {"accuracy": float(correct_count / len(rows_N4))}


def _read_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in read_numbered_lines(path):
        separator = next((candidate for candidate in "\t;," if line.count(candidate) > 1), None)
        fields = [text for field in line.split(separator) if (text := field.strip('" '))]
        if fields and not fields[0].startswith(("#", ":")):
            yield line_number, fields


def _filter_in_vocabulary(
    vectors: WordVectors, items: list[list[str]], path: Path
) -> tuple[np.ndarray, list[int], dict[str, float]]:
    """Return the word indices of the in-vocabulary items, those items' indices, and the counts to report."""
    rows = [[vectors.find_index(word) for word in words] for words in items]
    valid_indices = [index for index, word_indices in enumerate(rows) if None not in word_indices]
    if not valid_indices:
        raise DataError(f"None of the {len(items):,} items in {path} has vectors for all its words. Check --data.")
    return (
        np.array([rows[index] for index in valid_indices]),
        valid_indices,
        {"examples": len(valid_indices), "skipped": len(items) - len(valid_indices)},
    )
