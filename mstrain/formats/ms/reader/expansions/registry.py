"""Which function reads which of Lite's ops, and what those functions share."""

from collections.abc import Callable
from typing import Any

from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.table import BY_PRIMITIVE
from mstrain.graph import Node
from mstrain.graph.registry import Registry

Expansion = Callable[[TypedBuilder, Node], object]
EXPANSIONS = Registry[Expansion]()
reads = EXPANSIONS.register
"""Register a function that appends our nodes for a node of one of the named Lite ops."""


def affine(builder: TypedBuilder, x: str, scale: float, shift: float) -> str:
    x = x if scale == 1 else builder.add("Mul", x, builder.scalar(scale))
    return x if shift == 0 else builder.add("Add", x, builder.scalar(shift))


def counterpart(builder: TypedBuilder, lite: Node, /, **attrs: Any) -> Node:
    """Our node for one of Lite's, with `attrs` in place of what the table gives."""
    rows = BY_PRIMITIVE[lite.op]
    for row in rows:
        if all(rule.fits_fields(lite.attrs) for rule in row.rules):
            node = row.read(builder, lite)
            return node.replace(attrs={**node.attrs, **attrs})
    settings = ", ".join(f"{key}={value}" for key, value in lite.attrs.items() if value)
    raise ValueError(f"it is not supported with {settings or 'default attributes'}")
