"""Elementwise ops, activations and reductions."""

import functools
from collections.abc import Callable

import numpy as np

from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.table import row_for
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node, Ref, narrow_dtype
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import attributes
from mstrain.ops.quantization import spread
from mstrain.ops.shapes import as_ints

_CASTS = {("float32", "int32"), ("bool", "int32"), *((name, "float32") for name in ("bool", "int32", "uint8"))}
_FORMULAS: dict[str, Callable[..., str]] = {
    "StopGradient": lambda w, x: x,
    "Sign": lambda w, x: w("Sub", *(w.cast(w(op, x, 0), w.dtype(x)) for op in ("Greater", "Less"))),
    # The 2.0 runtime's own is off by 0.002 near pi.
    "Cos": lambda w, x: w("Sub", 1, w("Mul", w("Square", w("Sin", w("Mul", x, 0.5))), 2)),
    "Tan": lambda w, x: w("Div", w("Sin", x), w("Cos", x)),
    "Sinh": lambda w, x: w("Mul", w("Sub", w("Exp", x), w("Exp", w("Neg", x))), 0.5),
    "Cosh": lambda w, x: w("Mul", w("Add", w("Exp", x), w("Exp", w("Neg", x))), 0.5),
    "Expm1": lambda w, x: w("Sub", w("Exp", x), 1),
    "Atanh": lambda w, x: w("Mul", w("Log", w("Div", w("Add", x, 1), w("Sub", 1, x))), 0.5),
    "Asinh": lambda w, x: w(
        "Mul", w("Sign", x), w("Log", w("Add", w("Abs", x), w("Sqrt", w("Add", w("Square", x), 1))))
    ),
    "Acosh": lambda w, x: w("Log", w("Add", x, w("Sqrt", w("Sub", w("Square", x), 1)))),
    "IsNaN": lambda w, x: w("NotEqual", x, x),
    "Xor": lambda w, a, b: w("NotEqual", a, b),
    "CastLike": lambda w, x, like: w.cast(x, w.dtype(like)),
    "RsqrtGrad": lambda w, dy, y: w("Mul", w("Mul", dy, -0.5), w("Mul", w("Square", y), y)),
}


@lowers(*_FORMULAS)
def _by_formula(w: Writing, node: Node) -> Values:
    return _FORMULAS[node.op](w, *node.inputs)


def broadcast(w: Writing, names: list[str], result: str) -> list[str]:
    """`names`, each in the shape of the `result` to which they broadcast."""

    def is_whole(name: str) -> bool:
        return w.types[name].shape == w.types[result].shape

    if all(map(is_whole, names)):
        return names
    if None not in w.shape(result):
        shape: Ref | tuple[int, ...] = w.sizes(result)
    else:
        sources = [name for name in names if is_whole(name)][:1] or names
        shape = Ref(
            functools.reduce(lambda a, b: w("Maximum", a, b), (padded_shape(w, n, w.rank(result)) for n in sources))
        )
    return [name if is_whole(name) else w("Expand", name, shape=shape) for name in names]


def after_ones(w: Writing, sizes: str, count: int) -> str:
    """The vector `sizes`, after as many ones as make `count` numbers."""
    missing = count - w.count(sizes)
    return w("Concat", w.ints([1] * missing), sizes, axis=0) if missing else sizes


def padded_shape(w: Writing, name: str, rank: int) -> str:
    return after_ones(w, w("Shape", name), rank)


