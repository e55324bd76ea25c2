"""Giving layers the scale and bias that follow them."""

from collections.abc import Sequence, Set

from mstrain.graph import Node
from mstrain.graph.symbolic import Dims, is_static
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.patterns import Apply, Capture, Match
from mstrain.passes.rules import Rule, RuleBuilder, new_node

_NORMS = tuple(name for name, op in OPS.items() if op.normalizes)
_AFFINE = tuple(name for name, op in OPS.items() if op.is_affine)
_SCALED = Apply(_NORMS).named("y") * Capture("vector")
_BIASED = Apply((*_NORMS, *_AFFINE)).named("y") + Capture("vector")


def scales_and_biases(on_data: Set[str]) -> Rule:
    """The rule that merges a Mul or Add of a stored vector into the layer before it, if nothing else reads that."""

    def replace(builder: RuleBuilder, match: Match) -> Node | None:
        y, vector = match["y"], match["vector"]
        layer, slot = builder.producers[y], 1 if builder.root.op == "Mul" else 2
        inputs = [layer.input(position) for position in range(max(3, len(layer.inputs)))]
        if vector in on_data or vector == y or any(inputs[slot:3]) or not builder.has_one_reader(y):
            return None
        axes = range(builder.rank(y))
        own = (
            [axes[image_channel_axis(layer)]] if "layout" in attributes(layer) else axes[layer.attrs.get("axis", -1) :]
        )
        inputs[slot] = along(builder, vector, y, own)
        return layer.replace(inputs=tuple(inputs)) if inputs[slot] else None

    return Rule(_SCALED | _BIASED, replace)


def along(builder: RuleBuilder, name: str, x: str, axes: Sequence[int]) -> str:
    """The value `name` in the shape of those axes of `x`, if it meets `x` with a number for each place on them. Else ""."""
    shape = builder.shape(x)
    wanted = tuple(shape[axis] for axis in axes)
    expected = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    if builder.shape(name, len(shape)) != expected or not is_static(*wanted):
        return ""
    return in_shape(builder, name, wanted)


def in_shape(builder: RuleBuilder, name: str, shape: Dims) -> str:
    name = builder.unshaped(name)
    return name if builder.shape(name) == shape else builder.emit(new_node("Reshape", name, shape=shape))
