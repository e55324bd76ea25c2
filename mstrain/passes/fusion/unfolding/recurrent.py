"""Recurrent layers become matmuls around a kernel that loops over time. This runs before differentiation.

    LSTM(x, w, r)  ->  Slice(Recurrence(MatMul(x, w), r))

It declines layers with lengths, peepholes, clipping or unusual activations, and a GRU that resets before its product.
"""

from typing import Any

import numpy as np

from mstrain.graph import Node
from mstrain.graph.enums import Activation
from mstrain.kernels.operators.recurrence import CELLS
from mstrain.ops import attributes
from mstrain.ops.recurrent import Direction
from mstrain.passes.differentiate import RULES, Backward, Gradients
from mstrain.passes.rewriter import Rewriter

_USUAL: dict[str, list[Any]] = {
    "LSTM": [Activation.SIGMOID, Activation.TANH, Activation.TANH],
    "GRU": [Activation.SIGMOID, Activation.TANH],
    "RNN": [Activation.TANH],
}


def _cut(b: Rewriter, name: str, *ranges: tuple[int, int]) -> str:
    """A slice of the first axes."""
    starts, ends = zip(*ranges)
    is_whole = not any(starts) and ends == b.types[name].shape[: len(ends)]
    return name if is_whole else b.add("Slice", name, starts=starts, ends=ends)


def _joined(b: Rewriter, parts: list[str], axis: int) -> str:
    return parts[0] if len(parts) == 1 else b.add("Concat", *parts, axis=axis)


def unfold_recurrent(b: Rewriter, node: Node, *, saves: bool) -> bool:
    """Append what stands for an RNN, GRU or LSTM node, if the kernel serves it."""
    attrs, cell, sides = attributes(node), CELLS[node.op], b.types[node.inputs[2]].shape[0]
    if node.input(4) or node.input(7) or attrs["clip"] is not None or attrs.get("input_forget"):
        return False
    gates = [gate[0] for gate in attrs["activations"]]
    if not attrs.get("linear_before_reset", True) or gates not in ([], _USUAL[node.op] * sides):
        return False
    x, w, r = node.inputs[:3]
    (steps, batch, _), (_, width, hidden) = b.types[x].shape, b.types[r].shape
    if width != cell.gates * hidden:
        return False

    def filled(name: str, *shape: int) -> str:
        name = name or b.constant(np.zeros(shape, np.float32))
        return b.reshape(name, shape) if b.types[name].size == np.prod(shape) else b.add("Expand", name, shape=shape)

    biases = filled(node.input(3), sides, 2, width)
    firsts = [filled(node.input(5 + state), sides, batch, hidden) for state in range(cell.states)]
    results: list[list[str]] = []
    for side in range(sides):
        own, reverse = (side, side + 1), bool(side) or str(attrs["direction"]).lower() == Direction.REVERSE
        matrices = [b.reshape(_cut(b, name, own), b.types[name].shape[1:]) for name in (w, r)]
        offsets = [b.reshape(_cut(b, biases, own, (half, half + 1)), (width,)) for half in range(2)]
        fed = b.add("MatMul", x, matrices[0], offsets[0], transpose_b=True)
        operands = fed, matrices[1], offsets[1], _joined(b, [_cut(b, name, own) for name in firsts], 0)
        states = b.add_many("KernelRecurrence", 1 + saves, *operands, kind=node.op, reverse=reverse, saves=saves)[0]
        outputs = b.reshape(
            _cut(b, states, (0, 1), (0, steps) if reverse else (1, steps + 1)), (steps, 1, batch, hidden)
        )
        last = (0, 1) if reverse else (steps, steps + 1)
        results.append(
            [outputs, *(b.reshape(_cut(b, states, (s, s + 1), last), (1, batch, hidden)) for s in range(cell.states))]
        )
    for position, (output, *parts) in enumerate(zip(node.outputs, *results)):
        if output:
            joined = _joined(b, parts, int(position == 0))
            b.add("Reshape", joined, output=output, shape=b.types[joined].shape)
    return True


def _gradients(back: Backward) -> Gradients:
    b, node = back.builder, back.node
    (steps, batch, width), hidden, attrs = back.shape(0), back.shape(1)[1], back.only("kind", "reverse")
    count = 2 + (attrs["kind"] == "GRU")
    initial, *sums = b.add_many("KernelRecurrenceGrads", count, back.dy, *node.outputs, node.inputs[1], **attrs)
    before = _cut(b, node.outputs[0], (0, 1), (1, steps + 1) if attrs["reverse"] else (0, steps))
    rows = b.reshape(sums[-1], (steps * batch, width)), b.reshape(before, (steps * batch, hidden))
    return {0: sums[0], 1: back.add("MatMul", *rows, transpose_a=True), 2: back.add("BiasGrad", sums[-1]), 3: initial}


RULES["KernelRecurrence"] = _gradients