@lowers("Add", "Sub", "Mul", "Div", "Maximum", "Minimum", "FloorDiv", "FloorMod", "Mod")
@lowers("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
def _binary(w: Writing, node: Node) -> Values:
    """Lite computes in float32 and int32 alone, and converts nothing by itself."""
    kinds = {w.dtype(name) for name in node.inputs}
    dtype = np.dtype(np.float32 if any(kind.kind == "f" for kind in kinds) else np.int32)
    if kinds != {dtype}:
        return w.cast(w(node.op, *(w.cast(name, dtype) for name in node.inputs)), w.dtype(node.outputs[0]))
    a, b = node.inputs
    if w.dtype(node.outputs[0]).kind == "b" and not w.rank(node.outputs[0]):
        # Lite compares two values of rank 0 wrongly.
        return w.reshape(w(node.op, w.reshape(a, (1,)), w.reshape(b, (1,))), ())
    if dtype.kind == "i" and node.op in ("Div", "FloorDiv"):
        # Lite has one integer division. An exact one does not depend on how it rounds.
        return w.emit("FloorDiv", [w("Sub", a, w("Mod" if node.op == "Div" else "FloorMod", a, b)), b], node.outputs)
    if dtype.kind == "f" and node.op == "FloorMod":
        # Lite's own is `a - floor(a / b) * b`, which loses digits, and is NaN for an infinite `b`.
        rest = w("Mod", a, b)
        return w("Where", w("Less", w("Mul", rest, w("Sign", b)), 0), w("Add", rest, b), rest)
    return put(w, node)


@lowers("Abs", "Neg", "Square", "Floor", "Ceil", "Round")
def _unary(w: Writing, node: Node) -> Values:
    x = node.inputs[0]
    if w.dtype(x).kind != "f":
        if node.op == "Abs":
            return w("Maximum", x, w("Neg", x))
        return w("Mul", x, x if node.op == "Square" else -1) if node.op in ("Neg", "Square") else x
    if node.op == "Round":
        # Lite's own takes halves to the even neighbour only within whole vectors.
        below = w("Floor", x)
        rest, odd = w("Sub", x, below), w("Sub", below, w("Mul", w("Floor", w("Mul", below, 0.5)), 2))
        return w("Add", below, w("Add", w.cast(w("Greater", rest, 0.5)), w("Mul", w.cast(w("Equal", rest, 0.5)), odd)))
    return put(w, node)


@lowers("Rsqrt")
def _inverse_root(w: Writing, node: Node) -> Values:
    """The 2.0 runtime's own has only 12 bits."""
    return put(w, node) if w.training else w("Reciprocal", w("Sqrt", node.inputs[0]))


@lowers("Cast")
def _cast(w: Writing, node: Node) -> Values:
    x, dtype = node.inputs[0], narrow_dtype(node.attrs["dtype"])
    if w.dtype(x) == dtype:
        return x
    if dtype.kind == "b":
        return w("NotEqual", x, 0)
    if dtype.kind == "i" and _is_scaled_logarithm(w, x):
        # Lite's logarithm falls just short at exact powers, which would move T5's positions to other buckets.
        return w.cast(w("Add", x, w("Mul", x, 2**-20)), dtype)
    if (w.dtype(x).name, dtype.name) not in _CASTS:
        if dtype == np.uint8 and _is_only_converted(w, node.outputs[0]):
            # Lite converts to no narrower type, and these readers take the same numbers as int32.
            return w("FloorMod", w.cast(x, np.int32), 256)
        if (w.dtype(x).name, "float32") in _CASTS and ("float32", dtype.name) in _CASTS:
            return w.cast(w.cast(x), dtype)
        raise Unwritable(f"Lite cannot convert {w.dtype(x)} to {dtype}")
    return put(w, node.replace(attrs={"dtype": dtype}))


def _is_scaled_logarithm(w: Writing, name: str) -> bool:
    node = w.producers.get(name)
    while node and node.op in ("Mul", "Div"):
        node = w.producers.get(node.inputs[0]) or w.producers.get(node.inputs[1])
    return node is not None and node.op == "Log"


def _is_only_converted(w: Writing, name: str) -> bool:
    readers = w.source.readers(name)
    return bool(readers) and name not in w.source.results and all(reader.op == "Cast" for reader in readers)


@lowers("AddN")
def _add_n(w: Writing, node: Node) -> Values:
    if (
        len(node.inputs) > 1
        and len({w.types[name].shape for name in node.inputs}) == 1
        and w.dtype(node.outputs[0]).kind == "f"
    ):
        return put(w, node)
    return functools.reduce(lambda a, b: w("Add", a, b), node.inputs)


@lowers("Pow")
def _power(w: Writing, node: Node) -> Values:
    base, exponent = node.inputs
    value = w.value(exponent)
    if value is not None and value.size == 1 and value.ndim <= w.rank(base) and value.item() in (1, 2):
        return base if value.item() == 1 else w("Square", base)
    if {w.dtype(base), w.dtype(exponent)} != {np.dtype(np.float32)}:
        power = w("Pow", w.cast(base), w.cast(exponent))
        # A power of integers may come out just below its whole number.
        is_whole = "f" not in (w.dtype(base).kind, w.dtype(exponent).kind)
        return w.cast(w("Round", power) if is_whole else power, w.dtype(base))
    if w.types[exponent].size != 1 or w.rank(exponent) > w.rank(base):
        node = node.replace(inputs=tuple(broadcast(w, [base, exponent], node.outputs[0])))
    return put(w, node)


@lowers("Where")
def _where(w: Writing, node: Node) -> Values:
    condition, a, b = node.inputs
    dtype = w.dtype(node.outputs[0])
    if dtype.kind != "f":
        mask = w.cast(condition, np.int32)
        return w.cast(w("Add", w("Mul", mask, a), w("Mul", w("Sub", 1, mask), b)), dtype)
    condition = w.cast(condition, bool)
    return put(w, node.replace(inputs=tuple(broadcast(w, [condition, w.cast(a), w.cast(b)], node.outputs[0]))))


@lowers("Clip")
def _clip(w: Writing, node: Node) -> Values:
    x = node.inputs[0]
    low, high = (w.value(name) if name else None for name in (node.input(1), node.input(2)))
    plain = w.dtype(x).kind == "f" and w.shape(x) == w.shape(node.outputs[0])
    if plain and low is not None and high is not None and low.size == high.size == 1 and low < high:
        return w.emit(
            "Activation", [x], node.outputs, activation_type="HARD_TANH", min_val=low.item(), max_val=high.item()
        )
    x = w("Maximum", x, node.inputs[1]) if node.input(1) else x
    return w("Minimum", x, node.inputs[2]) if node.input(2) else x


@lowers("Activation")
def _activation(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    if w.dtype(x).kind != "f":
        return w.cast(w.again(node, w.cast(x))[0], w.dtype(node.outputs[0]))
    if attrs["kind"] == Activation.SOFTPLUS:
        # Lite's own stops growing at 88.
        tail = w.like(x)
        w.emit("Activation", [w("Neg", w("Abs", x))], [tail], activation_type="SOFTPLUS")
        return w("Add", w("Activation", x, kind=Activation.RELU), tail)
    if row_for(node):
        return put(w, node)
    match attrs["kind"]:
        case Activation.SELU:
            return w("Mul", w("Activation", x, kind=Activation.ELU, alpha=attrs["alpha"]), attrs["beta"])
        case Activation.HARD_SIGMOID:
            return w("Clip", w("Add", w("Mul", x, attrs["alpha"]), attrs["beta"]), 0, 1)
        case Activation.SOFTSIGN:
            return w("Div", x, w("Add", w("Abs", x), 1))
        case Activation.THRESHOLDED_RELU:
            return w("Mul", x, w.cast(w("Greater", x, attrs["alpha"])))
    return traced(w, node)


@lowers("PRelu")
def _prelu(w: Writing, node: Node) -> Values:
    x, slope = node.inputs
    if w.rank(x) == 4 and w.is_fixed(slope) and w.shape(slope)[-1:] == (w.types[slope].size,) == w.shape(x)[-1:]:
        return put(w, node.replace(inputs=(x, w.reshape(slope, (-1,)))), channel_shared=w.types[slope].size == 1)
    return w("Add", w("Maximum", x, 0), w("Mul", w("Minimum", x, 0), slope))


def reduced_axes(w: Writing, node: Node) -> tuple[int, ...]:
    rank = w.rank(node.inputs[0])
    return tuple(sorted({axis % rank for axis in as_ints(w.fixed_attrs(node)["axes"]) or range(rank)}))


@lowers("Reduce")
def _reduce(w: Writing, node: Node) -> Values:
    x, kind, axes = node.inputs[0], node.attrs["kind"], reduced_axes(w, node)
    if kind in (Reduction.ALL, Reduction.ANY) or w.dtype(x).kind == "b":
        every = kind in (Reduction.ALL, Reduction.MIN, Reduction.PROD)
        return w.cast(w.again(node, w.cast(w.cast(x, bool)), kind=Reduction.MIN if every else Reduction.MAX)[0], bool)
    if w.dtype(x) not in (np.float32, np.int32):
        return w.cast(w.again(node, w.cast(x, np.int32))[0], w.dtype(x))
    if kind == Reduction.MAX and w.dtype(x).kind == "f" and axes and axes != (w.rank(x) - 1,):
        # On any axis but the last, the 2.0 runtime's maximum is never negative.
        return w("Neg", w.again(node, w("Neg", x), kind=Reduction.MIN)[0])
    if kind == Reduction.MEAN and w.dtype(x).kind != "f":
        return w.cast(w.again(node, w.cast(x))[0], np.int32)
    return put(w, node.replace(attrs={**node.attrs, "axes": axes}), coeff=1.0) if axes else x


@lowers("Norm")
def _norm(w: Writing, node: Node) -> Values:
    order, keepdims = attributes(node)["order"], attributes(node)["keepdims"]
    powers = w("Square", node.inputs[0]) if order == 2 else w("Pow", w("Abs", node.inputs[0]), order)
    total = w("Reduce", powers, kind=Reduction.SUM, axes=reduced_axes(w, node), keepdims=keepdims)
    return w("Sqrt", total) if order == 2 else w("Pow", total, 1 / order)


@lowers("LogSumExp")
def _log_sum_exp(w: Writing, node: Node) -> Values:
    x, axes = node.inputs[0], reduced_axes(w, node)
    peak = w("Reduce", x, kind=Reduction.MAX, axes=axes, keepdims=True)
    rest = w("Reduce", w("Exp", w("Sub", x, peak)), kind=Reduction.SUM, axes=axes, keepdims=True)
    total = w("Add", w("Log", rest), peak)
    return total if attributes(node)["keepdims"] or not axes else w("Squeeze", total, axes=axes)


@lowers("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "Concat")
def _on_axis(w: Writing, node: Node) -> Values:
    axis = attributes(node)["axis"] % w.rank(node.inputs[0])
    if node.op == "Concat":
        parts = [w.cast(name, w.dtype(node.outputs[0])) for name in node.inputs if w.shape(name)[axis] != 0]
        return parts[0] if len(parts) == 1 else put(w, node.replace(inputs=tuple(parts), attrs={"axis": axis}))
    return put(w, node.replace(inputs=(w.cast(node.inputs[0]),), attrs={**node.attrs, "axis": axis}))


@lowers("Quantize", "Dequantize", "FakeQuantize")
def _quantization(w: Writing, node: Node) -> Values:
    """The levels are computed as floats."""
    x, attrs = node.inputs[0], attributes(node)

    def parameter(name: str) -> str:
        if w.types[name].size == 1:
            return w.cast(w.reshape(name, ()))
        if not w.is_fixed(name):
            raise Unwritable("Lite needs its scales and zero points to be constants")
        # Only the size along the parameter's own axis matters.
        shape = w.sizes(x, [attrs["axis"]]) * w.rank(x)
        return w.literal(spread(np.asarray(w.tensors[name]), shape, attrs["axis"], attrs["block"]))

    scale, zero_point = parameter(node.inputs[1]), parameter(node.input(2) or w.literal(0))
    if node.op != "Dequantize":
        x = w("Clip", w("Add", w("Round", w("Div", x, scale)), zero_point), attrs["low"], attrs["high"])
    if node.op == "Quantize":
        # Lite converts to no narrower type. The readers of these levels are lowered with the type that they find.
        return w.cast(x, np.int32)
    return w("Mul", w("Sub", w.cast(x), zero_point), scale)


@lowers("DynamicRange")
def _dynamic_range(w: Writing, node: Node) -> Values:
    low = w("Minimum", w("Reduce", node.inputs[0], kind=Reduction.MIN), 0)
    span = w("Sub", w("Maximum", w("Reduce", node.inputs[0], kind=Reduction.MAX), 0), low)
    scale = w("Add", w("Div", span, 255), w.cast(w("Equal", span, 0)))
    return scale, w.cast(w("Clip", w("Round", w("Div", w("Neg", low), scale)), 0, 255), np.int32)


@lowers("Mark")
def _mark(w: Writing, node: Node) -> Values:
    """A Reshape that keeps every size, and has the mark in its name."""
    x = node.inputs[0]
    if not w.rank(x):
        return w.reshape(w.again(node, w.reshape(x, (1,)))[0], ())
    return w.emit("Reshape", [x, w.ints((0,) * w.rank(x))], node.outputs)
