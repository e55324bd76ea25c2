"""Layers for arithmetic, activations, reductions and matrix products."""

from collections.abc import Sequence

import numpy as np

from mstrain.formats.coreml.network import COMPARISONS, HALF_MAX, CoreMLBuilder, with_bias
from mstrain.formats.coreml.table import require, writes
from mstrain.formats.legalize import on_floats
from mstrain.graph import Node, narrow_dtype
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import attributes
from mstrain.ops.shapes import as_ints
from mstrain.passes.analysis.sizes import Sizes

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
    "Shape": "getShape",
}
_BROADCASTING = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Maximum": "max", "Minimum": "min", "Pow": "pow"}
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
_GELUS = {Activation.GELU: "EXACT", Activation.GELU_TANH: "TANH_APPROXIMATION"}
_REDUCTIONS = {Reduction.ALL: "reduceMin", Reduction.ANY: "reduceMax"}


@writes("Identity", "Dropout")
def _identity(builder: CoreMLBuilder, x: str) -> str:
    return x


@writes(*_OWN_LAYER)
def _own_layer(builder: CoreMLBuilder, x: str, *others: str) -> str:
    kind, keeps_rank = _OWN_LAYER[builder.node.op], len(builder.shape(x)) == len(builder.result_shape)
    if builder.node.op in COMPARISONS and keeps_rank and (number := builder.scalar(others[0])) is not None:
        return builder.add(kind, x, alpha=number)
    return builder.add(kind, x, *others)


@writes(*_BROADCASTING.keys() - {"Pow"})
@writes("Pow", when=on_floats)
def _broadcasting(builder: CoreMLBuilder, a: str, b: str) -> str:
    kind, rank = _BROADCASTING[builder.node.op], len(builder.result_shape)
    for x, other in ((a, b), (b, a)) if kind in ("add", "multiply") else ():
        if (number := builder.scalar(other)) is not None and len(builder.shape(x)) == rank:
            return builder.binary(kind, x, number)
    return builder.binary(kind, a, b)


@writes("Abs", "Sqrt", "Exp", "Log")
def _unary(builder: CoreMLBuilder, x: str) -> str:
    return builder.unary(builder.node.op.upper(), x)


@writes("Log1p")
def _log1p(builder: CoreMLBuilder, x: str) -> str:
    return builder.unary("LOG", x, shift=1.0)


def _truncated(builder: CoreMLBuilder, x: str) -> str:
    return builder.binary("multiply", builder.add("sign", x), builder.add("floor", builder.unary("ABS", x)))


def _as_result_type(builder: CoreMLBuilder, x: str) -> str:
    return x if builder.dtype(builder.node.output(0)).kind == "f" else _truncated(builder, x)


@writes("Div")
def _divide(builder: CoreMLBuilder, a: str, b: str) -> str:
    return _as_result_type(builder, builder.binary("divide", a, b))


@writes("FloorDiv", "Mod")
def _floor_divide(builder: CoreMLBuilder, a: str, b: str) -> str:
    whole = _truncated(builder, builder.binary("divide", a, b))
    # An infinite divisor leaves the dividend, where 0 times it would not be a number.
    rest = builder.binary("subtract", a, builder.binary("multiply", whole, b))
    rest = builder.add("whereBroadcastable", builder.add("equal", whole, alpha=0.0), a, rest)
    if builder.node.op == "Mod":
        return rest
    signs = builder.binary("multiply", builder.add("sign", rest), builder.add("sign", b))
    opposed = builder.add("lessThan", signs, alpha=0.0)
    return builder.binary("subtract", whole, opposed)


def _is_whole(builder: CoreMLBuilder, name: str, depth: int = 4) -> bool:
    """Whether a value holds only whole numbers, as one does that has just been rounded."""
    if name in builder.tensors:
        return not np.any(np.asarray(builder.tensors[name]) % 1)
    node = builder.graph.producers.get(name)
    if builder.dtype(name).kind != "f" or (node and node.op in ("Floor", "Ceil")):
        return True
    if not depth or not node or node.op not in ("Add", "Clip", "Cast"):
        return False
    return all(_is_whole(builder, operand, depth - 1) for operand in node.reads)


@writes("Cast")
def _cast(builder: CoreMLBuilder, x: str) -> str:
    source, target = builder.dtype(x), narrow_dtype(builder.dtype(builder.node.output(0)))
    if source == target or source.kind == "b" or target.kind == "f":
        return x
    if target.kind == "b":
        return builder.add("notEqual", x, alpha=0.0)
    require(source.kind == "f" or np.can_cast(source, target), "integers that wrap around")
    return x if _is_whole(builder, x) else _truncated(builder, x)


