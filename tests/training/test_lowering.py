"""Lowers the train step for TPUs and 64 devices, and checks that collectives transfer only parameters and scalars."""

import math
import os
import re
import subprocess
import sys
from collections import Counter
from unittest import mock

import jax
import numpy as np
import pytest

from bertjax.data.rows import make_synthetic_batch
from bertjax.models import kernels
from bertjax.models.heads import BertForPretraining
from bertjax.recipes.lookup import find_recipe
from bertjax.tasks.pretraining import compute_pretraining_losses
from bertjax.training.sharding import DeviceMesh
from bertjax.training.trainer import Trainer

COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
SCALARS = 4  # The total weight and the loss of two terms.


def trace_train_step(recipe, length, sharding, backend, layers=None):
    """The step traced on all devices, and the abstract parameters."""
    overrides = {"train.sharding": sharding, "task.max_length": length, "model.dtype": "bfloat16"}
    overrides |= {"model.attention_dropout": 0} if backend == "splash" else {}
    experiment, mesh = find_recipe(recipe).set(overrides | ({"model.layers": layers} if layers else {})), DeviceMesh()
    sample_batch = make_synthetic_batch(experiment.task.get_first_stage_config(), 100, 1, 0)
    batch = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((2**17 // length, *leaf.shape[1:]), leaf.dtype, sharding=mesh.batch_sharding),
        sample_batch,
    )
    with mock.patch.object(kernels, "select_backend", return_value=kernels.Backend(backend)):
        model = BertForPretraining(experiment.model.build())
        trainer = Trainer(model, compute_pretraining_losses, experiment.train, mesh, sample_batch)
        traced = trainer.jit_step.trace(trainer.abstract_state, batch, np.float32(0), np.uint32(0))
    return traced, jax.tree.leaves(trainer.abstract_state.params)


def list_collectives(hlo):
    """The name and element count of each result of each collective."""
    return [
        (name, math.prod(map(int, re.findall(r"\d+", shape))))
        for results, name in COLLECTIVE.findall(hlo)
        for shape in re.findall(r"\w\[([\d,]*)\]", results)
    ]


def sum_collective_sizes(hlo):
    sizes = Counter()
    for name, size in list_collectives(hlo):
        sizes[name] += size
    return sizes


def check_tpu_lowering(recipe, length, sharding, backend, layers=None):
    traced, params = trace_train_step(recipe, length, sharding, backend, layers)
    hlo = traced.lower(lowering_platforms=("tpu",)).as_text("hlo")
    matrix_size, vector_size = (
        sum(param.size for param in params if (param.ndim > 1) == is_matrix) for is_matrix in (True, False)
    )
    scattered = {"reduce-scatter": matrix_size // jax.device_count(), "all-reduce": vector_size + SCALARS}
    expected = {
        "none": {"all-reduce": matrix_size + vector_size + SCALARS},
        "optimizer": scattered,
        "all": scattered | {"all-gather": matrix_size},
    }
    assert sum_collective_sizes(hlo) == expected[sharding]
    assert ("tpu_custom_call" in hlo) == (backend == "splash")


def check_after_partitioning(recipe, length, sharding):
    """The SPMD partitioner may add collectives. Only the CPU compiler is available here."""
    traced, params = trace_train_step(recipe, length, sharding, "plain", layers=2)
    hlo = traced.lower().compile().as_text()
    allowed_sizes = {
        1,
        *(param.size for param in params),
        *(param.size // jax.device_count() for param in params if param.ndim > 1),
    }
    assert {size for _, size in list_collectives(hlo)} <= allowed_sizes
    matrix_size = sum(param.size for param in params if param.ndim > 1)
    assert sum_collective_sizes(hlo)["all-gather"] == (0 if sharding == "none" else matrix_size)
    assert sum_collective_sizes(hlo).keys() <= {"all-reduce", "all-gather", "reduce-scatter"}


def run_on_64_devices(check, *arguments):
    code = f"import runpy; runpy.run_path({__file__!r})[{check.__name__!r}](*{arguments!r})"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "64"}
    result = subprocess.run(
        [sys.executable, "-c", f"{code}; import jax; print(jax.device_count())"], env=env, stdout=subprocess.PIPE
    )
    assert (result.returncode, result.stdout) == (0, b"64\n")


def test_two_layer_bert_base_lowers_for_tpu():
    check_tpu_lowering("bert_base", 512, "all", "splash", layers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("bert_base", 128, "none", "plain"),
        ("bert_base", 128, "optimizer", "splash"),
        ("bert_large", 512, "none", "splash"),
        ("bert_large", 512, "all", "plain"),
    ],
    ids=str,
)
def test_full_model_lowers_for_64_tpus(case):
    run_on_64_devices(check_tpu_lowering, *case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [("bert_base", 128, "none"), ("bert_base", 512, "optimizer"), ("bert_large", 128, "all")], ids=str
)
def test_the_compiler_gathers_no_activations_on_64_devices(case):
    run_on_64_devices(check_after_partitioning, *case)
