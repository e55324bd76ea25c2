"""Elementwise ops, activations, reductions, products and quantisers."""

import functools
import math
from typing import Any

import numpy as np

from mstrain.formats.onnx import names
from mstrain.formats.onnx.emitter import OnnxBuilder, type_code, writer
from mstrain.formats.onnx.hints import BOOL, FLOAT, INT
from mstrain.graph import narrow_dtype
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops.activations import GELU_TANH_CUBIC, GELU_TANH_SLOPE

_SAME_MEANING = {ours: theirs for theirs, ours in names.SAME_MEANING.items()}
_ACTIVATIONS = {form.kind: (op_type, form) for op_type, form in names.ACTIVATIONS.items()}
_REDUCTIONS = {kind: op_type for op_type, kind in names.REDUCTIONS.items()}
_REDUCTIONS |= {Reduction.ALL: "ReduceMin", Reduction.ANY: "ReduceMax"}


@writer(*_SAME_MEANING)
def same_meaning(out: OnnxBuilder, *inputs: str) -> str:
    if out.node.op == "Where" and out.hints[inputs[1]].dtype not in (FLOAT, INT):
        return where(out, *inputs)
    if out.node.op == "Pow" and out.hints[inputs[1]].dtype != FLOAT:
        inputs = inputs[0], out.cast(inputs[1], INT)
    return out.add(_SAME_MEANING[out.node.op], *inputs)


def where(out: OnnxBuilder, condition: str, a: str, b: str) -> str:
    """ONNX Runtime chooses only between values of the wide types."""
    dtype = out.hints[a].dtype
    if dtype in (FLOAT, INT):
        return out.add("Where", condition, a, b)
    return out.add("Cast", out.add("Where", condition, out.cast(a, INT), out.cast(b, INT)), to=type_code(dtype))


@writer(*names.SAME_ATTRIBUTES)
def same_attributes(out: OnnxBuilder, *inputs: str, **attrs: Any) -> str:
    if attrs.get("reduction") == "mean":
        out.need(29)
    if out.node.op.startswith(("Gather", "Scatter", "Reverse")):
        inputs = inputs[0], out.cast(inputs[1], INT), *inputs[2:]
    return out.add(out.node.op, *inputs, **attrs)


@writer("Identity", "StopGradient")
def identity(out: OnnxBuilder, x: str) -> str:
    return x


@writer("Mark")
def mark(out: OnnxBuilder, x: str) -> str:
    return out.add("Identity", x)


@writer("Square")
def square(out: OnnxBuilder, x: str) -> str:
    return out.add("Mul", x, x)


@writer("Rsqrt")
def rsqrt(out: OnnxBuilder, x: str) -> str:
    return out.add("Reciprocal", out.add("Sqrt", x))


@writer("Log1p", "Expm1")
def near_zero(out: OnnxBuilder, x: str) -> str:
    """Near 0, where adding 1 would round `x` away, two terms of the series serve."""
    one, is_log = out.constant(1.0), out.node.op == "Log1p"
    plain = out.add("Log", out.add("Add", x, one)) if is_log else out.add("Sub", out.add("Exp", x), one)
    series = out.add("Mul", x, out.add("Add", one, out.add("Mul", x, out.constant(-0.5 if is_log else 0.5))))
    return out.add("Where", out.add("Less", out.add("Abs", x), out.constant(5e-3)), series, plain)


@writer("IsFinite")
def is_finite(out: OnnxBuilder, x: str) -> str:
    return out.add("Less", out.add("Abs", out.cast(x, FLOAT)), out.constant(math.inf))


@writer("NotEqual")
def not_equal(out: OnnxBuilder, a: str, b: str) -> str:
    return out.add("Not", out.add("Equal", a, b))


@writer("Mod")
def mod(out: OnnxBuilder, a: str, b: str) -> str:
    return out.add("Mod", a, b, fmod=1)


@writer("FloorMod")
def floor_mod(out: OnnxBuilder, a: str, b: str) -> str:
    if out.hints[a].dtype != FLOAT:
        return out.add("Mod", a, b)
    rest, zero = mod(out, a, b), out.constant(0.0)
    opposed = out.add("Less", out.add("Mul", out.add("Sign", rest), b), zero)
    return out.add("Where", opposed, out.add("Add", rest, b), rest)


@writer("FloorDiv")
def floor_div(out: OnnxBuilder, a: str, b: str) -> str:
    quotient = out.add("Div", out.add("Sub", a, floor_mod(out, a, b)), b)
    return out.add("Round", quotient) if out.hints[a].dtype == FLOAT else quotient


