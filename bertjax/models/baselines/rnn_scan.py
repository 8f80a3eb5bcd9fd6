"""Scans a recurrent cell over time. G is the concatenated gates, and H the hidden size.

The custom VJP is faster than that of `jax.lax.scan` for two reasons: each weight gradient is one large matmul after the
loop, and both loops stop at the end of the longest row.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.types import Array, PyTree
from bertjax.models.kernels.matmul import matmul


class RnnState(NamedTuple):
    output_BD: Array
    memory_BH: Array  # The LSTM's cell state. For other cell types, H is 0.


class RnnWeights(NamedTuple):
    recurrent_DG: Array
    recurrent_bias_G: Array | None  # For a cell that uses the input and recurrent gate terms separately (GRU).
    projection_HD: Array | None


class StepMasks(NamedTuple):
    valid_LB1: Array  # Where false, the output is 0 and the state is unchanged.
    restart_LB1: Array  # Where true, the state resets to zeros.


class RnnLoop(NamedTuple):
    # (input gate terms, recurrent gate terms, state) -> next state.
    step_cell: Callable[[Array, Array, RnnState], RnnState]
    reverse: bool
    use_bfloat16_matmul: bool

    def apply_cell(self, gate_terms: list[Array], state: RnnState) -> RnnState:
        return self.step_cell(gate_terms[0], gate_terms[1] if len(gate_terms) > 1 else 0, state)

    def make_matmul(self, matrix: Array) -> Callable[[Array], Array]:
        """A function that multiplies by `matrix`, which is cast once, outside the loop."""
        return partial(
            matmul,
            right=matrix.astype(jnp.bfloat16) if self.use_bfloat16_matmul else matrix,
            use_bfloat16=self.use_bfloat16_matmul,
        )

    def sum_outer_products(self, left_LBI: Array, right_LBO: Array) -> Array:
        return matmul(
            jax.lax.collapse(left_LBI, 0, 2).T, jax.lax.collapse(right_LBO, 0, 2), use_bfloat16=self.use_bfloat16_matmul
        )


class RnnLayerInputs(NamedTuple):
    """The arrays of one layer in one direction."""

    weights: RnnWeights
    input_LBG: Array
    masks: StepMasks
    state: RnnState


class ScanSpec(NamedTuple):
    step: Callable[[RnnState, PyTree], tuple[RnnState, PyTree]]
    carry: RnnState
    steps: PyTree
    reverse: bool


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def scan_layers(loops: tuple[RnnLoop, ...], layers: tuple[RnnLayerInputs, ...]) -> list[tuple[RnnState, Array]]:
    """Each layer's final state and its output at each position. The layers share their rows and one loop."""
    return _scan_layers_forward(loops, layers)[0]


def _scan_layers_forward(loops: tuple[RnnLoop, ...], layers: tuple[RnnLayerInputs, ...]) -> PyTree:
    results = _run_scans(list(map(_make_forward_scan, loops, layers)), layers[0].masks)
    residuals = [
        (layer.weights, layer.masks, *activations) for layer, (_, (_, activations)) in zip(layers, results, strict=True)
    ]
    return [(final_state, y_LBD) for final_state, (y_LBD, _) in results], residuals


def _make_forward_scan(loop: RnnLoop, layer: RnnLayerInputs) -> ScanSpec:
    recurrent_DG, bias_G, projection_HD = layer.weights
    recurrent_matmul, project = (
        loop.make_matmul(recurrent_DG),
        None if projection_HD is None else loop.make_matmul(projection_HD),
    )

    def step_forward(state: RnnState, step_inputs: PyTree) -> tuple[RnnState, PyTree]:
        input_BG, (valid_B1, restart_B1) = step_inputs
        old = _reset_state(restart_B1, state)
        recurrent_BG = recurrent_matmul(old.output_BD)
        gate_terms = [input_BG + recurrent_BG] if bias_G is None else [input_BG, recurrent_BG + bias_G]
        new, unprojected_BH = loop.apply_cell(gate_terms, old), None
        if project:
            new, unprojected_BH = new._replace(output_BD=project(new.output_BD)), new.output_BD
        carry = jax.tree.map(partial(jnp.where, valid_B1), new, old)
        return carry, (jnp.where(valid_B1, new.output_BD, 0), (gate_terms, old, unprojected_BH))

    return ScanSpec(step_forward, layer.state, (layer.input_LBG, layer.masks), loop.reverse)


