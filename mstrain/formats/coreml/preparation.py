"""Bringing a graph into the form that Core ML's layers take: channels first, any batch size, constants computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.coreml.simplification import simplified
from mstrain.graph import Graph, Node, Quantized, Ref, Stored, limits, narrow
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import apply, blamed_on
from mstrain.ops.shapes import transpose_perm
from mstrain.passes.analysis.trials import common_contents, common_shape, resolved_in
from mstrain.passes.analysis.varied_trials import has_fixed_examples, varied_trials
from mstrain.passes.forward_only import forward_only
from mstrain.passes.layout import to_layout
from mstrain.passes.rebatch import rebatch, rebatched_if_possible, takes_any_batch
from mstrain.passes.specialize import example_shapes, specialize

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Prepared:
    """A graph whose only `Ref`s, and whose only nodes, are those that depend on the inputs or their shapes.

    Attributes:
        shapes: The shape of each value, with None for a size that follows a dynamic dimension.
        samples: The types and shape-derived contents of all values, at several sizes of the dynamic dimensions.
    """

    graph: Graph
    shapes: Mapping[str, Shape]
    samples: Sequence[Graph]

    @property
    def sample(self) -> Graph:
        return self.samples[0]


def prepare(source: Graph) -> Prepared:
    """Stored tensors keep their precision: `Quantized`, float16 or 32 bits."""
    source = forward_only(source).pruned()
    stored = {
        name: tensor
        for name, tensor in source.tensors.items()
        if name in source.variables or isinstance(tensor, Quantized) or tensor.dtype == np.float16
    }
    stand_ins = {name: np.broadcast_to(narrow(np.zeros((), x.dtype)), x.shape) for name, x in stored.items()}
    graph = _channels_first(
        _any_batch(source.replace(tensors={**source.tensors, **stand_ins}, variables=frozenset(stored)))
    )
    while True:
        samples = varied_trials(graph)
        contents = {name: common_contents(x.constant(name) for x in samples) for name in samples[0].tensors}
        constants = {name: value for name, value in contents.items() if value is not None}
        values = (*graph.input_names, *graph.tensors, *graph.producers)
        shapes = {name: common_shape((x.types[name].shape for x in samples), name) for name in values}
        if (plainer := simplified(graph, samples[0], constants, shapes)) is None:
            break
        graph = plainer
    tensors = constants | stored
    nodes = [node for node in graph.nodes if not _fold(node, samples[0], tensors)]
    nodes = [_with_constant_attributes(_without_empty_parts(node, shapes), samples[0], constants) for node in nodes]
    return Prepared(graph.replace(nodes=tuple(nodes), tensors=tensors).pruned(), shapes, samples)


def _any_batch(graph: Graph) -> Graph:
    """The graph without a batch size that it has baked in, if that is proven right."""
    return graph if takes_any_batch(graph) else rebatched_if_possible(graph)


def _channels_first(graph: Graph) -> Graph:
    """The graph after the layout pass, where that needs no dynamic dimension to be fixed for good."""
    last = any(attributes(node).get("layout") == Layout.CHANNELS_LAST for node in graph.nodes)
    if not last or not has_fixed_examples(graph):
        return graph
    shapes = example_shapes(graph, 2)
    moved = to_layout(specialize(graph, shapes), Layout.CHANNELS_FIRST, FilterLayout.OIS)
    if all(spec.shape == shape for spec, shape in zip(graph.inputs, shapes)):
        return moved
    try:
        freed = rebatch(moved).graph
    except ModelError:
        return graph
    before, after = ([[isinstance(size, int) for size in spec.shape] for spec in x.inputs] for x in (graph, freed))
    return freed if before == after else graph


def _without_empty_parts(node: Node, shapes: Mapping[str, Shape]) -> Node:
    """Core ML has no empty tensors, and a Concat needs none."""
    parts = tuple(name for name in node.inputs if 0 not in shapes[name]) if node.op == "Concat" else ()
    return node.replace(inputs=parts) if parts else node


def _with_constant_attributes(node: Node, sample: Graph, constants: Mapping[str, Stored]) -> Node:
    known = resolved_in(sample, node).attrs
    fixed = {key: known[key] for key, value in node.attrs.items() if isinstance(value, Ref) and value.name in constants}
    return node.replace(attrs={**node.attrs, **fixed}) if fixed else node


def _fold(node: Node, sample: Graph, tensors: dict[str, Stored]) -> bool:
    """Add a node's results to `tensors` if they follow from those alone. Returns whether they are all there now."""
    outputs = [name for name in node.outputs if name]
    if all(name in tensors for name in outputs):
        return True
    if not all(name in tensors for name in node.reads):
        return False
    operands = [tensors.get(name) for name in node.inputs]
    room = max(limits.FOLDED_ELEMENTS, 2 * sum(x.size for x in operands if x is not None))
    if sum(sample.types[name].size for name in outputs) > room:
        return False
    node = resolved_in(sample, node)
    if node.op in ("Identity", "Transpose") and (x := operands[0]) is not None:
        tensors[outputs[0]] = x if node.op == "Identity" else x.transpose(transpose_perm(node.attrs, x.ndim))
        return True
    with blamed_on(node):
        results = apply(node, [None if x is None else narrow(x) for x in operands])
    rearranges = OPS[node.op].reshapes or node.op in ("Slice", "Split")
    halves = rearranges and tensors[node.inputs[0]].dtype == np.float16
    tensors.update(
        (name, np.asarray(x, np.float16 if halves else None)) for name, x in zip(node.outputs, results) if name
    )
    return True