@writer("Maximum", "Minimum", "AddN")
def variadic(out: OnnxBuilder, first: str, *others: str) -> str:
    forms = {"Maximum": ("Max", "Or"), "Minimum": ("Min", "And"), "AddN": ("Add", "Or")}[out.node.op]
    return functools.reduce(lambda a, b: out.add(forms[out.hints[first].dtype == BOOL], a, b), others, first)


@writer("ShiftLeft", "ShiftRight")
def shift(out: OnnxBuilder, x: str, amount: str) -> str:
    direction = out.node.op.removeprefix("Shift").upper()
    if out.hints[x].dtype.kind == "i":
        out.need(28)
    return out.add("BitShift", x, amount, direction=direction)


@writer("Clip")
def clip(out: OnnxBuilder, x: str, low: str = "", high: str = "") -> str:
    if all(out.hints[bound].rank == 0 for bound in (low, high) if bound):
        return out.add("Clip", x, low, high)
    x = out.add("Max", x, low) if low else x
    return out.add("Min", x, high) if high else x


@writer("Cast", "CastLike")
def cast(out: OnnxBuilder, x: str, like: str = "", *, dtype: Any = None) -> str:
    return out.cast(x, out.hints[like].dtype if like else narrow_dtype(dtype))


@writer("BitCast")
def bit_cast(out: OnnxBuilder, x: str, *, dtype: Any) -> str:
    out.need(26)
    bits = out.add("Cast", x, to=type_code(INT)) if out.hints[x].dtype == INT else x
    result = out.add("BitCast", bits, to=type_code(dtype))
    return out.add("Cast", result, to=type_code(np.int64)) if dtype == INT else result


@writer("Activation")
def activation(out: OnnxBuilder, x: str, *, kind: str, alpha: float, beta: float) -> str:
    if kind == Activation.RELU and out.hints[x].dtype != FLOAT:
        return out.add("Max", x, out.like(0, x))
    if kind in _ACTIVATIONS:
        op_type, form = _ACTIVATIONS[kind]
        return out.add(op_type, x, **{key: float(value) for (key, _), value in zip(form.parameters, (alpha, beta))})
    if kind == Activation.RELU6:
        return out.add("Clip", x, out.like(0, x), out.like(6, x))
    if kind == Activation.SWISH:
        return out.add("Mul", x, out.add("Sigmoid", x))
    # Runtimes know GELU in this spelling, and older ones lack the op.
    if kind == Activation.GELU:
        gate = out.add("Erf", out.add("Div", x, out.constant(math.sqrt(2))))
    else:
        cubic = out.add("Add", x, out.add("Mul", out.add("Pow", x, out.constant(3.0)), out.constant(GELU_TANH_CUBIC)))
        gate = out.add("Tanh", out.add("Mul", cubic, out.constant(GELU_TANH_SLOPE)))
    return out.add("Mul", out.add("Mul", x, out.add("Add", gate, out.constant(1.0))), out.constant(0.5))


@writer("Softmax", "LogSoftmax")
def softmax(out: OnnxBuilder, x: str, *, axis: int) -> str:
    return out.add(out.node.op, x, axis=axis)


@writer("Dropout")
def dropout(out: OnnxBuilder, x: str, *, rate: Any) -> str:
    # ONNX refuses a rate of 1, even where nothing is dropped.
    return out.add("Dropout", x, out.scalar(np.nextafter(FLOAT.type(1), 0) if rate == 1 else rate, FLOAT))


def _reduced(out: OnnxBuilder, op_type: str, x: str, axes: Any, keepdims: bool) -> str:
    return out.add(op_type, x, out.optional(axes), keepdims=int(keepdims))


@writer("Reduce")
def reduce(out: OnnxBuilder, x: str, *, kind: Reduction, axes: Any, keepdims: bool) -> str:
    dtype = BOOL if kind in (Reduction.ALL, Reduction.ANY) else out.hints[x].dtype
    if dtype in (FLOAT, INT):
        return _reduced(out, _REDUCTIONS[kind], x, axes, keepdims)
    wide = _reduced(out, _REDUCTIONS[kind], out.cast(out.cast(x, dtype), INT), axes, keepdims)
    return out.add("Greater", wide, out.constant(0)) if dtype == BOOL else out.add("Cast", wide, to=type_code(dtype))


@writer("LogSumExp")
def log_sum_exp(out: OnnxBuilder, x: str, *, axes: Any, keepdims: bool) -> str:
    return _reduced(out, "ReduceLogSumExp", x, axes, keepdims)


