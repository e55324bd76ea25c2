"""The inputs and the trained filters that a file holds in Lite's layouts, whatever the model's are."""

from collections.abc import Collection, Mapping

from mstrain.graph import Builder, Graph
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.windows import Ints, filter_perm, image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import state_inputs

TO_NHWC = image_perm(4, Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST)
_KEEP_AXES = ("Concat", "Split", "Slice", "Pad", "Resize", "Tile", "Expand")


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
        elif not images.isdisjoint(node.outputs) and (
            definition.elementwise or definition.quantizes or node.op in _KEEP_AXES
        ):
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
    others = tuple(node for node in step.nodes if node not in updaters)
    moved = _read_through_transposes(step.replace(nodes=others), perms)
    builder = Builder.extending(moved)
    for node in updaters:
        weight, gradient, *rest = node.inputs
        for name in state_inputs(node).values():
            builder.tensors[name] = step.tensors[name].transpose(perms[weight])
        output = builder.fresh(f"{weight}/gradient")
        gradient = builder.add("Transpose", gradient, output=output, name=node.name, perm=perms[weight])
        builder.append(node.replace(inputs=(weight, gradient, *rest)))
    return moved.replace(nodes=tuple(builder.nodes), tensors=builder.tensors)


def _read_through_transposes(graph: Graph, perms: Mapping[str, Ints]) -> Graph:
    builder = Builder([*graph.input_names, *graph.tensors, *graph.producers, *graph.results])
    views = {name: builder.add("Transpose", name, name=name, perm=inverse(perm)) for name, perm in perms.items()}
    nodes = (*builder.nodes, *(node.renamed(views) for node in graph.nodes))
    return graph.replace(nodes=nodes, outputs=tuple(views.get(name, name) for name in graph.outputs), types={})
