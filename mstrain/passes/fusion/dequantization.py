"""Kernels that copy a weight piece by piece anyway dequantise it as they do."""

from dataclasses import replace

from mstrain.graph import Node
from mstrain.ops.kernel_ops.calls import KernelCall, QuantizedSource
from mstrain.passes.fusion.builder import FusionBuilder, fusion_pass
from mstrain.passes.fusion.input_grids import input_grid

# The position of the operand that each op takes as a `Weight`.
_WEIGHT_OPERANDS = {
    "KernelMatMul": 1,
    "KernelConv": 1,
    "KernelConvInputGrad": 1,
    "KernelLookUp": 0,
    "KernelOutputLoss": 1,
}


def _source(node: Node) -> QuantizedSource:
    return QuantizedSource(node.inputs, node.attrs["encoding"])


def absorb_dequantization(builder: FusionBuilder) -> None:
    """KernelMatMul(x, DequantizeWeight(*parts))  ->  KernelMatMul(x, parts), unless it reads another shape."""
    for index, call in enumerate(builder.items):
        if not (isinstance(call, KernelCall) and call.op in _WEIGHT_OPERANDS):
            continue
        sources, position = list(call.sources), _WEIGHT_OPERANDS[call.op]
        weight = sources[position].tensor
        node = builder.source.producers.get(weight)
        if node and node.op == "DequantizeWeight" and builder.shape(weight) == call.shapes[position]:
            sources[position] = _source(node)._replace(input_grid=input_grid(builder.source, node))
            builder.items[index] = replace(call, sources=tuple(sources))


@fusion_pass()
def fuse_dequantization(builder: FusionBuilder, node: Node) -> bool:
    """Give a kernel of its own to each DequantizeWeight that no reader has absorbed."""
    if node.op != "DequantizeWeight":
        return False
    shape = builder.shape(node.outputs[0])
    builder.items.append(KernelCall("KernelDequantize", (_source(node),), (shape,), (), node.outputs))
    return True
