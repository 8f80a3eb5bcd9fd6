"""The targets of each task type, aligned with its packed sequences, and its loss."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bertjax.core.types import Array, Batch, Tokens
from bertjax.data.language_model_dataset import get_neighbor_tokens
from bertjax.data.sequence_packing import PackingLayout
from bertjax.models.config import HeadConfig
from bertjax.models.task_head import make_sequence_mask
from bertjax.tasks.finetuning.processor import EncodedExample

MASKED_LOGIT = float(np.finfo(np.float32).min)  # Finite, so that an empty sequence has a zero gradient, not NaN.


def build_labeled_batch(
    head: HeadConfig,
    tokens: Tokens,
    layout: PackingLayout,
    encoded_examples: Sequence[EncodedExample],
    targets: Sequence[Any],
) -> Batch:
    def scatter_per_sequence(values: Any, dtype: type) -> Array:
        values_N: Array = np.array(values, dtype)
        values_BS = np.zeros((*tokens.starts_BS.shape, *values_N.shape[1:]), dtype)
        values_BS[layout.rows_N, layout.sequence_indices_N] = values_N
        return values_BS

    if head.form == "tagging":
        tags_BL = np.full_like(tokens.ids_BL, -1)
        for row, start, tags_L in zip(layout.rows_N, layout.starts_N, targets, strict=True):
            tags_BL[row, start : start + len(tags_L)] = tags_L
        labels, weights = np.maximum(tags_BL, 0), (tags_BL >= 0).astype(np.float32)
    elif head.form == "choice":
        # The endings of one example share a group id, and only the correct ending has nonzero weight.
        endings = [
            (index, ending)
            for index, encoded_example in enumerate(encoded_examples)
            for ending in range(len(encoded_example.sequences))
        ]
        labels = scatter_per_sequence([index + 1 for index, _ in endings], np.int32)
        weights = scatter_per_sequence([ending == targets[index] for index, ending in endings], np.float32)
    else:
        values = np.array(targets) + layout.starts_N[:, None] if head.form == "spans" else targets
        labels = scatter_per_sequence(values, np.int32 if head.problem == "single" else np.float32)
        weights = scatter_per_sequence([1] * len(encoded_examples), np.float32)
    if head.lm_weight:
        next_BL, valid_BL = get_neighbor_tokens(tokens, "next")
        return Batch(
            tokens, {"label": labels, "next": next_BL}, {"label": weights, "next": valid_BL.astype(np.float32)}
        )
    return Batch(tokens, {"label": labels}, {"label": weights})


def compute_task_losses(head: HeadConfig, logits: Array, batch: Batch) -> dict[str, Array]:
    labels, auxiliary_losses = batch.targets["label"], {}
    if head.lm_weight:
        logits, lm_logits = logits
        auxiliary_losses["next"] = head.lm_weight * lm_logits.cross_entropy(batch.targets["next"])
    if head.form == "spans":
        logits_BS2L = jnp.where(make_sequence_mask(batch.inputs)[:, :, None], logits.mT[:, None], MASKED_LOGIT)
        losses = -jnp.take_along_axis(jax.nn.log_softmax(logits_BS2L), labels[..., None], axis=-1).mean((-2, -1))
        losses = jnp.where(batch.weights["label"] > 0, losses, 0)
    elif head.form == "choice":
        candidate_logits_BSN = jnp.where(labels[..., None] == labels.ravel(), logits.ravel(), MASKED_LOGIT)
        losses = jax.nn.logsumexp(candidate_logits_BSN, axis=-1) - logits[..., 0]
    elif head.problem == "regression":
        losses = jnp.square((logits - labels) / head.spread)[..., 0]
    elif head.problem == "multi":
        losses = optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"label": losses} | auxiliary_losses
