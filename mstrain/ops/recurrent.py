"""Recurrent layers, with ONNX's shapes and gate orders.

For T steps, N examples, D directions, G gates and H hidden units: `x` is [T, N, I], `w` [D, G * H, I], `r` [D, G * H, H],
`bias` [D, 2 * G * H] (that of `w`, then that of `r`), `lengths` [N], and each state [D, N, H]. The results are the
outputs [T, D, N, H], which are zero past an example's length, and the last states.
"""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any

import jax
import jax.numpy as jnp

from mstrain import checks
from mstrain.graph.enums import Activation
from mstrain.graph.symbolic import Constraints, SymbolicType
from mstrain.ops.activations import activation
from mstrain.ops.axes import AxisMap, MappedAxis, NodeShapes, aligned
from mstrain.ops.linear import matmul
from mstrain.ops.registry import Array, op, shape_rule

Gates = tuple[tuple[str, float, float], ...]
"""The kind, alpha and beta of each activation, direction by direction."""
States = tuple[Array, ...]
Functions = list[Callable[[Array], Array]]

AFFINE, SCALED_TANH = "affine", "scaled_tanh"
USUAL_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "RNN": (Activation.TANH,),
    "GRU": (Activation.SIGMOID, Activation.TANH),
    "LSTM": (Activation.SIGMOID, Activation.TANH, Activation.TANH),
}


class Direction(StrEnum):
    FORWARD = auto()
    REVERSE = auto()
    BIDIRECTIONAL = auto()


def _example_axis(node: NodeShapes) -> list[MappedAxis]:
    return [MappedAxis([1, None, None, None, 0, *aligned(node.inputs[5:7], 2)], [2, 1, 1][: len(node.outputs)])]


_AXES = AxisMap(_example_axis, weight_axis=lambda attrs, position, rank: rank - 2 if position in (1, 2) else None)


@op("RNN", weights=(1, 2, 3), recurrent=True, axes=_AXES)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    direction: str = Direction.FORWARD,
    activations: Gates = (),
    clip: float | None = None,
) -> States:
    """Elman's layer: `h = tanh(x w + h r + bias)`."""

    def cell(side: int, functions: Functions, fed: Array, r_bias: Array, h: Array) -> States:
        return (functions[0](fed + matmul(h, r[side], r_bias, transpose_b=True)),)

    return _over_time(cell, x, w, r, bias, lengths, (h,), direction, _functions("RNN", activations, r, clip))


@op("GRU", weights=(1, 2, 3), recurrent=True, axes=_AXES)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    direction: str = Direction.FORWARD,
    activations: Gates = (),
    clip: float | None = None,
    linear_before_reset: bool = False,
) -> States:
    """The gates are update, reset and candidate. PyTorch's GRU has `linear_before_reset`."""
    split = 2 * r.shape[-1]

    def cell(side: int, functions: Functions, fed: Array, r_bias: Array, h: Array) -> States:
        gate, squash = functions
        rows = None if linear_before_reset else split
        kept = matmul(h, r[side, :rows], r_bias[:rows], transpose_b=True)
        update, reset = jnp.split(gate(fed[:, :split] + kept[:, :split]), 2, axis=-1)
        if linear_before_reset:
            recalled = reset * kept[:, split:]
        else:
            recalled = matmul(reset * h, r[side, split:], r_bias[split:], transpose_b=True)
        return ((1 - update) * squash(fed[:, split:] + recalled) + update * h,)

    return _over_time(cell, x, w, r, bias, lengths, (h,), direction, _functions("GRU", activations, r, clip))


