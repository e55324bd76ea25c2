"""Normalisations: `(x - mean) / sqrt(variance + epsilon)`, with or without a scale among the factors."""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Activation, Layout, Reduction
from mstrain.graph.symbolic import Dim, Dims, UndecidedError, exact_quotient
from mstrain.graph.windows import Ints, inverse
from mstrain.ops.shapes import transpose_perm
from mstrain.passes.patterns import Apply, Capture, Match, Number, Pattern, reshaped, squared
from mstrain.passes.recognize.reductions import broadcasts_over, keeps_axes, reduced_axes
from mstrain.passes.rules import Rule, RuleBuilder, new_node, rule

_CENTRED, _SCALE = Capture("x") - Capture("mean"), Capture("scale")
_PADDED = reshaped(Capture("variance") + Number("epsilon"))
_ROOT = reshaped(Apply("Sqrt", _PADDED) | Apply("Pow", _PADDED, 0.5))
_INVERTED_ROOT = Apply("Reciprocal", _ROOT) | Apply("Div", 1, _ROOT)
_INVERSE = reshaped(Apply("Rsqrt", _PADDED) | Apply("Pow", _PADDED, -0.5) | _INVERTED_ROOT)
_DIVISOR, _FACTOR = _ROOT.named("spread"), _INVERSE.named("spread")
_GAIN = reshaped(_FACTOR * _SCALE | _SCALE / _DIVISOR, "gain reshapes")
_NUMERATOR = _CENTRED | _CENTRED * _SCALE
NORMALIZED = _NUMERATOR / _DIVISOR | _NUMERATOR * _FACTOR | _CENTRED * _GAIN | _CENTRED / (_DIVISOR / _SCALE)


class Norm(NamedTuple):
    """The parts of a match of `NORMALIZED`. `spread` holds the variance's elements in the shape that meets `x`."""

    x: str
    mean: str
    variance: str
    spread: str
    epsilon: float
    scale: str

    @classmethod
    def of(cls, builder: RuleBuilder, match: Match) -> "Norm":
        spread, scale = match["spread"], match.get("scale", "")
        if steps := match.get("gain reshapes"):
            if builder.shape(scale) != builder.shape(spread):
                raise UndecidedError("the scale and the variance are broadcast before they are reshaped")
            for step in steps:
                spread, scale = (builder.emit(step.replace(inputs=(name,))) for name in (spread, scale))
        return cls(match["x"], match["mean"], match["variance"], spread, match["epsilon"], scale)

    def scaled(self, builder: RuleBuilder, node: Node) -> Node:
        return new_node("Mul", builder.emit(node), self.scale) if self.scale else node

    def axes(self, builder: RuleBuilder) -> Ints:
        """The axes of `x`, counted from the end, along which the mean and the variance are broadcast."""
        rank = builder.rank(self.x)
        axes = tuple(axis for axis, size in enumerate(builder.shape(self.mean, rank), -rank) if size == 1)
        if not all(broadcasts_over(builder, name, self.x, axes) for name in (self.mean, self.spread)):
            raise UndecidedError("the mean and the variance have different shapes")
        return axes


def _mean_of(operand: Pattern, label: str) -> Pattern:
    return reshaped(Apply("Reduce", operand, kind=Reduction.MEAN).named(label))


_MEAN = _mean_of(Capture("averaged"), "mean")
_CENTRE, _SOURCE = _MEAN.named("centre"), Capture("source")
_TWO_PASS = _mean_of(squared(_SOURCE - _CENTRE), "squares").named("two passes")
_UNCLIPPED = reshaped(_TWO_PASS | _mean_of(squared(_SOURCE), "squares") - squared(_CENTRE))
# A variance is clipped at 0 against rounding.
_VARIANCE = _UNCLIPPED | reshaped(
    Apply("Maximum", _UNCLIPPED, 0) | Apply("Activation", _UNCLIPPED, kind=Activation.RELU)
)


