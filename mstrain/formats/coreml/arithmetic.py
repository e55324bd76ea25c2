"""Layers for arithmetic, activations, reductions and matrix products."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mstrain.formats.coreml.network import MOST_AXES, LayerWriter, require, with_bias, writes
from mstrain.graph import Quantized, narrow_dtype
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops.linear import einsum_labels
from mstrain.ops.quantization import spread
from mstrain.ops.shapes import as_ints

_SAME_NAME = "Ceil Floor Sign Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Erf"
_OWN_LAYER = {op: op.lower() for op in _SAME_NAME.split()} | {
    "Not": "logicalNot",
    "And": "logicalAnd",
    "Or": "logicalOr",
    "Xor": "logicalXor",
    "Equal": "equal",
    "NotEqual": "notEqual",
    "Less": "lessThan",
    "LessEqual": "lessEqual",
    "Greater": "greaterThan",
    "GreaterEqual": "greaterEqual",
    "Where": "whereBroadcastable",
}
_BROADCASTING = {"Add": "add", "AddN": "add", "Sub": "subtract", "Mul": "multiply", "Maximum": "max", "Minimum": "min"}
_ACTIVATIONS = {
    Activation.RELU: ("ReLU",),
    Activation.SIGMOID: ("sigmoid",),
    Activation.TANH: ("tanh",),
    Activation.SOFTPLUS: ("softplus",),
    Activation.SOFTSIGN: ("softsign",),
    Activation.LEAKY_RELU: ("leakyReLU", "alpha"),
    Activation.ELU: ("ELU", "alpha"),
    Activation.HARD_SIGMOID: ("sigmoidHard", "alpha", "beta"),
}
_REDUCTIONS = {Reduction.ALL: "reduceMin", Reduction.ANY: "reduceMax"}


@writes("Identity", "Dropout")
def _identity(net: LayerWriter, x: str) -> str:
    return x


@writes(*_OWN_LAYER)
def _own_layer(net: LayerWriter, *inputs: str) -> str:
    return net.add(_OWN_LAYER[net.node.op], *inputs)


@writes(*_BROADCASTING)
def _broadcasting(net: LayerWriter, *inputs: str) -> str:
    kind, rank = _BROADCASTING[net.node.op], len(net.result_shape)
    for x, other in (inputs, inputs[::-1]) if net.node.op in ("Add", "Mul") else ():
        if (number := net.scalar(other)) is not None and len(net.shape(x)) == rank:
            return net.binary(kind, x, number)
    return functools.reduce(functools.partial(net.binary, kind), inputs)


@writes("Abs", "Sqrt", "Exp", "Log")
def _unary(net: LayerWriter, x: str) -> str:
    return net.unary(net.node.op.upper(), x)


@writes("Neg")
def _negative(net: LayerWriter, x: str) -> str:
    return net.binary("multiply", x, -1.0)


@writes("Square")
def _square(net: LayerWriter, x: str) -> str:
    return net.binary("multiply", x, x)


@writes("Reciprocal", "Rsqrt")
def _reciprocal(net: LayerWriter, x: str) -> str:
    return net.binary("divide", 1.0, net.unary("SQRT", x) if net.node.op == "Rsqrt" else x)


@writes("Log1p")
def _log1p(net: LayerWriter, x: str) -> str:
    return net.unary("LOG", x, shift=1.0)


@writes("Expm1")
def _expm1(net: LayerWriter, x: str) -> str:
    return net.binary("add", net.unary("EXP", x), -1.0)


@writes("IsNaN")
def _is_nan(net: LayerWriter, x: str) -> str:
    return net.add("notEqual", x, x)


@writes("IsFinite")
def _is_finite(net: LayerWriter, x: str) -> str:
    return net.add("lessThan", net.unary("ABS", x), alpha=math.inf)


@writes("Pow")
def _power(net: LayerWriter, base: str, exponent: str) -> str:
    power = net.binary("pow", base, exponent)
    # A power of integers may come out just below its whole number.
    is_whole = "f" not in (net.dtype(base).kind, net.dtype(exponent).kind)
    return _round(net, power) if is_whole else _as_result_type(net, power)


def _truncated(net: LayerWriter, x: str) -> str:
    return net.binary("multiply", net.add("sign", x), net.add("floor", net.unary("ABS", x)))


def _as_result_type(net: LayerWriter, x: str) -> str:
    return x if net.dtype(net.node.output(0)).kind == "f" else _truncated(net, x)


@writes("Div")
def _divide(net: LayerWriter, a: str, b: str) -> str:
    return _as_result_type(net, net.binary("divide", a, b))


@writes("FloorDiv", "FloorMod", "Mod")
def _floor_divide(net: LayerWriter, a: str, b: str) -> str:
    whole = _truncated(net, net.binary("divide", a, b))
    # An infinite divisor leaves the dividend, where 0 times it would not be a number.
    rest = net.binary("subtract", a, net.binary("multiply", whole, b))
    rest = net.add("whereBroadcastable", net.add("equal", whole, alpha=0.0), a, rest)
    if net.node.op == "Mod":
        return rest
    opposed = net.add("lessThan", net.binary("multiply", net.add("sign", rest), net.add("sign", b)), alpha=0.0)
    if net.node.op == "FloorDiv":
        return net.binary("subtract", whole, opposed)
    return net.add("whereBroadcastable", opposed, net.binary("add", rest, b), rest)


@writes("Round")
def _round(net: LayerWriter, x: str) -> str:
    """Core ML's own layer does not say where a half goes; here it goes to the even side."""
    below = net.add("floor", x)
    fraction, half = net.binary("subtract", x, below), net.binary("multiply", below, 0.5)
    odd_tie = net.add(
        "logicalAnd", net.add("equal", fraction, alpha=0.5), net.add("notEqual", half, net.add("floor", half))
    )
    return net.binary("add", below, net.add("logicalOr", net.add("greaterThan", fraction, alpha=0.5), odd_tie))


