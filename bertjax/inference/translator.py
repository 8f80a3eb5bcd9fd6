"""Translates sentences by beam search, and scores translations."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.core.config import apply_overrides, require
from bertjax.core.errors import ConfigError, DataError
from bertjax.core.types import Array, PyTree, Tokens
from bertjax.data.sequence_packing import Encoded, PackingLayout, pack_sequences
from bertjax.inference.finite import check_finite_outputs
from bertjax.models.baselines.beam_search import beam_search
from bertjax.models.baselines.decoder import make_empty_cache
from bertjax.models.baselines.language_config import TransformerConfig
from bertjax.runs.experiment import Experiment
from bertjax.runs.loading import LoadedModel
from bertjax.tasks.language_config import TranslationConfig
from bertjax.text.tokenizer import Tokenizer

TOKENS_PER_BATCH = 1024


def _compute_max_output_length(length: Array) -> Array:
    """The paper allows 50 tokens more than the source has. A short sentence needs fewer."""
    return length + np.minimum(length + 10, 50)


class Translator:
    """`translate(texts)` is a translation of each. An empty text gives an empty one."""

    def __init__(
        self, params: PyTree, model_config: TransformerConfig, task: TranslationConfig, tokenizer: Tokenizer
    ) -> None:
        self.params, self.model_config, self.task, self.tokenizer = (
            jax.device_put(params["encoder"]),
            model_config,
            task,
            tokenizer,
        )
        self._search = jax.jit(jax.default_matmul_precision("highest")(self._decode_batch))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        tokenizer, max_length = self.tokenizer, self.model_config.longest
        sources = [Encoded([*ids, tokenizer.sep_id]) for ids in tokenizer.encode(texts)]
        lengths_N = np.array([len(source.ids) for source in sources], np.int64)
        if (lengths_N > max_length).any():
            index = int(lengths_N.argmax())
            raise ConfigError(
                f'The text "{texts[index][:40]}..." has {lengths_N[index]:,} tokens and the model takes {max_length}. '
                "Give one sentence at a time."
            )
        # Bucket the lengths, since each shape is compiled separately.
        padded_N = 2 ** np.ceil(np.log2(np.maximum(lengths_N, 32))).astype(np.int64) * (lengths_N > 1)
        translations = [""] * len(texts)
        for length in np.unique(padded_N[padded_N > 0]).tolist():
            order_N = np.flatnonzero(padded_N == length)
            order_N = order_N[lengths_N[order_N].argsort(kind="stable")]  # Similar lengths finish together.
            rows = max(1, min(TOKENS_PER_BATCH // length, 1 << (len(order_N) - 1).bit_length()))
            for batch_indices in np.split(order_N, range(rows, len(order_N), rows)):
                layout = PackingLayout(np.arange(len(batch_indices)), 0 * batch_indices, 0 * batch_indices)
                tokens = pack_sequences(
                    [sources[index] for index in batch_indices], layout, (rows, length, 1), tokenizer.pad_id
                )
                limits_B = np.pad(
                    _compute_max_output_length(lengths_N[batch_indices]),
                    (0, rows - len(batch_indices)),
                    constant_values=1,
                )
                ids_BT, scores_B = jax.device_get(self._search(self.params, tokens, limits_B))
                check_finite_outputs(scores_B[: len(batch_indices)])
                for index, ids_T in zip(batch_indices.tolist(), ids_BT, strict=False):
                    translations[index] = tokenizer.decode(ids_T[ids_T != tokenizer.sep_id].tolist())
        return translations

    def _decode_batch(self, params: PyTree, source: Tokens, limits_B: Array) -> tuple[Array, Array]:
        tokenizer, beam_size, model = self.tokenizer, self.task.beam, self.model_config.build().bind({"params": params})
        rows, length = source.ids_BL.shape
        context = (model.encode_source(source), source.sequences_BL > 0)
        context = jax.tree.map(lambda leaf: jnp.repeat(leaf, beam_size, axis=0), context)
        allowed_V = np.isin(np.arange(self.model_config.vocab_size), [*tokenizer.regular_ids, tokenizer.sep_id])

        def decode_step(ids_N: Array, position: Array, cache: PyTree) -> tuple[Array, PyTree]:
            logits_NV, cache = self.model_config.build().apply(
                {"params": params}, ids_N, position, cache, *context, method="decode_step"
            )
            return jnp.where(allowed_V, jax.nn.log_softmax(logits_NV), -jnp.inf), cache

        max_length, penalty, start_id, end_id = (
            int(_compute_max_output_length(length)),
            self.task.length_penalty,
            tokenizer.cls_id,
            tokenizer.sep_id,
        )
        cache = make_empty_cache(model, rows * beam_size, max_length)
        return beam_search(
            decode_step,
            cache,
            limits_B,
            beam_size=beam_size,
            max_length=max_length,
            length_penalty=penalty,
            start_id=start_id,
            end_id=end_id,
        )


def import_sacrebleu() -> ModuleType:
    try:
        import sacrebleu
    except ImportError:
        raise ConfigError("sacrebleu is not installed. Run `pip install 'bertjax[translation]'`.") from None
    return sacrebleu


def compute_bleu(translations: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """Case-sensitive corpus BLEU on detokenized text, from 0 to 1."""
    require(
        len(translations) == len(references),
        f"There are {len(translations):,} translations for {len(references):,} sentences. Give one for each line.",
    )
    # Chinese and Japanese have no spaces at which to split.
    metric = import_sacrebleu().BLEU(tokenize={"zh": "zh", "ja": "char"}.get(language, "13a"), force=True)
    bleu = metric.corpus_score(list(translations), [list(references)]).score / 100
    return {"examples": len(references), "bleu": min(bleu, 1.0), "signature": str(metric.get_signature())}


def open_translator(
    loaded_model: LoadedModel, overrides: dict[str, Any] | None = None, dtype: str = "float32", params: Any = None
) -> Translator:
    task = loaded_model.run.read_experiment().task if loaded_model.run else None
    if not isinstance(task, TranslationConfig):
        raise DataError(
            f"{loaded_model.name} cannot translate. Train a model with `bertjax finetune --task translate`."
        )
    task = apply_overrides(Experiment(model=loaded_model.config, task=task), overrides or {}).task
    return Translator(
        params or loaded_model.params,
        replace(loaded_model.get_inference_config(), dtype=dtype),
        task,
        loaded_model.tokenizer,
    )
