"""Writing out branches, loops and recurrent layers as plain nodes."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mstrain.graph import Builder, Graph, Node, Stored, TensorSpec
from mstrain.graph.enums import Activation
from mstrain.ops import attributes
from mstrain.ops.recurrent import Direction

Shapes = Mapping[str, tuple[int | None, ...]]

MOST_NODES = 20_000
"""A graph is not written out beyond this size."""
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_NODES_IN_A_CELL = 16


def unrolled(graph: Graph, constants: Mapping[str, Stored], shapes: Shapes, data: set[str]) -> Graph | None:
    """The graph with one level of control flow written out, or None if it has none that can be.

    An If on a constant becomes its branch, and one on the `data` computes both and picks. A Scan or a recurrent layer
    of a fixed length becomes a copy of its body for each step.
    """
    b = Builder.extending(graph)
    b.nodes.clear()
    for position, node in enumerate(graph.nodes):
        room = MOST_NODES - len(b.nodes) - (len(graph.nodes) - position)
        results = None
        if node.op == "If":
            results = _branch(b, node, constants, data)
        elif node.op == "Scan":
            results = _scan(b, node, shapes, room)
        elif node.op in _GATES:
            results = _recurrent(b, node, shapes, room)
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


def _steps(
    b: Builder,
    step: Callable[..., Sequence[str]],
    state: Sequence[str],
    sequences: Sequence[str],
    length: int,
    reverse: bool,
) -> list[str]:
    """The last state and the stacked results of `step`, which takes and gives what the body of a Scan does."""
    rows = {}
    for index in range(length)[:: -1 if reverse else 1]:
        results = step(*state, *(_row(b, name, index) for name in sequences))
        state, rows[index] = results[: len(state)], results[len(state) :]
    return [*state, *(_stack(b, column, 0) for column in zip(*map(rows.__getitem__, range(length))))]


def _row(b: Builder, name: str, index: int) -> str:
    return b.add("Gather", name, b.constant(index, "step"))


def _stack(b: Builder, names: Sequence[str], axis: int) -> str:
    return b.add("Concat", *(b.add("Unsqueeze", name, axes=(axis,)) for name in names), axis=axis)


def _scan(b: Builder, node: Node, shapes: Shapes, room: int) -> Sequence[str] | None:
    attrs = attributes(node)
    body, carried, end = attrs["body"], attrs["carried"], attrs["carried"] + attrs["sequences"]
    sequences, fixed = node.inputs[carried:end], node.inputs[end:]
    length = shapes[sequences[0]][0] if sequences else attrs["length"]
    if not isinstance(length, int) or not 0 < length * (len(body.nodes) + len(node.inputs) + len(node.outputs)) <= room:
        return None
    # The body's own constants are stored once, not once for each step.
    shared = tuple(b.constant(tensor, name) for name, tensor in body.tensors.items())
    specs = tuple(TensorSpec(name, tensor.shape, tensor.dtype) for name, tensor in body.tensors.items())
    body = body.replace(inputs=body.inputs + specs, tensors={})
    return _steps(
        b, lambda *xs: b.inline(body, xs + fixed + shared), node.inputs[:carried], sequences, length, attrs["reverse"]
    )


def _recurrent(b: Builder, node: Node, shapes: Shapes, room: int) -> Sequence[str] | None:
    attrs, (x, w, r, bias, lengths, h, c, peepholes) = attributes(node), map(node.input, range(8))
    length, (sides, _, hidden) = shapes[x][0], shapes[r]
    usual = [kind for kind, *_ in attrs["activations"]] in ([], _USUAL[node.op] * (sides or 0))
    if lengths or peepholes or attrs["clip"] is not None or attrs.get("input_forget") or not usual:
        return None
    if not (length and sides and hidden) or length * sides * _NODES_IN_A_CELL > room:
        return None
    zeros = b.constant(np.zeros((sides, 1, hidden), np.float32), "state")
    biases = b.add_many(
        "Split", 2, bias or b.constant(np.zeros((sides, 2 * _GATES[node.op] * hidden))), axis=1, count=2
    )
    results = []
    for side in range(sides):
        w_side, r_side, w_bias, r_bias = (_row(b, name, side) for name in (w, r, *biases))
        state = [_row(b, name or zeros, side) for name in (h, c)[: 1 + (node.op == "LSTM")]]
        cell = functools.partial(_cell, b, node, hidden, r_side, r_bias)
        fed = b.add("MatMul", x, w_side, w_bias, transpose_b=True)
        results.append(_steps(b, cell, state, [fed], length, side == 1 or attrs["direction"] == Direction.REVERSE))
    *states, outputs = zip(*results)
    return [_stack(b, outputs, 1), *(_stack(b, state, 0) for state in states)]


def _cell(b: Builder, node: Node, hidden: int, r: str, bias: str, h: str, *others: str) -> Sequence[str]:
    """The next state, and the output."""
    sigmoid, tanh = (
        functools.partial(b.add, "Activation", kind=kind) for kind in (Activation.SIGMOID, Activation.TANH)
    )
    fed, kept = others[-1], b.add("MatMul", h, r, bias, transpose_b=True)

    def gates(name: str) -> tuple[str, ...]:
        return b.add_many("Split", _GATES[node.op], name, axis=-1, sizes=(hidden,) * _GATES[node.op])

    if node.op == "RNN":
        return [tanh(b.add("Add", fed, kept))] * 2
    if node.op == "LSTM":
        admit, emit, forget, candidate = gates(b.add("Add", fed, kept))
        c = b.add("Add", b.add("Mul", sigmoid(forget), others[0]), b.add("Mul", sigmoid(admit), tanh(candidate)))
        h = b.add("Mul", sigmoid(emit), tanh(c))
        return h, c, h
    (*new, candidate), (*old, recalled) = gates(fed), gates(kept)
    update, reset = (sigmoid(b.add("Add", *pair)) for pair in zip(new, old))
    if attributes(node)["linear_before_reset"]:
        recalled = b.add("Mul", reset, recalled)
    else:
        recalled = gates(b.add("MatMul", b.add("Mul", reset, h), r, bias, transpose_b=True))[2]
    candidate = tanh(b.add("Add", candidate, recalled))
    return [b.add("Add", candidate, b.add("Mul", update, b.add("Sub", h, candidate)))] * 2
