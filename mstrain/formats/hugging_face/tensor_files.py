"""Safetensors files: eight bytes of length, a header in JSON, and the tensors' bytes.

The format's own library copies what it reads, and has no bfloat16 for NumPy.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.checking import json_object
from mstrain.formats.mapped import map_file
from mstrain.graph import limits

_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Read-only views of the mapped file."""
    try:
        return _tensors(map_file(path))
    except ModelError as error:
        raise ModelError(f"{path.name}: {error}") from error


def _tensors(data: memoryview) -> dict[str, np.ndarray]:
    if bytes(data[:23]) == b"version https://git-lfs":
        raise ModelError("this is a Git LFS pointer, not the weights themselves. Run `git lfs pull`.")
    length = int.from_bytes(data[:8], "little")
    if 8 + length > len(data):
        raise ModelError(f"it is cut short or no safetensors file: {len(data)} bytes cannot hold a header of {length}")
    if length > limits.HEADER_BYTES:
        raise ModelError(f"its header has {length} bytes, past the limit of {limits.HEADER_BYTES}")
    header, body = json_object(bytes(data[8 : 8 + length]), "its header"), data[8 + length :]
    header.pop(_METADATA, None)
    entries = {name: _entry(name, entry) for name, entry in header.items()}
    tensors, position = {}, 0
    for name, (start, end, dtype, shape) in sorted(entries.items(), key=lambda item: item[1][:2]):
        if start != position:
            raise ModelError(f"the tensor {name!r} starts at byte {start}, and the one before it ends at {position}")
        if end > len(body):
            raise ModelError(f"it is cut short: the tensor {name!r} ends at byte {end} of {len(body)}")
        tensors[name], position = np.frombuffer(body[start:end], dtype).reshape(shape), end
    if position != len(body):
        raise ModelError(f"its tensors end at byte {position} of {len(body)}")
    return tensors


def _entry(name: str, entry: Any) -> tuple[int, int, np.dtype, list[int]]:
    def are_counts(values: Any) -> bool:
        return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**62 for value in values)

    fields = entry if isinstance(entry, dict) else {}
    code, shape, offsets = fields.get("dtype"), fields.get("shape", ""), fields.get("data_offsets", "")
    if not (isinstance(code, str) and are_counts(shape) and are_counts(offsets) and len(offsets) == 2):
        raise ModelError(f"the tensor {name!r}: expected a dtype, a shape and two data_offsets, got {entry!r:.200}")
    if code not in _DTYPES:
        raise ModelError(f"the tensor {name!r} has the type {code!r:.40}, which is not supported")
    if len(shape) > limits.RANK or math.prod(filter(None, shape)) * _DTYPES[code].itemsize > limits.TENSOR_BYTES:
        raise ModelError(
            f"the tensor {name!r} of shape {shape!r:.200} is past the limits of {limits.RANK} axes "
            f"and {limits.TENSOR_BYTES} bytes"
        )
    start, end = offsets
    if end - start != math.prod(shape) * _DTYPES[code].itemsize:
        raise ModelError(f"the tensor {name!r}: {end - start} bytes do not hold {code} values of shape {shape}")
    return start, end, _DTYPES[code], shape


def write_tensors(file: BinaryIO, tensors: Mapping[str, np.ndarray]) -> None:
    """Write a file that Transformers and PEFT take as PyTorch's."""
    # With the widest types first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    position = 0
    for name in names:
        tensor = tensors[name]
        offsets = [position, position := position + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data)
