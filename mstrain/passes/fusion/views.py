"""Seeing through the nodes that only rearrange elements. NumPy works out the strides, on arrays that are never read."""

import functools
from collections.abc import Callable

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.windows import Ints
from mstrain.kernels.views import View
from mstrain.ops import OPS
from mstrain.passes.fusion.builder import FusionBuilder

_DEEPEST = 16  # nodes that one view looks through


def reshaped(array: np.ndarray, shape: Ints) -> np.ndarray | None:
    """An array in another shape, if strides can express that."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def changed(view: View, change: Callable[[np.ndarray], np.ndarray | None]) -> View | None:
    """What a NumPy function that moves no element makes of a view. It gives None where it would have to."""
    base = np.empty(1, np.int8)  # with one-byte elements, NumPy's strides count elements
    if (result := change(np.lib.stride_tricks.as_strided(base, view.shape, view.strides))) is None:
        return None
    offset = view.offset + result.ctypes.data - base.ctypes.data
    return View(view.tensor, offset, result.shape, result.strides).broadcast(result.shape)


def _rearranged(graph: Graph, node: Node, output: str, array: np.ndarray) -> np.ndarray | None:
    """The `output` of a node whose first input is `array`, if that moves no element."""
    shape = graph.types[output].shape
    if node.op == "Expand":
        return np.broadcast_to(array, shape)
    if node.op in ("Transpose", "Slice", "Split", "Identity"):
        result = OPS[node.op](array, **node.attrs)[node.outputs.index(output)]
        return result if isinstance(result, np.ndarray) and np.may_share_memory(result, array) else None
    if node.op == "Tile" and len(shape) == array.ndim:
        is_broadcast = all(size in (1, tiled) for size, tiled in zip(array.shape, shape))
        return np.broadcast_to(array, shape) if is_broadcast else None
    if node.op == "Gather" and (index := graph.constant(node.inputs[1])) is not None and not index.ndim:
        front = np.moveaxis(array, node.attrs.get("axis", 0), 0)
        return front[int(index), ...] if -len(front) <= index < len(front) else None
    return reshaped(array, shape) if OPS[node.op].reshapes else None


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


def views_of(graph: Graph, name: str, *, scaled: bool = False, depth: int = _DEEPEST) -> list[tuple[View, float]]:
    """The ways to read a value as a view times a factor, from the one of its earliest source to that of itself.

    The factor is 1 unless `scaled` allows another.
    """
    itself = View.whole(name, graph.types[name].shape), 1.0
    node = graph.producers.get(name)
    if not (depth and node and node.input(0)):
        return [itself]
    if scaled and (scale := scaling(graph, node)):
        ways = views_of(graph, scale[0], scaled=True, depth=depth - 1)
        return [*((view, factor * scale[1]) for view, factor in ways), itself]
    source, change = node.inputs[0], functools.partial(_rearranged, graph, node, name)
    if not changed(View.whole(source, graph.types[source].shape), change):
        return [itself]
    ways = views_of(graph, source, scaled=scaled, depth=depth - 1)
    return [*((moved, factor) for view, factor in ways if (moved := changed(view, change))), itself]


class Operands:
    """Numbers the tensors that a call's views read."""

    def __init__(self, builder: FusionBuilder) -> None:
        self.builder, self.names = builder, list[str]()

    def numbered(self, view: View) -> View:
        name = self.builder.origin(view.tensor)
        if name not in self.names:
            self.names.append(name)
        return view._replace(tensor=self.names.index(name))