@op("LSTM", weights=(1, 2, 3, 7), recurrent=True, axes=_AXES)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: str = Direction.FORWARD,
    activations: Gates = (),
    clip: float | None = None,
    input_forget: bool = False,
) -> States:
    """The gates are input, output, forget and candidate; `peepholes` [D, 3 * H] serve the first three."""

    def cell(side: int, functions: Functions, fed: Array, r_bias: Array, h: Array, c: Array) -> States:
        gate, squash, emit = functions
        *sums, candidate = jnp.split(fed + matmul(h, r[side], r_bias, transpose_b=True), 4, axis=-1)

        def opening(index: int, c: Array) -> Array:
            return gate(sums[index] if peepholes is None else sums[index] + peepholes[side].reshape(3, -1)[index] * c)

        admit = opening(0, c)
        c = (1 - admit if input_forget else opening(2, c)) * c + admit * squash(candidate)
        return opening(1, c) * emit(c), c

    return _over_time(cell, x, w, r, bias, lengths, (h, c), direction, _functions("LSTM", activations, r, clip))


@shape_rule("RNN", "GRU", "LSTM")
def _recurrent_types(
    constraints: Constraints, x: SymbolicType, w: SymbolicType, r: SymbolicType, *others: Any, **attrs: Any
) -> tuple[SymbolicType, ...]:
    steps, examples, features = x.dims or (constraints.unknown() for _ in range(3))
    constraints.require_equal(features, w.shape[2], "counts of features")
    directions, _, hidden = r.shape
    state = r.with_shape((directions, examples, hidden))
    return r.with_shape((steps, *state.shape)), state, state


def _functions(layer: str, given: Gates, r: Array, clip: float | None) -> list[Functions]:
    """Each direction's activations. `clip` bounds the inputs of the first two, so never an LSTM's cell state."""

    def function(index: int, kind: str, alpha: float, beta: float) -> Callable[[Array], Array]:
        def apply(x: Array) -> Array:
            x = x if clip is None or index >= 2 else jnp.clip(x, -clip, clip)
            if kind in (AFFINE, SCALED_TANH):
                return alpha * x + beta if kind == AFFINE else alpha * jnp.tanh(beta * x)
            return activation(x, kind=kind, alpha=alpha, beta=beta)

        return apply

    usual = USUAL_ACTIVATIONS[layer]
    count = len(usual)
    gates = given or tuple((kind, 0.0, 0.0) for kind in usual) * min(len(r), 2)
    if len(gates) != count * len(r):
        raise ValueError(f"activations: expected {count} for each of {len(r)} directions, got {len(gates)}")
    return [[function(index, *gates[side * count + index]) for index in range(count)] for side in range(len(r))]


def _over_time(
    cell: Callable[..., States],
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    initial: tuple[Array | None, ...],
    direction: str,
    functions: list[Functions],
) -> States:
    direction = checks.member("direction", direction, Direction)
    backwards = (False, True) if direction == Direction.BIDIRECTIONAL else (direction == Direction.REVERSE,)
    if (x.ndim, w.ndim, r.ndim) != (3, 3, 3) or (len(w), len(r)) != (len(backwards),) * 2:
        raise ValueError(
            f"expected rank 3 and weights for {len(backwards)} directions, got {x.shape}, {w.shape}, {r.shape}"
        )
    shape = len(backwards), x.shape[1], r.shape[-1]
    starts = [jnp.zeros(shape, x.dtype) if state is None else jnp.broadcast_to(state, shape) for state in initial]
    biases = (jnp.zeros((len(w), 2 * w.shape[1]), x.dtype) if bias is None else bias).reshape(len(w), 2, w.shape[1])

    def one_direction(side: int) -> States:
        def step(states: States, item: tuple[Array, Array]) -> tuple[States, Array]:
            time, fed = item
            moved = cell(side, functions[side], fed, biases[side, 1], *states)
            if lengths is None:
                return moved, moved[0]
            running = (time < lengths)[:, None]
            return tuple(jnp.where(running, *pair) for pair in zip(moved, states)), jnp.where(running, moved[0], 0)

        # The inputs of all steps take one large product.
        items = jnp.arange(len(x)), matmul(x, w[side], biases[side, 0], transpose_b=True)
        last, outputs = jax.lax.scan(step, tuple(start[side] for start in starts), items, reverse=backwards[side])
        return outputs, *last

    outputs, *states = zip(*map(one_direction, range(len(backwards))))
    return jnp.stack(outputs, 1), *map(jnp.stack, states)
