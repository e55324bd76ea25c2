"""Means, softmax and its logarithm."""

import math
from collections.abc import Collection
from typing import Any

from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.symbolic import Dim, UndecidedError, is_static
from mstrain.graph.windows import Ints
from mstrain.ops import attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.sizes.contents import as_attribute
from mstrain.passes.analysis.weight_axes import has_one_output
from mstrain.passes.patterns import RESHAPES, Apply, Capture, Match, Number, Through, reshaped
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


_SUM = Apply("Reduce", kind=Reduction.SUM).named("total") | Apply("AvgPool").named("total") * Number("cells")
_MOVED_SUM = Through((*RESHAPES, "Transpose"), _SUM, "moves")
# A count that follows from a dynamic size is cast from an integer. `jnp.var` takes its degrees of freedom from it.
_COUNT = (Number("number") | Apply("Cast") | Apply("Cast") - 0).named("count")


def _cells(builder: RuleBuilder, name: str) -> Dim:
    """How many elements the Reduce that gives `name` makes one of."""
    if builder.type(name).dims is None:
        raise UndecidedError("the Reduce may have axes that its input lacks")
    shape = builder.shape(builder.producers[name].input(0))
    return math.prod(shape[axis] for axis in reduced_axes(builder, name))


def _count(builder: RuleBuilder, name: str) -> Any:
    count = builder.type(name)
    return as_attribute(count) if count.ndim == 0 else builder.number(name)


@rule(_MOVED_SUM / _COUNT | _MOVED_SUM * Number("share"))
def mean(builder: RuleBuilder, match: Match) -> Node | None:
    """A sum over axes or windows that is divided by its count."""
    node = builder.producers[match["total"]]
    cells = match["cells"] if node.op == "AvgPool" else _cells(builder, match["total"])
    if "share" in match:
        fits = is_static(cells) and math.isclose(match["share"] * cells, 1, rel_tol=1e-6)
    else:
        fits = _count(builder, match["count"]) == cells and not builder.numbers_add_axes(builder.root)
    if not fits or not builder.type(node.input(0)).is_float:
        return None
    if node.op == "Reduce":
        node = node.replace(attrs={**node.attrs, "kind": Reduction.MEAN})
    return builder.followed_by(node, match["moves"])


_MEAN = reshaped(Apply("Reduce", kind=Reduction.MEAN).named("mean")).named("result")


@rule(Apply("Where", Apply("Greater", _COUNT, 0), _MEAN, Number("otherwise")))
def guarded_mean(builder: RuleBuilder, match: Match) -> str | None:
    """`jnp.var` gives NaN for a count of 0, as a mean does by itself."""
    fits = builder.rank(match["count"]) == 0 and _count(builder, match["count"]) == _cells(builder, match["mean"])
    return match["result"] if fits and math.isnan(match["otherwise"]) else None


@rule(Apply("Reduce", _MEAN, kind=Reduction.MEAN, keepdims=False))
def mean_of_means(builder: RuleBuilder, match: Match) -> Node | None:
    """One mean over the axes of both, where the first gave its axes back with the size 1 and has no other reader."""
    x, first = builder.producers[match["mean"]].input(0), reduced_axes(builder, match["mean"])
    is_private = builder.has_one_reader(match["mean"]) and builder.has_one_reader(match["result"])
    if not is_private or builder.rank(match["result"]) != builder.rank(x):
        return None
    if not broadcasts_over(builder, match["result"], x, first):
        return None
    second = reduced_axes(builder, builder.root.output(0))
    axes = tuple(sorted(axis + builder.rank(x) for axis in {*first, *second}))
    both = builder.emit(new_node("Reduce", x, kind=Reduction.MEAN, axes=axes, keepdims=True))
    return new_node("Squeeze", both, axes=second)


_POWERS = Apply("Exp", Capture("logits")).named("powers")
_TOTAL = reshaped(Apply("Reduce", _POWERS, kind=Reduction.SUM).named("total"))
_SHIFTED = Capture("x") - (
    Apply("Reduce", Capture("x"), kind=Reduction.MAX, keepdims=True).named("top") | Capture("shift")
)


@rule(_POWERS / _TOTAL | Capture("logits") - reshaped(Apply("Log", _TOTAL)))
def softmax(builder: RuleBuilder, match: Match) -> Node | None:
    """`exp(x) / sum(exp(x))` and `x - log(sum(exp(x)))`. Taking one number from a whole row of `x` changes neither."""
    x, axes = match["logits"], reduced_axes(builder, match["total"])
    is_direct = keeps_axes(builder, match["total"]) and not match["reshapes"]
    if len(axes) != 1 or not (is_direct or broadcasts_over(builder, builder.root.input(1), x, axes)):
        return None
    if shifted := builder.match(_SHIFTED, x):
        if "top" in shifted and axes[0] not in reduced_axes(builder, shifted["top"]):
            return None
        if "top" in shifted or _is_row_shift(builder, shifted["x"], shifted["shift"], axes[0]):
            x = shifted["x"]
    (axis,) = builder.producers[match["total"]].attrs["axes"]
    return new_node("Softmax" if builder.root.op == "Div" else "LogSoftmax", x, axis=axis)


def _is_row_shift(builder: RuleBuilder, x: str, shift: str, axis: int) -> bool:
    shape = builder.shape(x)
    return shape == builder.shape(builder.root.output(0)) and builder.shape(shift, len(shape))[axis] == 1


_POSITIVE = Apply("Activation", Capture("logit"), kind=Activation.SIGMOID).named("positive")
_NEGATIVE = Apply("Sub", 1, _POSITIVE) | (Apply("Neg", _POSITIVE) | _POSITIVE * -1) + 1 | (_POSITIVE - 1) * -1


@rule(Apply("Concat", _NEGATIVE, _POSITIVE))
def binary_softmax(builder: RuleBuilder, match: Match) -> Node | None:
    """`[1 - sigmoid(z), sigmoid(z)]` as `softmax([0, z])`, if `z` is a layer's one output. Losses then find the logits."""
    logit, axis = match["logit"], builder.root.attrs["axis"]
    terms = builder.producers[logit].inputs if builder.match(Apply("Add").named("sum"), logit) else (logit,)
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
