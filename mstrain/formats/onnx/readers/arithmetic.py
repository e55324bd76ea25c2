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


def same_type(at: Site, *values: str) -> None:
    dtypes = sorted({at.hint(name).dtype.name for name in values if name})
    if len(dtypes) > 1:
        raise ValueError(f"expected inputs of one type, got {' and '.join(dtypes)}")


# Add and Mul are read with the quantised ops.
@reader(*_SAME_MEANING.keys() - {"Add", "Mul"})
def same_meaning(at: Site, first: str, *others: str) -> str:
    if at.op_type != "Pow":
        same_type(at, *others, first * (at.op_type != "Where"))
    if at.op_type in ("Floor", "Ceil", "Round"):
        first = _exactly(at, first)
    return at.add(_SAME_MEANING[at.op_type], first, *others)


def _exactly(at: Site, x: str) -> str:
    """`x` for an op that rounds it, where the last bit of a quotient counts.

    XLA multiplies by the reciprocal of a broadcast divisor, so 49 / 49 may fall short of 1.
    """
    source = at.model.producers.get(x)
    if not source or source.op != "Div" or at.hint(x).dtype != FLOAT or x in at.model.fixed:
        return x
    a, b = source.inputs
    return at.add("Div", a, at.add("Where", at.add("Equal", a, a), b, a)) if b in at.model.fixed else x


def _register_same_attributes(op_type: str, defaults: dict[str, Any]) -> None:
    def read(at: Site, first: str, *others: str, **attrs: Any) -> str:
        return at.add(op_type, first, *others, **defaults | attrs)

    reader(op_type)(declare_attributes(read, defaults))


def _register_activation(op_type: str, form: names.ActivationForm) -> None:
    def read(at: Site, x: str, **attrs: float) -> str:
        values = dict(form.parameters) | attrs
        return at.add("Activation", x, kind=form.kind, **dict(zip(("alpha", "beta"), values.values())))

    reader(op_type)(declare_attributes(read, dict(form.parameters)))


for _op_type, _defaults in names.SAME_ATTRIBUTES.items():
    if _op_type not in ("Gather", "ScatterND"):  # They have readers of their own among the shapes.
        _register_same_attributes(_op_type, _defaults)
for _op_type, _form in names.ACTIVATIONS.items():
    _register_activation(_op_type, _form)


@reader("Gelu", "com.microsoft.Gelu")
def gelu(at: Site, x: str, *, approximate: str = "none") -> str:
    exact = checks.choice("approximate", approximate, ("none", "tanh")) == "none"
    return at.add("Activation", x, kind=Activation.GELU if exact else Activation.GELU_TANH)


@reader("Sum", "Mean", "Max", "Min")
def variadic(at: Site, first: str, *others: str) -> str:
    same_type(at, first, *others)
    op = {"Max": "Maximum", "Min": "Minimum"}.get(at.op_type, "Add")
    result = functools.reduce(lambda a, b: at.add(op, a, b), others, first)
    return at.add("Div", result, at.constant(len(others) + 1, like=first)) if at.op_type == "Mean" else result


def divided_unless_by_zero(at: Site, x: str, norm: str) -> str:
    return at.add("Div", x, at.add("Where", at.add("Equal", norm, at.constant(0.0)), at.constant(1.0), norm))


@reader("Mod")
def mod(at: Site, a: str, b: str, *, fmod: int = 0) -> str:
    return at.add("Mod" if fmod else "FloorMod", a, b)


@reader("BitShift")
def bit_shift(at: Site, x: str, amount: str, *, direction: str) -> str:
    return at.add("Shift" + checks.choice("direction", direction, ("Left", "Right")), x, amount)


@reader("IsInf")
def is_inf(at: Site, x: str, *, detect_negative: int = 1, detect_positive: int = 1) -> str:
    sides = ((-np.inf, detect_negative), (np.inf, detect_positive))
    return at.add("Or", *(at.add("Equal", x, at.constant(bound if wanted else np.nan)) for bound, wanted in sides))


@reader("Clip")
def clip(at: Site, x: str, low: str = "", high: str = "", *, min: float | None = None, max: float | None = None) -> str:
    low, high = (name if old is None else at.constant(old, like=x) for name, old in ((low, min), (high, max)))
    same_type(at, x, low, high)
    bounds = [None if (bound := at.stored(name)) is None or bound.ndim else bound.item() for name in (low, high)]
    if at.hint(x).dtype == FLOAT and bounds == [0, 6]:
        return at.add("Activation", x, kind=Activation.RELU6)
    return at.add("Clip", x, low, high)


def cast_to(at: Site, x: str, dtype: np.dtype) -> str:
    if at.hint(x).dtype == narrow_dtype(dtype):
        return x
    # A coefficient or bound is recognised only if it is stored.
    if (value := at.stored(x)) is not None and value.ndim == 0 and value.dtype.kind == "i" and dtype == FLOAT:
        return at.constant(value.astype(FLOAT))
    return at.add("Cast", x, dtype=narrow_dtype(dtype))


@reader("BitCast")
def bit_cast(at: Site, x: str, *, to: int) -> str:
    if narrow_dtype(dtype := protos.plain_type(to)) != dtype:
        raise ValueError(f"graphs do not hold the bits of {dtype}")
    return at.add("BitCast", x, dtype=dtype)


# `saturate` and `round_mode` concern only 8-bit floats, which are refused as targets.
@reader("Cast")
def cast(at: Site, x: str, *, to: int, saturate: int = 1, round_mode: str = "up") -> str:
    dtype = protos.plain_type(to)
    return cast_to(at, _exactly(at, x) if dtype.kind in "iu" else x, dtype)


