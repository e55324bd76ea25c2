"""Elementwise ops, activations, reductions and matrix products."""

import functools
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.formats.onnx import names, protos
from mstrain.formats.onnx.hints import BOOL, FLOAT, INT
from mstrain.formats.onnx.registry import declare_attributes, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph import Ref, narrow_dtype
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.windows import Ints

_SAME_MEANING = names.SAME_MEANING | {"Log1p": "Log1p", "Expm1": "Expm1"}


def same_type(builder: Site, *values: str) -> None:
    dtypes = sorted({builder.dtype(name).name for name in values if name})
    if len(dtypes) > 1:
        raise ValueError(f"expected inputs of one type, got {' and '.join(dtypes)}")


# Add and Mul are read with the quantised ops.
@reader(*_SAME_MEANING.keys() - {"Add", "Mul"})
def same_meaning(builder: Site, first: str, *others: str) -> str:
    if builder.op_type == "Where":
        same_type(builder, *others)
    elif builder.op_type != "Pow":
        same_type(builder, first, *others)
    if builder.op_type in ("Floor", "Ceil", "Round"):
        first = _with_exact_division(builder, first)
    return builder.add(_SAME_MEANING[builder.op_type], first, *others)


def _with_exact_division(builder: Site, x: str) -> str:
    """If `x` is a quotient, compute it by true division, for an op that rounds it.

    XLA multiplies by the reciprocal of a constant divisor, so 49 / 49 may fall short of 1. The Where hides the constant.
    """
    source = builder.model.producers.get(x)
    if not source or source.op != "Div" or builder.dtype(x) != FLOAT or x in builder.model.fixed:
        return x
    a, b = source.inputs
    if b not in builder.model.fixed:
        return x
    return builder.add("Div", a, builder.add("Where", builder.add("Equal", a, a), b, a))


def _register_same_attributes(op_type: str, defaults: dict[str, Any]) -> None:
    def read(builder: Site, first: str, *others: str, **attrs: Any) -> str:
        return builder.add(op_type, first, *others, **defaults | attrs)

    reader(op_type)(declare_attributes(read, defaults))


def _register_activation(op_type: str, form: names.ActivationForm) -> None:
    def read(builder: Site, x: str, **attrs: float) -> str:
        values = dict(form.parameters) | attrs
        return builder.add("Activation", x, kind=form.kind, **dict(zip(("alpha", "beta"), values.values())))

    reader(op_type)(declare_attributes(read, dict(form.parameters)))


for _op_type, _defaults in names.SAME_ATTRIBUTES.items():
    if _op_type not in ("Gather", "ScatterND"):  # They have readers of their own among the shapes.
        _register_same_attributes(_op_type, _defaults)
for _op_type, _form in names.ACTIVATIONS.items():
    _register_activation(_op_type, _form)


@reader("Gelu", "com.microsoft.Gelu")
def gelu(builder: Site, x: str, *, approximate: str = "none") -> str:
    exact = checks.choice("approximate", approximate, ("none", "tanh")) == "none"
    return builder.add("Activation", x, kind=Activation.GELU if exact else Activation.GELU_TANH)


@reader("Sum", "Mean", "Max", "Min")
def variadic(builder: Site, first: str, *others: str) -> str:
    same_type(builder, first, *others)
    op = {"Max": "Maximum", "Min": "Minimum"}.get(builder.op_type, "Add")
    result = functools.reduce(lambda a, b: builder.add(op, a, b), others, first)
    if builder.op_type == "Mean":
        return builder.add("Div", result, builder.constant(len(others) + 1, like=first))
    return result


def divided_unless_by_zero(builder: Site, x: str, norm: str) -> str:
    return builder.add("Div", x, builder.add("Where", builder.add("Equal", norm, 0.0), 1.0, norm))


@reader("Mod")
def mod(builder: Site, a: str, b: str, *, fmod: int = 0) -> str:
    return builder.add("Mod" if fmod else "FloorMod", a, b)


