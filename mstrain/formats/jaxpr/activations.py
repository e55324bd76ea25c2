"""Recognising activations, softmax and means in their arithmetic."""

import functools
import math

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import Emitter, Value
from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops.evaluate import apply

_MAGNITUDES = np.concatenate([[1, 1e30], np.geomspace(1e-30, 1e29, 119), np.linspace(0.03, 20, 200)])
_POINTS = np.concatenate([_MAGNITUDES, -_MAGNITUDES, [0]]).astype(np.float32)
_AT_ONE, _AT_MINUS_ONE, _FAR_LEFT = 0, len(_MAGNITUDES), len(_MAGNITUDES) + 1
_NEAREST_SOURCES = 12
# A curve made of these has no isolated point that differs from its neighbours, and no gradient of its own.
_CURVE_OPS = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Abs",
    "Sign",
    "Square",
    "Pow",
    "Sqrt",
    "Reciprocal",
    "Maximum",
    "Minimum",
}
_CURVE_OPS |= {"Exp", "Expm1", "Log", "Log1p", "Erf", "Activation"}
_CURVE_OPS |= {"Where", "Less", "LessEqual", "Greater", "GreaterEqual"}
_PLAIN_KINDS = "relu relu6 sigmoid tanh gelu gelu_tanh swish hard_swish softplus softsign"


class Curves:
    """Finds the values that are an activation of an earlier one, however their arithmetic is spelled.

    JAX's spellings change from version to version, and users have their own. So each elementwise result is followed as
    a curve over its sources, on 643 points from -1e30 to 1e30, and compared with the curves of the activations.
    """

    def __init__(self, at: Emitter) -> None:
        self._at = at
        self._curves: dict[str, dict[str, np.ndarray]] = {}

    def activation(self, y: Value) -> Value:
        """`y`, from one Activation node if it can be."""
        node = self._at.producers[y.name]
        self._curves[y.name] = curves = self._follow(node)
        for source, curve in curves.items() if y.dtype.kind == "f" else ():
            if (node.op, node.inputs) != ("Activation", (source,)) and (attrs := _identified(curve)):
                y = self._at.emit("Activation", [self._at.values[source]], y.shape, **attrs)
                self._curves[y.name] = curves
                break
        return y

    def _follow(self, node: Node) -> dict[str, np.ndarray]:
        """The node's result over each float value that it is a function of alone, earliest first."""
        operands = [self._at.values[name] for name in node.inputs]
        known = [self._at.known(x) if not x.shape else None for x in operands]
        tests_finiteness = node.op in ("Equal", "NotEqual") and (operands[0] == operands[1] or known[1] == np.inf)
        if node.op not in _CURVE_OPS and not tests_finiteness:
            return {}
        own = [self._curves.get(x.name, {}) | ({x.name: _POINTS} if x.dtype.kind == "f" else {}) for x in operands]
        varied = [curves for curves, value in zip(own, known) if value is None]
        sources = [name for name in (varied[0] if varied else ()) if all(name in curves for curves in varied)]
        return {
            name: np.asarray(apply(node, [curves[name] if x is None else x for curves, x in zip(own, known)])[0])
            for name in sources[-_NEAREST_SOURCES:]
        }


def _identified(curve: np.ndarray) -> dict[str, object] | None:
    if not np.isfinite(curve).all():
        return None
    gain, slope, floor = float(curve[_AT_ONE]), -float(curve[_AT_MINUS_ONE]), -float(curve[_FAR_LEFT])
    guesses = [(Activation(kind), 0.0, 0.0) for kind in _PLAIN_KINDS.split()] + [(Activation.HARD_SIGMOID, 1 / 6, 0.5)]
    if 0 < slope < 1 and gain == 1:
        guesses.append((Activation.LEAKY_RELU, slope, 0.0))
    if 0 < floor < 1e3 and gain > 0:
        guesses.append((Activation.ELU, floor, 0.0) if gain == 1 else (Activation.SELU, floor / gain, gain))
    for kind, alpha, beta in guesses:
        expected = _curve(kind, alpha, beta)
        with np.errstate(over="ignore"):
            if (np.abs(curve - expected) <= 1e-6 * (1 + np.abs(expected))).all():
                return {"kind": kind, "alpha": alpha, "beta": beta} if alpha else {"kind": kind}
    return None


@functools.lru_cache(maxsize=64)
def _curve(kind: Activation, alpha: float, beta: float) -> np.ndarray:
    return np.asarray(apply(Node("Activation", (), (), {"kind": kind, "alpha": alpha, "beta": beta}), [_POINTS])[0])


def _summed_axis(at: Emitter, total: Value) -> tuple[Value, int] | None:
    """`x` and the axis, if `total` is `x.sum(axis, keepdims=True)`."""
    node = at.made_by(at.unshaped(total), "Reduce")
    if not node or node.attrs["kind"] != Reduction.SUM or len(node.attrs["axes"]) != 1:
        return None
    x, (axis,) = at.values[node.inputs[0]], node.attrs["axes"]
    return (x, axis) if dims.padded(total.shape, x.ndim) == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) else None


def _unshifted(at: Emitter, x: Value, axis: int) -> Value:
    """`x` before something was taken from it that is the same all along `axis`, which a softmax cannot notice."""
    match at.operands(x, "Sub"):
        case [plain, shift] if plain.shape == x.shape and dims.padded(shift.shape, x.ndim)[axis] == 1:
            return plain
    return x


def softmax(at: Emitter, y: Value) -> Value | None:
    """`exp(x) / sum(exp(x))` or `x - log(sum(exp(x)))` as one op."""
    logarithm = bool(at.made_by(y, "Sub"))
    if not (operands := at.operands(y, "Div", "Sub")):
        return None
    top, total = operands
    if logarithm:
        logged = at.operands(at.unshaped(total), "Log")
        if not logged:
            return None
        total = at.reshape(logged[0], total.shape)
    if not (found := _summed_axis(at, total)) or not (exponents := at.operands(found[0], "Exp")):
        return None
    if top != (exponents[0] if logarithm else found[0]):
        return None
    x = _unshifted(at, exponents[0], found[1])
    return at.emit("LogSoftmax" if logarithm else "Softmax", [x], y.shape, axis=found[1])


def mean(at: Emitter, y: Value) -> Value | None:
    """A Reduce's or a pool's sum, divided by its count."""
    match at.operands(y, "Div"):
        case [total, count] if total.shape == y.shape and y.dtype.kind == "f" and at.scalar(count):
            return _divided(at, total, at.scalar(count))
    return None


def _divided(at: Emitter, total: Value, count: float) -> Value | None:
    if not (node := at.made_by(total, "Reshape", "Transpose", "Reduce", "Mul")):
        return None
    x = at.values[node.inputs[0]]
    if node.op == "Mul":
        return x if at.made_by(x, "AvgPool") and at.scalar(at.values[node.inputs[1]]) == count else None
    if node.op == "Reduce":
        cells = math.prod(x.shape[axis] for axis in node.attrs["axes"])
        fits = node.attrs["kind"] == Reduction.SUM and dims.is_static(cells) and cells == count
        return at.emit("Reduce", [x], total.shape, kind=Reduction.MEAN, axes=node.attrs["axes"]) if fits else None
    if (inner := _divided(at, x, count)) is None:
        return None
    return at.reshape(inner, total.shape) if node.op == "Reshape" else at.transpose(inner, node.attrs["perm"])
