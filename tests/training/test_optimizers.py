from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_model import SMALL, assert_close, build, packed_batch

from bertjax.core.types import Stage
from bertjax.recipes import BERT_BASE, BERT_LARGE
from bertjax.tasks.pretraining import compute_pretraining_losses
from bertjax.training.config import TrainConfig
from bertjax.training.optimizers import make_optimizer
from bertjax.training.schedule import TrainingPlan, compute_learning_rate
from bertjax.training.sharding import DeviceMesh
from bertjax.training.step import compute_local_gradients
from bertjax.training.trainer import Trainer


def test_twenty_updates_match_original_bert_optimizer_and_schedule():
    steps, warmup, peak_learning_rate = 20, 5, 3e-3
    config = replace(
        BERT_BASE.train, steps=steps, warmup=warmup / steps, learning_rate=peak_learning_rate, batch_size=8
    )
    (model, params), mesh = build(replace(SMALL, layers=1)), DeviceMesh(jax.devices("cpu")[:1])
    batch = mesh.shard_batch(packed_batch())
    trainer = Trainer(model, compute_pretraining_losses, config, mesh, batch)
    trainer.start_compilation([batch])
    compute_gradients = mesh.jit_per_device(
        lambda p, b: compute_local_gradients(model, compute_pretraining_losses, config, p, b, jax.random.key(0))[0]
    )

    state, clipped = trainer.init_state(params), []
    weights = {name: value.astype(np.float64) for name, value in flatten_dict(params).items()}
    m, v = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step in range(steps):
        grads = {
            name: np.array(g, np.float64) for name, g in flatten_dict(compute_gradients(state.params, batch)).items()
        }
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        clipped.append(norm > 1)
        learning_rate = peak_learning_rate * step / warmup if step < warmup else peak_learning_rate * (1 - step / steps)
        for name, g in grads.items():
            g = g / max(norm, 1.0)
            m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g * g
            update = m[name] / (np.sqrt(v[name]) + 1e-6)
            if name[-1] != "bias" and not name[-2].endswith("norm"):
                update += 0.01 * weights[name]
            weights[name] = weights[name] - learning_rate * update
        state, _ = trainer.run_step(state, batch, compute_learning_rate(config, step), 0)

    assert any(clipped)
    for name, value in flatten_dict(state.params).items():
        # The key bias has no effect, so its gradient is rounding noise, which Adam amplifies.
        tolerance = 1e-3 if name[-2:] == ("key", "bias") else 5e-6
        np.testing.assert_allclose(value, weights[name], atol=tolerance, rtol=0, err_msg=str(name))


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon", "adagrad", "sgd"])
def test_weight_decay_applies_to_matrices_only(optimizer):
    _, params = build(SMALL)
    transformation = make_optimizer(TrainConfig(optimizer=optimizer))
    updates, _ = jax.jit(transformation.update)(
        jax.tree.map(np.zeros_like, params), transformation.init(params), params
    )
    for name, param_update in flatten_dict(updates).items():
        assert np.any(param_update) == (name[-1] not in ("bias", "scale")), name


def compute_last_update(optimizer, params, *gradients):
    state = optimizer.init(params)
    for grads in gradients:
        updates, state = jax.jit(optimizer.update)(grads, state, params)
    return updates


def test_lamb_equals_optax_on_matrices():
    params, *grads = ({"kernel": build(SMALL, seed)[1]["nsp"]["kernel"]} for seed in range(3))
    expected = compute_last_update(optax.lamb(-1.0, eps=1e-6, weight_decay=0.01), params, *grads)
    assert_close(compute_last_update(make_optimizer(TrainConfig(optimizer="lamb")), params, *grads), expected, 1e-6)


def test_muon_equals_optax_in_layers_and_is_adam_elsewhere():
    params, first, second = (build(SMALL, seed)[1] for seed in range(3))
    config = TrainConfig(optimizer="muon", muon_scale=2, weight_decay=0)
    actual = flatten_dict(compute_last_update(make_optimizer(config), params, first, second))
    adam = flatten_dict(compute_last_update(make_optimizer(replace(config, optimizer="adamw")), params, first, second))
    # Optax applies bias correction to the momentum and published Muon does not, so it is computed here.
    nesterov = jax.tree.map(lambda old, new: new + 0.95 * (new + 0.95 * old), first, second)
    muon = flatten_dict(compute_last_update(optax.contrib.muon(-1.0, consistent_rms=0.4), params, nesterov))
    for name, param_update in actual.items():
        in_layer = name[1].startswith("layer_") and name[-1] == "kernel"
        np.testing.assert_allclose(param_update, (muon if in_layer else adam)[name], atol=1e-4, err_msg=str(name))


