from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_model import SMALL, assert_close, build, packed_batch

from bertjax.data.rows import make_synthetic_batch
from bertjax.models.bert import Bert
from bertjax.models.heads import BertForPretraining
from bertjax.recipes import BERT_BASE
from bertjax.tasks.pretraining import compute_pretraining_losses
from bertjax.training.config import TrainConfig
from bertjax.training.sharding import DeviceMesh
from bertjax.training.step import DATA_AXIS, TrainState, make_train_step
from bertjax.training.trainer import Trainer

CONFIG = replace(SMALL, layers=1)
# With a large epsilon, Adam's update is proportional to the gradient, so a wrong gradient scale is detected.
TRAIN = TrainConfig(batch_size=8, epsilon=1.0, clip_norm=None)
RATE, SEED = np.float32(0.5), np.uint32(0)


def make_uneven_batch():
    """Equal target counts per row would hide a mean of means."""
    batch = packed_batch()
    target_mask_BM = np.arange(batch.weights["mlm"].shape[1]) < np.array([1, 7, 0, 0, 4, 2, 7, 3])[:, None]
    return batch._replace(weights=batch.weights | {"mlm": batch.weights["mlm"] * target_mask_BM})


def make_trainer(config=CONFIG, devices=1, microbatches=1, **overrides):
    model, params = build(config)
    train_config, devices = (
        replace(TRAIN, microbatches=microbatches, **overrides),
        DeviceMesh(jax.devices("cpu")[:devices]),
    )
    trainer = Trainer(model, compute_pretraining_losses, train_config, devices, make_uneven_batch())
    trainer.start_compilation([devices.shard_batch(make_uneven_batch())])
    return trainer, params


def run_train_steps(trainer, params, batch, steps=3, seed=0):
    state, batch = trainer.init_state(params), trainer.mesh.shard_batch(batch)
    for _ in range(steps):
        state, metrics = trainer.run_step(state, batch, RATE, seed)
    return jax.device_get((state, metrics))


@pytest.fixture(scope="module")
def single():
    return make_trainer()


@pytest.mark.parametrize(("devices", "microbatches"), [(4, 1), (1, 2), (2, 2)])
def test_data_parallelism_and_gradient_accumulation_match_single_device(single, devices, microbatches):
    expected, expected_metrics = run_train_steps(*single, make_uneven_batch())
    state, metrics = run_train_steps(*make_trainer(CONFIG, devices, microbatches), make_uneven_batch())
    assert_close(metrics, expected_metrics, 1e-5)
    assert_close(state.params, expected.params, 1e-5)
    assert not np.allclose(state.params["nsp"]["kernel"], single[1]["nsp"]["kernel"], atol=1e-3)


@pytest.mark.parametrize(
    ("sharding", "more"),
    [
        ("all", {"microbatches": 2}),
        ("optimizer", {}),
        ("all", {"optimizer": "lamb"}),
        ("all", {"optimizer": "muon", "layer_decay": 0.5}),
        ("all", {"frozen": True}),
    ],
)
def test_sharded_state_matches_replicated_and_splits_memory(single, sharding, more):
    reference = single if more.keys() <= {"microbatches"} else make_trainer(**more)
    expected, expected_metrics = run_train_steps(*reference, make_uneven_batch())
    trainer, params = make_trainer(devices=4, sharding=sharding, **more)
    state, metrics = run_train_steps(trainer, params, make_uneven_batch())
    assert_close(metrics, expected_metrics, 1e-4)
    assert_close(state.params, expected.params, 1e-4)

    sharded_state, _ = trainer.run_step(
        trainer.init_state(params), trainer.mesh.shard_batch(make_uneven_batch()), RATE, 0
    )
    for tree, is_sharded in ((sharded_state.params, sharding == "all"), (sharded_state.opt_state, True)):
        for leaf in jax.tree.leaves(tree):
            assert leaf.addressable_data(0).nbytes == leaf.nbytes / (4 if is_sharded and leaf.ndim > 1 else 1)


def test_pmap_step_matches_shard_map_step(single):
    expected, expected_metrics = run_train_steps(*single, make_uneven_batch())
    model, params = build(CONFIG)
    step = jax.pmap(
        make_train_step(model, compute_pretraining_losses, TRAIN), DATA_AXIS, in_axes=(0, 0, None, None), backend="cpu"
    )
    state = jax.tree.map(lambda leaf: np.stack([leaf] * 4), TrainState.create(params, TRAIN))
    batch = jax.tree.map(lambda leaf: leaf.reshape(4, 2, -1), make_uneven_batch())
    for _ in range(3):
        state, metrics = step(state, batch, RATE, SEED)
    params, metrics = jax.tree.map(lambda leaf: np.asarray(leaf)[3], (state.params, metrics))
    assert_close(metrics, expected_metrics, 1e-5)
    assert_close(params, expected.params, 1e-5)


def test_batch_without_targets_has_zero_loss_and_gradient(single):
    batch = jax.tree.map(np.zeros_like, make_uneven_batch())
    _, metrics = run_train_steps(*single, batch, steps=1)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


def test_non_finite_step_only_increments_step_counter(single):
    trainer, params = single
    batch = make_uneven_batch()
    batch.weights["nsp"][0, 0] = np.inf
    state, metrics = run_train_steps(trainer, params, batch, steps=2)
    assert not np.isfinite(metrics["loss"])
    assert state.step == 2
    assert_close(state.params, params, 0)
    assert not any(leaf.any() for leaf in jax.tree.leaves(state.opt_state))


def test_dropout_differs_by_device_microbatch_step_and_seed():
    model, params = build(replace(CONFIG, dropout=0.3))
    activation_sums = []

    def record_and_compute_losses(outputs, batch):
        jax.debug.callback(lambda value: activation_sums.append(float(value)), outputs.words.hidden_BMD.sum())
        return compute_pretraining_losses(outputs, batch)

    train_config = replace(TRAIN, microbatches=2)
    step = DeviceMesh(jax.devices("cpu")[:2]).jit_per_device(
        make_train_step(model, record_and_compute_losses, train_config), scalar_count=2
    )
    batch = jax.tree.map(lambda leaf: np.repeat(leaf[:1], 4, axis=0), packed_batch())
    for step_index, seed in ((0, 0), (1, 0), (0, 1), (0, 0)):
        state = TrainState.create(params, train_config)._replace(step=jnp.int32(step_index))
        jax.block_until_ready(step(state, batch, RATE, np.uint32(seed)))
    jax.effects_barrier()
    assert (len(activation_sums), len(set(activation_sums))) == (16, 12)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_bert_base_step_lowers_for_accelerators(platform):
    model = BertForPretraining(Bert(replace(BERT_BASE.model, dtype="bfloat16", kernels="plain")))
    batch = make_synthetic_batch(BERT_BASE.task, 30522, BERT_BASE.train.batch_size, 0)
    trainer = Trainer(model, compute_pretraining_losses, BERT_BASE.train, DeviceMesh(jax.devices("cpu")), batch)
    text = (
        trainer.jit_step.trace(trainer.abstract_state, batch, RATE, SEED)
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    assert "all_reduce" in text
    assert "3072xbf16" in text
    assert "128x30522" not in text  # Logits are computed only at masked positions.
