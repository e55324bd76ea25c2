"""Kernels that copy a weight piece by piece anyway dequantise it as they do."""

from dataclasses import replace

from mstrain.graph import Graph, Node
from mstrain.ops.kernel_ops.calls import KernelCall, QuantizedSource
from mstrain.passes.fusion.plan import FusionBuilder

# The position of the operand that each op takes as a `Weight`.
_WEIGHT_OPERANDS = {"KernelMatMul": 1, "KernelConv": 1, "KernelConvInputGrad": 1, "KernelLookUp": 0}


def _source(node: Node) -> QuantizedSource:
    return QuantizedSource(node.inputs, node.attrs["encoding"])


def absorb_dequantization(builder: FusionBuilder) -> None:
    """KernelMatMul(x, DequantizeWeight(*parts))  ->  KernelMatMul(x, parts), unless it reads another shape."""
    for index, call in enumerate(builder.items):
        if not (isinstance(call, KernelCall) and call.op in _WEIGHT_OPERANDS):
            continue
        sources, position = list(call.sources), _WEIGHT_OPERANDS[call.op]
        weight = sources[position].tensor
        node = builder.graph.producers.get(weight)
        if node and node.op == "DequantizeWeight" and builder.shape(weight) == call.shapes[position]:
            sources[position] = _source(node)
            builder.items[index] = replace(call, sources=tuple(sources))


def fuse_dequantization(graph: Graph) -> Graph:
    """Give a kernel of its own to each DequantizeWeight that no reader has absorbed."""
    builder = FusionBuilder(graph)
    for node in graph.nodes:
        if node.op == "DequantizeWeight":
            shape = builder.shape(node.outputs[0])
            node = KernelCall("KernelDequantize", (_source(node),), (shape,), (), node.outputs).node(builder.shape)
        builder.keep(node)
    return builder.finish()
