"""Softmax and its logarithm."""

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.graph.enums import Reduction


def _summed_axis(at: JaxprBuilder, total: TracedValue) -> tuple[TracedValue, int] | None:
    """`x` and the axis, if `total` is `x.sum(axis, keepdims=True)`."""
    node = at.made_by(at.unshaped(total), "Reduce")
    if not node or node.attrs["kind"] != Reduction.SUM or len(node.attrs["axes"]) != 1:
        return None
    x, (axis,) = at.values[node.inputs[0]], node.attrs["axes"]
    return (x, axis) if dims.padded(total.shape, x.ndim) == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) else None


def _unshifted(at: JaxprBuilder, x: TracedValue, axis: int) -> TracedValue:
    """`x` before something was taken from it that is the same all along `axis`, which a softmax cannot notice."""
    match at.operands(x, "Sub"):
        case [plain, shift] if plain.shape == x.shape and dims.padded(shift.shape, x.ndim)[axis] == 1:
            return plain
    return x


def softmax(at: JaxprBuilder, y: TracedValue) -> TracedValue | None:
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
