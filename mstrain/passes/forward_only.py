"""Dropping what only says how to differentiate."""

from collections.abc import Sequence

from mstrain.graph import Builder, Graph, Node, substituted


def forward_only(graph: Graph) -> Graph:
    """The graph as read for inference formats, in its subgraphs too.

    CustomDerivative(x, forward=f)  ->  f(x)
    StopGradient(x)                 ->  Identity(x)
    Gather(x, ids, padding_row=0)   ->  Gather(x, ids)
    """
    return substituted(graph, _forward_form).replace(types={})


def _forward_form(builder: Builder, node: Node) -> Node | Sequence[str]:
    if node.op == "CustomDerivative":
        return builder.inline(forward_only(node.attrs["forward"]), node.inputs)
    if node.op == "StopGradient":
        return node.replace(op="Identity")
    if node.op == "Gather":
        return node.replace(attrs={key: x for key, x in node.attrs.items() if key != "padding_row"})
    return node.with_subgraphs(forward_only)
