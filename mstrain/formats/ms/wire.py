"""Between a FlatBuffer and plain records: dicts of numbers, enum names, text, tuples and byte views."""

import functools
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import number_types

from mstrain.errors import ModelError
from mstrain.formats.checking import require_file_size
from mstrain.formats.ms import schema
from mstrain.graph import limits

Record = dict[str, Any]

_SCALARS: dict[str, Any] = {
    "bool": number_types.BoolFlags,
    "u8": number_types.Uint8Flags,
    "i8": number_types.Int8Flags,
    "i32": number_types.Int32Flags,
    "u32": number_types.Uint32Flags,
    "i64": number_types.Int64Flags,
    "f32": number_types.Float32Flags,
    "f64": number_types.Float64Flags,
}
_OFFSET = number_types.UOffsetTFlags
_ALIGNMENT = 64


class _SchemaField(NamedTuple):
    name: str
    kind: str
    scalar: Any
    members: tuple[str, ...]
    default: Any


@functools.cache
def _fields(table: str) -> tuple[_SchemaField, ...]:
    found = []
    for text in schema.TABLES.get(table, "").split():
        name, _, rest = text.partition(":")
        kind, _, default = rest.partition("=")
        kind, *members = schema.ENUMS.get(kind, kind).split()
        scalar = _SCALARS.get(kind)
        value: Any = "" if kind == "text" else None
        if kind.startswith("["):
            value = ()
        elif scalar:
            value = members[int(default or 0)] if members else scalar.py_type(float(default or 0))
        found.append(_SchemaField(name, kind, scalar, tuple(members), value))
    return tuple(found)


def defaults(table: str) -> Record:
    """The record of a table whose fields are all absent."""
    return {field.name: field.default for field in _fields(table)}


def decode(data: bytes | memoryview) -> Record:
    """The MetaGraph in `data`, with every field present. An enum code that has no name stays a number."""
    buffer = memoryview(data).toreadonly().cast("B")
    if buffer[4:8] != schema.IDENTIFIER:
        raise ModelError(f"not a .ms file: expected {schema.IDENTIFIER!r} at byte 4, got {bytes(buffer[4:8])!r}")
    require_file_size(len(buffer))
    try:
        return _FlatBufferReader(buffer).table("MetaGraph", 0)
    except (struct.error, TypeError, IndexError, UnicodeDecodeError) as error:
        raise ModelError(f"the .ms file is truncated or corrupt: {error}") from error


class _FlatBufferReader:
    def __init__(self, buffer: memoryview) -> None:
        self.buffer = buffer
        self.file = flatbuffers.Table(buffer, 0)
        # Offsets may point at one object many times, and so describe far more than the file holds.
        self.allowance = 2 * len(buffer)

    def spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise ModelError("the .ms file is corrupt: it describes more than twice the bytes that it has")

    def table(self, name: str, reference: int) -> Record:
        self.spend(8)
        table = flatbuffers.Table(self.buffer, self.file.Indirect(reference))
        vtable = table.Pos - table.Get(number_types.SOffsetTFlags, table.Pos)
        fields = _fields(name)
        slots = min(len(fields), max(table.Get(number_types.VOffsetTFlags, vtable) - 4, 0) // 2)
        record = defaults(name)
        for field, offset in zip(fields, struct.unpack_from(f"<{slots}H", self.buffer, vtable + 4)):
            if offset and field.scalar:
                value = field.scalar.py_type(table.Get(field.scalar, table.Pos + offset))
                record[field.name] = field.members[value] if 0 <= value < len(field.members) else value
            elif offset:
                kind = primitive_name(record["value_type"]) if field.kind == "union" else field.kind
                record[field.name] = self.follow(kind, table.Pos + offset)
        return record

    def follow(self, kind: str, reference: int) -> Any:
        if kind != "text" and not kind.startswith("["):
            return self.table(kind, reference)
        item, start = kind.strip("[]"), self.file.Indirect(reference) + 4
        count = self.file.Get(_OFFSET, start - 4)
        size = count * (1 if kind == "text" else _SCALARS.get(item, _OFFSET).bytewidth)
        if start + size > len(self.buffer):
            raise IndexError(f"the {size} bytes at offset {start} lie past its end")
        self.spend(size)
        view = self.buffer[start : start + size]
        if kind == "text":
            return str(view, "utf-8")
        if item == "u8":
            return view
        if item in _SCALARS:
            return tuple(np.frombuffer(view, number_types.to_numpy_type(_SCALARS[item])).tolist())
        if item == "CNode" and count > limits.NODES:
            raise ModelError(f"the model has {count} nodes, which is past the limit of {limits.NODES}")
        return tuple(self.table(item, start + 4 * index) for index in range(count))


def primitive_name(tag: int) -> str:
    return schema.PRIMITIVES[tag] if tag < len(schema.PRIMITIVES) else f"op number {tag}"


def encode(model: Mapping[str, Any], size_hint: int = 0) -> memoryview:
    """The FlatBuffer of a MetaGraph, whose records may leave fields out. Bytes may be given as any contiguous array."""
    builder = flatbuffers.Builder(min(size_hint + 1024, flatbuffers.Builder.MAX_BUFFER_SIZE))
    builder.Finish(_put_table(builder, "MetaGraph", model), schema.IDENTIFIER)
    return memoryview(builder.Bytes)[builder.Head() :]


def _put_table(builder: flatbuffers.Builder, name: str, record: Mapping[str, Any]) -> int:
    fields = _fields(name)
    if unknown := record.keys() - {field.name for field in fields}:
        raise KeyError(f"the table {name} has no fields {sorted(unknown)}")
    given = [
        (slot, field, record[field.name]) for slot, field in enumerate(fields) if record.get(field.name) is not None
    ]
    children = {
        slot: _put(builder, primitive_name(record["value_type"]) if field.kind == "union" else field.kind, value)
        for slot, field, value in given
        if not field.scalar
    }
    builder.StartObject(len(fields))
    for slot, field, value in given:
        if not field.scalar:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        elif value != field.default:
            code = field.members.index(value) if isinstance(value, str) else field.scalar.py_type(value)
            builder.PrependSlot(field.scalar, slot, code, None)
    return builder.EndObject()


def _put(builder: flatbuffers.Builder, kind: str, value: Any) -> int:
    item = kind.strip("[]")
    if kind == "text":
        return builder.CreateString(value)
    if item == kind:
        return _put_table(builder, kind, value)
    if item == "u8":
        view = np.frombuffer(value if len(value) else b"", np.uint8).data
        # The builder's own methods would copy the bytes twice, and leave them unaligned for vector loads.
        builder.StartVector(1, len(view), _ALIGNMENT if len(view) >= 1024 else 8)
        builder.head -= len(view)
        memoryview(builder.Bytes)[builder.head : builder.head + len(view)] = view
        return builder.EndVector()
    if item in _SCALARS:
        return builder.CreateNumpyVector(np.array(value, number_types.to_numpy_type(_SCALARS[item])))
    offsets = [_put_table(builder, item, record) for record in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