@reader("CastLike")
def cast_like(at: Site, x: str, like: str, *, saturate: int = 1, round_mode: str = "up") -> str:
    if (target := at.stored(like)) is not None and protos.widened(target.dtype) != target.dtype:
        raise ValueError(f"the data type {target.dtype} is supported only for stored tensors")
    return cast_to(at, x, at.hint(like).dtype)


@reader("Softmax", "LogSoftmax", "Hardmax")
def softmax(at: Site, x: str, *, axis: int | None = None) -> str:
    return softmax_of_opset(at, at.op_type, x, axis, at.opset)


def softmax_of_opset(at: Site, op: str, x: str, axis: int | None, opset: int) -> str:
    def along(x: str, axis: int) -> str:
        if op != "Hardmax":
            return at.add(op, x, axis=axis)
        off, on = at.constant(0, like=x), at.constant(1, like=x)
        return at.add("OneHot", at.add("ArgMax", x, axis=axis), off, on, depth=Ref(at.size(x, axis)), axis=axis)

    if opset >= 13 or axis == -1:
        return along(x, -1 if axis is None else axis)
    # Before opset 13 these ops took all the axes from `axis` on together.
    axis = 1 if axis is None else axis
    if at.hint(x).rank == axis + 1:
        return along(x, -1)
    return at.add("Reshape", along(at.add("Flatten", x, axis=axis), -1), shape=Ref(at.add("Shape", x)))


@reader(*names.REDUCTIONS, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
def reduce(
    at: Site, x: str, over: str = "", *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> str:
    chosen = at.attribute(over, axes)
    if noop_with_empty_axes and isinstance(chosen, Ref):
        raise ValueError("noop_with_empty_axes is supported only with stored axes")
    if noop_with_empty_axes and not chosen:
        x, chosen, keepdims = at.add("Unsqueeze", x, axes=(0,)), (0,), 0
    where = {"axes": chosen, "keepdims": bool(keepdims)}
    if at.op_type in names.REDUCTIONS:
        return at.add("Reduce", x, kind=names.REDUCTIONS[at.op_type], **where)
    if at.op_type in ("ReduceL1", "ReduceSumSquare"):
        return at.add("Reduce", at.add("Abs" if at.op_type == "ReduceL1" else "Square", x), kind=Reduction.SUM, **where)
    real = cast_to(at, x, FLOAT)
    if at.op_type == "ReduceLogSum":
        result = at.add("Log", at.add("Reduce", real, kind=Reduction.SUM, **where))
    else:
        result = at.add("Norm" if at.op_type == "ReduceL2" else "LogSumExp", real, **where)
    return cast_to(at, result, at.hint(x).dtype)


@reader("ArgMax", "ArgMin")
def arg_extreme(at: Site, x: str, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> str:
    if not select_last_index:
        return at.add(at.op_type, x, axis=axis, keepdims=bool(keepdims))
    from_end = at.add(at.op_type, flip(at, x, axis), axis=axis, keepdims=bool(keepdims))
    return at.add("Sub", at.add("Sub", at.size(x, axis), at.constant(1)), from_end)


def flip(at: Site, x: str, axis: int) -> str:
    return at.add("Slice", x, starts=(-1,), ends=(np.iinfo(INT).min,), axes=(axis,), steps=(-1,))


@reader("CumSum", "CumProd")
def accumulate(at: Site, x: str, axis: str, *, exclusive: int = 0, reverse: int = 0) -> str:
    kind = Reduction.SUM if at.op_type == "CumSum" else Reduction.PROD
    along = at.attribute(axis, scalar=True)
    return at.add("Accumulate", x, kind=kind, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


# Sorted results also meet a request for any order.
@reader("TopK")
def top_k(at: Site, x: str, count: str = "", *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return at.add_many("TopK", 2, x, count=at.attribute(count, k, scalar=True), axis=axis, largest=bool(largest))


@reader("MatMul")
def matmul(at: Site, a: str, b: str) -> str:
    same_type(at, a, b)
    return at.add("MatMul", a, b)


@reader("Gemm")
def gemm(
    at: Site, a: str, b: str, c: str = "", *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> str:
    same_type(at, a, b, c)
    rank = at.hint(a).rank if at.opset >= 29 else 2
    if at.hint(a).rank not in (rank, None) or at.hint(b).rank not in (2, None):
        raise ValueError(f"expected two matrices, got ranks {at.hint(a).rank} and {at.hint(b).rank}")
    flags = {key: True for key, given in (("transpose_a", transA and rank != 1), ("transpose_b", transB)) if given}
    bias = "" if not c or beta == 0 else c if beta == 1 else at.add("Mul", c, at.constant(beta, like=c))
    if alpha == 1 and (not bias or at.hint(bias).rank == 1):
        y = at.add("MatMul", a, b, bias, **flags)
    else:
        y = at.add("MatMul", a, b, **flags)
        y = y if alpha == 1 else at.add("Mul", y, at.constant(alpha, like=y))
        y = at.add("Add", y, bias) if bias else y
    at.model.hints[y] = at.hint(y)._replace(rank=rank)
    return y


# A file's `training_mode` and `seed` give way to the session's, which drops only in training steps.
@reader("Dropout")
def dropout(at: Site, x: str, rate: str = "", training_mode: str = "", *, ratio: float = 0.5, seed: int = 0) -> Any:
    y = at.add("Dropout", x, rate=at.attribute(rate, ratio, scalar=True))
    if not at.wants(1):
        return y
    return y, at.add("Expand", at.constant(np.ones((), BOOL)), shape=Ref(at.add("Shape", x)))
