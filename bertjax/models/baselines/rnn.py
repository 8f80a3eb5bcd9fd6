"""Recurrent networks: Elman's (1990), the LSTM (Hochreiter and Schmidhuber 1997) and the GRU (Cho et al. 2014).

G is the concatenated gates, in PyTorch's order, and H the hidden size. Pooling is in `pooling.py`.
"""

from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.core.types import Array, Features, Tokens
from bertjax.models import kernels
from bertjax.models.baselines.config import RecurrentConfig
from bertjax.models.baselines.embeddings import WordEmbeddings, apply_dropout
from bertjax.models.baselines.pooling import AttentionPool, last_pool, max_pool
from bertjax.models.baselines.rnn_scan import RnnLayerInputs, RnnLoop, RnnState, RnnWeights, StepMasks, scan_layers

CellType = Literal["rnn", "lstm", "gru"]
GATE_COUNTS = {"rnn": 1, "gru": 3, "lstm": 4}


def step_cell(cell: CellType, input_BG: Array, recurrent_BG: Array, state: RnnState) -> RnnState:
    """Compute one time step from the input and recurrent terms of the gates."""
    if cell == "rnn":
        return RnnState(jnp.tanh(input_BG + recurrent_BG), state.memory_BH)
    if cell == "lstm":
        input_gate, forget, candidate, output_gate = jnp.split(input_BG + recurrent_BG, 4, axis=-1)
        memory_BH = nn.sigmoid(forget) * state.memory_BH + nn.sigmoid(input_gate) * jnp.tanh(candidate)
        return RnnState(nn.sigmoid(output_gate) * jnp.tanh(memory_BH), memory_BH)
    (reset, forget, candidate), (recurrent_reset, recurrent_forget, recurrent_candidate) = (
        jnp.split(x, 3, axis=-1) for x in (input_BG, recurrent_BG)
    )
    candidate, forget = (
        jnp.tanh(candidate + nn.sigmoid(reset + recurrent_reset) * recurrent_candidate),
        nn.sigmoid(forget + recurrent_forget),
    )
    return RnnState(forget * state.output_BD + (1 - forget) * candidate, state.memory_BH)


class RecurrentLayer(nn.Module):
    """One layer, in one direction."""

    cell: CellType
    width: int
    reverse: bool = False
    projection: int | None = None  # An LSTM's output size, if smaller than its hidden size (Sak et al. 2014).
    weight_dropout: float = 0.0  # DropConnect on the recurrent weights, one mask per batch (Merity et al. 2018).
    precision: str = "float32"  # The model's `dtype`.

    @nn.nowrap
    def make_zero_state(self, row_count: int) -> RnnState:
        cell_size = self.width if self.cell == "lstm" else 0
        return RnnState(jnp.zeros((row_count, self.projection or self.width)), jnp.zeros((row_count, cell_size)))

    def __call__(
        self, x_BLD: Array, sequences_BL: Array | None = None, state: RnnState | None = None, *, train: bool = False
    ) -> tuple[Array, RnnState]:
        """The output at each position, and the final state.

        `sequences_BL` is a mask or `Tokens.sequences_BL`. At padding (0), the output is zero and the state is
        unchanged. Where one sequence directly follows another, the state resets to zeros.
        """
        return run_layers(self.prepare_scan(x_BLD, sequences_BL, state, train))[0]

    @nn.compact
    def prepare_scan(
        self, x_BLD: Array, sequences_BL: Array | None, state: RnnState | None = None, train: bool = False
    ) -> tuple[RnnLoop, RnnLayerInputs]:
        """Create the parameters and compute the scan's inputs: the input projection and the masks."""
        gate_size, output_size = GATE_COUNTS[self.cell] * self.width, self.projection or self.width

        def init_uniform(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, minval=-1, maxval=1) * self.width**-0.5

        input_DG = self.param("input", init_uniform, (x_BLD.shape[-1], gate_size))
        recurrent_DG = self.param("recurrent", init_uniform, (output_size, gate_size))
        recurrent_DG = apply_dropout(self, recurrent_DG, self.weight_dropout, train)
        bias_G = self.param("bias", nn.initializers.zeros, gate_size)
        # The GRU's reset gate scales the recurrent bias, so it cannot be folded into `bias_G`.
        recurrent_bias_G = (
            self.param("recurrent_bias", nn.initializers.zeros, gate_size) if self.cell == "gru" else None
        )
        projection_HD = self.param("projection", init_uniform, (self.width, output_size)) if self.projection else None

        loop = RnnLoop(
            partial(step_cell, self.cell), self.reverse, kernels.uses_bfloat16_matmul(self.precision, self.width)
        )
        row_count, length, input_size = x_BLD.shape
        # Flattened, because a CPU then needs no transposed copy for the weights' gradient.
        x_ND = x_BLD.swapaxes(0, 1).reshape(-1, input_size)
        input_LBG = (
            kernels.differentiable_matmul(x_ND, input_DG, use_bfloat16=loop.use_bfloat16_matmul) + bias_G
        ).reshape(length, row_count, gate_size)
        sequences_LB1 = (jnp.ones((row_count, length), int) if sequences_BL is None else sequences_BL).T[..., None]
        padded = jnp.pad(sequences_LB1, ((1, 1), (0, 0), (0, 0)))
        previous_LB1, valid_LB1 = padded[2:] if self.reverse else padded[:-2], sequences_LB1 > 0
        masks = StepMasks(valid_LB1, valid_LB1 & (previous_LB1 > 0) & (previous_LB1 != sequences_LB1))
        weights = RnnWeights(recurrent_DG, recurrent_bias_G, projection_HD)
        return loop, RnnLayerInputs(weights, input_LBG, masks, state or self.make_zero_state(row_count))


