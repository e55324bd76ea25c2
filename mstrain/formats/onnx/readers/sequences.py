"""Sequences and optionals. They exist only while a file is read: graphs hold tensors alone."""

from typing import Any, NamedTuple

import onnx

from mstrain.formats.onnx.readers.shapes import END, move_axis, shape_of
from mstrain.formats.onnx.registry import reader
from mstrain.formats.onnx.site import Site
from mstrain.graph import Ref, limits
from mstrain.graph.enums import Reduction


class Items(NamedTuple):
    """A sequence whose length the file tells. With `earlier`, it follows what a loop's earlier iterations have added."""

    names: tuple[str, ...]
    earlier: str = ""


class Pieces(NamedTuple):
    """A tensor cut along `axis`: by `sizes`, a scalar or a vector, or without them into slices that lack the axis."""

    whole: str
    axis: int
    sizes: str = ""


class Maybe(NamedTuple):
    name: str


def _sequence(builder: Site, name: str, *, may_grow: bool = False) -> Items | Pieces:
    contents = builder.model.containers.get(name)
    if isinstance(contents, ValueError):
        raise contents
    if not isinstance(contents, Items | Pieces):
        raise ValueError("expected a sequence")
    if isinstance(contents, Items) and contents.earlier and not may_grow:
        raise ValueError("a loop may only append to a sequence that it carries")
    return contents


def _items(builder: Site, name: str, *, may_grow: bool = False) -> Items:
    if not isinstance(contents := _sequence(builder, name, may_grow=may_grow), Items):
        raise ValueError("a sequence whose length follows from shapes cannot be changed")
    return contents


def _position(builder: Site, name: str, count: int, *, may_end: bool = False) -> int:
    position = builder.attribute(name, scalar=True)
    last = count if may_end else count - 1
    if isinstance(position, Ref) or not -count <= position <= last:
        raise ValueError(f"expected a stored position in a sequence of {count}, got {position}")
    return position + count if position < 0 else position


def stack(builder: Site, names: tuple[str, ...], axis: int = 0) -> str:
    return builder.add("Concat", *(builder.add("Unsqueeze", name, axes=(axis,)) for name in names), axis=axis)


@reader("SequenceConstruct", "SequenceEmpty")
def construct(builder: Site, *names: str, dtype: int = 0) -> str:
    """An empty sequence needs no `dtype`: it takes that of its first item."""
    return builder.container(Items(names))


@reader("SequenceInsert")
def insert(builder: Site, sequence: str, item: str, position: str = "") -> str:
    names, earlier = _items(builder, sequence, may_grow=not position)
    if len(names) ** 2 > 100 * limits.NODES:
        raise ValueError(f"the sequence is past the limit of {len(names)} items")
    index = _position(builder, position, len(names), may_end=True) if position else len(names)
    return builder.container(Items((*names[:index], item, *names[index:]), earlier))


@reader("SequenceErase")
def erase(builder: Site, sequence: str, position: str = "") -> str:
    names = _items(builder, sequence).names
    index = _position(builder, position or builder.constant(-1), len(names))
    return builder.container(Items(names[:index] + names[index + 1 :]))


@reader("SplitToSequence")
def split(builder: Site, x: str, sizes: str = "", *, axis: int = 0, keepdims: int = 1) -> str:
    if (stored := builder.stored(sizes)) is not None and stored.ndim:
        parts = builder.add_many("Split", stored.size, x, axis=axis, sizes=builder.attribute(sizes))
        return builder.container(Items(parts))
    if sizes and builder.rank(sizes) is None:
        raise ValueError("the rank of its sizes is unknown")
    return builder.container(Pieces(x, axis, sizes or (builder.constant(1) if keepdims else "")))


@reader("SequenceLength")
def length(builder: Site, sequence: str) -> str:
    contents = _sequence(builder, sequence)
    if isinstance(contents, Items):
        return builder.constant(len(contents.names))
    whole, axis, sizes = contents
    if sizes and builder.rank(sizes):
        return builder.size(sizes, 0)
    # Division that rounds up.
    return builder.add("Neg", builder.add("FloorDiv", builder.add("Neg", builder.size(whole, axis)), sizes or 1))


@reader("SequenceAt")
def item_at(builder: Site, sequence: str, position: str) -> str:
    contents = _sequence(builder, sequence)
    if isinstance(contents, Items):
        if builder.stored(position) is not None:
            return contents.names[_position(builder, position, len(contents.names))]
        contents = Pieces(stack(builder, contents.names), 0)
    whole, axis, sizes = contents
    position = builder.add("Reshape", position, shape=())
    if not sizes:
        return builder.add("Gather", whole, position, axis=axis)
    position = builder.add("FloorMod", position, length(builder, sequence))
    if builder.rank(sizes):
        places = builder.positions(sizes, 0)
        before = builder.add("Where", builder.add("Less", places, position), sizes, 0)
        start, size = builder.add("Reduce", before, kind=Reduction.SUM), builder.add("Gather", sizes, position)
    else:
        start, size = builder.add("Mul", position, sizes), sizes
    end = builder.add("Add", start, size)
    starts, ends = (Ref(builder.add("Reshape", bound, shape=(1,))) for bound in (start, end))
    return builder.add("Slice", whole, starts=starts, ends=ends, axes=(axis,))


@reader("ConcatFromSequence")
def join(builder: Site, sequence: str, *, axis: int, new_axis: int = 0) -> str:
    contents = _sequence(builder, sequence)
    if isinstance(contents, Items):
        return stack(builder, contents.names, axis) if new_axis else builder.add("Concat", *contents.names, axis=axis)
    if contents.sizes:
        if new_axis or axis != contents.axis:
            raise ValueError("the parts of a split can be joined only along the same axis")
        return contents.whole
    if new_axis:
        return move_axis(builder, contents.whole, contents.axis, axis)
    place = axis - 1 if axis < 0 else axis
    moved = move_axis(builder, contents.whole, contents.axis, place)
    before, after = shape_of(builder, moved, end=place), shape_of(builder, moved, start=(place + 2) or END)
    return builder.add("Reshape", moved, shape=Ref(builder.add("Concat", before, [-1], after, axis=0)))


@reader("Optional")
def optional(builder: Site, value: str = "", *, type: onnx.TypeProto | None = None) -> str:
    """An empty optional needs no `type`, since nothing can be computed from it."""
    return builder.container(Maybe(value))


@reader("OptionalHasElement", "OptionalGetElement")
def element(builder: Site, value: str = "") -> Any:
    contents = builder.model.containers.get(value)
    name = contents.name if isinstance(contents, Maybe) else value
    if builder.op_type == "OptionalHasElement":
        return builder.constant(bool(name))
    return name or builder.withheld("the optional is empty")
