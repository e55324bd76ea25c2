"""The rounding of computed values, in a step."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Reduction
from mstrain.ops import OPS
from mstrain.passes.quantization.grids import grid_of, moves_levels
from mstrain.passes.rewriter import Rewriter

# Weights count on what a range clips, so it widens by degrees. Much slower, and clipping hides their overshoot.
_PACE_OF_SOURCE = {"fastest": 0.1, "kept": 1.0}
# A new head's range is a guess. It halves in 350 steps that do not fill it.
_PACE_OF_NEW = {"fastest": 16.0, "kept": 0.998}


class _RoundingOperands(NamedTuple):
    """The operands of a RoundToScale after the first, and whether the range reaches below and above 0."""

    scale: str
    low: str
    high: str
    sides: tuple[bool, bool]


def spell_rounding(graph: Graph, moving: Collection[str]) -> Graph:
    """Make each FakeQuantize with one scale an elementwise node, and let the ranges in `moving` follow the batch.

        FakeQuantize(x, *RangeGrid(range))  ->  RoundToScale(x, ...), and the update WidenedRange(range, mean Excess of x)

    An end at 0 never moves: it may be a ReLU. Other ranges after the last layer keep a gradient where they saturate.
    """
    roundings = {
        node
        for node in graph.nodes
        if node.op == "FakeQuantize" and all(graph.types[name].size == 1 for name in node.reads[1:])
    }
    if not roundings:
        return graph
    builder, updates = Rewriter(graph), dict(graph.updates)
    last = graph.ancestors(graph.outputs[:1], lambda node: () if OPS[node.op].product else node.reads)
    known: dict[tuple[object, ...], _RoundingOperands] = {}
    excesses: dict[str, list[tuple[_RoundingOperands, list[str]]]] = defaultdict(list)
    unchanged: dict[str, str] = {}
    for node in graph.nodes:
        if node not in roundings:
            builder.keep(node.renamed(unchanged) if unchanged.keys() & node.reads else node)
            continue
        x = unchanged.get(node.inputs[0], node.inputs[0])
        if node.outputs[0] not in graph.results and _is_rounded_already(graph, node):
            unchanged[node.outputs[0]] = x
            continue
        key = *node.inputs[1:], node.attrs["low"], node.attrs["high"]
        levels = known.get(key) or known.setdefault(key, _levels(builder, node))
        grid = graph.producers.get(node.inputs[1])
        # A value that an earlier node has rounded to the same range cannot leave it.
        if grid and grid.op == "RangeGrid" and grid.inputs[0] in moving and not _is_within(graph, node):
            excesses[grid.inputs[0]].append((levels, [_mean_excess(builder, x, levels, side) for side in (0, 1)]))
        pulls_back = node.outputs[0] in last and all(levels.sides)
        builder.add("RoundToScale", x, *levels[:3], output=node.outputs[0], name=node.name, pulls_back=pulls_back)
    for name, found in excesses.items():
        totals = (_sum(builder, side) for side in zip(*(x for _, x in found)))
        # An objective may run the model more than once.
        grid = next(node for node in graph.readers(name) if node.op == "RangeGrid")
        pace: dict[str, Any] = _PACE_OF_NEW if grid.attrs["least_growth"] < 1 else _PACE_OF_SOURCE
        updates[name] = builder.add("WidenedRange", name, *found[0][0][:3], *totals, name=name, **pace)
    return builder.finish(updates=updates)


def widen_downhill(graph: Graph) -> Graph:
    """In a graph with its gradients, let an end of a source's range move only while that lowers the loss.

    Weights count on what their ranges clip, so widening for its own sake can undo what the steps learn.
    """
    widenings = [node for node in graph.nodes if node.op == "WidenedRange" and node.attrs == _PACE_OF_SOURCE]
    if not widenings:
        return graph
    builder, gains = Rewriter(graph), defaultdict[tuple[str, bool], list[str]](list)
    scales, moved = {node.inputs[1] for node in widenings}, set(widenings)
    for node in graph.nodes:
        if node not in moved:
            builder.keep(node)
        if node.op == "RoundToScaleGrad" and node.inputs[2] in scales:
            dy, x, scale = node.inputs[:3]
            for excess in graph.readers(x):
                if excess.op == "Excess" and excess.inputs[1] == scale:
                    gain = builder.add("WideningGain", dy, *excess.inputs, **excess.attrs)
                    gains[scale, excess.attrs["above"]].append(_total(builder, gain))
    zero = builder.constant(0.0)
    for node in widenings:
        *operands, below, above = node.inputs
        for is_above, mean_excess in ((False, below), (True, above)):
            if found := gains[node.inputs[1], is_above]:
                helps = builder.add("Greater", _sum(builder, found), zero)
                mean_excess = builder.add("Where", helps, mean_excess, zero)
            operands.append(mean_excess)
        builder.keep(node.replace(inputs=tuple(operands)))
    return builder.finish()


def _levels(builder: Rewriter, node: Node) -> _RoundingOperands:
    scale, bounds = builder.reshape(node.inputs[1], ()), (node.attrs["low"], node.attrs["high"])
    if (value := builder.constant_value(node.inputs[1])) is not None:
        scale = builder.constant(np.float32(value.item()))
    zero_point = builder.constant_value(node.inputs[2]) if node.input(2) else np.zeros(())
    grid = builder.source.producers.get(node.input(2))
    if grid and grid.op == "RangeGrid" and (grid.attrs["symmetric"] or grid.attrs["zero_point"] in bounds):
        zero_point = np.array(grid.attrs["zero_point"])
    if zero_point is not None:
        low, high = (bound - zero_point.item() for bound in bounds)
        least, most = (builder.constant(np.float32(end)) for end in (low, high))
        return _RoundingOperands(scale, least, most, (low < 0, high > 0))
    zero = builder.reshape(node.inputs[2], ())
    if builder.types[zero].dtype != np.float32:
        zero = builder.add("Cast", zero, dtype=np.dtype(np.float32))
    low, high = (builder.add("Sub", builder.constant(np.float32(bound)), zero) for bound in bounds)
    return _RoundingOperands(scale, low, high, (True, True))


def source_of_values(graph: Graph, name: str, also_through: Collection[str] = ()) -> Node | None:
    """The first node whose result has all the values of `name` but 0."""
    while (node := graph.producers.get(name)) and len(node.reads) == 1:
        if not (moves_levels(node) or node.op in also_through):
            break
        name = node.inputs[0]
    return node


def _is_within(graph: Graph, rounding: Node) -> bool:
    source = source_of_values(graph, rounding.inputs[0], also_through=("AvgPool",))
    return bool(source and source.op == "FakeQuantize" and source.inputs[1] == rounding.inputs[1])


def _is_rounded_already(graph: Graph, rounding: Node) -> bool:
    """Whether the operand comes from a FakeQuantize with the same grid, which holds the 0 of any padding."""
    source = source_of_values(graph, rounding.inputs[0])
    if not source or source.op != "FakeQuantize" or source.attrs != rounding.attrs:
        return False
    if grid := grid_of(graph, rounding):
        return grid == grid_of(graph, source) and grid.low <= grid.zero_point <= grid.high
    return source.inputs[1:] == rounding.inputs[1:]


def _mean_excess(builder: Rewriter, x: str, levels: _RoundingOperands, side: int) -> str:
    kind = builder.types[x]
    if not levels.sides[side] or not kind.size:
        return builder.constant(0.0)
    excess = builder.add("Excess", x, levels.scale, (levels.low, levels.high)[side], above=bool(side))
    return builder.add("Mul", _total(builder, excess), builder.constant(1 / kind.size))


def _total(builder: Rewriter, name: str) -> str:
    # Kernels sum each channel along with the layer's work.
    sums = builder.add("BiasGrad", name) if builder.types[name].ndim > 1 else name
    return builder.add("Reduce", sums, kind=Reduction.SUM)


def _sum(builder: Rewriter, names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else builder.add("AddN", *names)
