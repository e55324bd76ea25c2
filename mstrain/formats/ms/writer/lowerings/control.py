"""Branches, loops and recurrent layers.

A lowered If or While keeps its lowered nodes as open subgraphs, which read outer values by name. Its inputs list those.
"""

from collections.abc import Sequence

import numpy as np

from mstrain.formats.ms.open_graphs import detach, free_values
from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Builder, Graph, Node, Ref, TensorSpec
from mstrain.graph.enums import Activation
from mstrain.ops import attributes
from mstrain.ops.recurrent import Direction

_UNROLLED_NODES = 5000


def _detached(w: Writing, graph: Graph, arguments: Sequence[str], *, is_condition: bool = False) -> Graph:
    if w.training:
        raise Unwritable("Lite's training runtime has no branches or loops")
    mark = len(w.nodes)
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
    attrs = attributes(node)
    body, carried, end = attrs["body"], attrs["carried"], attrs["carried"] + attrs["sequences"]
    state, sequences, fixed = list(node.inputs[:carried]), node.inputs[carried:end], node.inputs[end:]
    length = w.shape(sequences[0])[0] if sequences else attrs["length"]
    if isinstance(length, int) and (w.training or length * len(body.nodes) <= _UNROLLED_NODES):
        rows = []
        for step in range(length)[:: -1 if attrs["reverse"] else 1]:
            slices = [w("Gather", name, w.literal(step, np.int32)) for name in sequences]
            results = w.inlined(body, [*state, *slices, *fixed])
            state = results[:carried]
            rows.append([w("Unsqueeze", name, axes=(0,)) for name in results[carried:]])
        return [*state, *(w("Concat", *column, axis=0) for column in zip(*rows[:: -1 if attrs["reverse"] else 1]))]
    count = w("Gather", w("Shape", sequences[0]), w.ints(0)) if sequences else w.ints(length)
    # One round on the first slices gives the shapes of the rows.
    first = w.inlined(body, [*state, *(w("Gather", name, w.literal(0, np.int32)) for name in sequences), *fixed])[
        carried:
    ]
    shapes = [w("Concat", count, *[w("Shape", name)] * bool(w.rank(name)), axis=0) for name in first]
    blanks = [w("Expand", w.literal(0, w.dtype(name)), shape=Ref(shape)) for name, shape in zip(first, shapes)]
    operands = [w.ints(0), *state, *blanks, count, *sequences, *fixed]
    b = Builder()
    specs = [TensorSpec(b.fresh("operand"), w.shape(name), w.dtype(name)) for name in operands]
    done, *names = (spec.name for spec in specs)
    moving = carried + len(blanks)
    total, walked, others = (
        names[moving],
        names[moving + 1 : moving + 1 + len(sequences)],
        names[moving + 1 + len(sequences) :],
    )
    goes_on, following = b.add("Less", done, total), b.add("Add", done, b.constant(np.int32(1)))
    step_index = b.add("Sub", total, following) if attrs["reverse"] else done
    slices = [b.add("Squeeze", b.add("Gather", name, step_index), axes=(0,)) for name in walked]
    results = list(b.inline(body, [*names[:carried], *slices, *others]))
    filled = [
        b.add("ScatterND", blank, step_index, row) for blank, row in zip(names[carried:moving], results[carried:])
    ]
    parts = {"condition": b.graph(specs, [goes_on]), "body": b.graph(specs, [following, *results[:carried], *filled])}
    return w.many(
        "While", 1 + moving, *operands, **{key: part.pruned() for key, part in parts.items()}, carried=1 + moving
    )[1:]


