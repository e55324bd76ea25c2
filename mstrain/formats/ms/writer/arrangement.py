"""Bringing a graph into Lite's layouts before it is lowered, without fixing its dynamic dimensions."""

from collections.abc import Collection, Mapping

from mstrain.errors import ModelError
from mstrain.formats.decompositions.builder import SymbolicBuilder
from mstrain.graph import Builder, Graph, Node, Ref
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.windows import Ints, filter_perm, image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import state_inputs
from mstrain.passes.analysis.sizes import typed_example
from mstrain.passes.dense import merge_dense_layers
from mstrain.passes.fold_batch_norm import fold_batch_norm
from mstrain.passes.layout import to_layout

TO_NHWC = image_perm(4, Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST)


_KEEP_AXES = (
    "Concat",
    "Split",
    "Slice",
    "Pad",
    "Resize",
    "Tile",
    "Expand",
    "FakeQuantize",
    "Quantize",
    "Dequantize",
)


def is_in_lite_layouts(graph: Graph) -> bool:
    """Whether all images and filters are as Lite has them, as they are in a graph that came from a `.ms` file."""
    settings = (attributes(node) for node in graph.nodes if OPS[node.op].images)
    wanted = {"layout": Layout.CHANNELS_LAST, "filter_layout": FilterLayout.OSI}
    return all(attrs.get(key, value) == value for attrs in settings for key, value in wanted.items())


def channels_first_inputs(graph: Graph) -> list[str]:
    """The inputs of rank 4 that reach a channels-first op with their axes in place."""
    images: set[str] = set()
    for node in reversed(graph.nodes):
        definition = OPS[node.op]
        if definition.images:
            first = attributes(node)["layout"] == Layout.CHANNELS_FIRST
            images.update(node.inputs[:1] if first else ())
        elif not images.isdisjoint(node.outputs) and (definition.elementwise or node.op in _KEEP_AXES):
            images.update(node.inputs)
    return [spec.name for spec in graph.inputs if spec.name in images and len(spec.shape) == 4]


def with_nhwc_inputs(graph: Graph, names: Collection[str]) -> Graph:
    """Take the named inputs channels-last, through Transposes that the layout pass then cancels."""
    inputs = tuple(
        spec._replace(shape=tuple(spec.shape[axis] for axis in TO_NHWC)) if spec.name in names else spec
        for spec in graph.inputs
    )
    return _read_through_transposes(graph.replace(inputs=inputs), dict.fromkeys(names, TO_NHWC))


def with_lite_filters(step: Graph) -> Graph:
    """Store each filter that a step trains, and its optimizer's slots, in Lite's order, since Lite updates them in place."""
    perms: dict[str, Ints] = {}
    for node in step.nodes:
        for name in map(node.input, OPS[node.op].filters):
            perm = filter_perm(len(step.types[name].shape), attributes(node)["filter_layout"], FilterLayout.OSI)
            if (view := step.producers.get(name)) and view.op == "Transpose" and view.attrs.get("perm"):
                name, perm = view.inputs[0], tuple(view.attrs["perm"][axis] for axis in perm)
            if name in step.updates and perm != tuple(sorted(perm)):
                perms.setdefault(name, perm)
    updaters = [node for node in step.nodes if OPS[node.op].is_optimizer and node.inputs[0] in perms]
    moved = _read_through_transposes(
        step.replace(nodes=tuple(node for node in step.nodes if node not in updaters)), perms
    )
    builder = Builder.extending(moved)
    for node in updaters:
        weight, gradient, *rest = node.inputs
        for name in state_inputs(node).values():
            builder.tensors[name] = step.tensors[name].transpose(perms[weight])
        gradient = builder.add(
            "Transpose", gradient, output=builder.fresh(f"{weight}/gradient"), name=node.name, perm=perms[weight]
        )
        builder.append(node.replace(inputs=(weight, gradient, *rest)))
    return moved.replace(nodes=tuple(builder.nodes), tensors=builder.tensors)


def _read_through_transposes(graph: Graph, perms: Mapping[str, Ints]) -> Graph:
    builder = Builder([*graph.input_names, *graph.tensors, *graph.producers, *graph.results])
    views = {name: builder.add("Transpose", name, name=name, perm=inverse(perm)) for name, perm in perms.items()}
    nodes = (*builder.nodes, *(node.renamed(views) for node in graph.nodes))
    return graph.replace(nodes=nodes, outputs=tuple(views.get(name, name) for name in graph.outputs), types={})


def arranged(graph: Graph, foldable: Collection[str]) -> Graph:
    """Fold BatchNorm into the `foldable` weights and make images channels-last, with few Transposes.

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
        if not dynamic and not any(isinstance(value, Ref) for value in node.attrs.values()):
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
    typed = to_layout(typed, Layout.CHANNELS_LAST, FilterLayout.OSI)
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
    builder.append(
        Node("Unsqueeze" if added else "Identity", (x,), node.outputs, {"axes": added} if added else {}, node.name)
    )