def run_layers(*prepared: tuple[RnnLoop, RnnLayerInputs]) -> list[tuple[Array, RnnState]]:
    """Run several layers over the same rows in one loop, which is faster than running them sequentially."""
    loops, layers = zip(*prepared, strict=True)
    return [(y_LBD.swapaxes(0, 1), state) for state, y_LBD in scan_layers(loops, layers)]


def run_and_concatenate(*prepared: tuple[RnnLoop, RnnLayerInputs]) -> Array:
    """Run the layers and concatenate their outputs along the last axis."""
    return jnp.concatenate([y_BLD for y_BLD, _ in run_layers(*prepared)], axis=-1)


class BidirectionalLayer(nn.Module):
    """A forward and a backward layer, with concatenated outputs."""

    cell: CellType
    width: int
    precision: str = "float32"

    @nn.compact
    def __call__(self, x_BLD: Array, sequences_BL: Array) -> Array:
        layer = partial(RecurrentLayer, self.cell, self.width, precision=self.precision)
        layers = layer(name="forward"), layer(reverse=True, name="backward")
        return run_and_concatenate(*(direction.prepare_scan(x_BLD, sequences_BL) for direction in layers))


class RecurrentEncoder(nn.Module):
    config: RecurrentConfig

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        config, valid_BL = self.config, tokens.sequences_BL > 0
        x_BLD, layers_BLD = WordEmbeddings(config, name="embeddings")(tokens, train), []
        for index in range(config.layers):
            x_BLD = apply_dropout(self, x_BLD, config.dropout, train and index > 0)
            if config.bidirectional:
                x_BLD = BidirectionalLayer(config.cell, config.width, config.dtype, name=f"layer_{index}")(
                    x_BLD, valid_BL
                )
            else:
                layer = RecurrentLayer(config.cell, config.width, precision=config.dtype, name=f"layer_{index}")
                x_BLD, _ = layer(x_BLD, valid_BL)
            layers_BLD.append(x_BLD)

        if config.pooling == "last":  # The backward direction, if any, ends at the first token.
            final_states = last_pool(x_BLD[..., : config.width], valid_BL), x_BLD[:, 0, config.width :]
            pooled_BD = jnp.concatenate(final_states, axis=-1)
        else:
            pooled_BD = (max_pool if config.pooling == "max" else AttentionPool(name="pooler"))(x_BLD, valid_BL)
        return Features(x_BLD, pooled_BD[:, None], tuple(layers_BLD))
