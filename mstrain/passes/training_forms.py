"""Turning inference nodes into the ones that a step needs."""

import itertools
from collections.abc import Collection, Iterator, Set

import numpy as np

from mstrain.errors import refuse
from mstrain.graph import RANDOM_KEY, Builder, Graph, Node, TensorSpec, TensorType
from mstrain.ops import OPS
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.roles import dependents, operands
from mstrain.passes.rewriter import Rewriter

KEY_SPEC = TensorSpec(RANDOM_KEY, (2,), np.dtype(np.uint32))


def moving_batch_norms(graph: Graph, trainable: Collection[str], head: Collection[str] = ()) -> list[Node]:
    """The BatchNorm nodes whose weights train, and those without weights that are not in a frozen prefix.

    Raises:
        ModelError: If one whose weights train is inside a branch or a loop, where its statistics cannot move.
    """
    varied, frozen = dependents(graph, trainable), _frozen_prefix(graph, trainable, head)
    refuse(
        "BatchNorm cannot use batch statistics inside a branch or a loop; compile with freeze_batch_norm=True",
        map(str, _nested_batch_norms(graph, varied)),
    )
    weighted = dependents(graph, graph.variables)
    norms = (node for node in graph.nodes if node.op == "BatchNorm" and graph.variables.issuperset(node.inputs[3:5]))

    def moves(node: Node) -> bool:
        # Exporters spell a missing scale and offset as constant ones and zeros.
        if weighted.isdisjoint(node.inputs[1:3]):
            return node.output(0) not in frozen
        return not varied.isdisjoint(node.inputs[1:3])

    return list(filter(moves, norms))


def _nested_batch_norms(graph: Graph, varied: Set[str]) -> Iterator[Node]:
    """The BatchNorm nodes in subgraphs whose scale or offset follows from the `varied` values of `graph`."""
    for node in graph.nodes:
        for subgraph in _branches_and_bodies(node):
            inner = dependents(subgraph, (name for name, outer in operands(node, subgraph).items() if outer in varied))
            yield from (norm for norm in subgraph.nodes if norm.op == "BatchNorm" and inner & set(norm.inputs[1:3]))
            yield from _nested_batch_norms(subgraph, inner)


def active_dropouts(graph: Graph, trainable: Collection[str], head: Collection[str] = ()) -> frozenset[str]:
    """The outputs of the Dropout nodes that are not in a frozen prefix, and of the branches and loops around them."""
    frozen = _frozen_prefix(graph, trainable, head)
    return frozenset(name for node in graph.nodes if not frozen >= {*node.outputs} - {""} for name in _dropped(node))


def _dropped(node: Node) -> list[str]:
    if node.op == "Dropout":
        return [node.output(0)] if node.attrs["rate"] else []
    inside = [name for subgraph in _branches_and_bodies(node) for inner in subgraph.nodes for name in _dropped(inner)]
    return [*inside, *filter(None, node.outputs)] if inside else []


def _branches_and_bodies(node: Node) -> tuple[Graph, ...]:
    return node.subgraphs if node.op == "If" or OPS[node.op].loops else ()


def _frozen_prefix(graph: Graph, trainable: Collection[str], head: Collection[str]) -> set[str]:
    """The values that no trainable weight affects, and that follow a frozen weight or lead only to frozen layers.

    `head` names a transfer model's own tensors and values, which are no part of the prefix.
    """
    steady = set(graph.producers).difference(dependents(graph, trainable), head)
    if head and set(trainable).issubset(head):
        return steady
    statistics = (node.inputs[3:5] for node in graph.nodes if node.op == "BatchNorm")
    prefix = steady & dependents(graph, graph.variables.difference(trainable, *statistics))
    for node in reversed(graph.nodes):
        for name in steady.intersection(node.outputs):
            readers = [reader for reader in graph.readers(name) if not OPS[reader.op].shape_only]
            if readers and all(reader.output(0) in prefix for reader in readers):
                prefix.add(name)
    return prefix


