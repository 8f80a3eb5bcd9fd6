import pytest

from bertjax.core.errors import ConfigError
from bertjax.training import device_stats
from bertjax.training.accelerators import get_peak_flops, parse_hardware


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", None),
        ("cpu", None),
    ],
)
def test_peak_flops_lookup_matches_complete_words_of_device_kind(kind, teraflops):
    assert get_peak_flops(kind) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize(
    ("typed", "name", "devices"),
    [
        ("8xH100", "H100", 8),
        ("2 X a100-40gb", "A100-40GB", 2),
        ("L4", "L4", 1),
        ("v4-32", "v4", 16),
        ("TPU v5e-64", "v5litepod", 64),
        ("v5p-8", "v5p", 4),
        ("v3-32", "v3", 32),
    ],
)
def test_parse_hardware_returns_jax_device_count(typed, name, devices):
    accelerator, device_count = parse_hardware(typed)
    assert (accelerator.name, device_count) == (name, devices)


@pytest.mark.parametrize("typed", ["0xH100", "v4-7", "v4", "L40S", ""])
def test_parse_hardware_rejects_invalid_names(typed):
    with pytest.raises(ConfigError, match="8xH100"):
        parse_hardware(typed)


def test_host_memory_is_the_minimum_limit_of_ancestor_cgroups(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    for name, text in {"own": "0::/job/step", "job/memory.max": "5000", "job/step/memory.max": "max"}.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(device_stats, "_PROCESS_CGROUP_FILE", tmp_path / "own")
    monkeypatch.setattr(device_stats, "_CGROUP_ROOT", tmp_path)
    assert device_stats.get_host_memory_bytes() == 5000
