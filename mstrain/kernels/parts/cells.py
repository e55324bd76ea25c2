"""One step of a recurrent cell, and its gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mstrain.kernels.codegen.code import Vector
from mstrain.kernels.codegen.functions import sigmoid, tanh

Vectors = Sequence[Vector]


class Cell(NamedTuple):
    """One step of one vector of hidden units. `kept` is what the last h adds to the gates.

    Attributes:
        saved: How many values it leaves for its gradient.
        forward: (fed, kept, states) to the next states and the saved values.
        backward: (gradients of the next states, states, next states, saved) to the gradients of fed, of kept, and of
            the states apart from what flows through kept.
    """

    gates: int
    states: int
    saved: int
    forward: Callable[[Vectors, Vectors, Vectors], tuple[Vectors, Vectors]]
    backward: Callable[[Vectors, Vectors, Vectors, Vectors], tuple[Vectors, Vectors, Vectors]]


def _lstm(fed: Vectors, kept: Vectors, states: Vectors) -> tuple[Vectors, Vectors]:
    admit, emit, keep = (sigmoid(a + b) for a, b in zip(fed[:3], kept))
    candidate = tanh(fed[3] + kept[3])
    memory = keep * states[1] + admit * candidate
    squashed = tanh(memory)
    return [emit * squashed, memory], [admit, emit, keep, candidate, squashed]


def _lstm_gradient(dy: Vectors, states: Vectors, moved: Vectors, saved: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    admit, emit, keep, candidate, squashed = saved
    memory = dy[1] + dy[0] * emit * (1.0 - squashed * squashed)
    sums = [
        memory * candidate * admit * (1.0 - admit),
        dy[0] * squashed * emit * (1.0 - emit),
        memory * states[1] * keep * (1.0 - keep),
        memory * admit * (1.0 - candidate * candidate),
    ]
    return sums, sums, [memory.code.vector(0.0), memory * keep]


def _gru(fed: Vectors, kept: Vectors, states: Vectors) -> tuple[Vectors, Vectors]:
    update, reset = sigmoid(fed[0] + kept[0]), sigmoid(fed[1] + kept[1])
    candidate = tanh(fed[2] + reset * kept[2])
    return [(1.0 - update) * candidate + update * states[0]], [update, reset, candidate, kept[2]]


def _gru_gradient(dy: Vectors, states: Vectors, moved: Vectors, saved: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    update, reset, candidate, recalled = saved
    last = dy[0] * (1.0 - update) * (1.0 - candidate * candidate)
    gates = dy[0] * (states[0] - candidate) * update * (1.0 - update), last * recalled * reset * (1.0 - reset)
    return [*gates, last], [*gates, last * reset], [dy[0] * update]


def _elman_gradient(dy: Vectors, states: Vectors, moved: Vectors, saved: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    sums = [dy[0] * (1.0 - moved[0] * moved[0])]
    return sums, sums, [dy[0].code.vector(0.0)]


CELLS = {
    "LSTM": Cell(4, 2, 5, _lstm, _lstm_gradient),
    "GRU": Cell(3, 1, 4, _gru, _gru_gradient),
    "RNN": Cell(1, 1, 0, lambda fed, kept, states: ([tanh(fed[0] + kept[0])], []), _elman_gradient),
}
