"""Which function reads which of Lite's ops, and what those functions share."""

from collections.abc import Callable
from typing import Any

from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.table import BY_PRIMITIVE
from mstrain.graph import Node

Expansion = Callable[[Reading, Node], object]
EXPANSIONS: dict[str, Expansion] = {}


def reads(*primitives: str) -> Callable[[Expansion], Expansion]:
    """Register a function that appends our nodes for a node of one of Lite's `primitives`."""

    def register(function: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(primitives, function))
        return function

    return register


def finish(r: Reading, lite: Node, op: str, /, *inputs: str, **attrs: Any) -> None:
    """Append the node that gives the first output of `lite`."""
    r.add(op, *inputs, output=lite.outputs[0], **attrs)


def affine(r: Reading, x: str, scale: float, shift: float) -> str:
    x = x if scale == 1 else r.add("Mul", x, r.scalar(scale))
    return x if shift == 0 else r.add("Add", x, r.scalar(shift))


def counterpart(r: Reading, lite: Node, /, **attrs: Any) -> Node:
    """Our node for one of Lite's, with `attrs` in place of what the table gives."""
    rows = BY_PRIMITIVE[lite.op]
    for row in rows:
        if all(rule.fits_fields(lite.attrs) for rule in row.rules):
            node = row.read(r, lite)
            return node.replace(attrs={**node.attrs, **attrs})
    settings = ", ".join(f"{key}={value}" for key, value in lite.attrs.items() if value)
    raise ValueError(f"it is not supported with {settings or 'default attributes'}")
