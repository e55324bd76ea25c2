"""Which function lowers which op, and what those functions share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.table import BY_OP, row_for
from mstrain.formats.ms.writer.builder import Lowering, Values, Writing
from mstrain.graph import Node

LOWERINGS: dict[str, Lowering] = {}


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    """Register a function that writes a node of one of `ops`, or else gives values that equal its outputs."""

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def put(w: Writing, node: Node, primitive: str = "", more: Mapping[int, str] = {}, /, **fields: Any) -> Sequence[str]:
    """Write Lite's counterpart of `node`, with `more` inputs and with `fields` beyond what the table gives."""
    if not (row := row_for(node, primitive)):
        settings = ", ".join(f"{key}={value}" for key, value in node.attrs.items())
        raise Unwritable(f"Lite has no such op with {settings}" if node.op in BY_OP else "Lite has no such op")
    inputs, mapped = row.write(w, node, more)
    if not all(node.outputs):
        node = node.replace(outputs=tuple(name or w.fresh(f"{w.node_name}/unused") for name in node.outputs))
        w.types.add(node)
    return w.emit(row.lite, inputs, node.outputs, **{**mapped, **fields})


def in_floats(w: Writing, node: Node) -> Values:
    """Lower a node with integer inputs, which Lite has only for floats."""
    if all(w.dtype(name).kind == "f" for name in node.inputs if name):
        return None
    return w.cast(w.again(node, *(name and w.cast(name) for name in node.inputs))[0], w.dtype(node.outputs[0]))
