"""Optimizers without a learning rate. The train step scales each update by the learning rate and subtracts it."""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import optax

from bertjax.core.types import Array, PyTree
from bertjax.models.kernels.device import get_target_device
from bertjax.training.config import TrainConfig

MUON_MOMENTUM = 0.95


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    corrected_adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    adam = corrected_adam if config.bias_correction else _make_uncorrected_adam(config)
    weight_decay = optax.add_decayed_weights(config.weight_decay, mask=_make_matrix_mask)
    if config.optimizer == "lamb":
        return optax.chain(corrected_adam, weight_decay, optax.masked(optax.scale_by_trust_ratio(), _make_matrix_mask))
    if config.optimizer == "muon":
        orthogonalize = optax.stateless(
            lambda tree, _: optax.tree.scale(config.muon_scale, _orthogonalize_updates(tree))
        )
        muon = optax.chain(optax.trace(MUON_MOMENTUM, nesterov=True), orthogonalize)
        return optax.chain(optax.partition({"muon": muon, "adam": adam}, _label_muon_params), weight_decay)
    if config.optimizer == "adagrad":
        return optax.chain(optax.scale_by_rss(0.0, config.epsilon**2), weight_decay)
    if config.optimizer == "sgd":
        return optax.chain(optax.trace(config.beta1), weight_decay)
    return optax.chain(adam, weight_decay)


def _make_matrix_mask(params: PyTree) -> PyTree:
    """Selects by rank, not by name, so that no bias or norm parameter gets weight decay under any name."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _make_uncorrected_adam(config: TrainConfig) -> optax.GradientTransformation:
    def init_state(params: PyTree) -> PyTree:
        return {name: optax.tree.zeros_like(params) for name in ("mu", "nu")}

    def update_moments(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        mu = optax.tree.update_moment(gradients, state["mu"], config.beta1, 1)
        nu = optax.tree.update_moment(gradients, state["nu"], config.beta2, 2)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + config.epsilon), mu, nu), {"mu": mu, "nu": nu}

    return optax.GradientTransformation(init_state, update_moments)


def _label_muon_params(params: PyTree) -> PyTree:
    """Muon updates the matrices inside layers. Embeddings, heads, biases and norms use Adam."""

    def label_param(path: tuple, leaf: Array) -> str:
        return "muon" if leaf.ndim == 2 and any(key.key.startswith("layer_") for key in path) else "adam"

    return jax.tree.map_with_path(label_param, params)


def _orthogonalize_updates(tree: PyTree) -> PyTree:
    """Muon's update (Jordan et al. 2024), scaled to the RMS of Adam's so that both use one learning rate.

    optax.contrib.muon processes each matrix separately. Stacking those of equal shape gives a few batched matmuls.
    """
    leaves, structure = jax.tree.flatten(tree)
    indices_by_shape = defaultdict(list)
    for index, leaf in enumerate(leaves):
        indices_by_shape[tuple(sorted(leaf.shape))].append(index)
    for shape, indices in indices_by_shape.items():
        stacked_NRC = jnp.stack([leaves[i] if leaves[i].shape == shape else leaves[i].T for i in indices])
        for i, matrix in zip(indices, _run_newton_schulz(stacked_NRC) * 0.2 * math.sqrt(shape[1]), strict=True):
            leaves[i] = matrix if leaves[i].shape == shape else matrix.T
    return jax.tree.unflatten(structure, leaves)


def _run_newton_schulz(x_NRC: Array) -> Array:
    """Move every singular value towards 1, using only matmuls."""
    x_NRC /= jnp.linalg.norm(x_NRC, axis=(1, 2), keepdims=True) + 1e-12
    # The iteration is approximate by design, so bfloat16 suffices where it is faster.
    x_NRC = x_NRC.astype(jnp.float32 if get_target_device().platform == "cpu" else jnp.bfloat16)
    for _ in range(5):
        gram_NRR = x_NRC @ x_NRC.mT
        x_NRC = 3.4445 * x_NRC + (-4.7750 * gram_NRR + 2.0315 * (gram_NRR @ gram_NRR)) @ x_NRC
    return x_NRC.astype(jnp.float32)
