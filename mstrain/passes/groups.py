"""Finding GroupNorm where an exporter has spelt it as an instance normalisation between reshapes."""

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Layout
from mstrain.ops import OPS, attributes
from mstrain.passes.rewriter import with_producers


def merge_group_norms(graph: Graph) -> Graph:
    """Normalise the images themselves, so that the layout pass can keep them channels-last. The graph is specialised.

    Reshape(GroupNorm(Reshape(x, [N, G, -1]), ones, zeros), x.shape)  ->  GroupNorm(x, groups=G)
    """
    return with_producers(graph, filter(None, (_whole(graph, node) for node in graph.nodes if node.op == "GroupNorm")))


def _whole(graph: Graph, norm: Node) -> Node | None:
    attrs, first, last = attributes(norm), graph.producers.get(norm.inputs[0]), graph.sole_reader(norm.outputs[0])
    if attrs["groups"] or attrs["layout"] != Layout.CHANNELS_FIRST or not (first and last):
        return None
    if not (OPS[first.op].reshapes and OPS[last.op].reshapes):
        return None
    for name, neutral in zip(norm.inputs[1:], (1, 0)):
        if name and ((values := graph.constant(name)) is None or (values != neutral).any()):
            return None
    shape, (batch, groups, *_) = graph.types[first.inputs[0]].shape, graph.types[norm.inputs[0]].shape
    restored = graph.types[last.outputs[0]].shape == shape
    if not restored or len(shape) < 3 or shape[0] != batch or not groups or shape[1] % groups:
        return None
    return Node("GroupNorm", (first.inputs[0], "", ""), last.outputs, {**norm.attrs, "groups": groups}, norm.name)
