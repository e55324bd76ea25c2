"""Gathering the pieces of a dense layer into one MatMul."""

from mstrain.graph import Graph, Node
from mstrain.ops import attributes
from mstrain.passes.analysis.weight_axes import swaps_matrix
from mstrain.passes.rewriter import Rewriter


def merge_dense_layers(graph: Graph) -> Graph:
    """Move transposes of matrices and added biases into the MatMul, and drop inference Dropout.

        Add(MatMul(x, Transpose(w)), b)  ->  MatMul(x, w, b, transpose_b=True)

    A product that anything else reads keeps its Add.
    """
    builder = Rewriter(graph)
    absorbed: set[Node] = set()
    same: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "Dropout" and node.output(0) not in graph.results:
            same[node.output(0)] = same.get(node.input(0), node.input(0))
        elif node not in absorbed:
            if node.op == "MatMul":
                node = _with_transposes(graph, node)
                if adder := _bias_adder(graph, node):
                    absorbed.add(adder)
                    bias = next(name for name in adder.inputs if name != node.output(0))
                    node = node.replace(inputs=(*node.inputs[:2], bias), outputs=adder.outputs)
            builder.keep(node.renamed(same))
    return builder.finish()


def _with_transposes(graph: Graph, node: Node) -> Node:
    inputs, attrs = list(node.inputs), dict(attributes(node))
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        producer = graph.producers.get(inputs[position])
        is_matrix = graph.types[inputs[position]].ndim == 2
        if producer and is_matrix and swaps_matrix(producer):
            inputs[position], attrs[flag] = producer.inputs[0], not attrs[flag]
    return node.replace(inputs=tuple(inputs), attrs=attrs)


def _bias_adder(graph: Graph, node: Node) -> Node | None:
    product = node.output(0)
    adder = graph.sole_reader(product)
    if node.input(2) or not adder or adder.op not in ("Add", "BiasAdd") or "layout" in adder.attrs:
        return None
    biases = [name for name in adder.inputs if name in graph.tensors]
    return adder if biases and graph.types[biases[0]].shape == graph.types[product].shape[-1:] else None
