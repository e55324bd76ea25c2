"""Branches, loops and recurrent layers.

A lowered If or While keeps its lowered nodes as open subgraphs, which read outer values by name. Its inputs list those.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mstrain.formats.decompositions.builder import Unwritable, Values
from mstrain.formats.decompositions.loops import USUAL_GATES, explicit_bias_and_states, scan_length, scan_operands
from mstrain.formats.ms.open_graphs import detach, free_values
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Builder, Graph, Node, Ref, TensorSpec
from mstrain.ops import attributes
from mstrain.ops.recurrent import Direction

_UNROLLED_NODES = 5000


def _detached(builder: LiteBuilder, graph: Graph, arguments: Sequence[str], *, is_condition: bool = False) -> Graph:
    if builder.training:
        raise Unwritable("Lite's training runtime has no branches or loops")
    mark = len(builder.nodes)
    with builder.types.conditionally():
        results = builder.inlined(graph, arguments)
        return detach(builder, mark, [builder.cast(results[0], bool)] if is_condition else results)


@lowers("If")
def _branch(builder: LiteBuilder, node: Node) -> Values:
    condition = builder.cast(node.inputs[0], bool)
    sides = {key: _detached(builder, node.attrs[key], node.inputs[1:]) for key in ("then_branch", "else_branch")}
    read = (name for side in sides.values() for name in free_values(side.nodes, side.outputs))
    outputs = [name or builder.like(value) for name, value in zip(node.outputs, sides["then_branch"].outputs)]
    return builder.emit("If", [condition, *dict.fromkeys(read)], outputs, **sides)


@lowers("While")
def _loop(builder: LiteBuilder, node: Node) -> Values:
    initial, fixed = node.inputs[: node.attrs["carried"]], node.inputs[node.attrs["carried"] :]
    carried = tuple(map(builder.like, initial))
    condition = _detached(builder, node.attrs["condition"], (*carried, *fixed), is_condition=True)
    body = _detached(builder, node.attrs["body"], (*carried, *fixed))
    read = (name for part in (condition, body) for name in free_values(part.nodes, part.outputs) if name not in carried)
    outputs = [node.output(index) or builder.like(name) for index, name in enumerate(carried)]
    inputs = [*initial, *dict.fromkeys(read)]
    return builder.emit("While", inputs, outputs, condition=condition, body=body, carried=carried)


@lowers("Scan")
def _scan(builder: LiteBuilder, node: Node) -> Values:
    """A short loop is written out. Another becomes a While that fills in its results row by row."""
    attrs, (state, sequences, fixed) = attributes(node), scan_operands(node)
    length = scan_length(builder, node)
    if length and (builder.training or length * len(attrs["body"].nodes) <= _UNROLLED_NODES):
        return builder.decompose(node)
    ends = ((builder.types[start], builder.types[end]) for start, end in zip(state, node.outputs) if end)
    if any(start.dims != end.dims for start, end in ends):
        raise Unwritable("Lite's loops need carried values whose shapes stay the same")
    count = builder.lengths(sequences[0], [0]) if sequences else builder.ints(attrs["length"])
    # One round on the first slices gives the shapes of the rows.
    slices = (builder("Gather", name, builder.literal(0, np.int32)) for name in sequences)
    blanks = []
    for row in builder.inlined(attrs["body"], [*state, *slices, *fixed])[len(state) :]:
        shape = builder("Concat", count, builder("Shape", row), axis=0) if builder.rank(row) else count
        blanks.append(builder("Expand", builder.literal(0, builder.dtype(row)), shape=Ref(shape)))
    groups = (builder.ints(0),), state, blanks, (count,), sequences, fixed
    condition, body = _counted_loop(builder, node, groups)
    carried = 1 + len(state) + len(blanks)
    operands = itertools.chain(*groups)
    return builder.many("While", carried, *operands, condition=condition, body=body, carried=carried)[1:]


def _counted_loop(builder: LiteBuilder, scan: Node, operands: Sequence[Sequence[str]]) -> tuple[Graph, Graph]:
    """The condition and body of the While for a Scan, whose `operands` come in the groups that are named below."""
    inner, attrs = Builder(), attributes(scan)
    groups = [[inner.fresh("operand") for _ in group] for group in operands]
    (done,), state, stacks, (total,), sequences, fixed = groups
    pairs = zip(itertools.chain(*groups), itertools.chain(*operands))
    specs = [TensorSpec(name, builder.shape(value), builder.dtype(value)) for name, value in pairs]
    goes_on, following = inner.add("Less", done, total), inner.add("Add", done, inner.constant(np.int32(1)))
    step = inner.add("Sub", total, following) if attrs["reverse"] else done
    slices = [inner.add("Squeeze", inner.add("Gather", name, step), axes=(0,)) for name in sequences]
    results = inner.inline(attrs["body"], [*state, *slices, *fixed])
    filled = [inner.add("ScatterND", stack, step, row) for stack, row in zip(stacks, results[len(state) :])]
    outputs = [following, *results[: len(state)], *filled]
    return inner.graph(specs, [goes_on]).pruned(), inner.graph(specs, outputs).pruned()


@lowers(*USUAL_GATES)
def _recurrent(builder: LiteBuilder, node: Node) -> Values:
    directions, _, hidden = builder.sizes(node.inputs[2])
    # For one example, the 2.0 runtime writes past its buffers unless the units fill whole vectors.
    if builder.training or hidden % 8 or not _is_plain_lstm(node, directions):
        return builder.decompose(node)
    bias, states = explicit_bias_and_states(builder, node)
    inputs = tuple(builder.same.get(name, name) for name in (*node.inputs[:3], bias, "", *states))
    node = node.replace(inputs=inputs, outputs=tuple(map(node.output, range(3))))
    (features,) = builder.sizes(inputs[0], [2])
    return put(builder, node, hidden_size=hidden, num_directions=directions, input_size=features)


def _is_plain_lstm(node: Node, directions: int) -> bool:
    """Whether it is an LSTM with none of the options that Lite's lacks, such as lengths and peepholes."""
    attrs = attributes(node)
    if node.op != "LSTM" or node.input(4) or node.input(7) or attrs["clip"] is not None or attrs["input_forget"]:
        return False
    kinds = tuple(kind for kind, _, _ in attrs["activations"])
    return attrs["direction"] != Direction.REVERSE and kinds in ((), USUAL_GATES["LSTM"] * directions)
