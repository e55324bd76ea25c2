"""Activations, however their arithmetic is spelt."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Node
from mstrain.graph.enums import Activation
from mstrain.graph.symbolic import UndecidedError
from mstrain.ops import attributes
from mstrain.ops.activations import GELU_TANH_CUBIC, GELU_TANH_SLOPE
from mstrain.passes.patterns import Apply, Capture, Match, Number
from mstrain.passes.recognize.pieces import Piece, Polynomial, reciprocal
from mstrain.passes.rules import Rule, RuleBuilder, new_node, rule

_KINKS = (-3.0, 0.0, 3.0, 6.0)
_PIECES = [*itertools.pairwise((-math.inf, *_KINKS, math.inf)), *zip(_KINKS, _KINKS)]
_MOST_NODES = 32
_LARGEST_NUMBER = 1e3
"""Adding a large number and taking it away again rounds, which algebra would not see."""


def _sigmoid(piece: Piece, x: Polynomial) -> Polynomial:
    return piece.call(reciprocal, piece.call(math.exp, -x) + 1)


def _elu(piece: Piece, x: Polynomial, alpha: float) -> Polynomial:
    return x if piece.sign(x) > 0 else (piece.call(math.exp, x) - 1) * alpha


def _hard_sigmoid(piece: Piece, x: Polynomial, slope: float, offset: float) -> Polynomial:
    return piece.minimum(piece.maximum(x * slope + offset, 0), 1)


# Each takes a piece, the argument, and the node's alpha and beta.
_KINDS: dict[Activation, Callable[[Piece, Polynomial, Any, Any], Polynomial]] = {
    Activation.RELU: lambda piece, x, alpha, beta: piece.maximum(x, 0),
    Activation.RELU6: lambda piece, x, alpha, beta: piece.minimum(piece.maximum(x, 0), 6),
    Activation.LEAKY_RELU: lambda piece, x, alpha, beta: x if piece.sign(x) > 0 else x * alpha,
    Activation.ELU: lambda piece, x, alpha, beta: _elu(piece, x, alpha),
    Activation.SELU: lambda piece, x, alpha, beta: _elu(piece, x, alpha) * beta,
    Activation.SOFTPLUS: lambda piece, x, alpha, beta: (
        piece.maximum(x, 0) + piece.call(math.log, piece.call(math.exp, piece.minimum(x, -x)) + 1)
    ),
    Activation.SIGMOID: lambda piece, x, alpha, beta: _sigmoid(piece, x),
    Activation.TANH: lambda piece, x, alpha, beta: _sigmoid(piece, x * 2) * 2 - 1,
    Activation.GELU: lambda piece, x, alpha, beta: x * (piece.call(math.erf, x * 0.5**0.5) + 1) * 0.5,
    Activation.GELU_TANH: lambda piece, x, alpha, beta: (
        x * _sigmoid(piece, (x + x * x * x * GELU_TANH_CUBIC) * GELU_TANH_SLOPE * 2)
    ),
    Activation.SWISH: lambda piece, x, alpha, beta: x * _sigmoid(piece, x),
    Activation.HARD_SIGMOID: _hard_sigmoid,
    Activation.HARD_SWISH: lambda piece, x, alpha, beta: x * _hard_sigmoid(piece, x, 1 / 6, 0.5),
    Activation.SOFTSIGN: lambda piece, x, alpha, beta: x * piece.call(reciprocal, piece.maximum(x, -x) + 1),
}
ALL_KINDS = frozenset(_KINDS)
SMOOTH_AT_ZERO = ALL_KINDS - {"relu", "relu6", "leaky_relu", "elu", "selu", "softplus"}
"""The kinds whose usual spellings have the op's own gradient at 0."""


def _power(piece: Piece, base: Polynomial, exponent: Polynomial) -> Polynomial:
    if exponent.number == -1:
        return piece.call(reciprocal, base)
    if exponent.number not in (2, 3):
        raise UndecidedError("no activation has this power")
    return base * base * base if exponent.number == 3 else base * base


# Each takes a piece and the operands. A comparison gives 1 or 0.
_OPS: dict[str, Callable[..., Polynomial | float]] = {
    "Identity": lambda piece, x: x,
    "Add": lambda piece, a, b: a + b,
    "Sub": lambda piece, a, b: a - b,
    "Mul": lambda piece, a, b: a * b,
    "Div": Piece.quotient,
    "Neg": lambda piece, x: -x,
    "Square": lambda piece, x: x * x,
    "Pow": _power,
    "Reciprocal": lambda piece, x: piece.call(reciprocal, x),
    "Exp": lambda piece, x: piece.call(math.exp, x),
    "Expm1": lambda piece, x: piece.call(math.exp, x) - 1,
    "Log": lambda piece, x: piece.call(math.log, x),
    "Log1p": lambda piece, x: piece.call(math.log, x + 1),
    "Erf": lambda piece, x: piece.call(math.erf, x),
    "Abs": lambda piece, x: piece.maximum(x, -x),
    "Sign": Piece.sign,
    "Maximum": Piece.maximum,
    "Minimum": Piece.minimum,
    "Less": lambda piece, a, b: piece.sign(a - b) < 0,
    "LessEqual": lambda piece, a, b: piece.sign(a - b) <= 0,
    "Greater": lambda piece, a, b: piece.sign(a - b) > 0,
    "GreaterEqual": lambda piece, a, b: piece.sign(a - b) >= 0,
    "Equal": lambda piece, a, b: piece.sign(a - b) == 0,
    "NotEqual": lambda piece, a, b: piece.sign(a - b) != 0,
    "Where": lambda piece, condition, a, b: a if piece.sign(condition) else b,
}