def training_forms(graph: Graph, moving: Collection[str], dropping: Collection[str]) -> Graph:
    """Switch on the BatchNorm nodes whose statistics are in `moving` and the Dropout nodes whose outputs are in `dropping`.

        BatchNorm(x, ...)  ->  BatchNormTraining(x, ...), with updates of its statistics
        Dropout(x)         ->  DropoutTraining(x, key), with the key as a last input

    A BatchNorm that sees one value a channel keeps its stored statistics: that batch has no variance. LayerNorm gains the
    outputs that its gradient reads.
    """
    builder = Rewriter(graph)
    builder.types[RANDOM_KEY] = TensorType((2,), KEY_SPEC.dtype)
    updates, dropouts = dict(graph.updates), _DropoutSwitch(dropping)

    def with_outputs(node: Node, count: int) -> tuple[str, ...]:
        return tuple(node.output(position) or builder.fresh(node.output(0)) for position in range(count))

    for node in graph.nodes:
        if node.op == "BatchNorm" and node.input(3) in moving and _values_per_channel(graph, node) > 1:
            x, scale, offset, mean, var = node.inputs
            shape = graph.types[mean].shape
            scale = scale or builder.constant(np.ones(shape, np.float32))
            offset = offset or builder.constant(np.zeros(shape, np.float32))
            # A layer that is used twice moves its statistics twice.
            inputs, outputs = (x, scale, offset, updates.get(mean, mean), updates.get(var, var)), with_outputs(node, 5)
            builder.append(Node("BatchNormTraining", inputs, outputs, node.attrs, node.name))
            updates[mean], updates[var] = outputs[3:]
        elif dropouts.concern(node):
            builder.append(dropouts.switched_on(node, builder))
        elif node.op == "LayerNorm":
            builder.append(node.replace(outputs=with_outputs(node, 3)))
        else:
            builder.keep(node)
    needs_key = RANDOM_KEY not in graph.input_names and any(map(dropouts.concern, graph.nodes))
    return builder.finish(inputs=(*graph.inputs, KEY_SPEC) if needs_key else graph.inputs, updates=updates)


class _DropoutSwitch:
    """Switches Dropout nodes on, each with its own stream. A branch takes the key last, and a loop carries it first."""

    def __init__(self, dropping: Collection[str]) -> None:
        self._dropping, self._streams = frozenset(dropping), itertools.count()

    def concern(self, node: Node) -> bool:
        return not self._dropping.isdisjoint(_dropped(node))

    def switched_on(self, node: Node, builder: Builder) -> Node:
        if node.op == "Dropout":
            outputs = node.output(0), node.output(1) or builder.fresh(node.output(0))
            attrs = {"rate": node.attrs["rate"], "stream": next(self._streams)}
            return Node("DropoutTraining", (node.input(0), RANDOM_KEY), outputs, attrs, node.name)
        attrs = {key: self._inside(x, key) if isinstance(x, Graph) else x for key, x in node.attrs.items()}
        if node.op == "If":
            return node.replace(inputs=(*node.inputs, RANDOM_KEY), attrs=attrs)
        attrs["carried"] += 1
        return Node(node.op, (RANDOM_KEY, *node.inputs), (builder.fresh("last key"), *node.outputs), attrs, node.name)

    def _inside(self, subgraph: Graph, role: str) -> Graph:
        builder = Builder.rewriting(subgraph)
        for node in subgraph.nodes:
            builder.append(self.switched_on(node, builder) if self.concern(node) else node)
        inputs = (KEY_SPEC, *subgraph.inputs) if role in ("body", "condition") else (*subgraph.inputs, KEY_SPEC)
        carried = [builder.add("DropoutSeeds", RANDOM_KEY, stream=next(self._streams))] if role == "body" else []
        return builder.graph(inputs, (*carried, *subgraph.outputs))


def _values_per_channel(graph: Graph, node: Node) -> int:
    x = graph.types[node.input(0)]
    return x.size // x.shape[image_channel_axis(node)]
