"""Telling weights from running statistics and constants."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.ops.registry import contents_read
from mstrain.passes.analysis.weight_axes import has_one_output

_MASKED_OUT = -1e4
"""An additive attention mask holds this or less."""
_REARRANGING = {"Identity", "Cast", "Transpose", "Concat", "Split", "Slice", "FakeQuantize"}


class Role(StrEnum):
    """What training does with a stored float tensor."""

    WEIGHT = "weight"
    FROZEN = "frozen"
    """A weight that trains only if `trainable` matches it."""
    STATISTIC = "statistic"
    CONSTANT = "constant"


class TensorRole(NamedTuple):
    """A role, with the reason as a short phrase that `summary` shows."""

    role: Role
    reason: str = ""


def with_role(roles: Mapping[str, TensorRole], *wanted: Role) -> tuple[str, ...]:
    """The names that have one of the `wanted` roles."""
    return tuple(name for name, found in roles.items() if found.role in wanted)


def dependents(graph: Graph, names: Iterable[str]) -> set[str]:
    """`names` and every value that depends on their contents, not merely on their shapes or types."""
    found = set(names)
    for node in graph.nodes:
        if not found.isdisjoint(contents_read(node)):
            found.update(filter(None, node.outputs))
    return found


def operands(node: Node, subgraph: Graph) -> dict[str, str]:
    """The input of `node` that each input of its `subgraph` stands for, or starts from."""
    return dict(zip(subgraph.input_names[::-1], node.inputs[::-1]))


def _sources(graph: Graph, names: Iterable[str], through: Collection[Node]) -> set[str]:
    found = set(names)
    for node in reversed(graph.nodes):
        if node in through and not found.isdisjoint(node.outputs):
            found.update(contents_read(node))
    return found


def _in_slots(graph: Graph, trait: str, data: Set[str] = frozenset()) -> set[str]:
    """The values that reach a slot of the kind `trait` unchanged, or rearranged by nodes that see no `data`."""
    direct = {node.input(position) for node in graph.nodes for position in getattr(OPS[node.op], trait)}
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            inner = _in_slots(subgraph, trait)
            direct.update(outer for name, outer in operands(node, subgraph).items() if name in inner)
    passive = {node for node in graph.nodes if node.op in _REARRANGING or OPS[node.op].reshapes}
    return _sources(graph, direct, {node for node in passive if data.isdisjoint(node.outputs)})


def running_statistics(graph: Graph) -> set[str]:
    """The stored tensors that a BatchNorm reads as its statistics."""
    return _in_slots(graph, "statistics", dependents(graph, graph.input_names)).intersection(graph.tensors)


def find_roles(graph: Graph, stated: Mapping[str, TensorRole]) -> dict[str, TensorRole]:
    """The role of each stored float tensor, in the graph's order. The `stated` ones stand.

    A tensor in a weight slot is a weight. So is any other of several elements, unless it is preprocessing, a mask, or
    part of a shape.
    """
    floats = {name for name, tensor in graph.tensors.items() if tensor.dtype.kind == "f" and tensor.size}
    parameters = with_role(stated, Role.WEIGHT, Role.FROZEN)
    literals = with_role(stated, Role.CONSTANT, Role.STATISTIC)
    data = dependents(graph, graph.input_names)
    statistics = floats & _in_slots(graph, "statistics", data)
    refs = (name for node in graph.nodes for name in node.refs)
    candidates = floats - statistics - set(literals) - _sources(graph, refs, set(graph.nodes))
    weights = {name for name in candidates & _in_slots(graph, "weights", data) if graph.tensors[name].ndim}
    weights |= candidates.intersection(_lone_biases(graph))
    weights |= (floats - statistics).intersection(parameters)
    constant_nodes = {node for node in graph.nodes if data.isdisjoint(node.outputs)}
    fixed = _sources(graph, _fixed_operands(graph, data, dependents(graph, weights)), constant_nodes)
    weights |= {name for name in candidates - fixed - weights if _may_train(graph, np.asarray(graph.tensors[name]))}
    order = dict.fromkeys([*(name for node in graph.nodes for name in node.reads), *graph.tensors])
    roles = dict.fromkeys(weights, TensorRole(Role.WEIGHT)) | dict.fromkeys(statistics, TensorRole(Role.STATISTIC))
    roles |= stated
    return {name: roles.get(name, TensorRole(Role.CONSTANT)) for name in order if name in floats}


def _lone_biases(graph: Graph) -> Iterator[str]:
    """The biases of one element that an Add gives to layers with one output."""
    for layer in (node for node in graph.nodes if has_one_output(graph, node)):
        adder = graph.sole_reader(layer.output(0))
        if adder and adder.op == "Add" and not layer.input(2):
            yield from (
                name for name in adder.inputs if name in graph.tensors and set(graph.tensors[name].shape) == {1}
            )


def _fixed_operands(graph: Graph, data: set[str], weighted: set[str]) -> Iterator[str]:
    """What meets an input before any weight does, or fills a layer's other slots, such as an LSTM's first state."""
    for node in graph.nodes:
        slots = OPS[node.op].weights
        meets_raw_input = not data.isdisjoint(node.inputs) and weighted.isdisjoint(node.inputs)
        for position, name in enumerate(node.inputs):
            if name not in data and (meets_raw_input or (slots and position not in slots)):
                yield name


def _repeats_for_each_example(graph: Graph, values: np.ndarray) -> bool:
    """Whether an export has folded something, such as looked-up positions, into one copy for each example of its batch."""
    batch = next((spec.shape[0] for spec in graph.inputs if spec.shape), None)
    if not isinstance(batch, int) or batch < 2 or values.ndim < 2 or len(values) % batch:
        return False
    copies = values.reshape(batch, -1)
    return bool(np.ptp(copies[0])) and np.array_equal(copies[1:], copies[:-1])


def _may_train(graph: Graph, values: np.ndarray) -> bool:
    if values.size < 2 or not values.min() > _MASKED_OUT or not np.isfinite(values.max()):
        return False
    if _repeats_for_each_example(graph, values):
        return False
    zeros, ones = np.count_nonzero(values == 0), np.count_nonzero(values == 1)
    return not (zeros and ones and zeros + ones == values.size)