class _Arithmetic(NamedTuple):
    """An op or a kind of activation, applied to numbers and other spellings. Without an op it is the argument itself.

    Attributes:
        size: How many nodes it has.
        rank: The most axes that any of its numbers has.
    """

    op: str = ""
    operands: tuple[Any, ...] = ()
    size: int = 0
    rank: int = 0

    def on(self, piece: Piece) -> Polynomial:
        if not self.op:
            return piece.x
        operands = [each.on(piece) if isinstance(each, _Arithmetic) else Polynomial.of(each) for each in self.operands]
        function: Callable[..., Any] = _OPS.get(self.op) or _KINDS[Activation(self.op)]
        return Polynomial.of(function(piece, *operands))


def activations(kinds: frozenset[Activation]) -> Rule:
    """The rule, for one sweep, that replaces each value which is one of these activations of an earlier value."""
    known: dict[str, dict[str, _Arithmetic]] = {}

    def replace(builder: RuleBuilder, match: Match) -> Node | None:
        node = builder.root
        known[node.output(0)] = _spellings(builder, node, known)
        for x, spelling in known[node.output(0)].items():
            if node.op == "Activation" and x == node.input(0):
                continue
            attrs = _identified(spelling)
            if not attrs or attrs["kind"] not in kinds or _is_padded(spelling, attrs):
                continue
            if not spelling.rank or spelling.rank <= builder.rank(x):
                return new_node("Activation", x, **attrs)
        return None

    return Rule(Apply((*_OPS, "Activation")), replace)


def _is_padded(spelling: _Arithmetic, attrs: dict[str, Any]) -> bool:
    """Whether it is an activation with steps that change nothing. Their number may be a bias of 0 or a gain of 1."""
    parts = [each for each in spelling.operands if isinstance(each, _Arithmetic)]
    return spelling.op == attrs["kind"] or (len(parts) == 1 and _identified(parts[0]) == attrs)


def _spellings(builder: RuleBuilder, node: Node, known: dict[str, dict[str, _Arithmetic]]) -> dict[str, _Arithmetic]:
    """The node's result in terms of each value that it is a function of alone, the nearest first."""
    op, parameters = node.op, []
    if op == "Activation":
        attrs = attributes(node)
        op, parameters = attrs["kind"], [attrs["alpha"], attrs["beta"]]
    numbers = {name: number for name in node.inputs if (number := builder.number(name)) is not None}
    varied = {name: {name: _Arithmetic()} | known.get(name, {}) for name in node.inputs if name not in numbers}
    # The arithmetic of integers has other laws.
    are_floats = op == "Pow" or all(builder.tensors[name].dtype.kind == "f" for name in numbers)
    if not (are_floats and all(abs(number) <= _LARGEST_NUMBER for number in numbers.values())):
        return {}
    found = {}
    for x in next(iter(varied.values()), ()):
        parts = {name: spellings[x] for name, spellings in varied.items() if x in spellings}
        size = 1 + sum(parts[name].size for name in node.inputs if name in parts)
        if len(parts) == len(varied) and size <= _MOST_NODES:
            rank = max([*(part.rank for part in parts.values()), *(builder.tensors[name].ndim for name in numbers)])
            operands = [numbers[name] if name in numbers else parts[name] for name in node.inputs]
            found[x] = _Arithmetic(op, (*operands, *parameters), size, rank)
    return found


@functools.lru_cache(maxsize=4096)
def _identified(spelling: _Arithmetic) -> dict[str, Any] | None:
    """The attributes of the activation that equals `spelling` on every piece. Equal layers are proven once."""
    pieces = list(itertools.starmap(Piece, _PIECES))
    try:
        values = [spelling.on(piece) for piece in pieces]
    except (UndecidedError, ArithmeticError, ValueError, KeyError, TypeError):
        # The last two come from a kind that is not listed here, and from a node with the wrong number of inputs.
        return None
    leftmost, rightmost = values[0].terms, values[len(_KINKS)].terms
    slope, floor, gain = leftmost.get((0,), 0.0), -leftmost.get((), 0.0), rightmost.get((0,), 0.0)
    candidates = {kind: (0.0, 0.0) for kind in _KINDS if kind not in ("leaky_relu", "elu", "selu")}
    candidates[Activation.HARD_SIGMOID] = 1 / 6, 0.5
    if 0 < slope < 1:
        candidates[Activation.LEAKY_RELU] = float(np.float32(slope)), 0.0
    if floor > 0 and gain > 0:
        candidates |= {Activation.ELU: (floor, 0.0), Activation.SELU: (floor / gain, gain)}
    for kind, (alpha, beta) in candidates.items():
        if all(value.equals(_KINDS[kind](piece, piece.x, alpha, beta)) for piece, value in zip(pieces, values)):
            return {"kind": kind, "alpha": alpha, "beta": beta} if alpha else {"kind": kind}
    return None


_X = Capture("x")


@rule(Apply("Where", Apply(("Greater", "GreaterEqual"), _X, Number("limit")), _X, Apply("Log1p", Apply("Exp", _X))))
def guarded_softplus(builder: RuleBuilder, match: Match) -> Node | None:
    """From 18 on, a softplus rounds to `x` in float32, and its slope to 1. Past 88 the exponential overflows."""
    return new_node("Activation", match["x"], kind=Activation.SOFTPLUS) if 18 <= match["limit"] <= 88 else None


@rule(Apply("Exp", Apply("Neg", Apply("Activation", Apply("Neg", _X), kind=Activation.SOFTPLUS))))
def exp_of_log_sigmoid(builder: RuleBuilder, match: Match) -> Node:
    return new_node("Activation", match["x"], kind=Activation.SIGMOID)
