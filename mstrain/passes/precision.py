"""Training with 16-bit floats. Weights, statistics and sums stay float32."""

from mstrain.graph import Graph
from mstrain.passes.rewriter import Rewriter

PRECISIONS = ("float32", "bfloat16", "float16")

_PRODUCTS = ("Conv", "ConvInputGrad", "ConvWeightGrad", "MatMul")


def compute_in_half_precision(graph: Graph, dtype: str) -> Graph:
    """Run convolutions and matrix products, forward and backward, on 16-bit operands. This is for XLA.

    bfloat16:  MatMul(x, w, b)  ->  Cast(MatMul(CastToHalf(x), CastToHalf(w), CastToHalf(b)))
    float16:   MatMul(x, w, b)  ->  Float16Product(x, w, b), which guards against that type's narrow range
    """
    builder, narrowed = Rewriter(graph), {"": ""}
    for node in graph.nodes:
        if node.op not in _PRODUCTS or not graph.types[node.outputs[0]].is_float:
            builder.keep(node)
        elif dtype == "float16":
            builder.keep(node.replace(op="Float16Product", attrs={"of": node.op, "attrs": tuple(node.attrs.items())}))
        else:
            narrowed |= {
                name: builder.add("CastToHalf", name, dtype=dtype) for name in node.inputs if name not in narrowed
            }
            result = builder.add(node.op, *(narrowed[name] for name in node.inputs), name=node.name, **node.attrs)
            builder.add("Cast", result, output=node.outputs[0], dtype="float32")
    return builder.finish()