@reader("BitShift")
def bit_shift(builder: Site, x: str, amount: str, *, direction: str) -> str:
    return builder.add("Shift" + checks.choice("direction", direction, ("Left", "Right")), x, amount)


@reader("IsInf")
def is_inf(builder: Site, x: str, *, detect_negative: int = 1, detect_positive: int = 1) -> str:
    # Nothing equals NaN.
    negative = builder.add("Equal", x, -np.inf if detect_negative else np.nan)
    return builder.add("Or", negative, builder.add("Equal", x, np.inf if detect_positive else np.nan))


@reader("Clip")
def clip(
    builder: Site, x: str, low: str = "", high: str = "", *, min: float | None = None, max: float | None = None
) -> str:
    low, high = (name if old is None else builder.constant(old, like=x) for name, old in ((low, min), (high, max)))
    same_type(builder, x, low, high)
    bounds = [None if (bound := builder.stored(name)) is None or bound.ndim else bound.item() for name in (low, high)]
    if builder.dtype(x) == FLOAT and bounds == [0, 6]:
        return builder.add("Activation", x, kind=Activation.RELU6)
    return builder.add("Clip", x, low, high)


def cast_to(builder: Site, x: str, dtype: np.dtype) -> str:
    if builder.dtype(x) == narrow_dtype(dtype):
        return x
    # A coefficient or bound is recognised only if it is stored.
    if (value := builder.stored(x)) is not None and value.ndim == 0 and value.dtype.kind == "i" and dtype == FLOAT:
        return builder.constant(value.astype(FLOAT))
    return builder.add("Cast", x, dtype=narrow_dtype(dtype))


@reader("BitCast")
def bit_cast(builder: Site, x: str, *, to: int) -> str:
    if narrow_dtype(dtype := protos.plain_type(to)) != dtype:
        raise ValueError(f"graphs do not hold the bits of {dtype}")
    return builder.add("BitCast", x, dtype=dtype)


# `saturate` and `round_mode` concern only 8-bit floats, which are refused as targets.
@reader("Cast")
def cast(builder: Site, x: str, *, to: int, saturate: int = 1, round_mode: str = "up") -> str:
    dtype = protos.plain_type(to)
    return cast_to(builder, _with_exact_division(builder, x) if dtype.kind in "iu" else x, dtype)


@reader("CastLike")
def cast_like(builder: Site, x: str, like: str, *, saturate: int = 1, round_mode: str = "up") -> str:
    if (target := builder.stored(like)) is not None and protos.widened(target.dtype) != target.dtype:
        raise ValueError(f"the data type {target.dtype} is supported only for stored tensors")
    return cast_to(builder, x, builder.dtype(like))


@reader("Softmax", "LogSoftmax", "Hardmax")
def softmax(builder: Site, x: str, *, axis: int | None = None) -> str:
    return softmax_of_opset(builder, builder.op_type, x, axis, builder.opset)


def softmax_of_opset(builder: Site, op: str, x: str, axis: int | None, opset: int) -> str:
    def along(x: str, axis: int) -> str:
        if op != "Hardmax":
            return builder.add(op, x, axis=axis)
        off, on = builder.constant(0, like=x), builder.constant(1, like=x)
        largest = builder.add("ArgMax", x, axis=axis)
        return builder.add("OneHot", largest, off, on, depth=Ref(builder.size(x, axis)), axis=axis)

    if opset >= 13 or axis == -1:
        return along(x, -1 if axis is None else axis)
    # Before opset 13 these ops took all the axes from `axis` on together.
    axis = 1 if axis is None else axis
    if builder.rank(x) == axis + 1:
        return along(x, -1)
    return builder.add("Reshape", along(builder.add("Flatten", x, axis=axis), -1), shape=Ref(builder.add("Shape", x)))


