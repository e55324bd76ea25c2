"""Ops that only `.ms` files need: the LSTM that MindSpore trains, and a stand-in that passes leave alone."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from mstrain.graph import Builder, Graph, Node, TensorSpec, TensorType
from mstrain.ops.axes import of_rank
from mstrain.ops.evaluate import evaluate
from mstrain.ops.registry import Array, op

_GATES = 4
_GATE_ORDER = (0, 3, 1, 2)
"""Where the input, output, forget and candidate gates lie in a packed weight."""


def unpacked_lstm(shape: tuple[int, ...], features: int, hidden: int, directions: int) -> Graph:
    """PackedLSTM as a graph around an LSTM node, from `x`, `h`, `c` and a weight of the given `shape`.

    The weight's length tells its packing: all input matrices, all recurrent ones, then one bias per direction or none;
    or both matrices direction by direction, then two biases per direction.
    """
    builder, rows = Builder(["x", "h", "c", "w"]), _GATES * hidden
    matrices = directions * rows * (features + hidden)
    biases = (math.prod(shape) - matrices) / (directions * rows)
    if biases not in (0, 1, 2):
        raise ValueError(f"a weight of shape {shape} does not fit {features} inputs and {hidden} hidden units")

    def cut(name: str, axis: int, start: int, end: int) -> str:
        return builder.add("Slice", name, starts=(start,), ends=(end,), axes=(axis,))

    def by_direction(name: str) -> str:
        return builder.add("Reshape", name, shape=(directions, -1))

    def reordered(name: str, count: int, *shape: int) -> str:
        gates = builder.add("Reshape", name, shape=(directions * count, _GATES, -1))
        gates = builder.add("Gather", gates, builder.constant(np.array(_GATE_ORDER, np.int32), "gates"), axis=1)
        return builder.add("Reshape", gates, shape=(directions, *shape))

    flat = builder.add("Reshape", "w", shape=(-1,))
    if biases == 2:
        both = by_direction(cut(flat, 0, 0, matrices))
        w, r = cut(both, 1, 0, rows * features), cut(both, 1, rows * features, rows * (features + hidden))
    else:
        w, r = cut(flat, 0, 0, directions * rows * features), cut(flat, 0, directions * rows * features, matrices)
    bias = ""
    if biases:
        bias = reordered(cut(flat, 0, matrices, math.prod(shape)), int(biases), -1)
        bias = bias if biases == 2 else builder.add("Pad", bias, pads=(0, rows), axes=(1,))
    weights = reordered(w, 1, rows, features), reordered(r, 1, rows, hidden), bias
    direction = "bidirectional" if directions == 2 else "forward"
    y, h, c = builder.add_many("LSTM", 3, "x", *weights, "", "h", "c", direction=direction)
    y = builder.add("Reshape", builder.add("Transpose", y, perm=(0, 2, 1, 3)), shape=(0, 0, -1), copy_zeros=True)
    return builder.graph((TensorSpec(name, (), np.dtype(np.float32)) for name in "xhcw"), (y, h, c))


@op("PackedLSTM", weights=(3,), axes=of_rank(3))
def packed_lstm(x: Array, h: Array, c: Array, w: Array) -> tuple[Array, ...]:
    """An LSTM with all its weights in `w`, from `x` [T, N, I] and states [D, N, H] to [T, N, D * H] and the last states."""
    return evaluate(unpacked_lstm(w.shape, x.shape[2], h.shape[2], h.shape[0]), (x, h, c, w))


@op("Opaque")
def opaque(*operands: Array, node: Node, types: tuple[TensorType, ...]) -> tuple[Any, ...]:
    """Stands for a `node` that depends on a dynamic size while a pass for static shapes runs. It only has types."""
    return tuple(jnp.zeros(*kind) for kind in types)
