"""Reads the format of `torch.save` before PyTorch 1.6, which `torch.load` now opens only by running its code.

The file is five pickles (magic number, version, platform, state dict, storage keys), and then each storage: its
element count as an int64, and its elements.
"""

import collections
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16).name,
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class _TensorView(NamedTuple):
    storage_key: str
    offset: int  # In elements, as are the strides.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDictUnpickler(pickle.Unpickler):
    """Imports nothing that the file names: each allowed global is replaced by inert data or a constructor of it."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # By storage key.

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorView(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, persistent_id: Any) -> str:
        _, dtype, key, _device, _element_count, parent_view = persistent_id
        if dtype not in _STORAGE_DTYPES.values() or parent_view is not None:
            raise pickle.UnpicklingError(f"storage {key} has an unsupported layout")
        self.dtypes[key] = np.dtype(dtype)
        return key


def read_legacy_state_dict(path: Path) -> dict[str, np.ndarray]:
    """The tensors by name. A corrupt file raises any of the errors of `pickle` and NumPy."""
    with path.open("rb") as file:
        if _StateDictUnpickler(file).load() != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("the magic number is not PyTorch's")
        for _ in ("version", "platform"):
            _StateDictUnpickler(file).load()
        unpickler = _StateDictUnpickler(file)
        views, storages = unpickler.load(), {}
        for key in _StateDictUnpickler(file).load():
            dtype, element_count = unpickler.dtypes[key], int.from_bytes(file.read(8), "little")
            storages[key] = np.frombuffer(file.read(element_count * dtype.itemsize), dtype, element_count)
    return {name: _copy_tensor(view, storages[view.storage_key]) for name, view in views.items()}


def _copy_tensor(view: _TensorView, storage: np.ndarray) -> np.ndarray:
    strides = [stride * storage.itemsize for stride in view.strides]
    # The constructor checks that the view lies within the buffer.
    tensor = np.ndarray(view.shape, storage.dtype, storage.view(np.uint8), view.offset * storage.itemsize, strides)
    if tensor.size > storage.size:
        raise ValueError(f"a tensor of shape {view.shape} is larger than its storage")
    return tensor.copy()
