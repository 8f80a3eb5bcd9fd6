"""Backend selection, on mock devices."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.core.errors import ConfigError
from bertjax.models.kernels import Backend, DropoutSpec, select_backend, self_attention


@pytest.fixture
def machine(monkeypatch):
    def set_mock_device(platform, capability="", runtime="cuda 13000"):
        client = SimpleNamespace(platform_version=runtime)
        device = SimpleNamespace(platform=platform, compute_capability=capability, device_kind="card", client=client)
        monkeypatch.setattr(jax, "local_devices", lambda: [device])

    return set_mock_device


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        (("cpu",), jnp.bfloat16, Backend()),
        (("tpu",), jnp.bfloat16, Backend()),
        (("gpu", "9.0"), jnp.bfloat16, Backend("pallas", is_gpu=True)),
        (("gpu", "9.0"), jnp.float32, Backend(is_gpu=True)),
        (("gpu", "8.0"), jnp.bfloat16, Backend("cudnn", is_gpu=True)),
        (("gpu", "10.0"), jnp.bfloat16, Backend("cudnn", is_gpu=True)),
        (("gpu", "7.5"), jnp.bfloat16, Backend(is_gpu=True)),
        (("gpu", "gfx942", "rocm 70000"), jnp.bfloat16, Backend(is_gpu=True)),
    ],
)
def test_auto_selects_backend_from_device(machine, device, dtype, expected):
    machine(*device)
    assert select_backend("auto", dtype) == expected


@pytest.mark.parametrize(
    ("device", "arguments", "message"),
    [
        (("gpu", "8.0"), ("pallas", jnp.bfloat16), "Hopper.*model.kernels=auto"),
        (("gpu", "9.0"), ("pallas", jnp.float32), "bfloat16"),
        (("cpu",), ("cudnn", jnp.bfloat16), "NVIDIA"),
        (("gpu", "9.0"), ("splash", jnp.bfloat16), "needs a TPU"),
    ],
)
def test_unsupported_backend_raises(machine, device, arguments, message):
    machine(*device)
    with pytest.raises(ConfigError, match=message):
        select_backend(*arguments)


def test_splash_can_be_selected_on_tpu(machine):
    machine("tpu")
    assert select_backend("splash", jnp.bfloat16) == Backend("splash")


@pytest.mark.parametrize(("rate", "length", "fused"), [(0, 8, True), (0.1, 8, False), (0, 7, False)])
def test_cudnn_is_used_only_without_dropout_and_with_even_length(monkeypatch, rate, length, fused):
    implementations = []

    def record_call(q, k, v, *, mask, implementation):
        implementations.append(implementation)
        return q

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_call)
    x, kernels, sequences = np.ones((1, length, 8), jnp.bfloat16), (np.eye(8),) * 3, np.ones((1, length), int)
    dropout_spec = DropoutSpec(rate, np.uint32(0)) if rate else None
    attend = partial(self_attention, heads=1, dropout_spec=dropout_spec, backend=Backend("cudnn", is_gpu=True))
    jax.eval_shape(attend, x, kernels, None, sequences)
    assert implementations == ["cudnn"] * fused