@reader(*names.REDUCTIONS, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
def reduce(
    builder: Site, x: str, over: str = "", *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> str:
    chosen = builder.attribute(over, axes)
    if noop_with_empty_axes and isinstance(chosen, Ref):
        raise ValueError("noop_with_empty_axes is supported only with stored axes")
    if noop_with_empty_axes and not chosen:
        x, chosen, keepdims = builder.add("Unsqueeze", x, axes=(0,)), (0,), 0
    where = {"axes": chosen, "keepdims": bool(keepdims)}
    if builder.op_type in names.REDUCTIONS:
        return builder.add("Reduce", x, kind=names.REDUCTIONS[builder.op_type], **where)
    if builder.op_type in ("ReduceL1", "ReduceSumSquare"):
        terms = builder.add("Abs" if builder.op_type == "ReduceL1" else "Square", x)
        return builder.add("Reduce", terms, kind=Reduction.SUM, **where)
    real = cast_to(builder, x, FLOAT)
    if builder.op_type == "ReduceLogSum":
        result = builder.add("Log", builder.add("Reduce", real, kind=Reduction.SUM, **where))
    else:
        result = builder.add("Norm" if builder.op_type == "ReduceL2" else "LogSumExp", real, **where)
    return cast_to(builder, result, builder.dtype(x))


@reader("ArgMax", "ArgMin")
def arg_extreme(builder: Site, x: str, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> str:
    if not select_last_index:
        return builder.add(builder.op_type, x, axis=axis, keepdims=bool(keepdims))
    from_end = builder.add(builder.op_type, flip(builder, x, axis), axis=axis, keepdims=bool(keepdims))
    return builder.add("Sub", builder.add("Sub", builder.size(x, axis), 1), from_end)


def flip(builder: Site, x: str, axis: int) -> str:
    return builder.add("Slice", x, starts=(-1,), ends=(np.iinfo(INT).min,), axes=(axis,), steps=(-1,))


@reader("CumSum", "CumProd")
def accumulate(builder: Site, x: str, axis: str, *, exclusive: int = 0, reverse: int = 0) -> str:
    kind = Reduction.SUM if builder.op_type == "CumSum" else Reduction.PROD
    along = builder.attribute(axis, scalar=True)
    return builder.add("Accumulate", x, kind=kind, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


# Sorted results also meet a request for any order.
@reader("TopK")
def top_k(
    builder: Site, x: str, count: str = "", *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    k = builder.attribute(count, k, scalar=True)
    return builder.add_many("TopK", 2, x, count=k, axis=axis, largest=bool(largest))


@reader("MatMul")
def matmul(builder: Site, a: str, b: str) -> str:
    same_type(builder, a, b)
    return builder.add("MatMul", a, b)


def _scaled(builder: Site, x: str, factor: float) -> str:
    return x if factor == 1 else builder.add("Mul", x, builder.constant(factor, like=x))


@reader("Gemm")
def gemm(
    builder: Site, a: str, b: str, c: str = "", *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> str:  # fmt: skip
    same_type(builder, a, b, c)
    rank = builder.rank(a) if builder.opset >= 29 else 2
    if builder.rank(a) not in (rank, None) or builder.rank(b) not in (2, None):
        raise ValueError(f"expected two matrices, got ranks {builder.rank(a)} and {builder.rank(b)}")
    flags = {key: True for key, given in (("transpose_a", transA and rank != 1), ("transpose_b", transB)) if given}
    bias = _scaled(builder, c, beta) if c and beta else ""
    if alpha == 1 and (not bias or builder.rank(bias) == 1):
        y = builder.add("MatMul", a, b, bias, **flags)
    else:
        y = _scaled(builder, builder.add("MatMul", a, b, **flags), alpha)
        y = builder.add("Add", y, bias) if bias else y
    builder.model.hints[y] = builder.hint(y)._replace(rank=rank)
    return y


# The file's `training_mode` and `seed` are ignored: dropout is active in training steps, with the seed of `fit`.
@reader("Dropout")
def dropout(
    builder: Site, x: str, rate: str = "", training_mode: str = "", *, ratio: float = 0.5, seed: int = 0
) -> Any:
    y = builder.add("Dropout", x, rate=builder.attribute(rate, ratio, scalar=True))
    if not builder.wants(1):
        return y
    return y, builder.add("Expand", builder.constant(np.ones((), BOOL)), shape=Ref(builder.add("Shape", x)))
