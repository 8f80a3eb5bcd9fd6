"""The per-device train step. It runs under `jax.shard_map` or `jax.pmap`, over an axis named "data"."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bertjax.core.types import Array, Batch, Module, PyTree
from bertjax.training.config import TrainConfig
from bertjax.training.layerwise_decay import compute_layer_depths, select_trainable_params
from bertjax.training.optimizers import make_optimizer

DATA_AXIS = "data"
LossFunction = Callable[[PyTree, Batch], Mapping[str, Array]]


class TrainState(NamedTuple):
    """Has no data iterator or PRNG key: both are derived from the seed and the step."""

    step: Array
    params: PyTree
    opt_state: optax.OptState

    @classmethod
    def create(cls, params: PyTree, config: TrainConfig) -> "TrainState":
        return cls(
            jnp.zeros((), jnp.int32), params, make_optimizer(config).init(select_trainable_params(params, config))
        )


def compute_local_gradients(
    model: Module, loss_function: LossFunction, config: TrainConfig, params: PyTree, batch: Batch, key: Array
) -> tuple[PyTree, dict[str, Array]]:
    """This device's contribution to the gradient of the global batch's loss, and to each loss term."""
    # Normalizing by the global weight totals makes the gradients of devices and microbatches additive.
    weight_totals = jax.lax.psum({name: weights.sum() for name, weights in batch.weights.items()}, DATA_AXIS)

    def compute_loss(trainable_params: PyTree, microbatch: Batch, key: Array) -> tuple[Array, dict[str, Array]]:
        outputs = model.apply(
            {"params": {**params, **trainable_params}}, microbatch.inputs, train=True, rngs={"dropout": key}
        )
        loss_terms = {
            name: jnp.sum(values * microbatch.weights[name])
            / jnp.where(weight_totals[name] > 0, weight_totals[name], 1)
            for name, values in loss_function(outputs, microbatch).items()
        }
        return sum(loss_terms.values(), jnp.zeros(())), loss_terms

    compute_gradients = jax.grad(compute_loss, has_aux=True)
    trainable_params, microbatch_count = select_trainable_params(params, config), config.microbatches or 1
    key = jax.random.fold_in(key, jax.lax.axis_index(DATA_AXIS))
    if microbatch_count == 1:
        return compute_gradients(trainable_params, batch, key)

    microbatches = jax.tree.map(lambda leaf: leaf.reshape(microbatch_count, -1, *leaf.shape[1:]), batch)
    accumulated, _ = jax.lax.scan(
        lambda accumulator, inputs: (optax.tree.add(accumulator, compute_gradients(trainable_params, *inputs)), None),
        optax.tree.zeros_like((trainable_params, weight_totals)),
        (microbatches, jax.random.split(key, microbatch_count)),
    )
    return accumulated


def make_train_step(model: Module, loss_function: LossFunction, config: TrainConfig) -> Callable:
    """Returns `step(state, batch, learning_rate, seed) -> (state, metrics)`.

    The learning rate and seed are arguments, so one executable serves any schedule and seed. The learning rate may
    be a vector, indexed by `compute_layer_depths`.
    """

    def compute_gradients(params: PyTree, batch: Batch, key: Array) -> PyTree:
        local_gradients = compute_local_gradients(model, loss_function, config, params, batch, key)
        # On a single CPU device, psum would copy every gradient.
        return jax.lax.psum(local_gradients, DATA_AXIS) if jax.lax.axis_size(DATA_AXIS) > 1 else local_gradients

    return make_update_step(compute_gradients, config)


def make_update_step(compute_gradients: Callable, config: TrainConfig) -> Callable:
    """Builds the train step from `compute_gradients(params, batch, key)` for the global batch."""
    optimizer = make_optimizer(config)

    def train_step(
        state: TrainState, batch: Batch, learning_rate: Array, seed: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        trainable_params = select_trainable_params(state.params, config)
        grads, loss_terms = compute_gradients(state.params, batch, key)
        loss, grad_norm = sum(loss_terms.values()), optax.tree.norm(grads)
        if config.clip_norm is not None:
            grads = optax.tree.scale(config.clip_norm / jnp.maximum(grad_norm, config.clip_norm), grads)
        updates, opt_state = optimizer.update(grads, state.opt_state, trainable_params)
        learning_rates = jax.tree.map(
            lambda depth: learning_rate[depth] if jnp.ndim(learning_rate) else learning_rate,
            compute_layer_depths(trainable_params),
        )
        params = jax.tree.map(
            lambda value, learning_rate, update: value - learning_rate * update,
            trainable_params,
            learning_rates,
            updates,
        )

        # A non-finite step only increments the step counter.
        is_finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        params, opt_state = optax.tree.where(is_finite, (params, opt_state), (trainable_params, state.opt_state))
        metrics = {"loss": loss, "grad_norm": grad_norm} | {f"{name}_loss": value for name, value in loss_terms.items()}
        return TrainState(state.step + 1, {**state.params, **params}, opt_state), metrics

    return train_step
