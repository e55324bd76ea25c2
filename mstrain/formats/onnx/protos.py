"""Names, types and tensors from ONNX's messages."""

import math
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mstrain.formats.mapped import DataFiles
from mstrain.graph import TensorSpec, limits

_MOST_SPARSE = 100
# Types that pack several elements into a byte, or that graphs lack, and the types that hold them in a graph.
_WIDENED = {"int4": "int8", "int2": "int8", "uint4": "uint8", "uint2": "uint8"}
_PLAIN = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def text(value: str | bytes) -> str:
    """Protobuf hands over as bytes both an attribute's text and any name that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def domain_of(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def element_type(code: int) -> np.dtype:
    """The NumPy type for an ONNX data type, packed and 8-bit floats included."""
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"the data type {code} is unknown")
    if code in (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        raise ValueError(f"the data type {TensorProto.DataType.Name(code)} is not supported")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def plain_type(code: int) -> np.dtype:
    """Like `element_type`, for an input, output or computed value, which cannot have a packed or 8-bit float type."""
    dtype = element_type(code)
    if dtype.name not in _PLAIN:
        raise ValueError(f"the data type {TensorProto.DataType.Name(code)} is supported only for stored tensors")
    return dtype


def widened(dtype: np.dtype) -> np.dtype:
    """The plain type that holds every value of `dtype`."""
    return dtype if dtype.name in _PLAIN else np.dtype(_WIDENED.get(dtype.name, "float32"))


def bits_of(dtype: np.dtype) -> int:
    """The size of one element in a file, which packs the narrow types."""
    if dtype.name in _PLAIN:
        return 8 * dtype.itemsize
    return jnp.iinfo(dtype).bits if dtype.name in _WIDENED else jnp.finfo(dtype).bits


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    """A declared input or output."""
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise ValueError(f"expected a tensor, got {(kind or 'no type').removesuffix('_type')}")
    dims = value.type.tensor_type.shape.dim
    if len(dims) > limits.RANK:
        raise ValueError(f"its {len(dims)} axes are past the limit of {limits.RANK}")
    # Some exporters write -1 for a dynamic size.
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else text(d.dim_param) or None for d in dims
    )
    dtype = plain_type(value.type.tensor_type.elem_type)
    _check_size([size for size in shape if isinstance(size, int)], dtype)
    return TensorSpec(text(value.name), shape, dtype)


def _check_size(shape: list[int], dtype: np.dtype) -> None:
    if len(shape) > limits.RANK or min(shape, default=0) < 0:
        raise ValueError(f"expected at most {limits.RANK} sizes, none negative, got {tuple(shape[: limits.RANK + 1])}")
    if math.prod(filter(None, shape)) * dtype.itemsize > limits.TENSOR_BYTES:
        raise ValueError(f"its shape {tuple(shape)} is past the limit of {limits.TENSOR_BYTES} bytes")


class TensorDecoder:
    """Turns tensors into arrays, mapping each file of external data once."""

    def __init__(self, folder: Path | None) -> None:
        self._files = DataFiles(folder)

    def dense(self, tensor: TensorProto, payload: memoryview | None = None) -> np.ndarray:
        """The tensor in its own type; `payload` is raw data that `wire.parse` has left out of it."""
        dtype, shape = element_type(tensor.data_type), list(tensor.dims)
        _check_size(shape, dtype)
        if tensor.data_location == TensorProto.EXTERNAL:
            payload = self._external(tensor, math.ceil(math.prod(shape) * bits_of(dtype) / 8))
        elif payload is None and tensor.HasField("raw_data"):
            payload = memoryview(tensor.raw_data)
        if payload is not None and dtype.name in _PLAIN:
            if len(payload) != (size := math.prod(shape) * dtype.itemsize):
                raise ValueError(f"expected {size} bytes for {dtype} of shape {tuple(shape)}, got {len(payload)}")
            values = np.frombuffer(payload, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(payload, dtype)
            return values.reshape(shape)
        if payload is not None:
            tensor = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(payload))
        if math.prod(shape) > 4 * tensor.ByteSize():
            raise ValueError(f"it holds too few values for its shape {tuple(shape)}")
        return numpy_helper.to_array(tensor)

    def sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), list(tensor.dims)
        _check_size(shape, values.dtype)
        if math.prod(shape) > _MOST_SPARSE * (values.size + 10):
            raise ValueError(
                f"its shape {tuple(shape)} is past the limit of {_MOST_SPARSE} elements for each stored one"
            )
        array = np.zeros(shape, values.dtype)
        array.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        return array

    def _external(self, tensor: TensorProto, size: int) -> memoryview:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
        return self._files.read(entries.get("location", ""), offset, length or size)
