"""Elementwise ops and quantisers. An elementwise op that is not here is written as its formula."""

import math
from collections.abc import Callable

import numpy as np

from mstrain.formats.decompositions.builder import SymbolicBuilder, Values, decomposes
from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import attributes

_UNARY: dict[str, Callable[[SymbolicBuilder, str], str]] = {
    "Neg": lambda builder, x: builder("Mul", x, -1),
    "Abs": lambda builder, x: builder("Maximum", x, builder("Neg", x)),
    "Square": lambda builder, x: builder("Mul", x, x),
    "Reciprocal": lambda builder, x: builder("Div", 1, x),
    "Rsqrt": lambda builder, x: builder("Reciprocal", builder("Sqrt", x)),
    "Expm1": lambda builder, x: builder("Add", builder("Exp", x), -1),
    "Log1p": lambda builder, x: builder("Log", builder("Add", x, 1)),
    "Tan": lambda builder, x: builder("Div", builder("Sin", x), builder("Cos", x)),
    "IsNaN": lambda builder, x: builder("NotEqual", x, x),
    "IsFinite": lambda builder, x: builder("Less", builder("Abs", builder.cast(x)), math.inf),
}


@decomposes(*_UNARY)
def _unary(builder: SymbolicBuilder, node: Node) -> Values:
    return _UNARY[node.op](builder, node.inputs[0])


@decomposes("Cos")
def _cosine(builder: SymbolicBuilder, node: Node) -> Values:
    sine = builder("Sin", builder("Mul", node.inputs[0], 0.5))
    return builder("Sub", 1, builder("Mul", builder("Square", sine), 2))


@decomposes("Sign")
def _sign(builder: SymbolicBuilder, node: Node) -> Values:
    x = node.inputs[0]
    return builder("Sub", *(builder.cast(builder(op, x, 0), builder.dtype(x)) for op in ("Greater", "Less")))


@decomposes("Sinh", "Cosh")
def _hyperbolic(builder: SymbolicBuilder, node: Node) -> Values:
    rising, falling = builder("Exp", node.inputs[0]), builder("Exp", builder("Neg", node.inputs[0]))
    return builder("Mul", builder("Sub" if node.op == "Sinh" else "Add", rising, falling), 0.5)


@decomposes("Asinh", "Acosh", "Atanh")
def _inverse_hyperbolic(builder: SymbolicBuilder, node: Node) -> Values:
    x = node.inputs[0]
    if node.op == "Atanh":
        return builder("Mul", builder("Log", builder("Div", builder("Add", x, 1), builder("Sub", 1, x))), 0.5)
    root = builder("Sqrt", builder("Add", builder("Square", x), 1 if node.op == "Asinh" else -1))
    if node.op == "Acosh":
        return builder("Log", builder("Add", x, root))
    return builder("Mul", builder("Sign", x), builder("Log", builder("Add", builder("Abs", x), root)))


@decomposes("Floor", "Ceil", "Round")
def _rounding(builder: SymbolicBuilder, node: Node) -> Values:
    """Round takes a half to the even neighbour, which few runtimes promise."""
    x = node.inputs[0]
    if builder.dtype(x).kind != "f":
        return x
    if node.op != "Round":
        return None
    below = builder("Floor", x)
    fraction, half = builder("Sub", x, below), builder("Mul", below, 0.5)
    odd_tie = builder("And", builder("Equal", fraction, 0.5), builder("NotEqual", half, builder("Floor", half)))
    return builder("Add", below, builder.cast(builder("Or", builder("Greater", fraction, 0.5), odd_tie)))


@decomposes("NotEqual", "Xor")
def _inequality(builder: SymbolicBuilder, node: Node) -> Values:
    return builder("NotEqual", *node.inputs) if node.op == "Xor" else builder("Not", builder("Equal", *node.inputs))


@decomposes("CastLike")
def _cast_like(builder: SymbolicBuilder, node: Node) -> Values:
    return builder.cast(node.inputs[0], builder.dtype(node.inputs[1]))


@decomposes("FloorMod")
def _floor_mod(builder: SymbolicBuilder, node: Node) -> Values:
    """Not `a - floor(a / b) * b`, which loses digits, and is NaN for an infinite `b`."""
    rest, divisor = builder("Mod", *node.inputs), node.inputs[1]
    opposed = builder("Less", builder("Mul", rest, builder("Sign", divisor)), 0)
    return builder("Where", opposed, builder("Add", rest, divisor), rest)


