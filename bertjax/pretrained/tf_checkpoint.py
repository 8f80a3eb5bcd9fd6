"""Google's original release: a TensorFlow checkpoint, read without TensorFlow.

Its index is a LevelDB table from each variable's name to a protocol buffer, which gives its shard, offset and size.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.core.errors import DataError
from bertjax.pretrained.convert import FlatParams

TF_CONFIG_FILE, TF_CHECKPOINT_PREFIX = "bert_config.json", "bert_model.ckpt"
_MAGIC, _FOOTER_BYTES = (0xDB4775248B80FB57).to_bytes(8, "little"), 48
_FLOAT_DTYPES = {1: "<f4", 2: "<f8", 19: "<f2"}  # Keyed by TensorFlow's DataType enum.
_OPTIMIZER_VARIABLE_PATTERN = re.compile(r"(adam_[mv]|AdamWeightDecayOptimizer(_1)?|global_step)$")
_NAME_REPLACEMENTS = {
    "/layer_": "/layer/",
    "/kernel": "/weight",
    "/output_weights": "/weight",
    "/output_bias": "/bias",
    "/": ".",
}


def read_tf_checkpoint(index_path: Path) -> FlatParams:
    """The tensors with transformers' names and layout, excluding optimizer state."""
    try:
        return {
            _to_hf_name(name): tensor.T if name.endswith("/kernel") else tensor
            for name, tensor in _read_variables(index_path)
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(f"The checkpoint {index_path.with_suffix('')} is damaged: {error}. Unpack it again.") from None


def _to_hf_name(name: str) -> str:
    for old, new in _NAME_REPLACEMENTS.items():
        name = name.replace(old, new)
    return name + ".weight" * name.endswith("_embeddings")


def _read_variables(index: Path) -> Iterator[tuple[str, np.ndarray]]:
    entries = dict(_parse_table(index.read_bytes()))
    (shard_count,) = _parse_protobuf_fields(entries.pop(b""))[1]
    for key, value in entries.items():
        if _OPTIMIZER_VARIABLE_PATTERN.search(name := key.decode()):
            continue
        fields = _parse_protobuf_fields(value)
        dtype, shape, shard, offset, size = (fields.get(number, [0])[0] for number in range(1, 6))
        if dtype not in _FLOAT_DTYPES or 7 in fields:
            raise ValueError(f"{name} is not an unsliced floating-point tensor")
        data_path = index.with_suffix(f".data-{shard:05}-of-{shard_count:05}")
        if offset + size > data_path.stat().st_size:
            raise ValueError(f"{data_path.name} ends before {name}")
        sizes = [_parse_protobuf_fields(axis)[1][0] for axis in _parse_protobuf_fields(shape or b"")[2]]
        yield name, np.fromfile(data_path, np.uint8, size, offset=offset).view(_FLOAT_DTYPES[dtype]).reshape(sizes)


def _parse_table(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not content.endswith(_MAGIC):
        raise ValueError("its index is cut short, or is of another format")
    footer = io.BytesIO(content[-_FOOTER_BYTES:])
    _, _, offset, size = (_read_varint(footer) for _ in range(4))
    for _, handle_bytes in _parse_block(content, offset, size):
        handle = io.BytesIO(handle_bytes)
        yield from _parse_block(content, _read_varint(handle), _read_varint(handle))


def _parse_block(content: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Keys are prefix-compressed. The block ends with a list of restart points, unused here."""
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    stored_checksum = int.from_bytes(content[offset + size + 1 : offset + size + 5], "little")
    if masked_crc32c(content[offset : offset + size + 1]) != stored_checksum:
        raise ValueError("its index fails its checksum")
    if content[offset + size]:
        raise ValueError("its index is compressed")
    block = content[offset : offset + size]
    end, stream, key = size - 4 * (1 + int.from_bytes(block[-4:], "little")), io.BytesIO(block), b""
    while stream.tell() < end:
        prefix_length, suffix_length, value_length = (_read_varint(stream) for _ in range(3))
        key = key[:prefix_length] + stream.read(suffix_length)
        yield key, stream.read(value_length)


def _parse_protobuf_fields(message: bytes) -> dict[int, list[Any]]:
    """A protocol buffer's values by field number: integers, and bytes for everything else."""
    stream, fields = io.BytesIO(message), defaultdict[int, list[Any]](list)
    while stream.tell() < len(message):
        number, wire_type = divmod(_read_varint(stream), 8)
        fields[number].append(
            stream.read({1: 8, 5: 4}.get(wire_type) or _read_varint(stream)) if wire_type else _read_varint(stream)
        )
    return fields


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("its index holds a number that is too long")
