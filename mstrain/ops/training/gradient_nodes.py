"""How a Gradient node holds the node that it differentiates."""

from collections.abc import Sequence

from mstrain.graph import Node


def gradient_node(forward: Node, incoming: Sequence[str], wrt: Sequence[int], outputs: Sequence[str]) -> Node:
    """The node that gives the gradients of the inputs `wrt` of `forward`, from the `incoming` ones of its outputs."""
    attrs = {"of": forward.op, "attrs": tuple(forward.attrs.items()), "arity": len(forward.inputs), "wrt": tuple(wrt)}
    return Node("Gradient", (*forward.inputs, *incoming), tuple(outputs), attrs)


def forward_node(node: Node) -> Node:
    """The node that a Gradient node differentiates, without outputs. Any other node stands for itself."""
    if node.op != "Gradient":
        return node
    return Node(node.attrs["of"], node.inputs[: node.attrs["arity"]], (), dict(node.attrs["attrs"]))


def incoming_gradients(node: Node) -> tuple[str, ...]:
    """What a Gradient node is given for each output of its forward node; empty where there is no gradient."""
    return node.inputs[node.attrs["arity"] :]