@writes("Clip")
def _clip(builder: CoreMLBuilder, x: str, low: str = "", high: str = "") -> str:
    lowest, highest = builder.scalar(low), builder.scalar(high)
    if lowest is not None and highest is not None and -HALF_MAX < lowest < highest < HALF_MAX:
        return builder.add("clip", builder.with_rank(x, len(builder.result_shape)), minVal=lowest, maxVal=highest)
    # Exporters spell an absent bound as the largest float32.
    largest = float(np.finfo(np.float32).max)
    if low and (lowest or 0) > -largest:
        x = builder.binary("max", x, low)
    if high and (highest or 0) < largest:
        x = builder.binary("min", x, high)
    return x


@writes("Activation", when=lambda node, sizes: node.attrs["kind"] in _ACTIVATIONS | _GELUS)
def _activation(builder: CoreMLBuilder, x: str) -> str:
    kind = builder.fixed("kind", "alpha", "beta")[0]
    if kind in _GELUS:
        return builder.add("gelu", x, suffix="_activation", mode=_GELUS[kind])
    function, *keys = _ACTIVATIONS[kind]
    return builder.activation(function, x, **{key: builder.attrs[key] for key in keys})


@writes("Softmax")
def _softmax(builder: CoreMLBuilder, x: str) -> str:
    return builder.add("softmaxND", x, axis=builder.fixed("axis")[0])


@writes("Reduce")
@writes("Norm", when=lambda node, sizes: attributes(node)["order"] <= 2)
def _reduce(builder: CoreMLBuilder, x: str) -> str:
    rank, attrs = max(len(builder.shape(x)), 1), builder.attrs
    axes = [axis % rank for axis in as_ints(builder.fixed("axes")[0]) or range(rank)]
    if builder.node.op == "Norm":
        kind = f"reduceL{attrs['order']}"
    else:
        kind = _REDUCTIONS.get(attrs["kind"], f"reduce{attrs['kind'].title()}")
    y = builder.add(kind, x, axes=axes, keepDims=attrs["keepdims"] or not builder.result_shape)
    y = y if attrs["keepdims"] or builder.result_shape else builder.reshape(y, ())
    return _as_result_type(builder, y) if kind in ("reduceMean", "reduceL2") else y


@writes("ArgMax", "ArgMin")
def _arg_extreme(builder: CoreMLBuilder, x: str) -> str:
    kind = "argMax" if builder.node.op == "ArgMax" else "argMin"
    return builder.add(kind, x, axis=builder.fixed("axis")[0], removeDim=not builder.attrs["keepdims"])


@writes("TopK")
def _top_k(builder: CoreMLBuilder, x: str) -> Sequence[str]:
    count, axis = builder.fixed("count", "axis")
    return builder.add_many("topK", 2, x, K=count, axis=axis, useBottomK=not builder.attrs["largest"])


@writes("Accumulate")
def _accumulate(builder: CoreMLBuilder, x: str) -> str:
    kind, axis, exclusive, reverse = builder.fixed("kind", "axis", "exclusive", "reverse")
    require(kind == Reduction.SUM, "running products")
    return builder.add("cumSum", x, axis=axis, excludeFinalSum=exclusive, reverse=reverse)


def _multiplies_matrices(node: Node, sizes: Sizes) -> bool:
    return sizes[node.inputs[0]].ndim > 1 and sizes[node.inputs[1]].ndim > 1


@writes("MatMul", when=_multiplies_matrices)
def _matmul(builder: CoreMLBuilder, a: str, b: str, bias: str = "") -> str:
    flip_a, flip_b = builder.attrs["transpose_a"], builder.attrs["transpose_b"]
    if b in builder.tensors and len(builder.shape(b)) == 2 and not flip_a and not builder.is_shared(b):
        # Core ML keeps a row for each output.
        rows = builder.tensors[b] if flip_b else builder.tensors[b].transpose((1, 0))
        own_bias = builder.tensors[bias] if bias in builder.tensors and builder.shape(bias) == rows.shape[:1] else None
        fields = with_bias(rows, own_bias)
        fields["weightMatrixSecondDimension"], fields["weightMatrixFirstDimension"] = rows.shape
        y = builder.add("batchedMatmul", a, **fields)
        if own_bias is not None:
            return y
    else:
        y = builder.add("batchedMatmul", a, b, transposeA=flip_a, transposeB=flip_b)
    return builder.binary("add", y, bias) if bias else y
