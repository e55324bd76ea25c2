"""The levels to which a quantised graph rounds its values, and the rules that bind them to each other."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mstrain.graph import Builder, Graph, Node, Quantized, Stored
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import OPS
from mstrain.ops.registry import value_inputs

_LEVEL_TYPES = tuple(map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16, np.int32)))
_CLAMPS = {Activation.RELU: (0.0, np.inf), Activation.RELU6: (0.0, 6.0)}
# Integer kernels derive multipliers from quotients of scales, which must stay within float32.
_NARROWEST_RANGE = 1e-6


def _limits(dtype: DTypeLike) -> np.iinfo:
    return np.iinfo(cast(Any, np.dtype(dtype)))


class Grid(NamedTuple):
    """The real values `(level - zero_point) * scale`, for the levels from `low` to `high`. The scale is a float32."""

    scale: float
    zero_point: int = 0
    low: int = -128
    high: int = 127

    @classmethod
    def of_type(cls, dtype: DTypeLike, scale: float = 1.0, zero_point: int = 0) -> "Grid":
        """The grid with all the levels of an integer type."""
        levels = _limits(dtype)
        return cls(float(np.float32(scale)), int(zero_point), levels.min, levels.max)

    @property
    def dtype(self) -> np.dtype:
        """The smallest type that holds the levels, and is signed only if they are."""
        kind = "i" if self.low < 0 else "u"
        fitting = (dtype for dtype in _LEVEL_TYPES if dtype.kind == kind and self.high <= _limits(dtype).max)
        return next(fitting, _LEVEL_TYPES[-1])

    @property
    def fills_type(self) -> bool:
        """Whether saturating to `dtype` is all the clipping that it needs."""
        return self == Grid.of_type(self.dtype, self.scale, self.zero_point)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest real value."""
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    def covering(self, lowest: float, highest: float, *, symmetric: bool = False) -> "Grid":
        """The grid with the same levels that spans these real values and 0. A `symmetric` one has 0 in its middle."""
        lowest, highest = min(float(lowest), 0.0), max(float(highest), 0.0)
        if symmetric:
            zero_point = (self.low + self.high + 1) // 2
            scale = max(-lowest, highest, _NARROWEST_RANGE) / (self.high - zero_point)
        else:
            scale = max(highest - lowest, _NARROWEST_RANGE) / (self.high - self.low)
            zero_point = self.low + round(-lowest / scale)
        return self._replace(scale=float(np.float32(scale)), zero_point=zero_point)

    def as_type(self, dtype: DTypeLike) -> "Grid":
        """The same real values, with levels of the signed or unsigned `dtype` of the same size."""
        shift = _limits(dtype).min - _limits(self.dtype).min
        return Grid(self.scale, self.zero_point + shift, self.low + shift, self.high + shift)

    def levels(self, values: ArrayLike) -> np.ndarray:
        """The nearest level to each of `values`, as `Quantize` finds it."""
        steps = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(steps.astype(np.float64) + self.zero_point, self.low, self.high), self.dtype)

    def real(self, levels: Any) -> Any:
        """The float32 values of an array of levels."""
        return (levels.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def store(self, values: ArrayLike) -> Quantized:
        """`values` as a stored tensor on this grid."""
        levels = self.levels(values)
        one = np.ones((1,) * levels.ndim, np.float32)
        return Quantized(levels, np.asarray(one * self.scale), np.full(one.shape, self.zero_point, np.int32), 0 * one)

    def round(self, builder: Builder, x: str, op: str = "FakeQuantize", **keywords: Any) -> str:
        """Append a FakeQuantize, Quantize or Dequantize of `x` with this grid. `keywords` go to `Builder.add`."""
        scale = builder.constant(np.float32(self.scale), f"{x}/scale")
        zero_point = builder.constant(np.asarray(self.zero_point, self.dtype), f"{x}/zero_point")
        if op != "Dequantize":
            keywords |= {"low": self.low, "high": self.high}
        if op == "Quantize":
            keywords["dtype"] = self.dtype
        return builder.add(op, x, scale, zero_point, **keywords)


INT8 = Grid(1.0)
"""The levels of int8, as in `INT8.covering(lowest, highest)`."""


def grid_of(graph: Graph, node: Node) -> Grid | None:
    """The grid of a FakeQuantize or a Quantize, or of the Dequantize of an input.

    None for other nodes, and for scales that are computed or that vary along an axis.
    """
    if not OPS[node.op].quantizes:
        return None
    scale = graph.constant(node.inputs[1])
    zero_point = graph.constant(node.inputs[2]) if node.input(2) else np.zeros(())
    if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1 or not scale.item() > 0:
        return None
    if node.op != "Dequantize":
        return Grid(float(scale.item()), int(zero_point.item()), int(node.attrs["low"]), int(node.attrs["high"]))
    source = origin(graph, node.inputs[0])
    dtype = next((spec.dtype for spec in graph.inputs if spec.name == source), None)
    return Grid.of_type(dtype, scale.item(), int(zero_point.item())) if dtype in _LEVEL_TYPES else None


def is_dynamic_rounding(graph: Graph, node: Node) -> bool:
    """Whether a node rounds a value to the range that this has in each run."""
    ranging = graph.producers.get(node.inputs[1]) if node.op == "FakeQuantize" else None
    return bool(ranging and ranging.op == "DynamicRange" and ranging.inputs[0] == node.inputs[0])


def grid_of_tensor(tensor: Stored | None) -> Grid | None:
    """The grid of a stored tensor that has one scale and whole bytes."""
    if not isinstance(tensor, Quantized) or not tensor.is_per_channel or tensor.encoding.bits:
        return None
    if tensor.scale.size != 1 or tensor.offset.any() or not tensor.scale.item() > 0:
        return None
    return Grid.of_type(tensor.values.dtype, tensor.scale.item(), tensor.zero_point.item())


def has_fixed_grids(graph: Graph) -> bool:
    """Whether any value is quantised with a stored scale."""
    return any(grid_of(graph, node) for node in graph.nodes)


def rounds_values(graph: Graph) -> bool:
    """Whether a graph quantises more than its weights."""
    return any(OPS[node.op].quantizes for node in graph.all_nodes())


def moves_levels(node: Node) -> bool:
    """Whether each element of the result is one of the operands', so that rounding before and after it is the same."""
    if node.op == "Reduce":
        return node.attrs["kind"] in (Reduction.MAX, Reduction.MIN)
    return (OPS[node.op].selects and not OPS[node.op].casts) or node.op in ("MaxPool", "Maximum", "Minimum")


def is_view(node: Node) -> bool:
    """Whether a node only copies elements of its one operand, such as a Transpose, a Reshape or a Slice."""
    return OPS[node.op].copies and not OPS[node.op].casts and len(value_inputs(node)) == 1


def origin(graph: Graph, name: str) -> str:
    """The value of which `name` is a view, or else `name`."""
    while (node := graph.producers.get(name)) and is_view(node):
        name = node.inputs[0]
    return name


def keeps_grid(node: Node) -> bool:
    """Whether integer kernels need one grid for all the node's operands and results: it selects, pools or resizes."""
    return moves_levels(node) or OPS[node.op].resamples


def fixed_grid(node: Node, like: Grid = INT8) -> Grid | None:
    """The grid, with the levels of `like`, that integer kernels give the result of a node with a bounded range."""
    kind = node.attrs["kind"] if node.op == "Activation" else node.op
    count = like.high - like.low + 1
    if kind in ("Softmax", Activation.SIGMOID):
        # Levels of 16 bits are symmetric.
        return like._replace(scale=1 / count, zero_point=like.low) if count <= 256 else _around_zero(like)
    if kind == Activation.TANH:
        return _around_zero(like)
    if kind == "LogSoftmax" and count <= 256:
        return like._replace(scale=16 / count, zero_point=like.high)
    return None


def _around_zero(like: Grid) -> Grid:
    half = (like.high - like.low + 1) // 2
    return like._replace(scale=1 / half, zero_point=like.low + half)


def clamp_bounds(graph: Graph, node: Node) -> tuple[float, float] | None:
    """The bounds of a ReLU, a ReLU6, or a Clip to constants. These may stand between a layer and its rounding."""
    if node.op == "Activation":
        return _CLAMPS.get(node.attrs["kind"])
    if node.op != "Clip":
        return None
    low = graph.constant(node.inputs[1]) if node.input(1) else np.array(-np.inf)
    high = graph.constant(node.inputs[2]) if node.input(2) else np.array(np.inf)
    if low is None or high is None or low.size != 1 or high.size != 1:
        return None
    return low.item(), high.item()


def is_implied(graph: Graph, node: Node, grid: Grid) -> bool:
    """Whether a node is a clamp that changes no level of `grid`."""
    bounds = clamp_bounds(graph, node)
    return bounds is not None and grid.levels(bounds).tolist() == [grid.low, grid.high]


def bias_scale(operand: Grid, weight: Quantized) -> np.ndarray:
    """The scale of a layer's integer sums, and so of its bias: a vector of one entry, or of one for each channel."""
    return np.float32(operand.scale) * np.asarray(weight.scale, np.float32).reshape(-1)


def grids_of(graph: Graph) -> dict[str, Grid]:
    """The grid of each value whose elements all lie on one: those that are rounded or stored so, and their selections."""
    grids = {name: grid for name, tensor in graph.tensors.items() if (grid := grid_of_tensor(tensor))}
    for node in graph.nodes:
        grid = grid_of(graph, node) if node.op != "Quantize" else None
        if moves_levels(node) and len(found := {grids.get(name) for name in value_inputs(node)}) == 1:
            grid = found.pop()
        if grid:
            grids.update((name, grid) for name in node.outputs if name)
    return grids


def tied_values(graph: Graph, keeps: Callable[[Node], bool] = keeps_grid) -> dict[str, frozenset[str]]:
    """For each input and computed value, all those that must have its grid, stored ones included.

    The graph may be float. In a quantised one, a value is tied to its rounding, and two grids that differ are not tied:
    the file converts between them.
    """
    grids = {name: grid for name, tensor in graph.tensors.items() if (grid := grid_of_tensor(tensor))}
    roundings = [(node, grid) for node in graph.nodes if (grid := grid_of(graph, node))]
    grids |= {node.outputs[0]: grid for node, grid in roundings}
    leaders = {name: name for name in (*graph.input_names, *graph.producers, *grids)}

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = leaders[leaders[name]]
            name = leaders[name]
        return name

    def tie(one: str, other: str) -> None:
        if one not in leaders:
            return
        one, other = leader(one), leader(other)
        if one not in grids:
            leaders[one] = other
        elif grids.get(other, grids[one]) == grids[one]:
            leaders[other] = one

    for node, _ in roundings:
        tie(node.inputs[0], node.outputs[0])
    for node in filter(keeps, graph.nodes):
        for name in (*value_inputs(node), *filter(None, node.outputs)):
            tie(name, next(filter(None, node.outputs)))
    members: dict[str, list[str]] = {}
    for name in leaders:
        members.setdefault(leader(name), []).append(name)
    return {name: group for group in map(frozenset, members.values()) for name in group}


class SharedGrid(NamedTuple):
    """Roundings whose ranges can only move together.

    Attributes:
        graph: The graph or subgraph that has the `nodes`, which are its FakeQuantize, Quantize and Dequantize.
        is_fixed: It is the grid of an integer input or of a stored tensor, or the one that `fixed_grid` prescribes.
        is_output: An integer output has it.
    """

    graph: Graph
    nodes: tuple[Node, ...]
    grid: Grid
    is_fixed: bool
    is_output: bool


def shared_grids(graph: Graph) -> Iterator[SharedGrid]:
    """Each set of tied roundings, in subgraphs too."""
    ties = tied_values(graph)
    groups: dict[tuple[frozenset[str], Grid], list[Node]] = {}
    for node in graph.nodes:
        if grid := grid_of(graph, node):
            groups.setdefault((ties[node.outputs[0]], grid), []).append(node)
        for subgraph in node.subgraphs:
            yield from shared_grids(subgraph)
    for (values, grid), nodes in groups.items():
        ops = {node.op for node in nodes}
        producers = [graph.producers[name] for name in values if name in graph.producers]
        is_prescribed = any(fixed_grid(node, grid) == grid for node in producers)
        is_fixed = "Dequantize" in ops or is_prescribed or any(name in graph.tensors for name in values)
        yield SharedGrid(graph, tuple(nodes), grid, is_fixed, "Quantize" in ops)