def runs(shape: Dims, axes: Collection[int]) -> list[tuple[bool, Dim]]:
    """The sizes of the alternating runs of kept and reduced axes. Reductions with equal runs take the same elements."""
    long_axes = [(axis in axes, size) for axis, size in enumerate(shape, -len(shape)) if size != 1]
    groups = itertools.groupby(long_axes, key=lambda pair: pair[0])
    return [(is_reduced, math.prod(size for _, size in group)) for is_reduced, group in groups]


def _untransposed(builder: RuleBuilder, name: str) -> tuple[str, Ints]:
    node, rank = builder.producers.get(name), builder.rank(name)
    if node and node.op == "Transpose" and not node.refs:
        return node.input(0), transpose_perm(node.attrs, rank)
    return name, tuple(range(rank))


def _runs_in(builder: RuleBuilder, x: str, source: str, axes: Ints) -> list[tuple[bool, Dim]] | None:
    """The runs of `x` that a reduction of `source` takes, if that is `x` reshaped, or transposed along `axes` only."""
    if builder.unshaped(source) == builder.unshaped(x):
        return runs(builder.shape(source), axes)
    (root, x_perm), (source_root, source_perm) = _untransposed(builder, x), _untransposed(builder, source)
    reduced = [axis for place, axis in enumerate(source_perm, -len(source_perm)) if place in axes]
    x_kept, source_kept = ([axis for axis in perm if axis not in reduced] for perm in (x_perm, source_perm))
    if root != source_root or x_kept != source_kept:
        return None
    return runs(builder.shape(x), [x_perm.index(axis) - len(x_perm) for axis in reduced])


def moment_runs(builder: RuleBuilder, x: str, mean_name: str, variance_name: str) -> list[tuple[bool, Dim]] | None:
    """The runs of `x` over which these two values are its mean and its variance, if they are."""
    mean, variance = builder.match(_MEAN, mean_name), builder.match(_VARIANCE, variance_name)
    if not mean or not variance:
        return None
    source, axes = variance["source"], reduced_axes(builder, variance["squares"])
    if "two passes" in variance and not broadcasts_over(builder, variance["centre"], source, axes):
        return None
    found = _runs_in(builder, x, source, axes)
    means = (_runs_in(builder, x, each["averaged"], reduced_axes(builder, each["mean"])) for each in (mean, variance))
    return found if all(each == found for each in means) else None


def _direct_axes(builder: RuleBuilder, match: Match) -> Ints:
    """The axes of moments that are taken of `x` itself and keep their axes. To prove that takes no shapes."""
    mean, variance = builder.match(_MEAN, match["mean"]), builder.match(_VARIANCE, match["variance"])
    if not mean or not variance or match.get("gain reshapes") or any(x["reshapes"] for x in (match, mean, variance)):
        return ()
    reductions = mean["mean"], variance["mean"], variance["squares"]
    if not all(keeps_axes(builder, name) for name in reductions):
        return ()
    axes = {reduced_axes(builder, name) for name in reductions}
    is_of_x = match["x"] == mean["averaged"] == variance["averaged"] == variance["source"]
    return axes.pop() if is_of_x and len(axes) == 1 else ()


def _example_axes(builder: RuleBuilder, norm: Norm) -> Ints:
    """The axes after the first over which a norm takes its moments, or none if it does anything else."""
    found = moment_runs(builder, norm.x, norm.mean, norm.variance)
    if found is None:
        return ()
    axes = tuple(axis for axis in norm.axes(builder) if axis != -builder.rank(norm.x))
    return axes if found == runs(builder.shape(norm.x), axes) else ()


@rule(NORMALIZED)
def layer_norm(builder: RuleBuilder, match: Match) -> Node | None:
    """A norm over the last axes."""
    norm = Norm.of(builder, match)
    axes = _direct_axes(builder, match) or _example_axes(builder, norm)
    if not axes or axes[0] != -len(axes):
        return None
    return norm.scaled(builder, new_node("LayerNorm", norm.x, axis=axes[0], epsilon=norm.epsilon))


