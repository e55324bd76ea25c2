"""Bringing a whole graph into a format's layouts, without fixing its dynamic dimensions."""

from collections.abc import Collection

from mstrain.errors import ModelError
from mstrain.formats.decompositions.builder import SymbolicBuilder
from mstrain.formats.decompositions.layouts import Layouts
from mstrain.graph import Builder, Graph, Node
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.passes.analysis.sizes import typed_example
from mstrain.passes.dense import merge_dense_layers
from mstrain.passes.fold_batch_norm import fold_batch_norm
from mstrain.passes.layout import to_layout


def arranged(graph: Graph, layouts: Layouts, foldable: Collection[str] = ()) -> Graph:
    """Fold BatchNorm into the `foldable` weights and bring the layers into `layouts`, with few Transposes.

    Those passes need static shapes. They get an example, with a stand-in for each node that spells a dynamic size.
    They move an axis of size 1 freely, so they are left out unless every dynamic axis is longer in that example.
    """
    general = SymbolicBuilder(graph)
    for node in graph.nodes:
        general.append(node)
    graph = general.finish()
    try:
        types = typed_example(graph, batch=2, every_value=True).types
        shapes = {name: general.shape(name) for name in (*graph.input_names, *graph.producers)}
    except ModelError:
        return graph
    dynamic_sizes = [size for name in shapes for size, fixed in zip(types[name].shape, shapes[name]) if fixed is None]
    if min(dynamic_sizes, default=2) < 2:
        return graph
    typed = graph.replace(types=types)

    def shielded(node: Node) -> Node:
        spells_sizes = OPS[node.op].reshapes or node.op == "Expand"
        dynamic = spells_sizes and None in shapes[node.outputs[0]]
        if not dynamic and not node.refs:
            return node
        outputs = tuple(filter(None, node.outputs))
        return Node(
            "Opaque", node.reads, outputs, {"node": node, "types": tuple(typed.types[n] for n in outputs)}, node.name
        )

    typed = typed.replace(nodes=tuple(map(shielded, typed.nodes)))
    if not graph.updates:
        typed = merge_dense_layers(typed)
        # A fold would give each use of a tied weight other values.
        typed = fold_batch_norm(typed, [name for name in foldable if len(typed.readers(name)) == 1])
    typed = to_layout(typed, layouts.images, layouts.filters)
    builder = Builder([*typed.input_names, *typed.tensors, *typed.producers])
    for node in typed.nodes:
        if node.op == "Opaque":
            inner = node.attrs["node"]
            names = zip((*inner.reads, *filter(None, inner.outputs)), (*node.inputs, *node.outputs))
            builder.append(inner.renamed(dict(names)))
        elif node.op == "Reshape" and dynamic_sizes:
            _reshape_for_any_size(builder, node, typed.types[node.inputs[0]].shape, typed.types[node.outputs[0]].shape)
        else:
            builder.append(node)
    return typed.replace(nodes=tuple(builder.nodes), types={})


def _reshape_for_any_size(builder: Builder, node: Node, before: Ints, after: Ints) -> None:
    """The layout pass moves axes of size 1 by a Reshape to the example's shape."""
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return builder.append(node)
    dropped, added = (tuple(axis for axis, size in enumerate(shape) if size == 1) for shape in (before, after))
    x = builder.add("Squeeze", node.inputs[0], name=node.name, axes=dropped) if dropped else node.inputs[0]
    x = builder.add("Unsqueeze", x, name=node.name, axes=added) if added else x
    builder.add("Identity", x, output=node.outputs[0], name=node.name)