@writer("Norm")
def norm(out: OnnxBuilder, x: str, *, order: int, axes: Any, keepdims: bool) -> str:
    if order <= 2:
        return _reduced(out, f"ReduceL{order}", x, axes, keepdims)
    total = _reduced(out, "ReduceSum", out.add("Pow", out.add("Abs", x), out.constant(float(order))), axes, keepdims)
    return out.add("Pow", total, out.constant(1 / order))


@writer("ArgMax", "ArgMin")
def arg_extreme(out: OnnxBuilder, x: str, *, axis: int, keepdims: bool) -> str:
    return out.add(
        out.node.op, x if out.hints[x].dtype == FLOAT else out.cast(x, INT), axis=axis, keepdims=int(keepdims)
    )


@writer("Accumulate")
def accumulate(out: OnnxBuilder, x: str, *, kind: str, axis: Any, exclusive: bool, reverse: bool) -> str:
    if kind == Reduction.PROD:
        out.need(26)
    op_type = "CumProd" if kind == Reduction.PROD else "CumSum"
    return out.add(op_type, x, out.scalar(axis), exclusive=int(exclusive), reverse=int(reverse))


@writer("TopK")
def top_k(out: OnnxBuilder, x: str, *, count: Any, axis: int, largest: bool) -> tuple[str, ...]:
    return out.add_many("TopK", 2, x, out.vector(count), axis=axis, largest=int(largest))


@writer("MatMul")
def matmul(out: OnnxBuilder, a: str, b: str, bias: str = "", *, transpose_a: bool, transpose_b: bool) -> str:
    are_matrices = out.hints[a] == out.hints[b] == (FLOAT, 2) and (not bias or out.hints[bias].rank in (0, 1))
    if are_matrices and (bias or transpose_a or transpose_b):
        return out.add("Gemm", a, b, bias, transA=int(transpose_a) or None, transB=int(transpose_b) or None)

    def swapped(name: str) -> str:
        rank = out.rank(name)
        return out.transpose(name, (*range(rank - 2), rank - 1, rank - 2))

    product = out.add("MatMul", swapped(a) if transpose_a else a, swapped(b) if transpose_b else b)
    return out.add("Add", product, bias) if bias else product


def _grid(out: OnnxBuilder, scale: str, axis: int, block: int) -> dict[str, Any]:
    if block:
        out.need(21)
    return {"axis": None if out.hints[scale].rank == 0 else axis, "block_size": block or None}


@writer("Quantize", "FakeQuantize")
def quantize(
    out: OnnxBuilder,
    x: str,
    scale: str,
    zero_point: str = "",
    *,
    low: int,
    high: int,
    axis: int,
    block: int,
    dtype: Any = None,
) -> str:
    kind = np.dtype(dtype or np.min_scalar_type(min(low, -high - 1) if low < 0 else high))
    zero_point = zero_point and out.cast(zero_point, kind)
    if kind.itemsize > 1 or (not zero_point and kind != np.uint8):
        out.need(21)
    grid = _grid(out, scale, axis, block)
    named = None if zero_point or kind == np.uint8 else type_code(kind)
    levels = out.add("QuantizeLinear", x, scale, zero_point, **grid, output_dtype=named)
    if (low, high) != (np.iinfo(kind).min, np.iinfo(kind).max):
        levels = out.add("Clip", levels, out.constant(low, kind), out.constant(high, kind))
    return levels if dtype else out.add("DequantizeLinear", levels, scale, zero_point, **grid)


@writer("Dequantize")
def dequantize(out: OnnxBuilder, x: str, scale: str, zero_point: str = "", *, axis: int, block: int) -> str:
    dtype = out.hints[x].dtype
    if dtype == FLOAT:
        if block:
            raise ValueError("ONNX dequantises only integers in blocks")
        trailing = (1,) * (out.rank(x) - 1 - axis % out.rank(x)) if out.hints[scale].rank else None

        def along_axis(name: str) -> str:
            real = out.cast(name, FLOAT)
            return real if trailing is None else out.add("Reshape", real, out.vector((-1, *trailing)))

        return out.add("Mul", out.add("Sub", x, along_axis(zero_point)) if zero_point else x, along_axis(scale))
    if dtype.itemsize == 2:
        out.need(21)
    zero_point = zero_point and out.cast(zero_point, dtype)
    if dtype == INT:
        x, zero_point = (name and out.add("Cast", name, to=type_code(INT)) for name in (x, zero_point))
    return out.add("DequantizeLinear", x, scale, zero_point, **_grid(out, scale, axis, block))


@writer("DynamicRange")
def dynamic_range(out: OnnxBuilder, x: str) -> tuple[str, ...]:
    return out.add_many("DynamicQuantizeLinear", 3, x)[1:]
