"""A layer between the Transposes that give it a format's layouts."""

from typing import Any, NamedTuple

from mstrain.formats.decompositions.builder import SymbolicBuilder
from mstrain.graph import Node
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.windows import filter_perm, image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.passes.analysis.sizes import Sizes

_ONE_ROW = {"window": 1, "strides": 1, "dilations": 1, "sizes": 1, "output_pads": 0, "pads": (0, 0)}


class Layouts(NamedTuple):
    """How a format holds images and filters. The ops in `planar` need two space axes where a node has one."""

    images: Layout
    filters: FilterLayout
    planar: tuple[str, ...] = ()

    def fit(self, node: Node, sizes: Sizes) -> bool:
        if not OPS[node.op].images:
            return True
        attrs = attributes(node)
        if (attrs["layout"], attrs.get("filter_layout", self.filters)) != (self.images, self.filters):
            return False
        return node.op not in self.planar or len(sizes[node.inputs[0]].dims or ()) != 3


def in_layouts(builder: SymbolicBuilder, node: Node, layouts: Layouts) -> list[str]:
    definition, attrs = OPS[node.op], attributes(node)
    # The result's rank may be known from a filter or a window, where that of the input is not.
    image = node.inputs[definition.images[0]]
    rank = builder.rank(node.outputs[0] if builder.types[image].dims is None else image)
    added = 4 - rank if node.op in layouts.planar and rank < 4 else 0
    changes: dict[str, Any] = {"layout": layouts.images}
    if "filter_layout" in attrs:
        changes["filter_layout"] = layouts.filters
    for key, one in _ONE_ROW.items():
        if added and attrs.get(key) and isinstance(attrs[key], tuple):
            changes[key] = one, *attrs[key]

    first_space_axis = 2 if layouts.images == Layout.CHANNELS_FIRST else 1
    images = image_perm(rank, attrs["layout"], layouts.images), first_space_axis
    order = attrs.get("filter_layout", layouts.filters)
    filters = filter_perm(max(rank, 2), order, layouts.filters), layouts.filters.index("s")
    inputs = list(node.inputs)
    for positions, (perm, axis) in ((definition.images, images), (definition.filters, filters)):
        for position in filter(node.input, positions):
            moved = builder.transpose(inputs[position], perm)
            inputs[position] = builder("Unsqueeze", moved, axes=tuple(range(axis, axis + added))) if added else moved
    outputs = builder.again(node, *inputs, **changes)
    for positions, (perm, axis) in ((definition.image_outputs, images), (definition.filter_outputs, filters)):
        for position in filter(node.output, positions):
            y = outputs[position]
            y = builder("Squeeze", y, axes=tuple(range(axis, axis + added))) if added else y
            outputs[position] = builder.transpose(y, inverse(perm))
    return outputs
