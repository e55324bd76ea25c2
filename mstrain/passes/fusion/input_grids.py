"""Finding the layers whose products are of integers in all but their scales."""

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.kernels.parts.weights import InputGrid
from mstrain.ops import attributes
from mstrain.passes.quantization.activations import source_of_values

_LAYERS = ("Conv", "ConvTranspose", "MatMul")
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def input_grid(graph: Graph, weight: Node) -> InputGrid | None:
    """The grid of the input that a DequantizeWeight is multiplied by, if both have 8 bits and the grid never changes."""
    layer = graph.sole_reader(weight.outputs[0])
    if not (layer and layer.op in _LAYERS and _has_columns_of_bytes(graph, weight, layer)):
        return None
    node = source_of_values(graph, layer.inputs[0])
    if not node or node.op != "RoundToScale":
        return None
    constants = [graph.constant(operand) for operand in node.inputs[1:]]
    numbers = [constant.item() for constant in constants if constant is not None]
    if len(numbers) < len(constants):
        return None
    scale, low, high = numbers
    has_bytes = high - low < 256 and -256 < low <= 0 <= high and float(low).is_integer()
    return InputGrid(scale, int(low)) if has_bytes and 2.0**-100 < scale < 2.0**100 else None


def _has_columns_of_bytes(graph: Graph, weight: Node, layer: Node) -> bool:
    """Whether the levels are bytes, with one scale for all or for each of the layer's outputs."""
    encoding, (values, *parameters) = weight.attrs["encoding"], (graph.types[name] for name in weight.inputs)
    is_transposed = layer.op == "ConvTranspose" or (layer.op == "MatMul" and attributes(layer)["transpose_b"])
    if encoding.bits or encoding.blocks or values.dtype not in _BYTES:
        return False
    return all(part.size == part.shape[-2 if is_transposed else -1] for part in parameters)
