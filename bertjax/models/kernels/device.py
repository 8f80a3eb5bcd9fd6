"""The device that models are traced for. It decides their kernels and their compute dtype."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import jax

_target_device: ContextVar[jax.Device | None] = ContextVar("target_device", default=None)


def get_target_device() -> jax.Device:
    return _target_device.get() or jax.local_devices()[0]


@contextlib.contextmanager
def set_target_device(device: jax.Device) -> Iterator[None]:
    """Trace for `device`, which may be a compile-only device, instead of the first local one."""
    token = _target_device.set(device)
    try:
        yield
    finally:
        _target_device.reset(token)
