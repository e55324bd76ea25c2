"""Which function lowers which op, and what those functions share."""

from collections.abc import Mapping, Sequence
from typing import Any

from mstrain.formats.decompositions.builder import Unwritable
from mstrain.formats.decompositions.layouts import Layouts
from mstrain.formats.legalize import WriterTable
from mstrain.formats.ms.table import BY_OP, row_for
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.graph import Node
from mstrain.graph.enums import FilterLayout, Layout

_WINDOWED = (
    "Conv",
    "ConvTranspose",
    "MaxPool",
    "AvgPool",
    "ConvInputGrad",
    "ConvWeightGrad",
    "MaxPoolGrad",
    "AvgPoolGrad",
)
_NORMS = ("BatchNorm", "BatchNormTraining", "BatchNormGrad")
_ONLY_READ = ("Cos", "Round", "GatherElements", "GatherND", "ScatterElements", "RsqrtGrad")
"""Ops that have a row, but that Lite gets wrong. The 2.0 runtime's Cos is off by 0.002 near pi, and its Round takes
halves to the even neighbour only within whole vectors."""

LOWERINGS = WriterTable(Layouts(Layout.CHANNELS_LAST, FilterLayout.OSI, planar=_WINDOWED + _NORMS))
"""Each function writes a node, or else gives values that equal its outputs."""
lowers = LOWERINGS.register


def put(
    builder: LiteBuilder, node: Node, primitive: str = "", more: Mapping[int, str] = {}, /, **fields: Any
) -> Sequence[str]:
    """Write Lite's counterpart of `node`, with `more` inputs and with `fields` beyond what the table gives."""
    if not (row := row_for(node, primitive)):
        settings = ", ".join(f"{key}={value}" for key, value in node.attrs.items())
        raise Unwritable(f"Lite has no such op with {settings}")
    inputs, mapped = row.write(builder, node, more)
    if not all(node.outputs):
        outputs = tuple(name or builder.fresh(f"{builder.node_name}/unused") for name in node.outputs)
        node = node.replace(outputs=outputs)
        builder.types.add(node)
    return builder.emit(row.lite, inputs, node.outputs, **{**mapped, **fields})


# A row alone writes its op, unless a family registers more.
lowers(*BY_OP.keys() - _ONLY_READ)(put)
