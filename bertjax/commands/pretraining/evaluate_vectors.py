"""`bertjax evaluate` for word vectors."""

from pathlib import Path
from typing import Any

from bertjax.core.config import require
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.runs.loading import open_model
from bertjax.tasks.word_vectors.evaluation import evaluate_analogies, evaluate_similarity
from bertjax.tasks.word_vectors.vectors import WordVectors


def evaluate_vectors(task: str, model: str, data: str) -> dict[str, Any]:
    loaded_model = open_model(model)
    require(
        isinstance(loaded_model.config, WordVectorsConfig),
        f"{task} evaluates word vectors, and {model} is a {loaded_model.config.kind} model. "
        "Pass a word2vec or glove run.",
    )
    compute_metrics = evaluate_analogies if task == "analogies" else evaluate_similarity
    return {"task": task} | compute_metrics(
        WordVectors.from_model(loaded_model.config, loaded_model.tokenizer, loaded_model.params),
        Path(data).expanduser(),
    )
