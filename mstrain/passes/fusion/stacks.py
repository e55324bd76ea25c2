"""Products of stacked matrices take in the transposes, splits and scales around them, as attention has them.

    Reshape(Transpose(MatMul(p, Transpose(Reshape(v)))))  ->  ViewProduct(p, v)

The rule knows nothing else of attention, so it matches the gradients too, however a file spells them.
"""

import functools
import itertools
import math

from mstrain.graph import Graph, Node
from mstrain.graph.windows import inverse
from mstrain.kernels.operators.view_product import arranged
from mstrain.kernels.views import View
from mstrain.ops import OPS, attributes
from mstrain.ops.shapes import transpose_perm
from mstrain.passes.fusion.builder import FusionBuilder, all_floats, fusion_pass
from mstrain.passes.fusion.views import Operands, changed, reshaped, scaling, views_of

_LONGEST_CHAIN = 8


def _is_stacked(graph: Graph, node: Node) -> bool:
    if node.op != "MatMul" or node.input(2):
        return False
    left, right = (graph.types[name] for name in node.inputs[:2])
    return all_floats(graph, *node.inputs) and left.ndim > 1 and math.prod(right.shape[:-2]) > 1


@fusion_pass()
def fuse_stacked_products(builder: FusionBuilder, node: Node) -> bool:
    """Make a kernel op of each MatMul whose right operand is several matrices."""
    if not _is_stacked(builder.source, node):
        return False
    graph, attrs, stack = builder.source, attributes(node), builder.shape(node.outputs[0])[:-2]

    def ways(name: str, is_transposed: bool) -> list[tuple[View, float]]:
        views = [
            (view.mirrored if is_transposed else view, factor) for view, factor in views_of(graph, name, scaled=True)
        ]
        return [(view.broadcast((*stack, *view.shape[-2:])), factor) for view, factor in views]

    sides = ways(node.inputs[0], attrs["transpose_a"]), ways(node.inputs[1], attrs["transpose_b"])
    for (to, factor, followers), (left, left_factor), (right, right_factor) in itertools.product(
        _destinations(graph, node), *sides
    ):
        if found := arranged(left, right, to):
            operands = Operands(builder)
            views = (*map(operands.numbered, found[:2]), found[2]._replace(tensor=None))
            options = {"views": views, "factor": factor * left_factor * right_factor, "shape": builder.shape(to.tensor)}
            builder.call("KernelViewProduct", operands.names, [to.tensor], **options)
            builder.absorbed.update(followers)
            return True
    return False


def _destinations(graph: Graph, product: Node) -> list[tuple[View, float, list[Node]]]:
    """The later values that a product can go straight into, farthest first: where, times what, past which nodes."""
    chain = [product]
    while len(chain) < _LONGEST_CHAIN and (reader := graph.sole_reader(chain[-1].outputs[0])):
        if not (reader.op == "Transpose" or OPS[reader.op].reshapes or scaling(graph, reader)):
            break
        chain.append(reader)
    destinations = (_destination(graph, chain[:length]) for length in range(len(chain), 0, -1))
    return [destination for destination in destinations if destination]


def _destination(graph: Graph, chain: list[Node]) -> tuple[View, float, list[Node]] | None:
    name, factor = chain[-1].outputs[0], 1.0
    view = View.whole(name, graph.types[name].shape)
    for node in chain[:0:-1]:
        if node.op == "Transpose":
            view = view.permuted(inverse(transpose_perm(node.attrs, len(view.shape))))
        elif scale := scaling(graph, node):
            factor *= scale[1]
        elif earlier := changed(view, functools.partial(reshaped, shape=graph.types[node.inputs[0]].shape)):
            view = earlier
        else:
            return None
    return view, factor, chain[1:]
