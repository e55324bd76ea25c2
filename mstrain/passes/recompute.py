"""Values that cost less to compute again than to keep for the backward pass."""

from collections.abc import Iterable, Mapping

from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.ops.training.gradients import GRADIENT_FROM_OUTPUT
from mstrain.passes.rewriter import Rewriter


def recompute_cheap_values(graph: Graph, forward_count: int) -> Graph:
    """Let the backward pass compute RMSNorms and gates again, from operands that it reads anyway.

        h = Mul(Activation(g), u) ... MatMul(dy, h)  ->  h = Mul(Activation(g), u) ... MatMul(dy, Mul(Activation(g), u))

    A gated MLP then keeps two of its wide tensors rather than four.
    """
    forward, backward = graph.nodes[:forward_count], graph.nodes[forward_count:]
    available = {name for node in backward for name in node.reads}
    cheap: dict[str, Node] = {}
    for node in forward:
        is_view = OPS[node.op].reshapes and node.inputs[0] in cheap
        if is_view or (_is_cheap(graph, node, cheap) and available.issuperset(node.reads)):
            cheap[node.outputs[0]] = node
            available.add(node.outputs[0])
    if not cheap:
        return graph
    builder, again = Rewriter(graph), dict[str, str]()

    def recomputed(name: str) -> str:
        if name in cheap and name not in again:
            node = cheap[name]
            again[name] = builder.add(node.op, *map(recomputed, node.inputs), name=f"{name}/again", **node.attrs)
        return again.get(name, name)

    builder.keep(*forward)
    for node in backward:
        # Fusion pairs a Gradient with its forward node by their operands.
        builder.keep(node if node.op == "Gradient" else node.renamed({name: recomputed(name) for name in node.reads}))
    return builder.finish()


def _is_cheap(graph: Graph, node: Node, cheap: Mapping[str, Node]) -> bool:
    if node.op == "Activation":
        # Its first reader is in the forward pass.
        return node.attrs["kind"] not in GRADIENT_FROM_OUTPUT and _gates(graph, graph.readers(node.outputs[0])[:1])
    if _gates(graph, [node]):
        return any(name in cheap and cheap[name].op == "Activation" for name in node.inputs)
    return node.op == "RMSNorm"


def _gates(graph: Graph, nodes: Iterable[Node]) -> bool:
    """Whether any of the nodes multiplies two tensors of one shape."""
    return any(node.op == "Mul" and len({graph.types[name] for name in node.inputs}) == 1 for node in nodes)
