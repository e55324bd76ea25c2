"""Values that cost less to compute again than to keep for the backward pass."""

from mstrain.graph import Graph, Node
from mstrain.ops import OPS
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
        if is_view or (_is_cheap(graph, node) and available.issuperset(node.reads)):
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


def _is_cheap(graph: Graph, node: Node) -> bool:
    if node.op == "Activation":
        return any(_is_gate(graph, reader) for reader in graph.readers(node.outputs[0]))
    return node.op == "RMSNorm" or _is_gate(graph, node)


def _is_gate(graph: Graph, node: Node) -> bool:
    """Whether a node multiplies an activation by another tensor of its shape."""
    if node.op != "Mul" or len({graph.types[name] for name in node.inputs}) > 1:
        return False
    return any(name in graph.producers and graph.producers[name].op == "Activation" for name in node.inputs)
