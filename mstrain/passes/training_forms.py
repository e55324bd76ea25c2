"""Turning inference nodes into the ones that a step needs."""

from collections.abc import Collection, Iterator, Set

import numpy as np

from mstrain.errors import refuse
from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.roles import dependents, operands
from mstrain.passes.draws import always_drawn, branches_and_bodies, stochastic_values, with_draws
from mstrain.passes.rewriter import Rewriter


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
        for subgraph in branches_and_bodies(node):
            inner = dependents(subgraph, (name for name, outer in operands(node, subgraph).items() if outer in varied))
            yield from (norm for norm in subgraph.nodes if norm.op == "BatchNorm" and inner & set(norm.inputs[1:3]))
            yield from _nested_batch_norms(subgraph, inner)


def active_dropouts(graph: Graph, trainable: Collection[str], head: Collection[str] = ()) -> frozenset[str]:
    """The outputs of the nodes that draw in a training step, and of the branches and loops around them.

    Those are all Random nodes, and the Dropout and Noise nodes that are not in a frozen prefix.
    """
    frozen = _frozen_prefix(graph, trainable, head)
    active = (node for node in graph.nodes if not frozen >= {*node.outputs} - {""})
    return frozenset(always_drawn(graph)).union(*map(stochastic_values, active))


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
    """Switch on the BatchNorm nodes whose statistics are in `moving`, and the draws of `with_draws(graph, dropping)`.

        BatchNorm(x, ...)  ->  BatchNormTraining(x, ...), with updates of its statistics

    A BatchNorm that sees one value a channel keeps its stored statistics: that batch has no variance. LayerNorm gains the
    outputs that its gradient reads.
    """
    builder = Rewriter(graph)
    updates = dict(graph.updates)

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
        elif node.op == "LayerNorm":
            builder.append(node.replace(outputs=with_outputs(node, 3)))
        else:
            builder.keep(node)
    return with_draws(builder.finish(updates=updates), dropping)


def _values_per_channel(graph: Graph, node: Node) -> int:
    x = graph.types[node.input(0)]
    return x.size // x.shape[image_channel_axis(node)]
