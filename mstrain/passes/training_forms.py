"""Turning inference nodes into the ones that a step needs."""

from collections.abc import Collection

import numpy as np

from mstrain.graph import RANDOM_KEY, Graph, Node, TensorSpec, TensorType
from mstrain.ops import OPS
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.roles import dependents

KEY_SPEC = TensorSpec(RANDOM_KEY, (2,), np.dtype(np.uint32))


def moving_batch_norms(graph: Graph, trainable: Collection[str], head: Collection[str] = ()) -> list[Node]:
    """The BatchNorm nodes whose weights train, and those without weights that are not in a frozen prefix."""
    varied, frozen = dependents(graph, trainable), _frozen_prefix(graph, trainable, head)
    weighted = dependents(graph, graph.variables)
    norms = (node for node in graph.nodes if node.op == "BatchNorm" and graph.variables.issuperset(node.inputs[3:5]))

    def moves(node: Node) -> bool:
        # Exporters spell a missing scale and offset as constant ones and zeros.
        if weighted.isdisjoint(node.inputs[1:3]):
            return node.output(0) not in frozen
        return not varied.isdisjoint(node.inputs[1:3])

    return list(filter(moves, norms))


def active_dropouts(graph: Graph, trainable: Collection[str], head: Collection[str] = ()) -> frozenset[str]:
    """The outputs of the Dropout nodes that are not in a frozen prefix."""
    dropouts = frozenset(node.output(0) for node in graph.nodes if node.op == "Dropout" and node.attrs["rate"])
    return dropouts - _frozen_prefix(graph, trainable, head)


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
    updates, streams = dict(graph.updates), 0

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
        elif node.op == "Dropout" and node.output(0) in dropping:
            attrs = {"rate": node.attrs["rate"], "stream": streams}
            builder.append(
                Node("DropoutTraining", (node.input(0), RANDOM_KEY), with_outputs(node, 2), attrs, node.name)
            )
            streams += 1
        elif node.op == "LayerNorm":
            builder.append(node.replace(outputs=with_outputs(node, 3)))
        else:
            builder.keep(node)
    return builder.finish(inputs=(*graph.inputs, KEY_SPEC) if streams else graph.inputs, updates=updates)


def _values_per_channel(graph: Graph, node: Node) -> int:
    x = graph.types[node.input(0)]
    return x.size // x.shape[image_channel_axis(node)]