@writes("Cast", "CastLike")
def _cast(net: LayerWriter, x: str, like: str = "") -> str:
    source, target = net.dtype(x), narrow_dtype(net.dtype(net.node.output(0)))
    if source == target or source.kind == "b" or target.kind == "f":
        return x
    if target.kind == "b":
        return net.add("notEqual", x, alpha=0.0)
    require(source.kind == "f" or np.can_cast(source, target), "integers that wrap around")
    return _truncated(net, x) if source.kind == "f" else x


@writes("Clip")
def _clip(net: LayerWriter, x: str, low: str = "", high: str = "") -> str:
    # Exporters spell an absent bound as the largest float32.
    largest = float(np.finfo(np.float32).max)
    if low and (net.scalar(low) or 0) > -largest:
        x = net.binary("max", x, low)
    if high and (net.scalar(high) or 0) < largest:
        x = net.binary("min", x, high)
    return x


@writes("Quantize", "Dequantize", "FakeQuantize")
def _quantize(net: LayerWriter, x: str, scale: str, zero_point: str = "") -> str:
    require(not net.attrs["block"], "quantisation by blocks")

    def parameter(name: str) -> str:
        return net.constant(spread(net.floats(name, "a scale"), (-1,) * len(net.shape(x)), net.attrs["axis"], 0))

    step, zero = parameter(scale), parameter(zero_point) if zero_point else 0.0
    if net.node.op != "Dequantize":
        shifted = net.binary("add", _round(net, net.binary("divide", x, step)), zero)
        x = net.add("clip", shifted, minVal=net.attrs["low"], maxVal=net.attrs["high"])
    return x if net.node.op == "Quantize" else net.binary("multiply", net.binary("subtract", x, zero), step)


@writes("Activation")
def _activation(net: LayerWriter, x: str) -> str:
    kind, alpha, beta = net.fixed("kind", "alpha", "beta")
    match kind:
        case Activation.RELU6:
            return net.add("clip", x, suffix="_activation", minVal=0.0, maxVal=6.0)
        case Activation.GELU | Activation.GELU_TANH:
            return net.add(
                "gelu", x, suffix="_activation", mode="EXACT" if kind == Activation.GELU else "TANH_APPROXIMATION"
            )
        case Activation.SWISH:
            return net.binary("multiply", x, net.activation("sigmoid", x))
        case Activation.HARD_SWISH:
            return net.binary("multiply", x, net.activation("sigmoidHard", x, alpha=1 / 6, beta=0.5))
        case Activation.SELU:
            return net.binary("multiply", net.activation("ELU", x, alpha=alpha), beta)
        case Activation.THRESHOLDED_RELU:
            # Core ML's own keeps a value that equals the threshold.
            return net.add("whereBroadcastable", net.add("greaterThan", x, alpha=alpha), x, net.constant(0))
    function, *keys = _ACTIVATIONS[kind]
    return net.activation(function, x, **{key: net.attrs[key] for key in keys})


@writes("PRelu")
def _prelu(net: LayerWriter, x: str, slope: str) -> str:
    return net.binary("add", net.activation("ReLU", x), net.binary("multiply", net.binary("min", x, 0.0), slope))


@writes("Softmax")
def _softmax(net: LayerWriter, x: str) -> str:
    return net.add("softmaxND", x, axis=net.fixed("axis")[0])


def _log_sum_exp(net: LayerWriter, x: str, axes: Sequence[int]) -> tuple[str, str]:
    """The maximum, and `log(sum(exp(x - maximum)))`, with the axes kept."""
    top = net.add("reduceMax", x, axes=axes, keepDims=True)
    total = net.add("reduceSum", net.unary("EXP", net.binary("subtract", x, top)), axes=axes, keepDims=True)
    return top, net.unary("LOG", total)


@writes("LogSoftmax")
def _log_softmax(net: LayerWriter, x: str) -> str:
    top, rest = _log_sum_exp(net, x, net.fixed("axis"))
    return net.binary("subtract", net.binary("subtract", x, top), rest)


def _without_axes(net: LayerWriter, y: str, axes: Sequence[int]) -> str:
    if net.attrs["keepdims"]:
        return y
    return net.add("squeeze", y, axes=axes) if net.result_shape else net.reshape(y, ())