@lowers("LSTM", "GRU", "RNN")
def _recurrent(w: Writing, node: Node) -> Values:
    x, weights, recurrent, bias, lengths, *states, peepholes = (node.input(position) for position in range(8))
    attrs = attributes(node)
    directions, rows, hidden = w.sizes(recurrent)
    usual = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}[node.op] * directions
    gates = attrs["activations"] or tuple((kind, 0.0, 0.0) for kind in usual)
    if (
        attrs["clip"] is not None
        or attrs.get("input_forget")
        or peepholes
        or any(g[0] not in set(Activation) for g in gates)
    ):
        raise Unwritable("Lite has no recurrent layer with clipping, coupled gates, peepholes or affine activations")
    shape = Ref(w("Concat", w.ints(directions), w("Gather", w("Shape", x), w.ints(1)), w.ints(hidden), axis=0))
    states = [w("Expand", state or w.literal(0), shape=shape) for state in states[: 2 if node.op == "LSTM" else 1]]
    bias = w.reshape(bias or w.literal(np.zeros((directions, 2 * rows))), (directions, 2 * rows))
    native = tuple(gate[0] for gate in gates) == usual and not lengths and attrs["direction"] != Direction.REVERSE
    # For one example, the 2.0 runtime writes past its buffers unless the units fill whole vectors.
    if node.op == "LSTM" and native and hidden % 8 == 0 and not w.training:
        node = node.replace(
            inputs=(x, weights, recurrent, bias, "", *states), outputs=tuple(map(node.output, range(3)))
        )
        return put(w, node, hidden_size=hidden, num_directions=directions, input_size=w.sizes(x, [2])[0])
    sides = []
    for side in range(directions):
        own_weights, own_recurrent, own_bias, *initial = (
            w("Gather", name, w.literal(side, np.int32)) for name in (weights, recurrent, bias, *states)
        )
        input_bias, recurrent_bias = w.many("Split", 2, own_bias, axis=0, count=2)
        sequences = [w("MatMul", x, own_weights, input_bias, transpose_b=True)]
        if lengths:
            steps = w("Range", start=0, limit=Ref(w("Gather", w("Shape", x), w.literal(0, np.int32))), delta=1)
            sequences.append(w.cast(w("Less", w.reshape(steps, (-1, 1, 1)), w.reshape(lengths, (-1, 1)))))
        count = len(gates) // directions
        body = _cell(node, hidden, gates[side * count : (side + 1) * count], masked=bool(lengths))
        reverse = bool(side) or attrs["direction"] == Direction.REVERSE
        options = {"body": body, "carried": len(initial), "sequences": len(sequences), "reverse": reverse}
        *last, y = w.many("Scan", len(initial) + 1, *initial, *sequences, own_recurrent, recurrent_bias, **options)
        sides.append([w("Unsqueeze", y, axes=(1,)), *(w("Unsqueeze", state, axes=(0,)) for state in last)])
    return [w("Concat", *parts, axis=0 if index else 1) for index, parts in enumerate(zip(*sides))]


def _cell(node: Node, hidden: int, gates: Sequence[tuple[str, float, float]], *, masked: bool) -> Graph:
    """One step of a recurrent layer, as the body of a Scan."""
    states = ["h", "c"][: 2 if node.op == "LSTM" else 1]
    inputs = [*states, "fed", *["running"] * masked, "r", "bias"]
    b = Builder(inputs)

    def activate(index: int, name: str) -> str:
        kind, alpha, beta = gates[index]
        return b.add("Activation", name, kind=kind, alpha=alpha, beta=beta)

    def blend(share: str, new: str, old: str) -> str:
        return b.add("Add", old, b.add("Mul", share, b.add("Sub", new, old)))

    kept = b.add("MatMul", "h", "r", "bias", transpose_b=True)
    if node.op == "RNN":
        moved = [activate(0, b.add("Add", "fed", kept))]
    elif node.op == "LSTM":
        admit, emit, forget, candidate = b.add_many("Split", 4, b.add("Add", "fed", kept), axis=1, count=4)
        c = b.add(
            "Add", b.add("Mul", activate(0, forget), "c"), b.add("Mul", activate(0, admit), activate(1, candidate))
        )
        moved = [b.add("Mul", activate(0, emit), activate(2, c)), c]
    else:
        fed, recalled = (b.add_many("Split", 3, name, axis=1, count=3) for name in ("fed", kept))
        update, reset = (activate(0, b.add("Add", *pair)) for pair in zip(fed[:2], recalled))
        if attributes(node)["linear_before_reset"]:
            memory = b.add("Mul", reset, recalled[2])
        else:
            last = (b.add("Slice", name, starts=(2 * hidden,), ends=(3 * hidden,)) for name in ("r", "bias"))
            memory = b.add("MatMul", b.add("Mul", reset, "h"), *last, transpose_b=True)
        moved = [blend(update, "h", activate(1, b.add("Add", fed[2], memory)))]
    results = [*moved, moved[0]]
    if masked:
        results = [*(blend("running", *pair) for pair in zip(moved, states)), b.add("Mul", moved[0], "running")]
    return b.graph((TensorSpec(name, (), np.dtype(np.float32)) for name in inputs), results)
