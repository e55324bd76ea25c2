"""Activations, by the curves that they trace."""

import functools

import numpy as np

from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.graph import Node
from mstrain.graph.enums import Activation
from mstrain.ops.evaluate import apply

_MAGNITUDES = np.concatenate([[1, 1e30], np.geomspace(1e-30, 1e29, 119), np.linspace(0.03, 20, 200)])
_POINTS = np.concatenate([_MAGNITUDES, -_MAGNITUDES, [0]]).astype(np.float32)
_AT_ONE, _AT_MINUS_ONE, _FAR_LEFT = 0, len(_MAGNITUDES), len(_MAGNITUDES) + 1
_NEAREST_SOURCES = 12
# A curve made of these has no isolated point that differs from its neighbours, and no gradient of its own.
_CURVE_OPS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Square", "Pow", "Sqrt", "Reciprocal", "Maximum", "Minimum"),
    *("Exp", "Expm1", "Log", "Log1p", "Erf", "Activation", "Where", "Less", "LessEqual", "Greater", "GreaterEqual"),
}
_PLAIN_KINDS = "relu relu6 sigmoid tanh gelu gelu_tanh swish hard_swish softplus softsign"


class Curves:
    """Finds the values that are an activation of an earlier one, however their arithmetic is spelled.

    JAX's spellings change from version to version, and users have their own. So each elementwise result is followed as
    a curve over its sources, on 643 points from -1e30 to 1e30, and compared with the curves of the activations.
    """

    def __init__(self, at: JaxprBuilder) -> None:
        self._at = at
        self._curves: dict[str, dict[str, np.ndarray]] = {}

    def activation(self, y: TracedValue) -> TracedValue:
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
        # A floor such as 1e-7, which keeps a logarithm or a division finite, is no ReLU.
        if kind in (Activation.RELU, Activation.RELU6) and curve[expected == 0].any():
            continue
        with np.errstate(over="ignore"):
            if (np.abs(curve - expected) <= 1e-6 * (1 + np.abs(expected))).all():
                return {"kind": kind, "alpha": alpha, "beta": beta} if alpha else {"kind": kind}
    return None


@functools.lru_cache(maxsize=64)
def _curve(kind: Activation, alpha: float, beta: float) -> np.ndarray:
    return np.asarray(apply(Node("Activation", (), (), {"kind": kind, "alpha": alpha, "beta": beta}), [_POINTS])[0])