@decomposes("FloorDiv")
def _floor_div(builder: SymbolicBuilder, node: Node) -> Values:
    a, b = node.inputs
    quotient = builder("Div", builder("Sub", a, builder("FloorMod", a, b)), b)
    return builder("Round", quotient) if builder.dtype(quotient).kind == "f" else quotient


@decomposes("Pow")
def _integer_power(builder: SymbolicBuilder, node: Node) -> Values:
    kinds = {builder.dtype(name).kind for name in node.inputs}
    if kinds == {"f"}:
        return None
    power = builder("Pow", *map(builder.cast, node.inputs))
    if "f" not in kinds:
        # A power of integers may come out just below its whole number.
        power = builder("Round", power)
    return builder.cast(power, builder.dtype(node.inputs[0]))


@decomposes("Clip")
def _clip(builder: SymbolicBuilder, node: Node) -> Values:
    x, low, high = map(node.input, range(3))
    x = builder("Maximum", x, low) if low else x
    return builder("Minimum", x, high) if high else x


@decomposes("Activation")
def _activation(builder: SymbolicBuilder, node: Node) -> Values:
    """The kinds that are cheaper by way of another activation than by their formulas."""
    x, attrs = node.inputs[0], attributes(node)
    match attrs["kind"]:
        case Activation.RELU:
            return builder("Maximum", x, 0)
        case Activation.RELU6:
            return builder("Clip", x, 0, 6)
        case Activation.SELU:
            return builder("Mul", builder("Activation", x, kind=Activation.ELU, alpha=attrs["alpha"]), attrs["beta"])
        case Activation.HARD_SIGMOID:
            return builder("Clip", builder("Add", builder("Mul", x, attrs["alpha"]), attrs["beta"]), 0, 1)
        case Activation.HARD_SWISH:
            return builder("Mul", x, builder("Activation", x, kind=Activation.HARD_SIGMOID, alpha=1 / 6, beta=0.5))
    return None


@decomposes("PRelu")
def _prelu(builder: SymbolicBuilder, node: Node) -> Values:
    x, slope = node.inputs
    above = builder("Activation", x, kind=Activation.RELU)
    return builder("Add", above, builder("Mul", builder("Minimum", x, 0), slope))


@decomposes("Quantize", "Dequantize", "FakeQuantize")
def _quantization(builder: SymbolicBuilder, node: Node) -> Values:
    """The levels are computed as floats."""
    x, attrs = builder.cast(node.inputs[0]), attributes(node)

    def spread(name: str) -> str:
        name, axis = builder.cast(name), attrs["axis"]
        if builder.types[name].size == 1:
            return builder.reshape(name, ())
        if attrs["block"]:
            blocks = np.arange(*builder.sizes(x, [axis])) // attrs["block"]
            return builder("Gather", name, builder.ints(blocks), axis=axis)
        return builder.reshape(name, (-1, *(1,) * (builder.rank(x) - 1 - axis % builder.rank(x))))

    scale, zero_point = spread(node.inputs[1]), node.input(2) and spread(node.inputs[2])
    if node.op != "Dequantize":
        x = builder("Round", builder("Div", x, scale))
        x = builder("Clip", builder("Add", x, zero_point) if zero_point else x, attrs["low"], attrs["high"])
    if node.op == "Quantize":
        return builder.cast(x, attrs["dtype"])
    return builder("Mul", builder("Sub", x, zero_point) if zero_point else x, scale)


@decomposes("DynamicRange")
def _dynamic_range(builder: SymbolicBuilder, node: Node) -> Values:
    low = builder("Minimum", builder("Reduce", node.inputs[0], kind=Reduction.MIN), 0)
    span = builder("Sub", builder("Maximum", builder("Reduce", node.inputs[0], kind=Reduction.MAX), 0), low)
    scale = builder("Add", builder("Div", span, 255), builder.cast(builder("Equal", span, 0)))
    return scale, builder("Quantize", builder("Neg", low), scale, low=0, high=255, dtype=np.dtype(np.uint8))
