"""Replacing the nodes that Core ML has no layers for by plainer ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from mstrain.formats.decompositions.loops import USUAL_GATES, recurrent_as_scans, scan_operands, unrolled_scan
from mstrain.formats.decompositions.windows import conv_by_planes, pool_by_slices
from mstrain.graph import Builder, Graph, Node, Ref, Stored
from mstrain.ops import attributes
from mstrain.passes.analysis.roles import dependents

MOST_NODES = 20_000
"""A graph is not written out beyond this size."""
_NODES_IN_A_CELL = 16

Shapes = Mapping[str, tuple[int | None, ...]]


def simplified(graph: Graph, sample: Graph, constants: Mapping[str, Stored], shapes: Shapes) -> Graph | None:
    """The graph after one round of replacements, or None if there is none to make.

    An If on a constant becomes its branch, and one on the data computes both and picks. A Scan or a recurrent layer of
    a fixed length becomes a copy of its body for each step. Dilated pools and windows over three axes become slices.
    """
    data = dependents(graph, graph.input_names)
    b = Builder.extending(graph)
    b.nodes.clear()
    for position, node in enumerate(graph.nodes):
        room = MOST_NODES - len(b.nodes) - (len(graph.nodes) - position)
        results = None
        if node.op == "If":
            results = _branch(b, node, constants, data)
        elif node.op == "Scan":
            results = _scan(b, node, shapes, room)
        elif node.op in USUAL_GATES:
            results = _recurrent(b, node, shapes, room)
        elif node.op in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") and sample.types[node.inputs[0]].is_float:
            results = _window(b, node, shapes)
        if results is None:
            b.append(node)
        else:
            b.nodes.extend(Node("Identity", (x,), (name,)) for x, name in zip(results, node.outputs) if name)
    nodes = tuple(b.nodes)
    return None if nodes == graph.nodes else graph.replace(nodes=nodes, tensors=b.tensors).pruned()


def _branch(b: Builder, node: Node, constants: Mapping[str, Stored], data: set[str]) -> Sequence[str] | None:
    condition, *operands = node.inputs
    branches = node.attrs["then_branch"], node.attrs["else_branch"]
    if condition in constants:
        return b.inline(branches[not np.any(constants[condition])], operands)
    # The condition may be what keeps an index in range, or a loop finite.
    guarded = (x.subgraphs or x.op.startswith(("Gather", "Scatter")) for branch in branches for x in branch.nodes)
    if condition not in data or any(guarded):
        return None
    choice = b.add("Reshape", condition, shape=())
    return [b.add("Where", choice, *pair) for pair in zip(*(b.inline(branch, operands) for branch in branches))]


def _scan(b: Builder, node: Node, shapes: Shapes, room: int) -> Sequence[str] | None:
    attrs, (_, sequences, _) = attributes(node), scan_operands(node)
    length = shapes[sequences[0]][0] if sequences else attrs["length"]
    nodes_in_a_step = len(attrs["body"].nodes) + len(node.inputs) + len(node.outputs)
    return unrolled_scan(b, node, length) if isinstance(length, int) and 0 < length * nodes_in_a_step <= room else None


def _recurrent(b: Builder, node: Node, shapes: Shapes, room: int) -> Sequence[str] | None:
    length, (directions, rows, hidden) = shapes[node.inputs[0]][0], shapes[node.inputs[2]]
    if not (length and directions and rows and hidden) or length * directions * _NODES_IN_A_CELL > room:
        return None
    return recurrent_as_scans(b, node, (directions, rows, hidden), length)


def _window(b: Builder, node: Node, shapes: Shapes) -> Sequence[str] | None:
    shape, result = shapes[node.inputs[0]], None
    if any(isinstance(value, Ref) for value in node.attrs.values()) or len(shape) > 5:
        return None
    if node.op in ("Conv", "ConvTranspose"):
        result = conv_by_planes(b, node, shape, shapes[node.inputs[1]]) if len(shape) == 5 else None
    elif len(shape) == 5 or max(attributes(node)["dilations"], default=1) > 1:
        result = pool_by_slices(b, node, shape)
    return None if result is None else [result]
