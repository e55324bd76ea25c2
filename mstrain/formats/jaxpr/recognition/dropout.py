"""Dropout: a product with a mask that compares uniform random numbers with a constant."""

import math
from typing import NamedTuple

import numpy as np

from mstrain.formats.jaxpr.emitter import UNSUPPORTED, JaxprBuilder, TracedValue
from mstrain.graph import Graph, Node

_KEEPS_BELOW = {"Less": True, "LessEqual": True, "Greater": False, "GreaterEqual": False}


class _Mask(NamedTuple):
    """True where the random numbers `draw` are below a bound, or with `below` unset above it: a `share` of the time."""

    draw: TracedValue
    below: bool
    share: float

    def inverted(self) -> "_Mask":
        return _Mask(self.draw, not self.below, 1 - self.share)

    def is_offset_by(self, factor: float) -> bool:
        return math.isclose(self.share * factor, 1, rel_tol=1e-5)


class Dropouts:
    """Puts `share * Dropout(ones)` in the place of a mask in a product. A mask that several values share stays one.

    Outside training that is the mask's mean. Any other use of the random numbers is left alone, and so refused.
    """

    def __init__(self, at: JaxprBuilder) -> None:
        self._at = at
        self._multipliers: dict[str, tuple[_Mask, TracedValue]] = {}
        # The values that have been multiplied by a mask's share, which a later factor may undo.
        self._shrunk: dict[str, tuple[_Mask, TracedValue]] = {}

    def dropout(self, y: TracedValue) -> TracedValue | None:
        """`y` by way of a Dropout node, if it is such a product."""
        at = self._at
        if scaling := at.scaling(y):
            return self._rescaled(*scaling)
        for x, flags in (operands, operands[::-1]) if (operands := at.operands(y, "Mul")) else ():
            if mask := self._mask(flags):
                return self._masked(x, mask, flags)
        match at.operands(y, "Where"):
            case [flags, yes, no] if (mask := self._mask(flags)) and y.dtype.kind == "f":
                if at.scalar(no) == 0:
                    return self._masked(yes, mask, flags)
                if at.scalar(yes) == 0:
                    return self._masked(no, mask.inverted(), flags)
        return None

    def _mask(self, flags: TracedValue) -> _Mask | None:
        at = self._at
        node = at.made_by(at.unshaped(flags), "Cast", "Not", *_KEEPS_BELOW)
        if node is None:
            return None
        first, *others = (at.values[name] for name in node.inputs)
        if not others:
            mask = self._mask(first)
            return mask.inverted() if mask and node.op == "Not" else mask
        source, bound = at.made_by(draw := at.unshaped(first), UNSUPPORTED), at.scalar(others[0])
        if not source or not source.attrs.get("uniform") or bound is None:
            return None
        mask = _Mask(draw, True, min(max(bound, 0), 1))
        return mask if _KEEPS_BELOW[node.op] else mask.inverted()

    def _multiplier(self, mask: _Mask, flags: TracedValue) -> TracedValue | None:
        """`flags / share`. Random numbers that give two different masks have no such form."""
        at = self._at
        if mask.draw.name not in self._multipliers:
            ones = at.expand(at.literal(1, np.dtype(np.float32)), mask.draw.shape)
            self._multipliers[mask.draw.name] = (
                mask,
                at.emit_many("Dropout", [ones], [ones], rate=round(1 - mask.share, 7))[0],
            )
        first, multiplier = self._multipliers[mask.draw.name]
        return at.reshape(multiplier, flags.shape) if first == mask and flags.size == multiplier.size else None

    def _masked(self, x: TracedValue, mask: _Mask, flags: TracedValue) -> TracedValue | None:
        at = self._at
        if x.dtype.kind != "f" or at.scalar(x) is not None or not (multiplier := self._multiplier(mask, flags)):
            return None
        if (scaling := at.scaling(x)) and mask.is_offset_by(scaling[1]):
            return at.elementwise("Mul", scaling[0], multiplier)
        dropped = at.elementwise("Mul", x, multiplier)
        shrunk = at.elementwise("Mul", dropped, mask.share)
        self._shrunk[shrunk.name] = mask, dropped
        return shrunk

    def _rescaled(self, x: TracedValue, factor: float) -> TracedValue | None:
        if x.name in self._shrunk:
            mask, dropped = self._shrunk[x.name]
            return dropped if mask.is_offset_by(factor) else None
        found = self._mask(x)
        return self._multiplier(found, x) if found and found.is_offset_by(factor) and x.dtype.kind == "f" else None


def merge_dropouts(at: JaxprBuilder, graph: Graph) -> Graph:
    """`Mul(x, Dropout(ones))` as `Dropout(x)`, where the mask has the shape of `x` and serves nothing else."""

    def merged(node: Node) -> Node:
        for x, mask in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            source = at.made_by(at.values[mask], "Dropout")
            if source and x != mask and at.values[x].shape == at.values[mask].shape and graph.sole_reader(mask):
                return source.replace(inputs=(x,), outputs=node.outputs)
        return node

    return graph.replace(nodes=tuple(map(merged, graph.nodes))).pruned()
