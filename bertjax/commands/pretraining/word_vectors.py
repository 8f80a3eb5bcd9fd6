"""`bertjax pretrain` for word2vec and GloVe."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from bertjax.commands.pretraining.corpus import CorpusSources, prepare_corpus
from bertjax.commands.pretraining.leakage import exclude_training_text
from bertjax.commands.vocab import read_texts
from bertjax.core.config import require
from bertjax.core.files import write_json
from bertjax.core.log import log_info
from bertjax.core.types import PyTree
from bertjax.data.readers import ReadOptions, find_sources
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.loading import LoadedModel
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train import run_training
from bertjax.tasks.word_vectors.config import GloveConfig
from bertjax.tasks.word_vectors.vectors import WordVectors
from bertjax.tasks.word_vectors.word2vec import Word2VecTask
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.word_level import train_word_tokenizer
from bertjax.training.trainer import Trainer

VECTORS_FILE = "vectors.txt"
MIN_STEPS_PER_EPOCH = {"word2vec": 300, "glove": 25}  # The batch size is reduced on a small corpus to reach this.


def train_word_vectors(
    experiment: Experiment,
    sources: CorpusSources,
    initial_model: LoadedModel | None,
    run_directory: RunDirectory,
    overridden_paths: Collection[str],
    **options: Any,
) -> dict[str, Any]:
    """`options` are forwarded to `run_training`."""
    is_glove = isinstance(experiment.task, GloveConfig)
    require(
        len(sources.stores) + bool(sources.text) < 2
        and not (sources.weights or sources.add_words or sources.vocab_type),
        "Word vectors are learned from --text or from one --store, with no --weight, --add_words or --vocab_kind.",
    )
    word_tokenizer = (
        initial_model.tokenizer if initial_model else _train_vocabulary(experiment.model, sources, run_directory)
    )
    corpus = prepare_corpus(sources, run_directory, experiment.model.vocab_size, word_tokenizer)
    model = replace(experiment.model, vocab_size=corpus.tokenizer.size, cased=corpus.tokenizer.cased)

    (store,) = exclude_training_text(
        corpus.stores, corpus.paths, run_directory, initial_model.run if initial_model else None
    )
    task: Any
    if is_glove:
        from bertjax.tasks.word_vectors.glove import GloveTask

        task = GloveTask(store, experiment.task)
    else:
        task = Word2VecTask(store, experiment.task)
    batch_size = experiment.train.batch_size
    if "train.batch_size" not in overridden_paths:
        scaled_batch_size = min(
            batch_size, max(len(task.stages()[0].dataset) // MIN_STEPS_PER_EPOCH[experiment.task.kind], 8)
        )
        batch_size = (
            run_directory.read_experiment().train.batch_size if run_directory.latest_step else scaled_batch_size
        )
    experiment = replace(experiment, model=model, train=replace(experiment.train, batch_size=batch_size))

    def build_initial_params(trainer: Trainer) -> PyTree:
        params = trainer.init_params(experiment.train.seed)
        is_word_V1 = np.isin(np.arange(model.vocab_size), corpus.tokenizer.regular_ids)[:, None]
        embeddings = (initial_model.params if initial_model else params)["encoder"]
        return params | {"encoder": {name: embedding_VD * is_word_V1 for name, embedding_VD in embeddings.items()}}

    eval_size = batch_size if is_glove else len(task.eval_dataset)
    result = run_training(
        experiment,
        task,
        run_directory,
        data=corpus.to_json(),
        make_initial_params=build_initial_params,
        eval_size=eval_size,
        **options,
    )
    WordVectors.from_model(model, corpus.tokenizer, result.params).save_text(run_directory.path / VECTORS_FILE)
    report = result.report | result.metrics | {"words": len(corpus.tokenizer.regular_ids)}
    write_json(run_directory.report_path, report)
    return report | {"vectors": f"{run_directory.root}/{VECTORS_FILE}"}


def _train_vocabulary(
    model: WordVectorsConfig, sources: CorpusSources, run_directory: RunDirectory
) -> Tokenizer | None:
    """Return None if --vocab, a store or the resumed run provides the vocabulary."""
    if run_directory.latest_step or sources.vocab or not sources.text:
        return None
    read_options = {name: value for name, value in sources.read_options.items() if name != "layout"}
    texts = read_texts(find_sources(sources.text), ReadOptions(layout="paragraphs", **read_options))
    cased = model.cased if sources.cased is None else sources.cased
    tokenizer = train_word_tokenizer(texts, model.vocab_size, cased=cased, min_count=model.min_count)
    log_info(f"The vocabulary has {len(tokenizer.regular_ids):,} words that occur {model.min_count} or more times.")
    return tokenizer
