"""Sequences and optionals. They exist only while a file is read: graphs hold tensors alone."""

from typing import Any, NamedTuple

import onnx

from mstrain.formats.onnx.hints import INT
from mstrain.formats.onnx.readers.shapes import END, move_axis
from mstrain.formats.onnx.registry import reader
from mstrain.formats.onnx.site import Site
from mstrain.graph import Ref, limits
from mstrain.graph.enums import Reduction


class Items(NamedTuple):
    """A sequence whose length the file tells. With `earlier`, it follows what a loop's earlier rounds have added."""

    names: tuple[str, ...]
    earlier: str = ""


class Pieces(NamedTuple):
    """A tensor cut along `axis`: by `sizes`, a scalar or a vector, or without them into slices that lack the axis."""

    whole: str
    axis: int
    sizes: str = ""


class Maybe(NamedTuple):
    name: str


def _sequence(at: Site, name: str, *, may_grow: bool = False) -> Items | Pieces:
    contents = at.model.containers.get(name)
    if isinstance(contents, ValueError):
        raise contents
    if not isinstance(contents, Items | Pieces):
        raise ValueError("expected a sequence")
    if isinstance(contents, Items) and contents.earlier and not may_grow:
        raise ValueError("a loop may only append to a sequence that it carries")
    return contents


def _items(at: Site, name: str, *, may_grow: bool = False) -> Items:
    if not isinstance(contents := _sequence(at, name, may_grow=may_grow), Items):
        raise ValueError("a sequence whose length follows from shapes cannot be changed")
    return contents


def _position(at: Site, name: str, count: int, *, may_end: bool = False) -> int:
    position = at.attribute(name, scalar=True)
    if isinstance(position, Ref) or not -count <= position < count + may_end:
        raise ValueError(f"expected a stored position in a sequence of {count}, got {position}")
    return position + count * (position < 0)


def stack(at: Site, names: tuple[str, ...], axis: int = 0) -> str:
    return at.add("Concat", *(at.add("Unsqueeze", name, axes=(axis,)) for name in names), axis=axis)


@reader("SequenceConstruct", "SequenceEmpty")
def construct(at: Site, *names: str, dtype: int = 0) -> str:
    """An empty sequence needs no `dtype`: it takes that of its first item."""
    return at.container(Items(names))


@reader("SequenceInsert")
def insert(at: Site, sequence: str, item: str, position: str = "") -> str:
    names, earlier = _items(at, sequence, may_grow=not position)
    if len(names) ** 2 > 100 * limits.NODES:
        raise ValueError(f"the sequence is past the limit of {len(names)} items")
    index = _position(at, position, len(names), may_end=True) if position else len(names)
    return at.container(Items((*names[:index], item, *names[index:]), earlier))


@reader("SequenceErase")
def erase(at: Site, sequence: str, position: str = "") -> str:
    names = _items(at, sequence).names
    index = _position(at, position or at.constant(-1), len(names))
    return at.container(Items(names[:index] + names[index + 1 :]))


@reader("SplitToSequence")
def split(at: Site, x: str, sizes: str = "", *, axis: int = 0, keepdims: int = 1) -> str:
    if (stored := at.stored(sizes)) is not None and stored.ndim:
        return at.container(Items(at.add_many("Split", stored.size, x, axis=axis, sizes=at.attribute(sizes))))
    if sizes and at.hint(sizes).rank is None:
        raise ValueError("the rank of its sizes is unknown")
    return at.container(Pieces(x, axis, sizes or (at.constant(1) if keepdims else "")))


@reader("SequenceLength")
def length(at: Site, sequence: str) -> str:
    contents = _sequence(at, sequence)
    if isinstance(contents, Items):
        return at.constant(len(contents.names))
    whole, axis, sizes = contents
    if sizes and at.hint(sizes).rank:
        return at.size(sizes, 0)
    return at.add("Neg", at.add("FloorDiv", at.add("Neg", at.size(whole, axis)), sizes or at.constant(1)))


@reader("SequenceAt")
def item_at(at: Site, sequence: str, position: str) -> str:
    contents = _sequence(at, sequence)
    if isinstance(contents, Items):
        if at.stored(position) is not None:
            return contents.names[_position(at, position, len(contents.names))]
        contents = Pieces(stack(at, contents.names), 0)
    whole, axis, sizes = contents
    position = at.add("Reshape", position, shape=())
    if not sizes:
        return at.add("Gather", whole, position, axis=axis)
    position = at.add("FloorMod", position, length(at, sequence))
    if at.hint(sizes).rank:
        places = at.add("Range", start=0, limit=Ref(at.size(sizes, 0)), delta=1, dtype=INT)
        before = at.add("Where", at.add("Less", places, position), sizes, at.constant(0))
        start, size = at.add("Reduce", before, kind=Reduction.SUM), at.add("Gather", sizes, position)
    else:
        start, size = at.add("Mul", position, sizes), sizes
    starts, ends = (Ref(at.add("Reshape", bound, shape=(1,))) for bound in (start, at.add("Add", start, size)))
    return at.add("Slice", whole, starts=starts, ends=ends, axes=(axis,))


@reader("ConcatFromSequence")
def join(at: Site, sequence: str, *, axis: int, new_axis: int = 0) -> str:
    contents = _sequence(at, sequence)
    if isinstance(contents, Items):
        return stack(at, contents.names, axis) if new_axis else at.add("Concat", *contents.names, axis=axis)
    if contents.sizes:
        if new_axis or axis != contents.axis:
            raise ValueError("the parts of a split can be joined only along the same axis")
        return contents.whole
    if new_axis:
        return move_axis(at, contents.whole, contents.axis, axis)
    place = axis - (axis < 0)
    moved = move_axis(at, contents.whole, contents.axis, place)
    before, after = (
        at.add("Slice", at.add("Shape", moved), starts=(start,), ends=(end,))
        for start, end in ((0, place), (place + 2 or END, END))
    )
    return at.add("Reshape", moved, shape=Ref(at.add("Concat", before, at.constant([-1]), after, axis=0)))


@reader("Optional")
def optional(at: Site, value: str = "", *, type: onnx.TypeProto | None = None) -> str:
    """An empty optional needs no `type`, since nothing can be computed from it."""
    return at.container(Maybe(value))


@reader("OptionalHasElement", "OptionalGetElement")
def element(at: Site, value: str = "") -> Any:
    contents = at.model.containers.get(value)
    name = contents.name if isinstance(contents, Maybe) else value
    if at.op_type == "OptionalHasElement":
        return at.constant(bool(name))
    return name or at.withheld("the optional is empty")
