"""Beam search with the length penalty of Wu et al. 2016. W is the beam size and T the maximum output length."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.types import Array, PyTree

# (ids [B * W], their position, the cache) to (log-probabilities [B * W, V], the cache).
DecodeStep = Callable[[Array, Array, PyTree], tuple[Array, PyTree]]


class BeamState(NamedTuple):
    position: Array
    ids_BWT: Array
    scores_BW: Array
    cache: PyTree  # The leading axis of each leaf is B * W.
    best_ids_BT: Array  # The best finished hypothesis.
    best_scores_B: Array


def beam_search(
    decode_step: DecodeStep,
    cache: PyTree,
    limits_B: Array,
    *,
    beam_size: int,
    max_length: int,
    length_penalty: float,
    start_id: int,
    end_id: int,
) -> tuple[Array, Array]:
    """Each row's best output, padded with `end_id`, and its score. Its length is in [1, `limits_B`)."""
    rows_B = jnp.arange(len(limits_B))

    def apply_length_penalty(scores: Array, length: Array) -> Array:
        return scores / ((5 + length) / 6) ** length_penalty

    def can_improve(state: BeamState) -> Array:
        # Scores only decrease, so a row's result does not depend on how long other rows extend the search.
        return (apply_length_penalty(state.scores_BW[:, 0], limits_B) > state.best_scores_B).any()

    def extend_beams(state: BeamState) -> BeamState:
        position, ids_BWT = state.position, state.ids_BWT
        log_probs_NV, cache = decode_step(
            jnp.where(position == 0, start_id, ids_BWT[..., position - 1]).ravel(), position, state.cache
        )
        vocab_size = log_probs_NV.shape[-1]
        is_end_V, must_end_B11 = jnp.arange(vocab_size) == end_id, (position + 1 >= limits_B)[:, None, None]
        scores_BWV = state.scores_BW[..., None] + log_probs_NV.reshape(-1, beam_size, vocab_size)
        scores_BWV = jnp.where(jnp.where(must_end_B11, is_end_V, ~is_end_V | (position > 0)), scores_BWV, -jnp.inf)
        # Take 2 * beam_size candidates, so that a full beam remains even if every hypothesis ends.
        scores_BC, indices_BC = jax.lax.top_k(scores_BWV.reshape(len(rows_B), -1), 2 * beam_size)
        parents_BC, ids_BC = jnp.divmod(indices_BC, vocab_size)
        ids_BCT = ids_BWT[rows_B[:, None], parents_BC].at[..., position].set(ids_BC)

        finished_BW = jnp.where(ids_BC == end_id, apply_length_penalty(scores_BC, position + 1), -jnp.inf)[
            :, :beam_size
        ]
        improved_B = finished_BW.max(-1) > state.best_scores_B
        best_BT = jnp.where(improved_B[:, None], ids_BCT[rows_B, finished_BW.argmax(-1)], state.best_ids_BT)

        scores_BW, alive_BW = jax.lax.top_k(jnp.where(ids_BC == end_id, -jnp.inf, scores_BC), beam_size)
        parents_N = (rows_B[:, None] * beam_size + parents_BC[rows_B[:, None], alive_BW]).ravel()
        cache = jax.tree.map(lambda leaf: leaf[parents_N], cache)
        best_B = jnp.maximum(state.best_scores_B, finished_BW.max(-1))
        return BeamState(position + 1, ids_BCT[rows_B[:, None], alive_BW], scores_BW, cache, best_BT, best_B)

    ids_BWT = jnp.full((len(rows_B), beam_size, max_length), end_id)
    scores_BW = jnp.full((len(rows_B), beam_size), -jnp.inf, jnp.float32).at[:, 0].set(0)
    initial_state = BeamState(
        jnp.array(0), ids_BWT, scores_BW, cache, ids_BWT[:, 0], jnp.full(len(rows_B), -jnp.inf, jnp.float32)
    )
    final_state = jax.lax.while_loop(can_improve, extend_beams, initial_state)
    return final_state.best_ids_BT, final_state.best_scores_B
