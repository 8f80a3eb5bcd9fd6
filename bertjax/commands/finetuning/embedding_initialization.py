"""Initializes a word-level model's vocabulary and embeddings from training text and pre-trained word vectors."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from bertjax.core.config import require
from bertjax.core.log import log_info
from bertjax.core.types import Array, PyTree
from bertjax.models.baselines.config import BagConfig, EmbeddedConfig, WordsConfig
from bertjax.models.baselines.embeddings import EMBEDDING_INIT_STDDEV
from bertjax.runs.loading import LoadedModel
from bertjax.tasks.word_vectors.vectors import WordVectors
from bertjax.text.base import SPECIAL_TOKENS, Tokenizer, concatenate_ids
from bertjax.text.word_level import count_words, make_word_tokenizer, select_frequent_words


def initialize_word_model(
    config: WordsConfig,
    texts: Iterable[str],
    vectors_model: LoadedModel | None,
    overridden_paths: Collection[str],
    seed: int,
) -> LoadedModel:
    """Build the vocabulary and the parameters that are not randomly initialized."""
    texts = [text for text in texts if text]
    word_counts = count_words(texts, cased=config.cased)
    words, encoder_params, config_updates = (
        select_frequent_words(word_counts, config.vocab_size, config.min_count),
        {},
        dict[str, Any](),
    )
    if vectors_model:
        require(
            isinstance(config, EmbeddedConfig),
            "This model has no embedding matrix to initialize from word vectors. Remove --init.",
        )
        vectors = WordVectors.from_model(vectors_model.config, vectors_model.tokenizer, vectors_model.params)
        embedding_size = config_updates["embedding_width"] = vectors_model.config.embedding_width
        require(
            "model.embedding_width" not in overridden_paths or getattr(config, "embedding_width") == embedding_size,  # noqa: B009
            f"model.embedding_width contradicts {vectors_model.name}, whose vectors have dimension {embedding_size}. "
            "Remove the override.",
        )
        words = _extend_with_vector_words(words, word_counts, vectors, config)
        encoder_params["embeddings"] = {"words": _build_embedding_matrix(words, vectors, seed)}
        coverage_fraction = (
            sum(count for word, count in word_counts.items() if vectors.find_index(word) is not None)
            / word_counts.total()
        )
        log_info(
            f"{vectors_model.name} has vectors for {coverage_fraction:.0%} of the training text's words. The others "
            "start at random."
        )

    tokenizer = make_word_tokenizer(words, cased=config.cased)
    if isinstance(config, BagConfig):
        encoder_params["bag"] = {"weights": compute_word_weights(config, tokenizer, texts)}
    loaded_model = LoadedModel(
        vectors_model.name if vectors_model else "",
        replace(config, vocab_size=tokenizer.size, **config_updates),
        tokenizer,
        None,
    )
    return loaded_model.with_params({"encoder": encoder_params})


def compute_word_weights(config: BagConfig, tokenizer: Tokenizer, texts: list[str]) -> Array:
    """Return a weight per token ID: 1 or the smoothed inverse document frequency, and 0 for special tokens."""
    document_counts_V = np.bincount(
        concatenate_ids([list({*ids}) for ids in tokenizer.encode(texts)])[0], minlength=tokenizer.size
    )
    weights_V = 1 + np.log((1 + len(texts)) / (1 + document_counts_V)) * (config.weighting == "tfidf")
    return (weights_V * (np.arange(tokenizer.size) >= len(SPECIAL_TOKENS))).astype(np.float32)


def _extend_with_vector_words(
    words: list[str], word_counts: Collection[str], vectors: WordVectors, config: WordsConfig
) -> list[str]:
    """Fill the remaining vocabulary with words that have vectors: rare training words first, then unseen words."""
    rare_words = sorted(word for word in word_counts if vectors.find_index(word) is not None)
    unseen_words = (word if config.cased else word.lower() for word in vectors.words if word.isalnum())
    return list(dict.fromkeys([*words, *rare_words, *unseen_words]))[: max(config.vocab_size - len(SPECIAL_TOKENS), 1)]


def _build_embedding_matrix(words: list[str], vectors: WordVectors, seed: int) -> PyTree:
    shape = (len(SPECIAL_TOKENS) + len(words), vectors.vectors_VD.shape[1])
    embedding_VD = EMBEDDING_INIT_STDDEV * np.random.default_rng(seed).standard_normal(shape, np.float32)
    for index, word in enumerate(words, len(SPECIAL_TOKENS)):
        if (vector_index := vectors.find_index(word)) is not None:
            embedding_VD[index] = vectors.vectors_VD[vector_index]
    return embedding_VD
