"""The layout of a GGUF file: typed entries by key, a list of tensors, and their aligned data.

The format's own library makes an array for each string, which takes seconds for a vocabulary, and trusts every count.
"""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.files import PathLike, replacing
from mstrain.formats.gguf.tensor_types import TYPES, BlockType
from mstrain.formats.hugging_face.folder import library
from mstrain.graph import limits

MAGIC, ALIGNMENT_KEY = b"GGUF", "general.alignment"
_VERSIONS = (2, 3)
_ALIGNMENT, _LARGEST_ALIGNMENT = 32, 2**20
_MOST_AXES = 4
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = range(4, 10)
_NUMBERS = {code: np.dtype(f"<{letter}") for code, letter in enumerate("BbHhIif?  Qqd") if letter != " "}
_LENGTH = struct.Struct("<Q")
_TYPES = {kind.code: kind for kind in TYPES}


class FileTensor(NamedTuple):
    """A tensor whose `blocks` are a view of the file, with a row of them for each of its own."""

    shape: tuple[int, ...]
    kind: BlockType
    blocks: np.ndarray


class ParsedGguf(NamedTuple):
    """What a file holds.

    Attributes:
        values: Numbers, flags, texts and lists of them, by key.
        entries: The bytes of the same values, each with its type.
    """

    values: dict[str, Any]
    entries: dict[str, bytes]
    tensors: dict[str, FileTensor]


class _HeaderCursor:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data, self.position = data, 0

    def skip(self, size: int) -> int:
        """Return where the bytes start."""
        self.require(size)
        self.position += size
        return self.position - size

    def require(self, size: int) -> None:
        if self.position + size > len(self.data):
            raise ModelError(f"it is cut short or damaged: {size} bytes are expected at byte {self.position}")
        if self.position + size > limits.HEADER_BYTES:
            raise ModelError(f"its metadata is past the limit of {limits.HEADER_BYTES} bytes")

    def integer(self, size: int) -> int:
        return int.from_bytes(self.data[self.skip(size) : self.position], "little")

    def texts(self, count: int) -> list[str]:
        self.require(count * _LENGTH.size)
        texts, data, end, limit = [], self.data, self.position, min(len(self.data), limits.HEADER_BYTES)
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + (_LENGTH.unpack_from(data, end)[0] if start <= limit else 0)
            if end > limit:
                break
            texts.append(str(data[start:end], "utf-8", "replace"))
        self.skip(end - self.position)
        return texts

    def value(self) -> Any:
        code = self.integer(4)
        return self._several(self.integer(4), self.integer(8)) if code == _ARRAY else self._several(code, 1)[0]

    def _several(self, code: int, count: int) -> list[Any]:
        if code == _STRING:
            return self.texts(count)
        if code not in _NUMBERS:
            raise ModelError(f"the value before byte {self.position} has the type {code}, which is not supported")
        return np.frombuffer(self.data, _NUMBERS[code], count, self.skip(count * _NUMBERS[code].itemsize)).tolist()


def parse(data: memoryview) -> ParsedGguf:
    cursor = _HeaderCursor(data)
    if data[: len(MAGIC)] != MAGIC:
        raise ModelError(f"expected a file that starts with {MAGIC!r}, got {bytes(data[:4])!r}")
    cursor.skip(len(MAGIC))
    if (version := cursor.integer(4)) not in _VERSIONS:
        found = "a big-endian file" if version >> 24 in _VERSIONS else f"version {version}"
        raise ModelError(f"expected a little-endian GGUF file of version 2 or 3, got {found}")
    tensor_count, entry_count = cursor.integer(8), cursor.integer(8)
    if max(tensor_count, entry_count) > limits.NODES:
        raise ModelError(f"{tensor_count} tensors and {entry_count} keys are past the limit of {limits.NODES}")
    values, entries = {}, {}
    for _ in range(entry_count):
        (key,), start = cursor.texts(1), cursor.position
        if key in values:
            raise ModelError(f"the key {key!r:.100} appears twice")
        values[key], entries[key] = cursor.value(), bytes(data[start : cursor.position])
    listed = [_listed_tensor(cursor) for _ in range(tensor_count)]
    body = data[_aligned(cursor.position, _alignment(entries)) :]
    return ParsedGguf(values, entries, _tensors(listed, body))


def decoded(entry: bytes) -> Any:
    """The value that `encoded` gave these bytes for."""
    return _HeaderCursor(entry).value()


