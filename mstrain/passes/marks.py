"""Marks: how an inference file holds what only training needs.

Runtimes have no op that stops a gradient or adds noise in training alone, Lite's has no Dropout, and no Gather has a padding
row. So a node's name says it, as in "encoder[mstrain.Dropout=0.1]": the name of the Gather itself, or else of a Mark node,
which passes its input on.
"""

import re

from mstrain.graph import Graph, Node
from mstrain.ops.random import Distribution

DROPOUT, STOP_GRADIENT, PADDING_ROW = "Dropout", "StopGradient", "PaddingRow"
NOISES = {Distribution.NORMAL: "NormalNoise", Distribution.UNIFORM: "UniformNoise"}

_DISTRIBUTIONS = {name: kind for kind, name in NOISES.items()}
_MARK = re.compile(rf"\[mstrain\.({'|'.join((DROPOUT, STOP_GRADIENT, PADDING_ROW, *_DISTRIBUTIONS))})=([-+.\de]+)\]")


def marked_name(name: str, kind: str, value: float = 0) -> str:
    """A node's name with a mark. `value` is a dropout's rate or the number of a padding row."""
    return f"{name}[mstrain.{kind}={value:.10g}]"


def is_marked(name: str) -> bool:
    return bool(_MARK.search(name))


def with_marks(graph: Graph, *, dropout: bool) -> Graph:
    """The graph as read with marks, in its subgraphs too.

    StopGradient(x)                    ->  Mark(x)
    Noise(x)                           ->  Mark(x)
    Gather(table, ids, padding_row=0)  ->  Gather(table, ids)
    Dropout(x)                         ->  Mark(x), if `dropout` is set
    """

    def marked(node: Node) -> Node:
        if node.op == "StopGradient":
            return node.replace(op="Mark", name=marked_name(node.name, STOP_GRADIENT))
        if node.op == "Noise":
            return node.replace(op="Mark", attrs={}, name=marked_name(node.name, NOISES[node.attrs["kind"]]))
        if node.op == "Dropout" and dropout and node.attrs["rate"]:
            return node.replace(op="Mark", attrs={}, name=marked_name(node.name, DROPOUT, node.attrs["rate"]))
        if node.op == "Gather" and "padding_row" in node.attrs:
            return node.replace(attrs={"axis": 0}, name=marked_name(node.name, PADDING_ROW, node.attrs["padding_row"]))
        return node.with_subgraphs(lambda inner: with_marks(inner, dropout=dropout))

    return graph.replace(nodes=tuple(map(marked, graph.nodes)))


def unmarked(node: Node) -> Node:
    """What an Identity or a Gather stands for, given its name."""
    if not (found := _MARK.search(node.name)):
        return node
    (kind, value), node = found.groups(), node.replace(name=_MARK.sub("", node.name))
    if node.op == "Identity" and kind == DROPOUT:
        return node.replace(op="Dropout", attrs={"rate": float(value)})
    if node.op == "Identity" and kind == STOP_GRADIENT:
        return node.replace(op="StopGradient")
    if node.op == "Identity" and kind in _DISTRIBUTIONS:
        return node.replace(op="Noise", attrs={"kind": _DISTRIBUTIONS[kind]})
    if node.op == "Gather" and kind == PADDING_ROW and not node.attrs.get("axis"):
        return node.replace(attrs={**node.attrs, "padding_row": int(value)})
    return node
