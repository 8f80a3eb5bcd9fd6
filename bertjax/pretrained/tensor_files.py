"""Reads safetensors, PyTorch and TensorFlow weight files without executing code from them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from bertjax.core.errors import ConfigError, DataError
from bertjax.core.files import read_json
from bertjax.core.hub import has_file, resolve_model_directory
from bertjax.pretrained.convert import FlatParams
from bertjax.pretrained.legacy_torch import read_legacy_state_dict
from bertjax.pretrained.tf_checkpoint import TF_CHECKPOINT_PREFIX, read_tf_checkpoint

SAFETENSORS_FILE, PYTORCH_FILE = "model.safetensors", "pytorch_model.bin"
# In order of preference. One format is downloaded at a time, since many models publish all of them.
_SHARD_PATTERNS = {
    SAFETENSORS_FILE: "model-*-of-*.safetensors",
    PYTORCH_FILE: "pytorch_model-*-of-*.bin",
    f"{TF_CHECKPOINT_PREFIX}.index": f"{TF_CHECKPOINT_PREFIX}.data-*",
}
_FLOAT_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def read_tensors(model: str, subdirectory: str = "") -> FlatParams:
    """The float32 tensors in `subdirectory` of `model`, which is a directory or a hub name."""
    for name, shard_pattern in _SHARD_PATTERNS.items():
        index_name = f"{name}.index.json"
        patterns = [Path(subdirectory, file).as_posix() for file in (name, index_name, shard_pattern)]
        # config.json is included because the hub client warns if no pattern matches.
        directory = resolve_model_directory(model, [*patterns, "config.json"]) / subdirectory
        if (directory / name).is_file():
            files = [directory / name]
        elif (directory / index_name).is_file():
            files = [
                directory / shard
                for shard in sorted({*read_json(directory / index_name).get("weight_map", {}).values()})
            ]
        else:
            continue
        if missing := [file.name for file in files if not has_file(file)]:
            raise DataError(
                f"{directory} lacks {missing[0]}, which its {index_name} lists. Download or copy the model again."
            )
        read_file = {SAFETENSORS_FILE: _read_safetensors, PYTORCH_FILE: _read_pickle}.get(name, read_tf_checkpoint)
        return {key: value.astype(np.float32, copy=False) for file in files for key, value in read_file(file).items()}
    has_file(directory / SAFETENSORS_FILE)  # Raises the cause if the weights are only missing from the hub cache.
    raise DataError(
        f"{Path(model, subdirectory)} holds no weights. It should have one of {', '.join(_SHARD_PATTERNS)}."
    )


def _read_safetensors(path: Path) -> FlatParams:
    """Views of the memory-mapped file. The library's loader copies, which dominates startup latency."""
    try:
        with safetensors.safe_open(path, "numpy"):  # It checks the header against the file.
            content = np.asarray(np.memmap(path, np.uint8, "c"))
    except (safetensors.SafetensorError, OSError) as error:
        raise DataError(f"{path} is damaged: {error}. Download or copy it again.") from None
    offset = 8 + int.from_bytes(content[:8].tobytes(), "little")
    tensors = {}
    for name, entry in json.loads(content[8:offset].tobytes()).items():
        if name == "__metadata__" or name.endswith("_ids"):
            continue
        if entry["dtype"] not in _FLOAT_DTYPES:
            raise DataError(f"In {path}, {name} is of type {entry['dtype']}. Use a model that is not quantised.")
        begin, end = entry["data_offsets"]
        tensors[name] = (
            content[offset + begin : offset + end].view(_FLOAT_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        )
    return tensors


def _read_pickle(path: Path) -> FlatParams:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        return _read_zipped_state_dict(path) if is_zip else read_legacy_state_dict(path)
    except ConfigError:
        raise
    except Exception as error:  # Unpickling fails in many ways, and PyTorch's own message advises running the file.
        raise DataError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Download it again, or use a model that has a model.safetensors."
        ) from None


def _read_zipped_state_dict(path: Path) -> FlatParams:
    try:
        import torch
    except ImportError:
        raise ConfigError(f"Reading {path} needs PyTorch. Run `pip install 'bertjax[torch]'`.") from None
    # Before 2.10, a crafted file could bypass `weights_only`.
    if torch.__version__ < (2, 10):  # type: ignore[operator]
        raise ConfigError(f"Reading {path} safely needs a newer PyTorch. Run `pip install -U 'bertjax[torch]'`.")
    tensors = torch.load(path, map_location="cpu", weights_only=True)
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
