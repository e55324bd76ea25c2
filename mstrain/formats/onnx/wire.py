"""Protobuf's wire format, handled directly so that weights are read from and written to a file without a copy."""

from collections.abc import Callable, Iterator

import onnx
from google.protobuf.message import DecodeError

from mstrain.errors import ModelError
from mstrain.formats.checking import require_file_size
from mstrain.graph import limits

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
"""Field numbers: in ModelProto, GraphProto and TensorProto."""
_VARINT, _LENGTH_DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_MOST_FIELDS = 8 * limits.NODES
_WORTH_A_VIEW = 1024


def parse(data: bytes | memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """The model without the bytes of its large initialisers, and views of those bytes by the initialisers' positions."""
    view = memoryview(data).cast("B")
    require_file_size(len(view))
    payloads: dict[int, memoryview] = {}
    count = 0

    def without_payload(tensor: memoryview) -> bytes | memoryview:
        nonlocal count
        count += 1
        if len(tensor) < _WORTH_A_VIEW:
            return tensor
        kept = bytearray()
        for number, whole, contents in _fields(tensor):
            if number == RAW_DATA and contents is not None:
                payloads[count - 1] = contents
            else:
                kept += whole
        return bytes(kept)

    try:
        stripped = _rewritten(view, GRAPH, lambda graph: _rewritten(graph, INITIALIZER, without_payload))
        return onnx.ModelProto.FromString(stripped), payloads
    except DecodeError as error:
        raise ModelError(f"not an ONNX model, or a truncated or corrupt one: {error}") from error


def _rewritten(message: memoryview, field: int, change: Callable[[memoryview], bytes | memoryview]) -> bytes:
    """`message` with `change` applied to the contents of each use of `field`."""
    result = bytearray()
    for number, whole, contents in _fields(message):
        if number == field and contents is not None:
            changed = change(contents)
            result += field_header(field, len(changed))
            result += changed
        else:
            result += whole
    return bytes(result)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, its bytes and, if it is length-delimited, its contents."""
    end = 0
    for _ in range(_MOST_FIELDS):
        if end == len(message):
            return
        start = end
        tag, end = _varint(message, end)
        (number, kind), contents = divmod(tag, 8), None
        if kind == _VARINT:
            end = _varint(message, end)[1]
        elif kind == _LENGTH_DELIMITED:
            size, end = _varint(message, end)
            contents, end = message[end : end + size], end + size
        elif kind in _FIXED_SIZES:
            end += _FIXED_SIZES[kind]
        else:
            raise DecodeError("it has a field of an unknown kind")
        if not number:
            raise DecodeError("it has a field without a number")
        if end > len(message):
            raise DecodeError("a field runs past the end")
        yield number, message[start:end], contents
    raise ModelError(f"the model has more parts than the limit of {limits.NODES} nodes allows")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise DecodeError("a number runs past the end")


def field_header(field: int, size: int) -> bytes:
    """What comes before the `size` bytes of a length-delimited field."""
    header = bytearray([field << 3 | _LENGTH_DELIMITED])
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes(header + bytes([size]))