def _alignment(entries: Mapping[str, bytes]) -> int:
    found = decoded(entries[ALIGNMENT_KEY]) if ALIGNMENT_KEY in entries else _ALIGNMENT
    if type(found) is not int or not 0 < found <= _LARGEST_ALIGNMENT or found & (found - 1):
        raise ModelError(f"{ALIGNMENT_KEY}: expected a power of 2 up to {_LARGEST_ALIGNMENT}, got {found!r:.40}")
    return found


def _aligned(position: int, alignment: int) -> int:
    return position + -position % alignment


def _listed_tensor(cursor: _HeaderCursor) -> tuple[str, tuple[int, ...], BlockType, int]:
    (name,), rank = cursor.texts(1), cursor.integer(4)
    if not 0 < rank <= _MOST_AXES:
        raise ModelError(f"the tensor {name!r:.100}: expected 1 to {_MOST_AXES} axes, got {rank}")
    shape = tuple(cursor.integer(8) for _ in range(rank))[::-1]
    code, offset = cursor.integer(4), cursor.integer(8)
    if code not in _TYPES:
        title = {known.value: known.name for known in library("gguf").GGMLQuantizationType}.get(code, code)
        raise ModelError(
            f"the tensor {name!r:.100} has the type {title}, which is not supported. "
            f"Use a file of {', '.join(kind.name for kind in TYPES)}, such as llama-quantize makes for Q4_K_M."
        )
    kind = _TYPES[code]
    if 0 in shape or shape[-1] % kind.elements:
        raise ModelError(f"the tensor {name!r:.100}: {kind.name} cannot have the shape {shape}")
    if kind.size(math.prod(shape)) > limits.TENSOR_BYTES:
        raise ModelError(f"the tensor {name!r:.100} of shape {shape} is past the limit of {limits.TENSOR_BYTES} bytes")
    return name, shape, kind, offset


def _tensors(listed: Sequence[tuple[str, tuple[int, ...], BlockType, int]], body: memoryview) -> dict[str, FileTensor]:
    tensors, end = {}, 0
    for name, shape, kind, start in sorted(listed, key=lambda tensor: tensor[3]):
        if name in tensors:
            raise ModelError(f"the tensor {name!r:.100} appears twice")
        if start < end:
            raise ModelError(f"the tensor {name!r:.100} starts at byte {start}, and the one before it ends at {end}")
        if (end := start + kind.size(math.prod(shape))) > len(body):
            raise ModelError(f"it is cut short: the tensor {name!r:.100} ends at byte {end} of {len(body)}")
        tensors[name] = FileTensor(shape, kind, np.frombuffer(body[start:end], kind.block).reshape(*shape[:-1], -1))
    return tensors


def encoded(value: bool | int | float | str | Sequence[str] | np.ndarray) -> bytes:
    """A value with its type. Numbers have the 32 bits that llama.cpp expects, and arrays are of int32 or float32."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _text(value)
    if isinstance(value, bool | int | float):
        code = {bool: _BOOL, int: _UINT32}.get(type(value), _FLOAT32)
        return struct.pack("<I", code) + np.array(value, _NUMBERS[code]).tobytes()
    if isinstance(value, np.ndarray):
        code = _FLOAT32 if value.dtype.kind == "f" else _INT32
        return struct.pack("<IIQ", _ARRAY, code, len(value)) + value.astype(_NUMBERS[code]).tobytes()
    return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_text, value))


def _text(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


class PendingTensor(NamedTuple):
    """A tensor to write, whose `chunks` of rows are made as they are needed."""

    shape: tuple[int, ...]
    kind: BlockType
    chunks: Iterable[np.ndarray]


def write_file(path: PathLike, entries: Mapping[str, bytes], tensors: Mapping[str, PendingTensor]) -> None:
    alignment, offset = _alignment(entries), 0
    with replacing(path) as file:
        file.write(MAGIC + struct.pack("<IQQ", _VERSIONS[-1], len(tensors), len(entries)))
        file.writelines(_text(key) + entry for key, entry in entries.items())
        for name, (shape, kind, _) in tensors.items():
            file.write(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind.code, offset))
            offset = _aligned(offset + kind.size(math.prod(shape)), alignment)
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % alignment))
            file.writelines(chunk.tobytes() for chunk in tensor.chunks)
        file.write(bytes(-file.tell() % alignment))