def _scan_layers_backward(
    loops: tuple[RnnLoop, ...], residuals: PyTree, gradients: list[tuple[RnnState, Array]]
) -> PyTree:
    results = _run_scans(list(map(_make_backward_scan, loops, residuals, gradients)), residuals[0][1])
    return (tuple(map(_compute_layer_gradient, loops, residuals, results)),)


def _make_backward_scan(loop: RnnLoop, residuals: PyTree, gradients: tuple[RnnState, Array]) -> ScanSpec:
    (recurrent_DG, _, projection_HD), masks, gate_terms, old_states, _ = residuals
    recurrent_matmul, project = (
        loop.make_matmul(recurrent_DG.T),
        None if projection_HD is None else loop.make_matmul(projection_HD.T),
    )

    def step_backward(d_carry: RnnState, step_inputs: PyTree) -> tuple[RnnState, PyTree]:
        d_y_BD, gate_terms, old, (valid_B1, restart_B1) = step_inputs
        d_new, d_projected_BD = _reset_state(~valid_B1, RnnState(d_carry.output_BD + d_y_BD, d_carry.memory_BH)), None
        if project:
            d_new, d_projected_BD = d_new._replace(output_BD=project(d_new.output_BD)), d_new.output_BD
        d_gate_terms, d_old = jax.vjp(loop.apply_cell, gate_terms, old)[1](d_new)
        d_old = d_old._replace(output_BD=d_old.output_BD + recurrent_matmul(d_gate_terms[-1]))
        d_old = jax.tree.map(partial(jnp.where, valid_B1), d_old, d_carry)
        return _reset_state(restart_B1, d_old), (d_gate_terms, d_projected_BD)

    return ScanSpec(step_backward, gradients[0], (gradients[1], gate_terms, old_states, masks), not loop.reverse)


def _compute_layer_gradient(loop: RnnLoop, residuals: PyTree, result: tuple[RnnState, PyTree]) -> RnnLayerInputs:
    (weights, _, _, old_states, unprojected_LBH), (d_state, (d_gate_terms, d_projected_LBD)) = residuals, result
    d_weights = RnnWeights(
        loop.sum_outer_products(old_states.output_BD, d_gate_terms[-1]),
        None if weights.recurrent_bias_G is None else d_gate_terms[-1].sum((0, 1)),
        None if weights.projection_HD is None else loop.sum_outer_products(unprojected_LBH, d_projected_LBD),
    )
    return RnnLayerInputs(d_weights, d_gate_terms[0], StepMasks(None, None), d_state)


scan_layers.defvjp(_scan_layers_forward, _scan_layers_backward)


def _reset_state(mask_B1: Array, state: RnnState) -> RnnState:
    return RnnState(*(jnp.where(mask_B1, 0, array) for array in state))


def _run_scans(scans: list[ScanSpec], masks: StepMasks) -> list[tuple[RnnState, PyTree]]:
    """`jax.lax.scan` of each of `scans` up to the last non-padding position of any row, with zeros after it.

    They share one loop, because XLA runs loops sequentially and a single step cannot saturate two cores.
    """
    length = len(masks.valid_LB1)
    step_count = jnp.where(masks.valid_LB1.any((1, 2)), jnp.arange(1, length + 1), 0).max()

    def init_carry(scan: ScanSpec) -> tuple[RnnState, PyTree]:
        shapes = jax.eval_shape(lambda: scan.step(scan.carry, jax.tree.map(lambda leaf: leaf[0], scan.steps))[1])
        return scan.carry, jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), shapes)

    def step_scan(step: Array, scan: ScanSpec, loop_state: tuple[RnnState, PyTree]) -> tuple[RnnState, PyTree]:
        position = step_count - 1 - step if scan.reverse else step
        take = partial(jax.lax.dynamic_index_in_dim, index=position, keepdims=False)
        put = partial(jax.lax.dynamic_update_index_in_dim, index=position, axis=0)
        carry, new = scan.step(loop_state[0], jax.tree.map(take, scan.steps))
        return carry, jax.tree.map(put, loop_state[1], new)

    def step_all_scans(step: Array, loop_state: list) -> list:
        return list(map(partial(step_scan, step), scans, loop_state))

    return jax.lax.fori_loop(0, step_count, step_all_scans, list(map(init_carry, scans)))
