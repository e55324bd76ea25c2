"""Means, softmax and its logarithm."""

import math
from collections.abc import Collection

from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.symbolic import SymbolicSize, UndecidedError
from mstrain.graph.windows import Ints
from mstrain.ops import attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.weight_axes import has_one_output
from mstrain.passes.patterns import RESHAPES, Match, Number, Op, Through, Value, reshaped
from mstrain.passes.rules import RuleBuilder, new_node, rule


def reduced_axes(builder: RuleBuilder, name: str) -> Ints:
    """The axes of the Reduce that gives `name`, counted from the end."""
    node = builder.producers[name]
    axes = attributes(node)["axes"]
    if not axes or not isinstance(axes, tuple):
        raise UndecidedError("the axes are not listed")
    return tuple(sorted(axis if axis < 0 else axis - builder.rank(node.input(0)) for axis in axes))


def broadcasts_over(builder: RuleBuilder, value: str, x: str, axes: Collection[int]) -> bool:
    """Whether `value` meets `x` with size 1 on `axes`, which count from the end, and with the sizes of `x` elsewhere."""
    shape = builder.shape(x)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape, -len(shape)))
    return builder.shape(value, len(shape)) == kept


def keeps_axes(builder: RuleBuilder, name: str) -> bool:
    return attributes(builder.producers[name])["keepdims"]


_SUM = Op("Reduce", kind=Reduction.SUM).named("total") | Op("AvgPool").named("total") * Number("cells")
# A count that follows from a dynamic size is cast from an integer. `jnp.var` takes its degrees of freedom from it.
_COUNT = (Number("number") | Op("Cast") | Op("Cast") - 0).named("count")
_QUOTIENT = Through((*RESHAPES, "Transpose"), _SUM, "moves") / _COUNT
_PRODUCT = Through((*RESHAPES, "Transpose"), _SUM, "moves") * Number("share")
_GUARDED = Op("Where", Op("Greater", _COUNT, 0), Through(RESHAPES, Op("Reduce").named("mean"), "moves"), Number("nan"))


@rule(_QUOTIENT | _PRODUCT | _GUARDED)
def mean(builder: RuleBuilder, match: Match) -> Node | None:
    """A sum over axes or windows that is divided by its count, and `jnp.var`'s NaN for a count of 0."""
    node = builder.producers[match.get("total") or match["mean"]]
    if node.op == "AvgPool":
        cells = match["cells"]
    else:
        shape = builder.shape(node.input(0))
        cells = math.prod(shape[axis] for axis in reduced_axes(builder, node.output(0)))
    if "share" in match:
        fits = not isinstance(cells, SymbolicSize) and math.isclose(match["share"] * cells, 1, rel_tol=1e-6)
    else:
        count = builder.type(match["count"])
        fits = count.contents is not None and count.size == 1 and count.contents.item() == cells
        fits = fits and count.ndim <= builder.rank(builder.root.input(1 if "mean" in match else 0))
    if "mean" in match:
        fits = fits and node.attrs["kind"] == Reduction.MEAN and math.isnan(match["nan"])
    if not fits or not builder.type(node.input(0)).is_float:
        return None
    if node.op == "Reduce":
        node = node.replace(attrs={**node.attrs, "kind": Reduction.MEAN})
    return builder.followed_by(node, match["moves"])


_POWERS = Op("Exp", Value("logits")).named("powers")
_TOTAL = reshaped(Op("Reduce", _POWERS, kind=Reduction.SUM).named("total"))
_SHIFTED = Value("x") - (Op("Reduce", Value("x"), keepdims=True).named("top") | Value("shift"))


@rule(_POWERS / _TOTAL | Value("logits") - reshaped(Op("Log", _TOTAL)))
def softmax(builder: RuleBuilder, match: Match) -> Node | None:
    """`exp(x) / sum(exp(x))` and `x - log(sum(exp(x)))`. Taking one number from a whole row of `x` changes neither."""
    x, axes = match["logits"], reduced_axes(builder, match["total"])
    is_direct = keeps_axes(builder, match["total"]) and not match["reshapes"]
    if len(axes) != 1 or not (is_direct or broadcasts_over(builder, builder.root.input(1), x, axes)):
        return None
    if shifted := builder.match(_SHIFTED, x):
        if "top" in shifted:
            is_per_row = reduced_axes(builder, shifted["top"]) == axes
        else:
            shape = builder.shape(x)
            is_per_row = (
                builder.shape(shifted["x"]) == shape and builder.shape(shifted["shift"], len(shape))[axes[0]] == 1
            )
        x = shifted["x"] if is_per_row else x
    (axis,) = builder.producers[match["total"]].attrs["axes"]
    return new_node("Softmax" if builder.root.op == "Div" else "LogSoftmax", x, axis=axis)


_POSITIVE = Op("Activation", Value("logit"), kind=Activation.SIGMOID).named("positive")
_NEGATIVE = Op("Sub", 1, _POSITIVE) | (Op("Neg", _POSITIVE) | _POSITIVE * -1) + 1 | (_POSITIVE - 1) * -1


@rule(Op("Concat", _NEGATIVE, _POSITIVE))
def binary_softmax(builder: RuleBuilder, match: Match) -> Node | None:
    """`[1 - sigmoid(z), sigmoid(z)]` as `softmax([0, z])`, if `z` is a layer's one output. Losses then find the logits."""
    logit, axis = match["logit"], builder.root.attrs["axis"]
    terms = builder.producers[logit].inputs if builder.match(Op("Add").named("sum"), logit) else (logit,)
    layers = [builder.producers.get(x) for x in terms if x not in builder.tensors or builder.tensors[x].size > 1]
    if len(builder.root.inputs) != 2 or not layers:
        return None
    for layer in layers:
        if not layer or not has_one_output(builder.source, layer):
            return None
        channels = -1 if layer.op == "MatMul" else image_channel_axis(layer)
        if axis != channels and axis % builder.rank(logit) != channels % builder.rank(logit):
            return None
    return new_node("Softmax", builder.emit(new_node("Pad", logit, pads=(1, 0), axes=(axis,))), axis=axis)
