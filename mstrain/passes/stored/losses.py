"""Giving a stored step the loss nodes of a compiled one."""

from collections.abc import Mapping

import numpy as np

from mstrain.graph import Builder, Graph, Node, TensorType, substituted
from mstrain.graph.symbolic import SymbolicType
from mstrain.ops.training.gradient_nodes import gradient_node


def with_compiled_losses(step: Graph, types: Mapping[str, TensorType | SymbolicType]) -> Graph:
    """Write a cross-entropy on integer labels as `compile` does.

        SparseCrossEntropy(x, y); SparseCrossEntropyGrad(x, y)  ->  Loss(x, y); Gradient(x, y, of="Loss")

    One kernel then computes both nodes, and an exported step rounds exactly as the step that it came from.
    """
    attrs = {"kind": "cross_entropy", "class_axis": -1}
    losses: dict[tuple[str, ...], str] = {}

    def compiled(builder: Builder, node: Node) -> Node | None:
        if node.op not in ("SparseCrossEntropy", "SparseCrossEntropyGrad") or types[node.inputs[1]].ndim != 1:
            return None
        if node.inputs not in losses:
            losses[node.inputs] = builder.add_many("Loss", 2, *node.inputs, name=node.name, **attrs)[0]
        if node.op == "SparseCrossEntropy":
            return Node("Reshape", (losses[node.inputs],), node.outputs[:1], {"shape": (1,)}, node.name)
        loss, one = Node("Loss", node.inputs, (), attrs), builder.constant(np.float32(1), "one")
        return gradient_node(loss, [one], [0], node.outputs).replace(name=node.name)

    return substituted(step, compiled)