@pytest.mark.parametrize(("name", "options"), [("Adagrad", {"eps": 1e-6}), ("SGD", {"momentum": 0.9})])
def test_adagrad_and_sgd_equal_pytorch(name, options):
    torch = pytest.importorskip("torch")
    gradients = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    weight = torch.zeros(5, requires_grad=True)
    reference_optimizer = getattr(torch.optim, name)([weight], lr=1, **options)
    for gradient in gradients:
        previous_weight, weight.grad = weight.detach().clone(), torch.tensor(gradient)
        reference_optimizer.step()
    actual = compute_last_update(
        make_optimizer(TrainConfig(optimizer=name.lower())), np.zeros(5, np.float32), *gradients
    )
    np.testing.assert_allclose(actual, previous_weight - weight.detach(), atol=1e-5)


def test_cosine_and_inverse_sqrt_schedules_match_references():
    config = TrainConfig(steps=100, warmup=0, learning_rate=2, curve="cosine", final_rate=0.1)
    expected = optax.cosine_decay_schedule(2, 100, alpha=0.1)(np.arange(100))
    np.testing.assert_allclose([compute_learning_rate(config, step) for step in range(100)], expected, rtol=1e-5)
    # Vaswani et al. 2017, equation 3.
    config = TrainConfig(steps=100_000, warmup=0.04, learning_rate=(512 * 4000) ** -0.5, curve="inverse_sqrt")
    for step in (1, 3999, 4000, 99_999):
        assert compute_learning_rate(config, step) == pytest.approx(512**-0.5 * min(step**-0.5, step * 4000**-1.5))


def test_constant_phase_learning_rate_is_independent_of_step_count():
    config = TrainConfig(steps=100, warmup=0.1, decay=0.2, learning_rate=1)
    assert [compute_learning_rate(config, step) for step in (0, 5, 10, 80, 90, 99)] == [0, 0.5, 1, 1, 0.5, 0.05]
    assert compute_learning_rate(replace(config, steps=200), 80) == 1


@pytest.mark.parametrize("recipe", [BERT_BASE, BERT_LARGE])
def test_paper_recipes_run_a_million_steps_of_131072_tokens(recipe):
    lengths = [recipe.task.get_stage_config(stage).max_length for stage in recipe.task.list_stages()]
    assert ([stage.start for stage in recipe.task.list_stages()], lengths) == ([0, 0.9], [128, 512])
    scheduled_stages = TrainingPlan(
        recipe.train, [Stage(0, None), Stage(0.9, None, 0.25)], device_count=64
    ).schedule_stages()
    assert [(scheduled_stage.steps, scheduled_stage.batch_size) for scheduled_stage in scheduled_stages] == [
        (range(900_000), 1024),
        (range(900_000, 10**6), 256),
    ]
    assert compute_learning_rate(recipe.train, 9_999) == pytest.approx(0.9999e-4)
    assert compute_learning_rate(recipe.train, 10_000) == pytest.approx(0.99e-4)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 500), st.integers(1, 8), st.dictionaries(st.floats(0.01, 0.99), st.floats(0.01, 4), max_size=4))
def test_stages_cover_each_step_and_each_row_once(steps, devices, later):
    stages = [Stage(0, None), *(Stage(start, None, scale) for start, scale in sorted(later.items()))]
    scheduled_stages = TrainingPlan(
        TrainConfig(steps=steps, batch_size=6 * devices, microbatches=2), stages, devices
    ).schedule_stages()
    assert [step for scheduled_stage in scheduled_stages for step in scheduled_stage.steps] == list(range(steps))
    row_offset = 0
    for scheduled_stage in scheduled_stages:
        assert scheduled_stage.row_offset == row_offset
        assert scheduled_stage.batch_size == max(1, round(6 * devices * scheduled_stage.stage.batch_scale))
        row_offset += scheduled_stage.batch_size * len(scheduled_stage.steps)