@writes("Reduce", "Norm", "LogSumExp")
def _reduce(net: LayerWriter, x: str) -> str:
    rank = max(len(net.shape(x)), 1)
    axes = [axis % rank for axis in as_ints(net.fixed("axes")[0]) or range(rank)]
    if net.node.op == "LogSumExp":
        return _without_axes(net, net.binary("add", *_log_sum_exp(net, x, axes)), axes)
    if net.node.op == "Norm":
        require(net.attrs["order"] in (1, 2), "norms other than L1 and L2")
        kind = f"reduceL{net.attrs['order']}"
    else:
        kind = _REDUCTIONS.get(net.attrs["kind"], f"reduce{net.attrs['kind'].title()}")
    keeps = net.attrs["keepdims"] or not net.result_shape
    y = net.add(kind, x, axes=axes, keepDims=keeps)
    y = _without_axes(net, y, axes) if keeps else y
    return _as_result_type(net, y) if kind in ("reduceMean", "reduceL2") else y


@writes("ArgMax", "ArgMin")
def _arg_extreme(net: LayerWriter, x: str) -> str:
    kind = "argMax" if net.node.op == "ArgMax" else "argMin"
    return net.add(kind, x, axis=net.fixed("axis")[0], removeDim=not net.attrs["keepdims"])


@writes("TopK")
def _top_k(net: LayerWriter, x: str) -> Sequence[str]:
    count, axis = net.fixed("count", "axis")
    return net.add_many("topK", 2, x, K=count, axis=axis, useBottomK=not net.attrs["largest"])


@writes("Accumulate")
def _accumulate(net: LayerWriter, x: str) -> str:
    kind, axis, exclusive, reverse = net.fixed("kind", "axis", "exclusive", "reverse")
    require(kind == Reduction.SUM, "running products")
    return net.add("cumSum", x, axis=axis, excludeFinalSum=exclusive, reverse=reverse)


def times_matrix(
    net: LayerWriter, x: str, rows: np.ndarray | Quantized, bias: np.ndarray | Quantized | None = None
) -> str:
    """`x @ rows.T + bias`. Core ML keeps a matrix in that order."""
    (outputs, inputs), fields = rows.shape, with_bias(rows, bias)
    return net.add("batchedMatmul", x, weightMatrixFirstDimension=inputs, weightMatrixSecondDimension=outputs, **fields)


@writes("MatMul")
def _matmul(net: LayerWriter, a: str, b: str, bias: str = "") -> str:
    flip_a, flip_b = net.attrs["transpose_a"], net.attrs["transpose_b"]
    ranks = len(net.shape(a)), len(net.shape(b))
    if b in net.tensors and ranks[1] == 2 and not flip_a and not net.is_shared(b):
        rows = net.tensors[b] if flip_b else net.tensors[b].transpose((1, 0))
        if bias in net.tensors and net.shape(bias) == rows.shape[:1]:
            return times_matrix(net, a, rows, net.tensors[bias])
        y = times_matrix(net, a, rows)
    else:
        # A vector counts as one row on the left, and as one column on the right.
        left, right = net.with_rank(a, 2), b if ranks[1] > 1 else net.add("expandDims", b, axes=[1])
        y = net.add("batchedMatmul", left, right, transposeA=flip_a, transposeB=flip_b)
        if added := [axis for axis, rank in zip((-2, -1), ranks) if rank == 1]:
            y = net.add("squeeze", y, axes=added[-max(ranks) :])
    return net.binary("add", y, bias) if bias else y


@writes("Einsum")
def _einsum(net: LayerWriter, *operands: str) -> str:
    """A product over one label is a matrix product. All other labels but a row's and a column's broadcast."""
    terms, result = einsum_labels(net.attrs["equation"], [len(net.shape(x)) for x in operands], len(net.result_shape))
    summed = list(dict.fromkeys(label for term in terms for label in term if label not in result))
    plain = all(term and len(set(term)) == len(term) for term in terms)
    require(plain and result and len(result + summed) <= MOST_AXES, "traces, scalars or more than 5 labels")

    def arranged(side: int, order: list) -> str:
        y = net.transpose(operands[side], [terms[side].index(label) for label in order if label in terms[side]])
        missing = [axis for axis, label in enumerate(order) if label not in terms[side]]
        return net.add("expandDims", y, axes=missing) if missing else y

    own = [
        [label for label in term if label in result and label not in other] for term, other in zip(terms, terms[::-1])
    ]
    if len(terms) == 2 and len(summed) == 1 and all(own) and all(summed[0] in term for term in terms):
        row, column = own[0][-1], own[1][-1]
        stack = [label for label in result if label not in (row, column)]
        y = net.add("batchedMatmul", arranged(0, [*stack, row, *summed]), arranged(1, [*stack, *summed, column]))
        return net.transpose(y, [[*stack, row, column].index(label) for label in result])
    factors = (arranged(side, result + summed) for side in range(len(terms)))
    y = functools.reduce(functools.partial(net.binary, "multiply"), factors)
    return net.add("reduceSum", y, axes=range(-len(summed), 0)) if summed else y
