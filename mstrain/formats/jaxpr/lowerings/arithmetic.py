"""Elementwise primitives, reductions and sorting."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import BOOL, INT, JaxprBuilder, TracedValue, UnsupportedError
from mstrain.formats.jaxpr.lowerings.table import Equation, lowers
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops.formulas import COMPOSITES, IDENTITIES, PRIMITIVES

_ELEMENTWISE = PRIMITIVES | {"stop_gradient": "StopGradient"}
_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "prod": "prod", "and": "all", "or": "any"}


@lowers(*IDENTITIES, "optimization_barrier")
def _unchanged(builder: JaxprBuilder, eq: Equation, *operands: TracedValue) -> Sequence[TracedValue]:
    return operands


@lowers(*_ELEMENTWISE)
def _elementwise(builder: JaxprBuilder, eq: Equation, *operands: TracedValue) -> TracedValue:
    operands = operands if eq.dtype == BOOL else tuple(builder.cast(x, eq.dtype) for x in operands)
    return builder.elementwise(_ELEMENTWISE[eq.primitive], *operands, to=eq.dtype)


@lowers("and", "or", "xor", "not")
def _logic(builder: JaxprBuilder, eq: Equation, *operands: TracedValue) -> TracedValue:
    return builder.elementwise(("" if eq.dtype == BOOL else "Bitwise") + eq.primitive.title(), *operands)


@lowers("logistic", "tanh")
def _squash(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return builder.elementwise("Activation", x, kind=Activation.TANH if eq.primitive == "tanh" else Activation.SIGMOID)


@lowers(*COMPOSITES)
def _composite(builder: JaxprBuilder, eq: Equation, *operands: TracedValue) -> TracedValue:
    return COMPOSITES[eq.primitive](builder.elementwise, *operands)


@lowers("atan2")
def _atan2(builder: JaxprBuilder, eq: Equation, y: TracedValue, x: TracedValue) -> TracedValue:
    def where(test: str, value: TracedValue, then: TracedValue | float, otherwise: TracedValue | float) -> TracedValue:
        arms = (arm if isinstance(arm, TracedValue) else builder.literal(arm, eq.dtype) for arm in (then, otherwise))
        return builder.elementwise("Where", builder.elementwise(test, value, 0, to=BOOL), *arms)

    # Dividing by the larger coordinate keeps the quotient, and its gradient, finite.
    steep = builder.elementwise("Sub", builder.elementwise("Abs", y), builder.elementwise("Abs", x))
    small, large = where("Greater", steep, x, y), where("Greater", steep, y, x)
    angle = builder.elementwise("Atan", builder.elementwise("Div", small, where("Equal", large, 1, large)))
    half_turn = where("Less", y, -math.pi, math.pi)
    upright = builder.elementwise("Sub", builder.elementwise("Div", half_turn, 2), angle)
    return where("Greater", steep, upright, where("Less", x, builder.elementwise("Add", angle, half_turn), angle))


@lowers("integer_pow")
def _integer_pow(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    op = {1: "Identity", 2: "Square", -1: "Reciprocal"}.get(eq.params["y"])
    return builder.elementwise(op, x) if op else builder.elementwise("Pow", x, eq.params["y"])


@lowers("round")
def _round(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    if eq.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return builder.elementwise("Round", x)
    size = builder.elementwise(
        "Floor", builder.elementwise("Add", builder.elementwise("Abs", x), np.nextafter(np.float32(0.5), 0))
    )
    return builder.elementwise("Mul", builder.elementwise("Sign", x), size)


@lowers("select_n")
def _select(
    builder: JaxprBuilder, eq: Equation, which: TracedValue, result: TracedValue, *others: TracedValue
) -> TracedValue:
    for index, case in enumerate(others, 1):
        chosen = which if which.dtype == BOOL else builder.elementwise("Equal", which, index, to=BOOL)
        result = builder.elementwise("Where", chosen, case, result)
    return result


@lowers("convert_element_type")
def _convert(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return builder.cast(x, eq.dtype)


@lowers("dim_as_value")
def _dimension(builder: JaxprBuilder, eq: Equation) -> TracedValue:
    return builder.size(eq.params["dim"])


@lowers("iota")
def _iota(builder: JaxprBuilder, eq: Equation) -> TracedValue:
    axis = eq.params["dimension"]
    return builder.expand(builder.cast(builder.count(eq.shape[axis], axis, len(eq.shape)), eq.dtype), eq.shape)


@lowers(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    kind, axes = Reduction(_REDUCTIONS[eq.primitive.removeprefix("reduce_")]), dims.normalized(eq.params["axes"])
    if kind in (Reduction.ALL, Reduction.ANY) and x.dtype != BOOL:
        raise UnsupportedError("bitwise reductions have no op")
    return builder.emit("Reduce", [x], eq.shape, kind=kind, axes=tuple(sorted(axes))) if axes else x


@lowers("argmax", "argmin")
def _arg_extreme(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    op = "ArgMax" if eq.primitive == "argmax" else "ArgMin"
    return builder.cast(builder.emit(op, [x], eq.shape, INT, axis=int(eq.params["axes"][0])), eq.dtype)


@lowers("cumsum", "cumprod")
def _accumulate(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    kind = Reduction(eq.primitive.removeprefix("cum"))
    return builder.emit(
        "Accumulate", [x], eq.shape, kind=kind, axis=int(eq.params["axis"]), reverse=eq.params["reverse"]
    )


@lowers("top_k")
def _top_k(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> Sequence[TracedValue]:
    return builder.emit_many("TopK", [x], eq.results, count=builder.number(eq.params["k"]), axis=int(eq.params["axis"]))


@lowers("sort")
def _sort(builder: JaxprBuilder, eq: Equation, keys: TracedValue, *others: TracedValue) -> Sequence[TracedValue]:
    if eq.params["num_keys"] > 1:
        raise UnsupportedError("sorting by several keys has no op")
    axis, kinds = int(eq.params["dimension"]), [keys, keys._replace(dtype=INT)]
    ordered, order = builder.emit_many(
        "TopK", [keys], kinds, count=builder.number(keys.shape[axis]), axis=axis, largest=False
    )
    return [ordered, *(builder.emit("GatherElements", [x, order], x.shape, axis=axis) for x in others)]
