"""Marks: how an inference file holds what only training needs.

Runtimes have no op that stops a gradient, and their Gather has no padding row. So a file gets a node that passes its input
on, and whose name says what it stands for, such as "encoder/Mark[mstrain.Dropout=0.1]".
"""

import re
from collections.abc import Mapping

from mstrain.graph import Builder, Graph, Node
from mstrain.ops import OPS

DROPOUT, STOP_GRADIENT, PADDING_ROW = "Dropout", "StopGradient", "PaddingRow"

_MARK = re.compile(rf"\[mstrain\.({DROPOUT}|{STOP_GRADIENT}|{PADDING_ROW})=([-+.\de]+)\]")


def marked_name(name: str, kind: str, value: float = 0) -> str:
    """A node's name with a mark. `value` is a dropout's rate or the number of a padding row."""
    return f"{name}[mstrain.{kind}={value:.10g}]"


def is_marked(name: str) -> bool:
    return bool(_MARK.search(name))


def with_marks(graph: Graph, *, dropout: bool) -> Graph:
    """The graph as read with Mark nodes, in its subgraphs too.

    StopGradient(x)                    ->  Mark(x)
    Gather(table, ids, padding_row=0)  ->  Mark(Gather(table, ids))
    Dropout(x)                         ->  Mark(x), if `dropout` is set
    """
    builder = Builder.rewriting(graph)

    def mark(node: Node, x: str, kind: str, value: float = 0) -> None:
        builder.add("Mark", x, output=node.output(0), name=marked_name(node.name, kind, value))

    for node in graph.nodes:
        if node.op == "StopGradient":
            mark(node, node.input(0), STOP_GRADIENT)
        elif node.op == "Dropout" and dropout and node.attrs["rate"]:
            mark(node, node.input(0), DROPOUT, node.attrs["rate"])
        elif node.op == "Gather" and "padding_row" in node.attrs:
            rows = builder.add("Gather", *node.inputs, name=node.name, axis=0)
            mark(node, rows, PADDING_ROW, node.attrs["padding_row"])
        else:
            inner = {key: with_marks(x, dropout=dropout) for key, x in node.attrs.items() if isinstance(x, Graph)}
            builder.append(node.replace(attrs={**node.attrs, **inner}) if inner else node)
    return graph.replace(nodes=tuple(builder.nodes), types={})


def unmarked(mark: Node, producers: Mapping[str, Node]) -> Node:
    """The node that a mark stands for.

    Raises:
        ValueError: If a padding row's mark follows no Gather of rows.
    """
    (kind, value), name = _MARK.findall(mark.name)[-1], _MARK.sub("", mark.name)
    x = mark.input(0)
    if kind == DROPOUT:
        return Node("Dropout", (x,), mark.outputs, {"rate": float(value)}, name)
    if kind == STOP_GRADIENT:
        return Node("StopGradient", (x,), mark.outputs, {}, name)
    rows = producers.get(x)
    while rows and (rows.op == "Identity" or OPS[rows.op].reshapes) and rows.name == mark.name:
        rows = producers.get(rows.input(0))
    if rows is None or rows.op != "Gather" or rows.attrs.get("axis", 0) != 0:
        raise ValueError("its name marks a padding row, but it follows no Gather of rows")
    return Node("Gather", rows.inputs, mark.outputs, {"axis": 0, "padding_row": int(value)}, name)
