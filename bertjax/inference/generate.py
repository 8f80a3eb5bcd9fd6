"""Autoregressive text generation with GPT."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from bertjax.core.config import require
from bertjax.core.types import PyTree
from bertjax.inference.finite import check_finite_outputs
from bertjax.models.baselines.decoder import make_empty_cache
from bertjax.models.baselines.gpt import CachedGpt
from bertjax.models.baselines.language_config import GptConfig
from bertjax.tasks.finetuning.processor import softmax
from bertjax.text.tokenizer import Tokenizer


class TextGenerator:
    def __init__(self, params: PyTree, model_config: GptConfig, tokenizer: Tokenizer) -> None:
        self.variables, self.model, self.tokenizer = {"params": params["encoder"]}, CachedGpt(model_config), tokenizer
        self._forward = jax.jit(jax.default_matmul_precision("highest")(self.model.apply), donate_argnums=3)
        self._allowed_ids = np.array([*tokenizer.regular_ids, tokenizer.sep_id])

    def __call__(
        self, prompt: Sequence[int], max_new_tokens: int, *, temperature: float, top_k: int | None, seed: int
    ) -> list[int]:
        """At most `max_new_tokens` new ids, and fewer if the model ends the document."""
        max_length = self.model.config.longest
        require(max_new_tokens > 0, f"tokens={max_new_tokens} must be above 0.")
        require(0 <= temperature < math.inf, f"temperature={temperature} must be 0 or more.")
        require(top_k is None or top_k > 0, f"top_k={top_k} must be above 0, or None.")
        require(prompt, "This model needs some text as a prompt.")
        require(
            len(prompt) + max_new_tokens <= max_length,
            f"The text has {len(prompt):,} tokens, and with {max_new_tokens:,} more it would pass "
            f"the model's {max_length}. Shorten it, or ask for fewer.",
        )

        def bucket_length(length: int) -> int:
            """Round up to a power of two, so that many lengths share one executable."""
            return min(max_length, max(32, 1 << (length - 1).bit_length()))

        # Cache entries written by padding are overwritten before any query attends to them.
        ids_1Q = np.pad(np.array([prompt], np.int32), ((0, 0), (0, bucket_length(len(prompt)) - len(prompt))))
        cache = jax.tree.map(
            lambda leaf: leaf.copy(), make_empty_cache(self.model, 1, bucket_length(len(prompt) + max_new_tokens))
        )
        rng, position, last_index, new_ids = np.random.default_rng(seed), 0, len(prompt) - 1, list[int]()
        while len(new_ids) < max_new_tokens:
            logits_1V, cache = self._forward(self.variables, ids_1Q, position, cache, last_index)
            logits_A = np.asarray(logits_1V)[0, self._allowed_ids]
            check_finite_outputs(logits_A)
            top_K = np.argsort(-logits_A, kind="stable")[: top_k if temperature else 1]
            next_id = int(self._allowed_ids[rng.choice(top_K, p=softmax(logits_A[top_K] / (temperature or 1)))])
            if next_id == self.tokenizer.sep_id:
                break
            ids_1Q, position, last_index = np.array([[next_id]], np.int32), len(prompt) + len(new_ids), 0
            new_ids.append(next_id)
        return new_ids
