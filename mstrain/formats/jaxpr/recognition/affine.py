"""Giving layers the scale and bias that follow them."""

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.formats.jaxpr.recognition.norms import channel_vector
from mstrain.graph import Graph, Node
from mstrain.ops import attributes

_NORMS = ("BatchNorm", "GroupNorm", "LayerNorm")
_TAKERS = {"Mul": (1, _NORMS), "Add": (2, (*_NORMS, "Conv", "ConvTranspose", "MatMul"))}
"""By op, the input slot that does its work, and the layers that have it."""


def absorb_scales_and_biases(at: JaxprBuilder, graph: Graph) -> Graph:
    """Merge each Mul or Add of a stored vector into the layer before it, if nothing else reads that layer's result."""
    at.nodes = []
    for node in graph.nodes:
        at.append(_merged(at, graph, node) or node)
    return graph.replace(nodes=tuple(at.nodes), tensors=dict(at.tensors)).pruned()


def _merged(at: JaxprBuilder, graph: Graph, node: Node) -> Node | None:
    if node.op not in _TAKERS:
        return None
    slot, layers = _TAKERS[node.op]
    operands, result = [at.values[name] for name in node.inputs], at.values[node.outputs[0]]
    for y, other in (operands, operands[::-1]):
        layer = at.made_by(y, *layers)
        if not layer or other.name in at.on_data or y.shape != result.shape or graph.sole_reader(y.name) is not node:
            continue
        inputs = [layer.input(position) for position in range(max(3, len(layer.inputs)))]
        if y != other and not any(inputs[slot:3]) and (vector := _in_slot_shape(at, layer, y, other)):
            inputs[slot] = vector.name
            return layer.replace(inputs=tuple(inputs), outputs=node.outputs)
    return None


def _in_slot_shape(at: JaxprBuilder, layer: Node, y: TracedValue, other: TracedValue) -> TracedValue | None:
    if "layout" in attributes(layer):
        return channel_vector(at, other, y, attributes(layer)["layout"])
    shape = y.shape[layer.attrs.get("axis", -1) :]
    return at.reshape(other, shape) if dims.padded(other.shape, y.ndim) == dims.padded(shape, y.ndim) else None
