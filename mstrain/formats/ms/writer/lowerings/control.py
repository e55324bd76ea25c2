"""Branches, loops and recurrent layers.

A lowered If or While keeps its lowered nodes as open subgraphs, which read outer values by name. Its inputs list those.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mstrain.formats.decompositions.loops import (
    USUAL_GATES,
    explicit_bias_and_states,
    recurrent_as_scans,
    scan_operands,
    unrolled_scan,
)
from mstrain.formats.ms.open_graphs import detach, free_values
from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Builder, Graph, Node, Ref, TensorSpec
from mstrain.ops import attributes
from mstrain.ops.recurrent import Direction

_UNROLLED_NODES = 5000


def _detached(w: Writing, graph: Graph, arguments: Sequence[str], *, is_condition: bool = False) -> Graph:
    if w.training:
        raise Unwritable("Lite's training runtime has no branches or loops")
    mark = len(w.nodes)
    with w.types.conditionally():
        results = w.inlined(graph, arguments)
        return detach(w, mark, [w.cast(results[0], bool)] if is_condition else results)


@lowers("If")
def _branch(w: Writing, node: Node) -> Values:
    condition = w.cast(node.inputs[0], bool)
    sides = {key: _detached(w, node.attrs[key], node.inputs[1:]) for key in ("then_branch", "else_branch")}
    read = (name for side in sides.values() for name in free_values(side.nodes, side.outputs))
    outputs = [name or w.like(value) for name, value in zip(node.outputs, sides["then_branch"].outputs)]
    return w.emit("If", [condition, *dict.fromkeys(read)], outputs, **sides)


@lowers("While")
def _loop(w: Writing, node: Node) -> Values:
    initial, fixed = node.inputs[: node.attrs["carried"]], node.inputs[node.attrs["carried"] :]
    carried = tuple(map(w.like, initial))
    condition = _detached(w, node.attrs["condition"], (*carried, *fixed), is_condition=True)
    body = _detached(w, node.attrs["body"], (*carried, *fixed))
    read = (name for part in (condition, body) for name in free_values(part.nodes, part.outputs) if name not in carried)
    outputs = [node.output(index) or w.like(name) for index, name in enumerate(carried)]
    return w.emit("While", [*initial, *dict.fromkeys(read)], outputs, condition=condition, body=body, carried=carried)


@lowers("Scan")
def _scan(w: Writing, node: Node) -> Values:
    """A short loop is written out. Another becomes a While that fills in its results row by row."""
    attrs, (state, sequences, fixed) = attributes(node), scan_operands(node)
    length = w.shape(sequences[0])[0] if sequences else attrs["length"]
    if isinstance(length, int) and (w.training or length * len(attrs["body"].nodes) <= _UNROLLED_NODES):
        return unrolled_scan(w, node, length)
    if any(result and w.types[result].dims != w.types[start].dims for start, result in zip(state, node.outputs)):
        raise Unwritable("Lite's loops need carried values whose shapes stay the same")
    count = w("Gather", w("Shape", sequences[0]), w.ints(0)) if sequences else w.ints(length)
    # One round on the first slices gives the shapes of the rows.
    slices = (w("Gather", name, w.literal(0, np.int32)) for name in sequences)
    blanks = []
    for row in w.inlined(attrs["body"], [*state, *slices, *fixed])[len(state) :]:
        shape = w("Concat", count, w("Shape", row), axis=0) if w.rank(row) else count
        blanks.append(w("Expand", w.literal(0, w.dtype(row)), shape=Ref(shape)))
    groups = (w.ints(0),), state, blanks, (count,), sequences, fixed
    condition, body = _counted_loop(w, node, groups)
    carried = 1 + len(state) + len(blanks)
    return w.many("While", carried, *itertools.chain(*groups), condition=condition, body=body, carried=carried)[1:]


def _counted_loop(w: Writing, scan: Node, operands: Sequence[Sequence[str]]) -> tuple[Graph, Graph]:
    """The condition and body of the While for a Scan, whose `operands` come in the groups that are named below."""
    b, attrs = Builder(), attributes(scan)
    groups = [[b.fresh("operand") for _ in group] for group in operands]
    (done,), state, stacks, (total,), sequences, fixed = groups
    pairs = zip(itertools.chain(*groups), itertools.chain(*operands))
    specs = [TensorSpec(name, w.shape(value), w.dtype(value)) for name, value in pairs]
    goes_on, following = b.add("Less", done, total), b.add("Add", done, b.constant(np.int32(1)))
    step = b.add("Sub", total, following) if attrs["reverse"] else done
    slices = [b.add("Squeeze", b.add("Gather", name, step), axes=(0,)) for name in sequences]
    results = b.inline(attrs["body"], [*state, *slices, *fixed])
    filled = [b.add("ScatterND", stack, step, row) for stack, row in zip(stacks, results[len(state) :])]
    return b.graph(specs, [goes_on]).pruned(), b.graph(specs, [following, *results[: len(state)], *filled]).pruned()


@lowers(*USUAL_GATES)
def _recurrent(w: Writing, node: Node) -> Values:
    sizes = directions, _, hidden = w.sizes(node.inputs[2])
    # For one example, the 2.0 runtime writes past its buffers unless the units fill whole vectors.
    if w.training or hidden % 8 or not _is_plain_lstm(node, directions):
        return recurrent_as_scans(w, node, sizes)
    bias, states = explicit_bias_and_states(w, node, sizes)
    inputs = tuple(w.same.get(name, name) for name in (*node.inputs[:3], bias, "", *states))
    node = node.replace(inputs=inputs, outputs=tuple(map(node.output, range(3))))
    return put(w, node, hidden_size=hidden, num_directions=directions, input_size=w.sizes(inputs[0], [2])[0])


def _is_plain_lstm(node: Node, directions: int) -> bool:
    """Whether it is an LSTM with none of the options that Lite's lacks, such as lengths and peepholes."""
    attrs = attributes(node)
    if node.op != "LSTM" or node.input(4) or node.input(7) or attrs["clip"] is not None or attrs["input_forget"]:
        return False
    kinds = tuple(kind for kind, _, _ in attrs["activations"])
    return attrs["direction"] != Direction.REVERSE and kinds in ((), USUAL_GATES["LSTM"] * directions)
