"""Dropout: a product with a mask that compares uniform random numbers with a constant."""

import math
from typing import NamedTuple

import numpy as np

from mstrain.formats.jaxpr.emitter import UNSUPPORTED
from mstrain.graph import Graph, Node
from mstrain.ops.random import Distribution
from mstrain.passes.patterns import Apply, Capture, Match, Number, Pattern, Through, reshaped
from mstrain.passes.rules import Rule, RuleBuilder, new_node, rule

_BELOW, _ABOVE = ("Less", "LessEqual"), ("Greater", "GreaterEqual")
_DRAW = reshaped(Apply(UNSUPPORTED, Capture("ones")).named("draw"), "steps")
_MASK = Through(("Reshape", "Cast", "Not"), Apply(_BELOW + _ABOVE, _DRAW, Number("bound")).named("test"), "steps")


def _scaled(pattern: Pattern) -> Pattern:
    return pattern * Number("factor") | pattern / Number("divisor")


class _Mask(NamedTuple):
    """True where the random numbers are below a bound, or with `below` unset above it: a `share` of the time."""

    below: bool
    share: float

    @classmethod
    def of(cls, builder: RuleBuilder, match: Match) -> "_Mask | None":
        if "uniform" not in builder.producers[match["draw"]].attrs or not builder.type(builder.root.output(0)).is_float:
            return None
        negations = [step.op for step in match["steps"]].count("Not") + ("inverted" in match)
        below = (builder.producers[match["test"]].op in _BELOW) == (negations % 2 == 0)
        bound = min(max(match["bound"], 0), 1)
        return cls(below, bound if below else 1 - bound)

    def is_offset_by(self, scaling: Match) -> bool:
        """Whether a match of `_scaled` divides by the share."""
        return math.isclose(self.share * scaling.get("factor", 1), scaling.get("divisor", 1), rel_tol=1e-5)


class Dropouts:
    """The rules, for one sweep, that put `share * Dropout(ones)` in the place of a mask in a product.

    Outside training that is the mask's mean. A mask that several values share stays one. Numbers that are a mask and
    something else too are left alone, and so refused.
    """

    def __init__(self) -> None:
        x = Capture("x")
        masked = x * _MASK | Apply("Where", _MASK, x, 0) | Apply("Where", _MASK, 0, x.named("inverted"))
        self.rules = [
            Rule(_scaled(_MASK), self._scaled_mask),
            Rule(masked, self._masked),
            Rule(_scaled(x), self._rescaled),
        ]
        self._dropouts: dict[str, tuple[_Mask, str]] = {}
        # The values that have been multiplied by a mask's share, which a later factor may undo.
        self._shrunk: dict[str, tuple[_Mask, Node]] = {}

    def with_noise(self, graph: Graph) -> Graph:
        """After the sweep, a Random node for each draw that has a row for each example and has served as no mask."""

        def drawn(node: Node) -> Node:
            is_noise = node.op == UNSUPPORTED and node.attrs.get("uniform") and node.output(0) not in self._dropouts
            return node.replace(op="Random", attrs={"kind": Distribution.UNIFORM}) if is_noise else node

        return graph.replace(nodes=tuple(map(drawn, graph.nodes)))

    def _multiplier(self, builder: RuleBuilder, match: Match, mask: _Mask) -> str | None:
        """`mask / share`. Random numbers that give two different masks have no such form."""
        if match["draw"] not in self._dropouts:
            dropout = builder.emit(new_node("Dropout", match["ones"], rate=round(1 - mask.share, 7)))
            self._dropouts[match["draw"]] = mask, dropout
        first, name = self._dropouts[match["draw"]]
        for step in match["steps"]:
            if step.op == "Reshape":
                name = builder.emit(step.replace(inputs=(name,)))
        return name if first == mask else None

    def _scaled_mask(self, builder: RuleBuilder, match: Match) -> str | None:
        mask = _Mask.of(builder, match)
        return self._multiplier(builder, match, mask) if mask and mask.is_offset_by(match) else None

    def _masked(self, builder: RuleBuilder, match: Match) -> Node | None:
        x, mask = match["x"], _Mask.of(builder, match)
        if not mask or builder.number(x) is not None or not (multiplier := self._multiplier(builder, match, mask)):
            return None
        if (scaling := builder.match(_scaled(Capture("x")), x)) and mask.is_offset_by(scaling):
            return new_node("Mul", scaling["x"], multiplier)
        dropped = new_node("Mul", x, multiplier)
        self._shrunk[builder.root.output(0)] = mask, dropped
        return new_node("Mul", builder.emit(dropped), builder.constant(np.float32(mask.share)))

    def _rescaled(self, builder: RuleBuilder, match: Match) -> Node | None:
        mask, dropped = self._shrunk.get(match["x"], (None, None))
        return dropped if mask and mask.is_offset_by(match) else None


@rule(Capture("x") * Apply("Dropout").named("mask"))
def merged_dropout(builder: RuleBuilder, match: Match) -> Node | None:
    """`Mul(x, Dropout(ones))` as `Dropout(x)`, where the mask has the shape of `x` and serves nothing else."""
    x, mask = match["x"], match["mask"]
    is_new = builder.source.producers[mask].op == "Dropout"
    if x == mask or not is_new or builder.shape(x) != builder.shape(mask) or not builder.has_one_reader(mask):
        return None
    return builder.producers[mask].replace(inputs=(x,))
