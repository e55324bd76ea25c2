"""Which function lowers which op, and what those functions share."""

from collections.abc import Mapping, Sequence
from typing import Any

from mstrain.formats.decompositions.builder import Unwritable
from mstrain.formats.legalize import WriterTable
from mstrain.formats.ms.table import BY_OP, row_for
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.graph import Node

LOWERINGS = WriterTable()
"""Each function writes a node, or else gives values that equal its outputs."""
lowers = LOWERINGS.register


def put(
    builder: LiteBuilder, node: Node, primitive: str = "", more: Mapping[int, str] = {}, /, **fields: Any
) -> Sequence[str]:
    """Write Lite's counterpart of `node`, with `more` inputs and with `fields` beyond what the table gives."""
    if not (row := row_for(node, primitive)):
        settings = ", ".join(f"{key}={value}" for key, value in node.attrs.items())
        raise Unwritable(f"Lite has no such op with {settings}" if node.op in BY_OP else "Lite has no such op")
    inputs, mapped = row.write(builder, node, more)
    if not all(node.outputs):
        node = node.replace(
            outputs=tuple(name or builder.fresh(f"{builder.node_name}/unused") for name in node.outputs)
        )
        builder.types.add(node)
    return builder.emit(row.lite, inputs, node.outputs, **{**mapped, **fields})
