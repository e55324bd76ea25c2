"""Building a graph from values of known shape, without the no-ops that tracing leaves behind."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.dims import Dim, Shape
from mstrain.graph import Builder, Node, Ref, limits
from mstrain.ops.evaluate import apply
from mstrain.passes.rebatch import BATCH

INT, BOOL = np.dtype(np.int32), np.dtype(bool)
UNSUPPORTED = "<unsupported>"
"""The op of a node that stands for what could not be translated. It is an error only if an output needs it."""


class UnsupportedError(Exception):
    """A primitive, or this use of it, has no ops."""


class TracedValue(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)


class JaxprBuilder(Builder):
    """Merges Reshapes and Transposes, puts broadcasts off, and computes scalars and indices that are constant.

    Attributes:
        constants: The stored values that are not parameters.
        on_data: The values that depend on the model's inputs.
        batch_holder: An input that has the batch on an axis of its own, if the batch is symbolic.
        layer: The name for new nodes.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        super().__init__(taken)
        self.values: dict[str, TracedValue] = {}
        self.producers: dict[str, Node] = {}
        self.constants: set[str] = set()
        self.on_data: set[str] = set()
        self.batch_holder: TracedValue | None = None
        self.layer = ""
        self._sizes: dict[str, TracedValue] = {}

    def declare(self, name: str, shape: Sequence[Dim], dtype: np.dtype) -> TracedValue:
        self.values[name] = TracedValue(name, dims.normalized(shape), np.dtype(dtype))
        return self.values[name]

    def input(self, name: str, shape: Sequence[Dim], dtype: np.dtype, *, data: bool = True) -> TracedValue:
        value = self.declare(name, shape, dtype)
        if data:
            self.on_data.add(name)
        if self.batch_holder is None and any(map(dims.is_batch, shape)):
            self.batch_holder = value
        return value

    def literal(self, values: Any, dtype: np.dtype | None = None) -> TracedValue:
        name = self.constant(np.asarray(values, dtype))
        self.constants.add(name)
        return self.declare(name, self.tensors[name].shape, self.tensors[name].dtype)

    def known(self, x: TracedValue) -> np.ndarray | None:
        return np.asarray(self.tensors[x.name]) if x.name in self.constants else None

    def scalar(self, x: TracedValue) -> Any:
        """The number that a constant of one element holds, else None."""
        return None if x.size != 1 or (value := self.known(x)) is None else value.item()

    def made_by(self, x: TracedValue, *ops: str) -> Node | None:
        node = self.producers.get(x.name)
        return node if node and node.op in ops else None

    def operands(self, x: TracedValue, *ops: str) -> list[TracedValue]:
        """The inputs of the node that gives `x`, if its op is one of `ops`."""
        node = self.made_by(x, *ops)
        return [self.values[name] for name in node.inputs] if node else []

    def unshaped(self, x: TracedValue) -> TracedValue:
        return (self.operands(x, "Reshape") or [x])[0]

    def unexpanded(self, x: TracedValue) -> TracedValue:
        return (self.operands(x, "Expand") or [x])[0]

    def append(self, node: Node) -> None:
        super().append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))
        if node.op != "Shape" and not self.on_data.isdisjoint(node.inputs):
            self.on_data.update(node.outputs)

    def emit_many(
        self, op: str, inputs: Sequence[TracedValue | None], kinds: Sequence[Any], **attrs: Any
    ) -> list[TracedValue]:
        """Append a node whose outputs have the shapes and dtypes of `kinds`."""
        names = self.add_many(op, len(kinds), *(x.name if x else "" for x in inputs), name=self.layer, **attrs)
        return [self.declare(name, kind.shape, kind.dtype) for name, kind in zip(names, kinds)]

    def emit(
        self, op: str, inputs: Sequence[TracedValue | None], shape: Sequence[Dim], to: Any = None, /, **attrs: Any
    ) -> TracedValue:
        """Append a node with one output of the dtype `to`, by default that of its first input."""
        result = TracedValue("", tuple(shape), np.dtype(next(filter(None, inputs)).dtype if to is None else to))
        small = dims.is_static(*shape) and result.size <= (1 if result.dtype.kind == "f" else limits.FOLDED_ELEMENTS)
        static = op != "Expand" and not any(isinstance(value, Ref) for value in attrs.values())
        if small and static and all(x and x.name in self.constants for x in inputs):
            return self.literal(apply(Node(op, (), ("",), attrs), [self.tensors[x.name] for x in inputs if x])[0])
        return self.emit_many(op, inputs, [result], **attrs)[0]

    def size(self, dim: Dim) -> TracedValue:
        """A dimension as an int32 scalar."""
        if dims.is_static(dim):
            return self.literal(dim, INT)
        if str(dim) not in self._sizes:
            self._sizes[str(dim)] = dims.compute(
                dim, self._batch(), self.size, lambda op, _, a, b: self.emit(op, [a, b], ())
            )
        return self._sizes[str(dim)]

    def _batch(self) -> TracedValue:
        if BATCH not in self._sizes:
            if self.batch_holder is None:
                raise UnsupportedError("it needs the batch size, which no input has")
            sizes = self.emit("Shape", [self.batch_holder], (self.batch_holder.ndim,), INT)
            axis = list(map(dims.is_batch, self.batch_holder.shape)).index(True)
            self._sizes[BATCH] = self.emit("Gather", [sizes, self.literal(axis, INT)], ())
        return self._sizes[BATCH]

    def number(self, dim: Dim) -> int | Ref:
        """An attribute that holds one size."""
        return int(dim) if dims.is_static(dim) else Ref(self.size(dim).name)

    def numbers(self, sizes: Sequence[Dim]) -> tuple[int, ...] | Ref:
        """An attribute that holds several sizes."""
        if dims.is_static(*sizes):
            return dims.normalized(sizes)
        return Ref(
            self.emit("Concat", [self.reshape(self.size(dim), (1,)) for dim in sizes], (len(sizes),), axis=0).name
        )

    def reshape(self, x: TracedValue, shape: Sequence[Dim]) -> TracedValue:
        shape = dims.normalized(shape)
        if x.shape == shape or (x := self.unshaped(x)).shape == shape:
            return x
        free = [-1 if not dims.is_static(dim) else dim for dim in shape]
        return self.emit(
            "Reshape", [x], shape, shape=self.numbers(free if free.count(-1) == 1 and 0 not in free else shape)
        )

    def transpose(self, x: TracedValue, perm: Sequence[int]) -> TracedValue:
        perm = dims.normalized(perm)
        if node := self.made_by(x, "Transpose"):
            x, perm = self.values[node.inputs[0]], tuple(node.attrs["perm"][axis] for axis in perm)
        if perm == tuple(range(x.ndim)):
            return x
        return self.emit("Transpose", [x], [x.shape[axis] for axis in perm], perm=perm)

    def expand(self, x: TracedValue, shape: Sequence[Dim]) -> TracedValue:
        """`x` broadcast to `shape`."""
        shape = dims.normalized(shape)
        if x.shape == shape:
            return x
        x = self.unexpanded(x)
        x = self.reshape(x, dims.padded(x.shape, len(shape)))
        if x.shape == shape:
            return x
        return self.emit("Expand", [x], shape, shape=self.numbers([1 if a == b else b for a, b in zip(x.shape, shape)]))

    def slice(self, x: TracedValue, axis: int, start: Dim, end: Dim, step: int = 1) -> TracedValue:
        if (start, end, step) == (0, x.shape[axis], 1):
            return x
        shape = with_axis(x.shape, axis, (end - start + step - 1) // step)
        return self.emit(
            "Slice", [x], shape, starts=self.numbers([start]), ends=self.numbers([end]), axes=(axis,), steps=(step,)
        )

    def pad(self, x: TracedValue, widths: Sequence[Sequence[Dim]], fill: TracedValue | None = None) -> TracedValue:
        """`x` with cells added, or for a negative width removed, before and after each axis."""
        if all(before == 0 and after == 0 for before, after, *_ in widths):
            return x
        shape = [size + before + after for size, (before, after, *_) in zip(x.shape, widths)]
        pads = self.numbers([width[side] for side in (0, 1) for width in widths])
        return self.emit("Pad", [x] if fill is None or self.scalar(fill) == 0 else [x, fill], shape, pads=pads)

    def count(self, length: Dim, axis: int = 0, rank: int = 1) -> TracedValue:
        """The integers below `length`, along one of `rank` axes."""
        if dims.is_static(length):
            steps = self.literal(np.arange(length), INT)
        else:
            steps = self.emit("Range", [], (length,), INT, start=0, limit=self.number(length), delta=1)
        return self.reshape(steps, with_axis((1,) * rank, axis, length))

    def elementwise(self, op: str, *inputs: TracedValue | float, to: Any = None, **attrs: Any) -> TracedValue:
        """Append an elementwise node on the operands as they were before broadcasting. Numbers take the last's dtype."""
        dtype = [x.dtype for x in inputs if isinstance(x, TracedValue)][-1]
        operands = [x if isinstance(x, TracedValue) else self.literal(x, dtype) for x in inputs]
        cores = [self._core(x) for x in operands]
        if op == "Where" and (choice := self.scalar(cores[0])) is not None:
            result = cores[1 if choice else 2]
        elif op in ("Mul", "Div") and self.scalar(cores[1]) == 1:
            result = cores[0]
        else:
            shape = dims.broadcast(*(x.shape for x in cores))
            result = self.emit(op, cores, shape, dtype if to is None else to, **attrs)
        return self.expand(result, dims.broadcast(*(x.shape for x in operands)))

    def cast(self, x: TracedValue, dtype: np.dtype) -> TracedValue:
        return x if x.dtype == dtype else self.elementwise("Cast", x, to=dtype, dtype=dtype)

    def _core(self, x: TracedValue) -> TracedValue:
        """`x` without its broadcast, and a weight or constant also without the leading axes that it was given for that."""
        x = self.unexpanded(x)
        if x.name in self.on_data:
            return x
        shape, least = x.shape, 0 if self.scalar(x) is not None else self.unshaped(x).ndim
        while len(shape) > least and shape[0] == 1:
            shape = shape[1:]
        return self.reshape(x, shape)


def with_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
