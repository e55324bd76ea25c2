"""Training with 16-bit floats. Weights, statistics and sums stay float32."""

from mstrain.graph import Graph
from mstrain.passes.rewriter import Rewriter

PRECISIONS = ("float32", "bfloat16", "float16")

_PRODUCTS = ("Conv", "ConvInputGrad", "ConvWeightGrad", "MatMul")


def compute_in_halves(graph: Graph, dtype: str) -> Graph:
    """Run convolutions and matrix products, forward and backward, on 16-bit operands. This is for XLA.

    MatMul(x, w, b)  ->  Cast(MatMul(Halve(x), Halve(w), Halve(b)))
    """
    builder, halves = Rewriter(graph), {"": ""}
    for node in graph.nodes:
        if node.op in _PRODUCTS and graph.types[node.outputs[0]].is_float:
            halves |= {name: builder.add("Halve", name, dtype=dtype) for name in node.inputs if name not in halves}
            result = builder.add(node.op, *(halves[name] for name in node.inputs), name=node.name, **node.attrs)
            builder.add("Cast", result, output=node.outputs[0], dtype="float32")
        else:
            builder.keep(node)
    return builder.finish()
