"""Seeing through the nodes that only rearrange elements. NumPy works out the strides, on arrays that are never read."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.windows import Ints
from mstrain.kernels.views import View
from mstrain.ops import OPS
from mstrain.ops.shapes import as_ints
from mstrain.passes.fusion.plan import FusionBuilder

_DEEPEST = 16  # nodes that one view looks through


def stand_in(shape: Sequence[int]) -> np.ndarray:
    """An array of one-byte elements, so that its strides count elements. Its pages are never touched."""
    return np.empty(shape, np.int8)


def describe(tensor: str | None, array: np.ndarray, base: np.ndarray) -> View:
    """The view of `tensor` that `array` is of the stand-in `base`."""
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides))
    return View(tensor, array.ctypes.data - base.ctypes.data, array.shape, strides)


def reshaped(array: np.ndarray, shape: Ints) -> np.ndarray | None:
    """A stand-in in another shape, if strides can express that."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def changed(view: View, change: Callable[[np.ndarray], np.ndarray | None]) -> View | None:
    """What a NumPy function that moves no element makes of a view. It gives None where it would have to."""
    array = np.lib.stride_tricks.as_strided(base := stand_in((1,)), view.shape, view.strides)
    if (result := change(array)) is None:
        return None
    found = describe(view.tensor, result, base)
    return found._replace(offset=view.offset + found.offset)


def rearranged(graph: Graph, node: Node, array: np.ndarray) -> Sequence[np.ndarray] | None:
    """What `node` makes of a stand-in for its first input, if that moves no element."""
    if node.op == "Expand":
        return [np.broadcast_to(array, np.broadcast_shapes(array.shape, as_ints(node.attrs["shape"])))]
    if node.op in ("Transpose", "Slice", "Split", "Identity"):
        results = OPS[node.op](array, **node.attrs)
        are_views = all(
            isinstance(part, np.ndarray) and (np.may_share_memory(part, array) or not part.size) for part in results
        )
        return results if are_views else None
    if node.op == "Tile" and len(repeats := as_ints(node.attrs["repeats"])) == array.ndim:
        is_broadcast = all(size == 1 or count == 1 for size, count in zip(array.shape, repeats))
        return [np.broadcast_to(array, np.multiply(array.shape, repeats))] if is_broadcast else None
    if node.op == "Gather" and (index := graph.constant(node.inputs[1])) is not None and not index.ndim:
        front = np.moveaxis(array, node.attrs.get("axis", 0), 0)
        return [front[int(index), ...]] if -len(front) <= index < len(front) else None
    if OPS[node.op].reshapes and (result := reshaped(array, graph.types[node.outputs[0]].shape)) is not None:
        return [result]
    return None


def number(graph: Graph, name: str) -> float | None:
    """The value of a constant that is one float."""
    value = graph.constant(name) if graph.types[name].size == 1 else None
    return value.item() if value is not None and value.dtype == np.float32 and not np.isnan(value).any() else None


def scaling(graph: Graph, node: Node) -> tuple[str, float] | None:
    """The operand and the factor of a node that multiplies or divides by a moderate number."""
    for position in {"Mul": (0, 1), "Div": (1,)}.get(node.op, ()):
        other, factor = node.inputs[1 - position], number(graph, node.inputs[position])
        if factor and 1e-6 < abs(factor) < 1e6 and graph.types[other] == graph.types[node.outputs[0]]:
            return other, factor if node.op == "Mul" else 1 / factor
    return None


def views_of(graph: Graph, name: str, *, scaled: bool = False) -> list[tuple[View, float]]:
    """The ways to read a value as a view times a factor, from the one of its earliest source to that of itself.

    The factor is 1 unless `scaled` allows another.
    """
    chain: list[tuple[Node, str]] = []
    sources = [name]
    while len(chain) < _DEEPEST and (node := graph.producers.get(sources[-1])) and node.input(0):
        scale = scaling(graph, node) if scaled else None
        if not scale and rearranged(graph, node, stand_in(graph.types[node.inputs[0]].shape)) is None:
            break
        chain.append((node, sources[-1]))
        sources.append(scale[0] if scale else node.inputs[0])
    found = (_followed(graph, sources[depth], chain[:depth][::-1]) for depth in reversed(range(len(sources))))
    return [way for way in found if way]


def _followed(graph: Graph, source: str, chain: Sequence[tuple[Node, str]]) -> tuple[View, float] | None:
    array = base = stand_in(graph.types[source].shape)
    factors = []
    for node, output in chain:
        if scale := scaling(graph, node):
            factors.append(scale[1])
        elif results := rearranged(graph, node, array):
            array = results[node.outputs.index(output)]
        else:
            return None
    return describe(source, array, base), math.prod(factors, start=1.0)


class Operands:
    """Numbers the tensors that a call's views read."""

    def __init__(self, builder: FusionBuilder) -> None:
        self.builder, self.names = builder, list[str]()

    def numbered(self, view: View) -> View:
        name = self.builder.origin(view.tensor)
        if name not in self.names:
            self.names.append(name)
        return view._replace(tensor=self.names.index(name))
