"""The table of primitives, and those for arithmetic, reductions and shapes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import BOOL, INT, Emitter, UnsupportedError, Value, with_axis
from mstrain.graph.enums import Activation, Reduction


class Equation(NamedTuple):
    """A primitive's name and parameters, and the shapes and dtypes of its results."""

    primitive: str
    params: dict[str, Any]
    results: list[Value]

    @property
    def shape(self) -> dims.Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.results[0].dtype


Lowering = Callable[..., Value | Sequence[Value]]
F = TypeVar("F", bound=Lowering)
LOWERINGS: dict[str, Lowering] = {}
"""By primitive, a function of the emitter, the `Equation` and the operands."""

_SAME_NAME = ["Abs", "Neg", "Sign", "Floor", "Ceil", "Square", "Sqrt", "Rsqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"]
_SAME_NAME += ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]
_ELEMENTWISE = {op.lower(): op for op in [*_SAME_NAME, "Add", "Sub", "Mul", "Div", "Pow"]} | {
    "add_any": "Add",
    "rem": "Mod",
    "max": "Maximum",
    "min": "Minimum",
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "Less",
    "le": "LessEqual",
    "gt": "Greater",
    "ge": "GreaterEqual",
    "is_finite": "IsFinite",
    "stop_gradient": "StopGradient",
}
_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "prod": "prod", "and": "all", "or": "any"}


def lowers(*primitives: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(primitives, function))
        return function

    return register


