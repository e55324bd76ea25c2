"""A sum that is divided by its count."""

import math

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.graph.enums import Reduction


def mean(at: JaxprBuilder, y: TracedValue) -> TracedValue | None:
    """A Reduce's or a pool's sum, divided by its count."""
    match at.operands(y, "Div"):
        case [total, count] if total.shape == y.shape and y.dtype.kind == "f" and at.scalar(count):
            return _divided(at, total, at.scalar(count))
    return None


def _divided(at: JaxprBuilder, total: TracedValue, count: float) -> TracedValue | None:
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
