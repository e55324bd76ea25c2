"""Switching on the nodes that draw random numbers."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from mstrain.graph import RANDOM_KEY, Builder, Graph, Node, TensorSpec, TensorType
from mstrain.ops import OPS
from mstrain.ops.random import Distribution
from mstrain.ops.registry import is_stochastic
from mstrain.passes.rewriter import Rewriter

KEY_SPEC = TensorSpec(RANDOM_KEY, (2,), np.dtype(np.uint32))


def branches_and_bodies(node: Node) -> tuple[Graph, ...]:
    """The subgraphs that a key can be handed to."""
    return node.subgraphs if node.op == "If" or OPS[node.op].loops else ()


def _stochastic_nodes(node: Node) -> Iterator[Node]:
    if is_stochastic(node):
        yield node
    for subgraph in branches_and_bodies(node):
        for inner in subgraph.nodes:
            yield from _stochastic_nodes(inner)


def stochastic_values(node: Node) -> list[str]:
    """The outputs of the stochastic nodes that `node` is or holds, and then its own."""
    found = [inner.output(0) for inner in _stochastic_nodes(node)]
    return [*found, *filter(None, node.outputs)] if found and node.subgraphs else found


def always_drawn(graph: Graph) -> list[str]:
    """The outputs of the nodes that draw in a prediction too, or that hold one which does."""
    drawing = (node for node in graph.nodes if any(inner.op == "Random" for inner in _stochastic_nodes(node)))
    return [name for node in drawing for name in node.outputs if name]


def with_draws(graph: Graph, dropping: Collection[str] = ()) -> Graph:
    """Switch on every Random node, and the Dropout and Noise nodes whose outputs are in `dropping`.

        Random(like)  ->  RandomDraw(like, key)
        Noise(x)      ->  Add(x, RandomDraw(x, key) - mean)
        Dropout(x)    ->  DropoutTraining(x, key)

    The key becomes a last input. Each node draws from its own stream, so running it again gives the same numbers.
    """
    # A stored step's Dropout nodes have the first streams.
    switch = _DrawSwitch(dropping, len(graph.readers(RANDOM_KEY)))
    if not any(map(switch.concerns, graph.nodes)):
        return graph
    builder = Rewriter(graph)
    builder.types[RANDOM_KEY] = TensorType((2,), KEY_SPEC.dtype)
    for node in graph.nodes:
        if switch.concerns(node):
            switch.append_switched_on(node, builder)
        else:
            builder.keep(node)
    return builder.finish(inputs=graph.inputs if RANDOM_KEY in graph.input_names else (*graph.inputs, KEY_SPEC))


class _DrawSwitch:
    """Switches nodes on, each with its own stream. A branch takes the key last, and a loop carries it first."""

    def __init__(self, dropping: Collection[str], first_stream: int) -> None:
        self._dropping, self._streams = frozenset(dropping), itertools.count(first_stream)

    def concerns(self, node: Node) -> bool:
        return any(inner.op == "Random" or inner.output(0) in self._dropping for inner in _stochastic_nodes(node))

    def append_switched_on(self, node: Node, builder: Builder) -> None:
        if node.subgraphs:
            builder.append(self._with_key(node, builder))
            return
        inputs, attrs = (node.input(0), RANDOM_KEY), {**node.attrs, "stream": next(self._streams)}
        if node.op == "Dropout":
            outputs = node.output(0), node.output(1) or builder.fresh(node.output(0))
            builder.append(Node("DropoutTraining", inputs, outputs, attrs, node.name))
        elif node.op == "Random":
            builder.append(Node("RandomDraw", inputs, node.outputs, attrs, node.name))
        else:
            drawn = builder.add("RandomDraw", *inputs, name=node.name, **attrs)
            if mean := Distribution(node.attrs["kind"]).mean:
                drawn = builder.add("Sub", drawn, builder.constant(np.float32(mean)))
            builder.append(Node("Add", (node.input(0), drawn), node.outputs, name=node.name))

    def _with_key(self, node: Node, builder: Builder) -> Node:
        attrs = {key: self._inside(x, key) if isinstance(x, Graph) else x for key, x in node.attrs.items()}
        if node.op == "If":
            return node.replace(inputs=(*node.inputs, RANDOM_KEY), attrs=attrs)
        attrs["carried"] = node.attrs["carried"] + 1
        return Node(node.op, (RANDOM_KEY, *node.inputs), (builder.fresh("last key"), *node.outputs), attrs, node.name)

    def _inside(self, subgraph: Graph, role: str) -> Graph:
        builder = Builder.rewriting(subgraph)
        for node in subgraph.nodes:
            if self.concerns(node):
                self.append_switched_on(node, builder)
            else:
                builder.append(node)
        inputs = (KEY_SPEC, *subgraph.inputs) if role in ("body", "condition") else (*subgraph.inputs, KEY_SPEC)
        carried = [builder.add("DropoutSeeds", RANDOM_KEY, stream=next(self._streams))] if role == "body" else []
        return builder.graph(inputs, (*carried, *subgraph.outputs))