def cast(at: Emitter, x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else at.elementwise("Cast", x, to=dtype, dtype=dtype)


@lowers("copy", "copy_p", "device_put", "name", "optimization_barrier", "sharding_constraint", "stage")
def _unchanged(at: Emitter, eq: Equation, *operands: Value) -> Sequence[Value]:
    return operands


@lowers(*_ELEMENTWISE)
def _elementwise(at: Emitter, eq: Equation, *operands: Value) -> Value:
    operands = operands if eq.dtype == BOOL else tuple(cast(at, x, eq.dtype) for x in operands)
    return at.elementwise(_ELEMENTWISE[eq.primitive], *operands, to=eq.dtype)


@lowers("and", "or", "xor", "not")
def _logic(at: Emitter, eq: Equation, *operands: Value) -> Value:
    return at.elementwise(("" if eq.dtype == BOOL else "Bitwise") + eq.primitive.title(), *operands)


@lowers("logistic", "tanh")
def _squash(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.elementwise("Activation", x, kind=Activation.TANH if eq.primitive == "tanh" else Activation.SIGMOID)


@lowers("erfc")
def _erfc(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.elementwise("Sub", 1, at.elementwise("Erf", x))


@lowers("exp2")
def _exp2(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.elementwise("Pow", 2, x)


@lowers("log2")
def _log2(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.elementwise("Div", at.elementwise("Log", x), math.log(2))


@lowers("one_minus_square")
def _one_minus_square(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.elementwise("Mul", at.elementwise("Sub", 1, x), at.elementwise("Add", 1, x))


@lowers("cbrt")
def _cbrt(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.elementwise("Mul", at.elementwise("Sign", x), at.elementwise("Pow", at.elementwise("Abs", x), 1 / 3))


@lowers("atan2")
def _atan2(at: Emitter, eq: Equation, y: Value, x: Value) -> Value:
    def where(test: str, value: Value, then: Value | float, otherwise: Value | float) -> Value:
        arms = (arm if isinstance(arm, Value) else at.literal(arm, eq.dtype) for arm in (then, otherwise))
        return at.elementwise("Where", at.elementwise(test, value, 0, to=BOOL), *arms)

    # Dividing by the larger coordinate keeps the quotient, and its gradient, finite.
    steep = at.elementwise("Sub", at.elementwise("Abs", y), at.elementwise("Abs", x))
    small, large = where("Greater", steep, x, y), where("Greater", steep, y, x)
    angle = at.elementwise("Atan", at.elementwise("Div", small, where("Equal", large, 1, large)))
    half_turn = where("Less", y, -math.pi, math.pi)
    upright = at.elementwise("Sub", at.elementwise("Div", half_turn, 2), angle)
    return where("Greater", steep, upright, where("Less", x, at.elementwise("Add", angle, half_turn), angle))


@lowers("integer_pow")
def _integer_pow(at: Emitter, eq: Equation, x: Value) -> Value:
    op = {1: "Identity", 2: "Square", -1: "Reciprocal"}.get(eq.params["y"])
    return at.elementwise(op, x) if op else at.elementwise("Pow", x, eq.params["y"])


@lowers("round")
def _round(at: Emitter, eq: Equation, x: Value) -> Value:
    if eq.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return at.elementwise("Round", x)
    size = at.elementwise("Floor", at.elementwise("Add", at.elementwise("Abs", x), np.nextafter(np.float32(0.5), 0)))
    return at.elementwise("Mul", at.elementwise("Sign", x), size)


@lowers("clamp")
def _clamp(at: Emitter, eq: Equation, low: Value, x: Value, high: Value) -> Value:
    return at.elementwise("Minimum", at.elementwise("Maximum", x, low), high)


@lowers("select_n")
def _select(at: Emitter, eq: Equation, which: Value, result: Value, *others: Value) -> Value:
    for index, case in enumerate(others, 1):
        chosen = which if which.dtype == BOOL else at.elementwise("Equal", which, index, to=BOOL)
        result = at.elementwise("Where", chosen, case, result)
    return result


@lowers("convert_element_type")
def _convert(at: Emitter, eq: Equation, x: Value) -> Value:
    return cast(at, x, eq.dtype)


@lowers("dim_as_value")
def _dimension(at: Emitter, eq: Equation) -> Value:
    return at.size(eq.params["dim"])


@lowers("iota")
def _iota(at: Emitter, eq: Equation) -> Value:
    axis = eq.params["dimension"]
    return at.expand(cast(at, at.count(eq.shape[axis], axis, len(eq.shape)), eq.dtype), eq.shape)


@lowers(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(at: Emitter, eq: Equation, x: Value) -> Value:
    kind, axes = Reduction(_REDUCTIONS[eq.primitive.removeprefix("reduce_")]), dims.normalized(eq.params["axes"])
    if kind in (Reduction.ALL, Reduction.ANY) and x.dtype != BOOL:
        raise UnsupportedError("bitwise reductions have no op")
    return at.emit("Reduce", [x], eq.shape, kind=kind, axes=tuple(sorted(axes))) if axes else x


@lowers("argmax", "argmin")
def _arg_extreme(at: Emitter, eq: Equation, x: Value) -> Value:
    op = "ArgMax" if eq.primitive == "argmax" else "ArgMin"
    return cast(at, at.emit(op, [x], eq.shape, INT, axis=int(eq.params["axes"][0])), eq.dtype)


@lowers("cumsum", "cumprod")
def _accumulate(at: Emitter, eq: Equation, x: Value) -> Value:
    kind = Reduction(eq.primitive.removeprefix("cum"))
    return at.emit("Accumulate", [x], eq.shape, kind=kind, axis=int(eq.params["axis"]), reverse=eq.params["reverse"])


@lowers("top_k")
def _top_k(at: Emitter, eq: Equation, x: Value) -> Sequence[Value]:
    return at.emit_many("TopK", [x], eq.results, count=at.number(eq.params["k"]), axis=int(eq.params["axis"]))


@lowers("sort")
def _sort(at: Emitter, eq: Equation, keys: Value, *others: Value) -> Sequence[Value]:
    if eq.params["num_keys"] > 1:
        raise UnsupportedError("sorting by several keys has no op")
    axis, kinds = int(eq.params["dimension"]), [keys, keys._replace(dtype=INT)]
    ordered, order = at.emit_many("TopK", [keys], kinds, count=at.number(keys.shape[axis]), axis=axis, largest=False)
    return [ordered, *(at.emit("GatherElements", [x, order], x.shape, axis=axis) for x in others)]


@lowers("reshape", "squeeze")
def _reshape(at: Emitter, eq: Equation, x: Value) -> Value:
    if eq.primitive == "reshape" and eq.params["dimensions"]:
        x = at.transpose(x, eq.params["dimensions"])
    return at.reshape(x, eq.shape)


@lowers("transpose")
def _transpose(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.transpose(x, eq.params["permutation"])


@lowers("broadcast_in_dim")
def _broadcast(at: Emitter, eq: Equation, x: Value) -> Value:
    x = (at.operands(x, "Expand") or [x])[0]
    axes = dims.normalized(eq.params["broadcast_dimensions"])
    sizes = dict(zip(axes, x.shape))
    x = at.transpose(x, np.argsort(axes).tolist())
    return at.expand(at.reshape(x, [sizes.get(axis, 1) for axis in range(len(eq.shape))]), eq.shape)


@lowers("tile")
def _tile(at: Emitter, eq: Equation, x: Value) -> Value:
    return at.emit("Tile", [x], eq.shape, repeats=at.numbers(eq.params["reps"]))


@lowers("concatenate")
def _concatenate(at: Emitter, eq: Equation, *parts: Value) -> Value:
    return at.emit("Concat", parts, eq.shape, axis=int(eq.params["dimension"]))


@lowers("stack")
def _stack(at: Emitter, eq: Equation, *parts: Value) -> Value:
    axis = int(eq.params["axis"])
    return at.emit("Concat", [at.reshape(x, with_axis(eq.shape, axis, 1)) for x in parts], eq.shape, axis=axis)


@lowers("split")
def _split(at: Emitter, eq: Equation, x: Value) -> Sequence[Value]:
    return at.emit_many("Split", [x], eq.results, axis=int(eq.params["axis"]), sizes=at.numbers(eq.params["sizes"]))


@lowers("unstack")
def _unstack(at: Emitter, eq: Equation, x: Value) -> Sequence[Value]:
    axis, count = int(eq.params["axis"]), len(eq.results)
    parts = at.emit_many(
        "Split", [x], [x._replace(shape=with_axis(x.shape, axis, 1))] * count, axis=axis, sizes=(1,) * count
    )
    return [at.reshape(part, eq.shape) for part in parts]


@lowers("slice")
def _slice(at: Emitter, eq: Equation, x: Value) -> Value:
    bounds = zip(eq.params["start_indices"], eq.params["limit_indices"], eq.params["strides"] or (1,) * x.ndim)
    return functools.reduce(lambda y, item: at.slice(y, item[0], *dims.normalized(item[1])), enumerate(bounds), x)


def reverse(at: Emitter, x: Value, axes: Sequence[int]) -> Value:
    back, before_first = (-1,) * len(axes), (int(np.iinfo(INT).min),) * len(axes)
    return at.emit("Slice", [x], x.shape, starts=back, ends=before_first, axes=dims.normalized(axes), steps=back)


@lowers("rev")
def _reverse(at: Emitter, eq: Equation, x: Value) -> Value:
    return reverse(at, x, eq.params["dimensions"]) if eq.params["dimensions"] else x


@lowers("pad")
def _pad(at: Emitter, eq: Equation, x: Value, fill: Value) -> Value:
    widths = []
    for axis, (before, after, between) in enumerate(eq.params["padding_config"]):
        if between and x.shape[axis] != 0:
            cells = at.reshape(x, with_axis(x.shape, axis, x.shape[axis], 1))
            cells = at.pad(cells, with_axis(((0, 0),) * cells.ndim, axis + 1, (0, between)), fill)
            x = at.reshape(cells, with_axis(x.shape, axis, x.shape[axis] * (between + 1)))
            x = at.slice(x, axis, 0, x.shape[axis] - between)
        widths.append((before, after))
    return at.pad(x, widths, fill)
