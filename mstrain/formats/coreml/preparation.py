"""Bringing a graph into the form that Core ML's layers take: channels first, any batch size, constants computed."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.coreml.unrolling import unrolled
from mstrain.graph import Graph, Node, Quantized, Ref, Stored, limits, narrow
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import apply, blamed_on
from mstrain.passes.forward_only import forward_only
from mstrain.passes.layout import to_layout
from mstrain.passes.rebatch import rebatch
from mstrain.passes.roles import dependents
from mstrain.passes.specialize import example_shapes, specialize
from mstrain.passes.trials import resolved_in, trials, with_every_value

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Prepared:
    """A graph whose only `Ref`s, and whose only nodes, are those that depend on the inputs or their shapes.

    Attributes:
        shapes: The shape of each value, with None for a size that follows a dynamic dimension.
        sample: The types and shape-derived contents of all values, at one size of the dynamic dimensions.
    """

    graph: Graph
    shapes: Mapping[str, Shape]
    sample: Graph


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
        samples = _samples(graph)
        constants = {name: value for name, value in samples[0].tensors.items() if _is_constant(name, samples)}
        shapes = _shapes(graph, samples)
        if (plainer := unrolled(graph, constants, shapes, dependents(graph, graph.input_names))) is None:
            break
        graph = plainer
    tensors = constants | stored
    nodes = [node for node in graph.nodes if not _fold(node, samples[0], tensors)]
    nodes = [_with_constant_attributes(node, samples[0], constants) for node in nodes]
    return Prepared(graph.replace(nodes=tuple(nodes), tensors=tensors).pruned(), shapes, samples[0])


def _has_fixed_examples(graph: Graph) -> bool:
    return all(isinstance(size, int) for spec in graph.inputs for size in spec.shape[1:])


def _any_batch(graph: Graph) -> Graph:
    """The graph without a batch size that it has baked in, if that is proven right."""
    first = next((spec.shape[0] for spec in graph.inputs if spec.shape), 0)
    with contextlib.suppress(ModelError):
        if not isinstance(first, int):
            two, three = _samples(graph)[:2]
            if all(two.types[name] != three.types[name] and 2 in two.types[name].shape for name in graph.outputs):
                return graph
    try:
        return rebatch(graph).graph
    except ModelError:
        return graph


def _channels_first(graph: Graph) -> Graph:
    """The graph after the layout pass, where that needs no dynamic dimension to be fixed for good."""
    last = any(attributes(node).get("layout") == Layout.CHANNELS_LAST for node in graph.nodes)
    if not last or not _has_fixed_examples(graph):
        return graph
    shapes = example_shapes(graph, 2)
    moved = to_layout(specialize(graph, shapes), Layout.CHANNELS_FIRST, FilterLayout.OIS)
    if all(spec.shape == shape for spec, shape in zip(graph.inputs, shapes)):
        return moved
    try:
        freed = rebatch(moved).graph
    except ModelError:
        return graph
    kinds = ([[isinstance(size, int) for size in spec.shape] for spec in x.inputs] for x in (graph, freed))
    return freed if next(kinds) == next(kinds) else graph


def _samples(graph: Graph) -> list[Graph]:
    """Every value's type at several sizes of the dynamic dimensions, the first two at batches of 2 and 3."""
    if _has_fixed_examples(graph):
        distinct = dict.fromkeys(tuple(example_shapes(graph, batch)) for batch in (2, 3))
        return [with_every_value(graph, shapes) for shapes in distinct]
    attempts = trials(lambda size: (size, with_every_value(graph, example_shapes(graph, 2, size))))
    (size, first), *others = itertools.islice(attempts, 3)
    return [first, with_every_value(graph, example_shapes(graph, 3, size)), *(sample for _, sample in others)]


def _is_constant(name: str, samples: Sequence[Graph]) -> bool:
    first, *others = (sample.constant(name) for sample in samples)
    return first is not None and all(x is first or (x is not None and np.array_equal(x, first, True)) for x in others)


def _shapes(graph: Graph, samples: Sequence[Graph]) -> dict[str, Shape]:
    return {
        name: tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.types[name].shape for x in samples))
        )
        for name in (*graph.input_names, *graph.tensors, *graph.producers)
    }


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
        perm = node.attrs.get("perm") or tuple(range(x.ndim))[:: -1 if node.op == "Transpose" else 1]
        tensors[outputs[0]] = x.transpose(perm)
        return True
    with blamed_on(node):
        results = apply(node, [None if x is None else narrow(x) for x in operands])
    rearranges = OPS[node.op].reshapes or node.op in ("Slice", "Split")
    halves = rearranges and tensors[node.inputs[0]].dtype == np.float16
    tensors.update(
        (name, np.asarray(x, np.float16 if halves else None)) for name, x in zip(node.outputs, results) if name
    )
    return True