def layer_norm_weights(source: Graph) -> Rule:
    """The rule that gives a stored scale, and then an offset, to each LayerNorm that `source` spelt out."""
    whole = {node.output(0) for node in source.nodes if node.op == "LayerNorm"}

    def replace(builder: RuleBuilder, match: Match) -> Node | None:
        norm, weight = builder.producers[match["y"]], builder.tensors.get(match["weight"])
        is_next = len(norm.inputs) == (1 if builder.root.op == "Mul" else 2)
        if match["y"] in whole or not is_next or weight is None or not builder.has_one_reader(match["y"]):
            return None
        fits = weight.ndim == -norm.attrs["axis"] and min(weight.shape) > 1
        return norm.replace(inputs=(*norm.inputs, match["weight"]), name="") if fits else None

    return Rule(Apply(("Mul", "Add"), Apply("LayerNorm").named("y"), Capture("weight")), replace)


_REPEATED = reshaped(Apply("Expand", Capture("moment")).named("repeated")) | Capture("moment")


@rule(NORMALIZED)
def group_norm(builder: RuleBuilder, match: Match) -> Node | None:
    """A norm whose moments are those of groups of channels, repeated for each channel of a group."""
    norm = Norm.of(builder, match)
    mean, variance = (builder.match(_REPEATED, name) or {} for name in (norm.mean, norm.variance))
    found = moment_runs(builder, norm.x, mean["moment"], variance["moment"])
    if found is None or builder.rank(norm.x) < 2:
        return None
    shape = builder.shape(norm.x)
    groups = exact_quotient(builder.type(mean["moment"]).size, shape[0])
    for layout, axis in ((Layout.CHANNELS_LAST, len(shape) - 1), (Layout.CHANNELS_FIRST, 1)):
        channels, space = shape[axis], [each for each in range(1, len(shape)) if each != axis]
        if not (isinstance(groups, int) and isinstance(channels, int) and groups and channels % groups == 0):
            continue
        grouped = (*shape[:axis], groups, channels // groups, *shape[axis + 1 :])
        expected = runs(grouped, [each - len(grouped) for each in range(1, len(grouped)) if each != axis])
        repeats = runs((shape[0] * groups, channels // groups), [-1])
        over_space = [each - len(shape) for each in space]
        if (
            found == expected
            and all(_repeat_runs(builder, each) == repeats for each in (mean, variance))
            and all(broadcasts_over(builder, name, norm.x, over_space) for name in (norm.mean, norm.spread))
        ):
            attrs = {"groups": groups, "epsilon": norm.epsilon, "layout": layout}
            return norm.scaled(builder, new_node("GroupNorm", norm.x, "", "", **attrs))
    return None


def _repeat_runs(builder: RuleBuilder, match: Match) -> list[tuple[bool, Dim]]:
    shape = builder.shape(match.get("repeated") or match["moment"])
    before = builder.shape(match["moment"], len(shape))
    return runs(shape, [axis for axis, size in enumerate(before, -len(shape)) if size == 1])


@rule(NORMALIZED)
def transposed_layer_norm(builder: RuleBuilder, match: Match) -> Node | None:
    """A norm over other axes than the last, as a LayerNorm between Transposes."""
    norm = Norm.of(builder, match)
    if not (axes := _example_axes(builder, norm)):
        return None
    node = new_node("LayerNorm", norm.x, axis=-len(axes), epsilon=norm.epsilon)
    return norm.scaled(builder, with_axes_last(builder, node, axes))


def with_axes_last(builder: RuleBuilder, node: Node, axes: Ints) -> Node:
    """`node` between Transposes that move `axes` of its first input, counted from the end, last and back again."""
    rank = builder.rank(node.input(0))
    perm = tuple(sorted(range(rank), key=lambda axis: axis - rank in axes))
    steps = node, new_node("Transpose", perm=inverse(perm))
    return builder.followed_by(new_node("Transpose", node.input(0), perm=perm), steps)
