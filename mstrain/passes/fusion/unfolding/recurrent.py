"""Recurrent layers become matmuls around a kernel that loops over time. This runs before differentiation.

    LSTM(x, w, r)  ->  Slice(Recurrence(MatMul(x, w), r))

It declines layers with lengths, peepholes, clipping or unusual activations, and a GRU that resets before its product.
"""

from typing import Any

import numpy as np

from mstrain.graph import Node
from mstrain.graph.windows import Ints
from mstrain.kernels.parts.cells import CELLS
from mstrain.ops import attributes
from mstrain.ops.recurrent import USUAL_ACTIVATIONS, Direction
from mstrain.passes.rewriter import Rewriter


def _cut(builder: Rewriter, name: str, *ranges: tuple[int, int]) -> str:
    """A slice of the first axes."""
    starts, ends = zip(*ranges)
    is_whole = not any(starts) and ends == builder.types[name].shape[: len(ends)]
    return name if is_whole else builder.add("Slice", name, starts=starts, ends=ends)


def _joined(builder: Rewriter, parts: list[str], axis: int) -> str:
    return parts[0] if len(parts) == 1 else builder.add("Concat", *parts, axis=axis)


def _filled(builder: Rewriter, name: str, shape: Ints) -> str:
    """An optional input, broadcast to `shape`. Zeros stand for an absent one."""
    name = name or builder.constant(np.zeros(shape, np.float32))
    if builder.types[name].size == np.prod(shape):
        return builder.reshape(name, shape)
    return builder.add("Expand", name, shape=shape)


def _outputs_and_last_states(builder: Rewriter, states: str, reverse: bool) -> list[str]:
    """One direction's results, from its states [S, T + 1, N, H] at each boundary between steps."""
    count, boundaries, batch, hidden = builder.types[states].shape
    steps = boundaries - 1
    outputs = _cut(builder, states, (0, 1), (0, steps) if reverse else (1, boundaries))
    last = (0, 1) if reverse else (steps, boundaries)
    results = [builder.reshape(outputs, (steps, 1, batch, hidden))]
    for state in range(count):
        results.append(builder.reshape(_cut(builder, states, (state, state + 1), last), (1, batch, hidden)))
    return results


def unfold_recurrent(builder: Rewriter, node: Node, *, saves: bool) -> bool:
    """Append what stands for an RNN, GRU or LSTM node, if the kernel supports it."""
    attrs, cell, sides = attributes(node), CELLS[node.op], builder.types[node.inputs[2]].shape[0]
    if node.input(4) or node.input(7) or attrs["clip"] is not None or attrs.get("input_forget"):
        return False
    gates = tuple(gate[0] for gate in attrs["activations"])
    if not attrs.get("linear_before_reset", True) or gates not in ((), USUAL_ACTIVATIONS[node.op] * sides):
        return False
    x, w, r = node.inputs[:3]
    (_, batch, _), (_, width, hidden) = builder.types[x].shape, builder.types[r].shape
    if width != cell.gates * hidden:
        return False
    biases = _filled(builder, node.input(3), (sides, 2, width))
    firsts = [_filled(builder, node.input(5 + state), (sides, batch, hidden)) for state in range(cell.states)]
    results: list[list[str]] = []
    for side in range(sides):
        own, reverse = (side, side + 1), bool(side) or str(attrs["direction"]).lower() == Direction.REVERSE
        matrices = [builder.reshape(_cut(builder, name, own), builder.types[name].shape[1:]) for name in (w, r)]
        offsets = [builder.reshape(_cut(builder, biases, own, (half, half + 1)), (width,)) for half in range(2)]
        fed = builder.add("MatMul", x, matrices[0], offsets[0], transpose_b=True)
        operands = fed, matrices[1], offsets[1], _joined(builder, [_cut(builder, name, own) for name in firsts], 0)
        options: dict[str, Any] = {"kind": node.op, "reverse": reverse, "saves": saves}
        states = builder.add_many("KernelRecurrence", 2 if saves else 1, *operands, **options)[0]
        results.append(_outputs_and_last_states(builder, states, reverse))
    for position, (output, *parts) in enumerate(zip(node.outputs, *results)):
        if output:
            joined = _joined(builder, parts, int(position == 0))
            builder.add("Reshape", joined, output=output, shape=builder.types[joined].shape)
    return True
