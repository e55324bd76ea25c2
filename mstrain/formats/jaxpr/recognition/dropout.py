"""Dropout: a product with a mask that compares uniform random numbers with a constant."""

import math

import numpy as np

from mstrain.formats.jaxpr.emitter import UNSUPPORTED
from mstrain.graph import Node
from mstrain.passes.patterns import Apply, Capture, Match, Number, Pattern, Through, reshaped
from mstrain.passes.rules import Rule, RuleBuilder, new_node, rule

_BELOW, _ABOVE = ("Less", "LessEqual"), ("Greater", "GreaterEqual")
_DRAW = reshaped(Apply(UNSUPPORTED, Capture("ones")).named("draw"), "steps")
_MASK = Through(("Reshape", "Cast", "Not"), Apply(_BELOW + _ABOVE, _DRAW, Number("bound")).named("test"), "steps")


def _scaled(pattern: Pattern) -> Pattern:
    return pattern * Number("factor") | pattern / Number("divisor")


def _undoes(match: Match, share: float) -> bool:
    """Whether a match of `_scaled` divides by `share`."""
    return math.isclose(share * match.get("factor", 1), match.get("divisor", 1), rel_tol=1e-5)


def dropouts() -> list[Rule]:
    """The rules, for one sweep, that put `share * Dropout(ones)` in the place of a mask in a product.

    Outside training that is the mask's mean. A mask that several values share stays one. Any other use of the random
    numbers is left alone, and so refused.
    """
    drawn: dict[str, tuple[tuple[bool, float], str]] = {}

    def multiplier(builder: RuleBuilder, match: Match) -> tuple[str, float]:
        """`mask / share`, and the share that the mask keeps. Numbers that give two different masks have no such form."""
        negations = sum(step.op == "Not" for step in match["steps"]) + ("dropped" in match)
        keeps_below = (builder.producers[match["test"]].op in _BELOW) == (negations % 2 == 0)
        bound = min(max(match["bound"], 0), 1)
        share = bound if keeps_below else 1 - bound
        if match["draw"] not in drawn:
            dropout = builder.emit(new_node("Dropout", match["ones"], rate=round(1 - share, 7)))
            drawn[match["draw"]] = (keeps_below, share), dropout
        first, name = drawn[match["draw"]]
        for step in match["steps"]:
            name = builder.emit(step.replace(inputs=(name,))) if step.op == "Reshape" else name
        return name if first == (keeps_below, share) else "", share

    def is_float(builder: RuleBuilder, match: Match) -> bool:
        return builder.producers[match["draw"]].attrs.get("uniform") and builder.type(builder.root.output(0)).is_float

    @rule(_scaled(_MASK))
    def scaled_mask(builder: RuleBuilder, match: Match) -> str | None:
        name, share = multiplier(builder, match) if is_float(builder, match) else ("", 0)
        return name if _undoes(match, share) else None

    @rule(
        Capture("x") * _MASK
        | Apply("Where", _MASK, Capture("x"), 0)
        | Apply("Where", _MASK, 0, Capture("x").named("dropped"))
    )
    def masked(builder: RuleBuilder, match: Match) -> Node | None:
        if builder.number(match["x"]) is not None or not is_float(builder, match):
            return None
        name, share = multiplier(builder, match)
        if not name:
            return None
        if (scaling := builder.match(_scaled(Capture("x")), match["x"])) and _undoes(scaling, share):
            return new_node("Mul", scaling["x"], name)
        product = builder.emit(new_node("Mul", match["x"], name))
        shares[builder.root.output(0)] = product, share
        return new_node("Mul", product, builder.constant(np.float32(share)))

    shares: dict[str, tuple[str, float]] = {}

    @rule(_scaled(Capture("y")))
    def rescaled(builder: RuleBuilder, match: Match) -> Node | None:
        product, share = shares.get(match["y"], ("", 0))
        return builder.producers[product] if product and _undoes(match, share) else None

    return [scaled_mask, masked, rescaled]


@rule(Capture("x") * Apply("Dropout").named("mask"))
def merged_dropout(builder: RuleBuilder, match: Match) -> Node | None:
    """`Mul(x, Dropout(ones))` as `Dropout(x)`, where the mask has the shape of `x` and serves nothing else."""
    x, mask = match["x"], match["mask"]
    is_new = builder.source.producers[mask].op == "Dropout"
    if x == mask or not is_new or builder.shape(x) != builder.shape(mask) or not builder.has_one_reader(mask):
        return None
    return builder.producers[mask].replace(inputs=(x,))
