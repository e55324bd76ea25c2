"""Axis maps: what an op does with each axis of its inputs.

An op declares its map with `@op(..., axes=...)`. Rebatching, the layout pass, channel tracing and the ranks that the ONNX
reader and writer work with all follow from it. An op without a map is correct, and stops each of them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Ref
from mstrain.graph.symbolic import Dims, UndecidedError
from mstrain.graph.windows import Ints

Attributes = Mapping[str, Any]


class AxisKind(Enum):
    INDEPENDENT = auto()
    """Slice `i` of each output follows from slice `i` of each input alone, in the same way for every `i`."""
    MIXED = auto()
    """The outputs keep the axis, perhaps at another length, but a slice may depend on other slices or on its index."""
    REDUCED = auto()
    """It is summed up, indexed or squeezed away. An output has at most an axis of size 1 in its place."""


class MappedAxis(NamedTuple):
    """One axis on its way through a node: which axis it is of each input and of each output.

    Attributes:
        inputs: None for an input that lacks it, as for all inputs past the end.
        broadcasts: An input may have one slice for all.
    """

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]
    kind: AxisKind = AxisKind.INDEPENDENT
    broadcasts: bool = False

    def of_input(self, position: int) -> int | None:
        return self.inputs[position] if position < len(self.inputs) else None


class NodeShapes(NamedTuple):
    """All attributes of a node, and the shapes of its inputs and outputs. An absent one has the shape `()`."""

    attrs: Attributes
    inputs: Sequence[Dims]
    outputs: Sequence[Dims]

    @property
    def rank(self) -> int:
        """That of the first input."""
        return len(self.inputs[0])

    def axes(self, key: str) -> Ints:
        """The axes of the first input that an attribute names, with no negative one. An empty list stands for all."""
        named = np.ravel(self.attrs[key]).tolist() or range(self.rank)
        return tuple(axis % self.rank for axis in named) if self.rank else ()


@dataclass(frozen=True)
class NodeRanks:
    """All attributes of a node, `Ref`s included, and the ranks of its inputs. What is not known is an `UndecidedError`."""

    attrs: Attributes
    inputs: Sequence[int | None]

    def rank(self, *positions: int) -> int:
        """The rank that the inputs at `positions` share."""
        for position in positions:
            if position < len(self.inputs) and (rank := self.inputs[position]) is not None:
                return rank
        raise UndecidedError("the rank of an input is not known")

    def count(self, key: str) -> int:
        """How many numbers an attribute holds."""
        if isinstance(self.attrs[key], Ref):
            raise UndecidedError("it is not known how many numbers an attribute holds")
        return int(np.size(self.attrs[key]))


@dataclass(frozen=True)
class AxisMap:
    """What an op does with axes. Each part may be left out.

    Attributes:
        follow: Gives the axes that reach the outputs or are reduced. Nothing is claimed of any other, such as one that
            a product contracts.
        rank: Gives the rank of the outputs.
        in_place: The first output has every axis of the first input, at the same distance from the end.
        ordered_inputs: Gives the inputs that must be transposed alike for the op to run in another order of axes. None
            are given if it needs its own order.
        reordered: Gives the attributes that change when those inputs are transposed by an order.
        weight_axis: Gives the axis of a weight that has a slice for each output channel or table row, from the
            attributes, the weight's position among the inputs and its rank, which is at least 2.
    """

    follow: Callable[[NodeShapes], Iterable[MappedAxis]] = lambda node: ()
    rank: Callable[[NodeRanks], int | None] = lambda node: None
    in_place: bool = False
    ordered_inputs: Callable[[NodeShapes], Iterable[int]] = lambda node: ()
    reordered: Callable[[NodeShapes, Ints], Attributes] = lambda node, order: {}
    weight_axis: Callable[[Attributes, int, int], int | None] = lambda attrs, position, rank: None

    def replace(self, **changes: Any) -> "AxisMap":
        return replace(self, **changes)


def aligned(shapes: Iterable[Dims], from_end: int) -> list[int | None]:
    """The axis of each shape that broadcasting puts `from_end` places before the end, where the last axis has 1."""
    return [len(shape) - from_end if len(shape) >= from_end else None for shape in shapes]


def renumbered(axes: Iterable[int], order: Ints) -> Ints:
    """Where `axes` lie after a Transpose by `order`."""
    return tuple(map(order.index, axes))


def of_rank(rank: int) -> AxisMap:
    """For an op whose outputs have this rank, and no axis of its inputs."""
    return AxisMap(rank=lambda node: rank)


def _broadcast_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    rank = len(node.outputs[0])
    for axis in range(rank):
        yield MappedAxis(aligned(node.inputs, rank - axis), [axis] * len(node.outputs), broadcasts=True)


ELEMENTWISE = AxisMap(
    _broadcast_axes,
    rank=lambda node: max(map(node.rank, range(len(node.inputs))), default=None),
    in_place=True,
    ordered_inputs=lambda node: range(len(node.inputs)),
)


def mixing(
    mixed: Callable[[NodeShapes], Collection[int]],
    *,
    inputs: Ints | None = (0,),
    reordered: Callable[[NodeShapes, Ints], Attributes] | None = None,
) -> AxisMap:
    """For an op that keeps every axis in place.

    Args:
        mixed: Gives the axes that are not independent. One whose size changes need not be among them.
        inputs: The inputs that have these axes, or None for all.
        reordered: See `AxisMap`. Without it, the op runs only in its own order of axes.
    """

    def positions(node: NodeShapes | NodeRanks) -> Sequence[int]:
        return [position for position in range(len(node.inputs)) if inputs is None or position in inputs]

    def follow(node: NodeShapes) -> Iterator[MappedAxis]:
        mixed_axes, read = mixed(node), [position for position in positions(node) if node.inputs[position]]
        for axis in range(node.rank):
            outputs = [axis + len(shape) - node.rank if len(shape) >= node.rank else None for shape in node.outputs]
            sizes = {node.inputs[position][axis] for position in read}
            sizes.update(shape[kept] for shape, kept in zip(node.outputs, outputs) if kept is not None)
            kind = AxisKind.MIXED if axis in mixed_axes or len(sizes) > 1 else AxisKind.INDEPENDENT
            yield MappedAxis([axis if i in read else None for i in range(len(node.inputs))], outputs, kind)

    fixed_order = AxisMap(follow, rank=lambda node: node.rank(*positions(node)), in_place=True)
    return fixed_order.replace(ordered_inputs=positions, reordered=reordered) if reordered else fixed_order


def _renumbered_axis(node: NodeShapes, order: Ints) -> Attributes:
    return {"axis": renumbered(node.axes("axis"), order)[0]}


ALONG_AXIS = mixing(lambda node: node.axes("axis"), inputs=None, reordered=_renumbered_axis)
"""For an op that works along the attribute `axis` of all its inputs, as Softmax and Concat do."""

FIRST_INPUT = mixing(lambda node: (), reordered=lambda node, order: {})
"""For an op that is elementwise in its first input, and reads the others whole."""

ALL_MIXED = mixing(lambda node: range(node.rank))
"""For an op that keeps every axis in place, and is independent along none."""

PER_EXAMPLE = AxisMap(lambda node: [MappedAxis([0], [0])])
"""For an op that keeps only axis 0 of its first input, and is independent along it."""


def per_image(*inputs: int) -> AxisMap:
    """For an op on images that treats each example on its own. `inputs` have the examples on axis 0."""
    # The one axis of a vector has its channels.
    return mixing(lambda node: range(1, node.rank) or [0], inputs=inputs)


def reducing(key: str) -> AxisMap:
    """For an op that reduces over the attribute `key`, "axis" or "axes", and has the attribute `keepdims`."""

    def follow(node: NodeShapes) -> Iterator[MappedAxis]:
        kept = [axis for axis in range(node.rank) if axis not in node.axes(key)]
        for index, axis in enumerate(kept):
            yield MappedAxis([axis], [axis if node.attrs["keepdims"] else index])
        yield from reduced(node.axes(key))

    def rank(node: NodeRanks) -> int:
        if node.attrs["keepdims"]:
            return node.rank(0)
        return node.rank(0) - node.count(key) if node.count(key) else 0

    def reordered(node: NodeShapes, order: Ints) -> Attributes:
        if key == "axis":
            return _renumbered_axis(node, order)
        return {key: tuple(sorted(renumbered(node.axes(key), order)))} if node.attrs[key] != () else {}

    return AxisMap(follow, rank, ordered_inputs=lambda node: (0,), reordered=reordered)


def reduced(axes: Iterable[int]) -> Iterator[MappedAxis]:
    """These axes of the first input, of an op with one output."""
    return (MappedAxis([axis], [None], AxisKind.REDUCED) for axis in axes)


def _large_inputs(node: NodeShapes) -> Ints:
    large = {position: shape for position, shape in enumerate(node.inputs) if any(size != 1 for size in shape)}
    return tuple(large) if len(set(large.values())) == 1 else ()


UPDATE = AxisMap(ordered_inputs=_large_inputs)
"""For an op that is elementwise in inputs of one shape, and whose other inputs have one element, as an optimizer's do."""
