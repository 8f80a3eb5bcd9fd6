"""A loaded model prepared for inference, shared by the `predict` command and the Python API."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np

from bertjax.core.config import format_suggestion, require
from bertjax.core.types import Array, Module, PyTree, Tokens
from bertjax.data.labeled.examples import Example, TextExample
from bertjax.data.sequence_packing import Encoded
from bertjax.inference.engine import InferenceEngine, ProgressCallback, put_params_on_device
from bertjax.models.config import HeadConfig, InferenceDtype
from bertjax.runs.loading import LoadedModel
from bertjax.tasks.finetuning.prediction import make_processor, predict_with_head
from bertjax.tasks.finetuning.processor import PredictionResult

TextOrPair = str | tuple[str, str]  # One text, or a pair.
DEFAULT_MAX_LENGTH = 512  # The sequence length for an encoder without a limit.


class Predictor:
    def __init__(
        self, loaded_model: LoadedModel, dtype: InferenceDtype = "float32", max_length: int | None = None
    ) -> None:
        dtypes = get_args(InferenceDtype)
        require(dtype in dtypes, f"There is no dtype {dtype!r}. {format_suggestion(str(dtype), dtypes)}")
        limit = loaded_model.config.longest or max_length or DEFAULT_MAX_LENGTH
        require(
            not max_length or max_length <= limit,
            f"{loaded_model.name} takes {limit} tokens at most. Lower max_length.",
        )
        self.loaded_model, self.tokenizer = loaded_model, loaded_model.tokenizer
        self.max_length = (loaded_model.max_length or DEFAULT_MAX_LENGTH) if max_length is None else max_length
        self.processor = make_processor(loaded_model.head or HeadConfig(), self.tokenizer, self.max_length)
        config = loaded_model.get_inference_config()
        self.config = replace(config, dtype=dtype) if hasattr(config, "dtype") else config
        self.module = loaded_model.build_module(self.config)
        self.set_params(loaded_model.params)

    def set_params(self, params: PyTree) -> None:
        self.params = params
        self._cache: dict[Hashable, Any] = {}
        vars(self).pop("_device_params", None)

    @cached_property
    def _device_params(self) -> PyTree:
        return put_params_on_device(self.params, self.config)

    def get_engine(
        self, name: Hashable, method: Callable[[Module, Tokens], Array], *, per_token: bool
    ) -> InferenceEngine:
        """Runs `method(module, tokens)` with the module's parameters bound. The engine is cached by `name`."""

        def apply_method(params: PyTree, tokens: Tokens) -> Array:
            return self.module.apply({"params": params}, tokens, method=method).astype(jnp.float32)

        return self.get_or_create(
            name,
            lambda: InferenceEngine(
                apply_method, self._device_params, self.config, self.tokenizer.pad_id, per_token=per_token
            ),
        )

    def get_or_create(self, cache_key: Hashable, factory: Callable[[], Any]) -> Any:
        """The result of `factory`, cached under `cache_key` until the parameters change."""
        if cache_key not in self._cache:
            self._cache[cache_key] = factory()
        return self._cache[cache_key]

    def tokenize_inputs(self, texts_or_pairs: Sequence[TextOrPair]) -> list[tuple[list[int], Any]]:
        """The ids of each first text, and of its second or None. A literal [MASK] or [SEP] maps to that token."""
        texts = (text for item in texts_or_pairs for text in ([item] if isinstance(item, str) else item))
        ids = iter(self.tokenizer.encode(texts, specials=True))
        return [(next(ids), None if isinstance(item, str) else next(ids)) for item in texts_or_pairs]

    def encode_untruncated(self, texts_or_pairs: Sequence[TextOrPair]) -> list[Encoded]:
        """Encode with special tokens and without truncation."""
        return [self.processor.add_special_tokens(*segments) for segments in self.tokenize_inputs(texts_or_pairs)]

    def embed_texts(
        self, texts_or_pairs: Sequence[TextOrPair], on_progress: ProgressCallback | None = None
    ) -> np.ndarray:
        pooling = self.loaded_model.pooling
        engine = self.get_engine(
            "embed", lambda module, tokens: pooling(module.encoder(tokens).tokens_BLD, tokens), per_token=False
        )
        # With no inputs, embed an empty string to get the output dimension.
        vectors = engine(self.processor.truncate_pairs(self.tokenize_inputs(texts_or_pairs or [""])), on_progress)
        return np.stack(vectors)[: len(texts_or_pairs)]

    @property
    def head(self) -> HeadConfig:
        require(
            self.loaded_model.head,
            f"{self.loaded_model.name} has no task head, so it cannot predict. Fine-tune it, or ask for embeddings.",
        )
        return self.processor.head

    def predict_examples(
        self, examples: Sequence[Example], on_progress: ProgressCallback | None = None
    ) -> list[PredictionResult]:
        is_single = any(isinstance(example, TextExample) and example.pair is None for example in examples)
        require(
            not (is_single and self.head.pairs),
            f"{self.loaded_model.name} was trained on pairs of texts. Give (first, second), or name the "
            "columns with --text_column and --pair_column.",
        )
        engine = self.get_engine("predict", lambda module, tokens: module(tokens), per_token=self.head.per_token)

        def compute_logits(sequences: list[Encoded]) -> list[np.ndarray]:
            logits = engine(sequences, on_progress)
            return (
                [np.exp(-np.logaddexp(0, -row)) for row in logits]
                if self.loaded_model.output_activation == "sigmoid"
                else logits
            )

        return predict_with_head(self.head, self.tokenizer, self.max_length, examples, compute_logits)
