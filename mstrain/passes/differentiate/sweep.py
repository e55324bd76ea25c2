"""The sweep from the loss back to the weights."""

from collections.abc import Collection

import numpy as np

from mstrain.errors import refuse
from mstrain.graph import Graph, Node
from mstrain.ops.training.gradient_nodes import gradient_node
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.differentiate.rules import RULES, Backward
from mstrain.passes.rewriter import Rewriter


def differentiate(graph: Graph, loss: str, weights: Collection[str]) -> tuple[Graph, dict[str, str]]:
    """Add the nodes that compute the gradient of the scalar `loss` for each of `weights`.

        y = Conv(x, w)  ->  y = Conv(x, w); dw = ConvWeightGrad(dy, x)

    Nothing is added for values that no weight reaches, so the backward pass stops at the first trainable layer.

    Returns:
        The graph with the gradients after its own outputs, and the gradient of each weight that affects the loss.
    """
    require_gradients(graph, weights)
    builder = Rewriter(graph)
    builder.keep(*graph.nodes)
    # What follows from stopped values alone need not have a derivative.
    unstopped = graph.replace(nodes=tuple(node for node in graph.nodes if node.op != "StopGradient"))
    varied = {name for name in dependents(unstopped, weights) if graph.types[name].is_float}
    gradients = {loss: builder.constant(np.ones(graph.types[loss].shape, np.float32), f"{loss}/gradient")}
    for node in reversed(graph.nodes):
        incoming = tuple(gradients.get(name, "") for name in node.outputs)
        wanted = tuple(position for position, name in enumerate(node.inputs) if name in varied)
        if not any(incoming) or not wanted:
            continue
        backward = Backward(builder, node, incoming, wanted)
        found = RULES[node.op](backward) if node.op in RULES and not any(incoming[1:]) else None
        for position, gradient in (_by_vjp(backward) if found is None else found).items():
            if position in wanted:
                name = node.inputs[position]
                gradients[name] = _summed(backward, gradients[name], gradient) if name in gradients else gradient
    result = {name: gradients[name] for name in weights if name in gradients}
    return builder.finish(outputs=(*graph.outputs, *result.values())), result


def require_gradients(graph: Graph, weights: Collection[str]) -> None:
    """Refuse a graph in which one of `weights` reaches an output through a loop of unknown length."""
    varied = dependents(graph, weights)
    blocked = (loop for node in graph.pruned().nodes if not varied.isdisjoint(node.inputs) for loop in _loops(node))
    reasons = (f"{loop}: its trip count depends on the data; freeze the weights in and before it" for loop in blocked)
    refuse("the model predicts, but cannot be trained through", reasons)


def _loops(node: Node) -> list[Node]:
    if node.op == "While":
        return [node]
    subgraphs = () if node.op == "CustomDerivative" else node.subgraphs
    return [loop for subgraph in subgraphs for inner in subgraph.nodes for loop in _loops(inner)]


def _summed(backward: Backward, first: str, second: str) -> str:
    """The sum of two gradients. Those of two lookups in a large table become one SegmentSum, which can stay sparse."""
    builder, types = backward.builder, backward.builder.types
    table = types[first]
    # Only a lookup has to search, or the sweep would take quadratic time.
    nodes = builder.nodes if backward.node.op == "Gather" else ()
    parts = [node for node in nodes if node.op == "SegmentSum" and node.output(0) in (first, second)]
    is_sparse = len(parts) == 2 and sum(types[node.input(0)].size for node in parts) < table.size
    if not is_sparse or types[parts[0].input(1)].dtype != types[parts[1].input(1)].dtype:
        return backward.add("Add", first, second)
    rows = [builder.reshape(node.input(0), (types[node.input(1)].size, *table.shape[1:])) for node in parts]
    ids = [builder.reshape(node.input(1), (types[node.input(1)].size,)) for node in parts]
    joined = (backward.add("Concat", *side, axis=0) for side in (rows, ids))
    return backward.add("SegmentSum", *joined, count=table.shape[0])


def _by_vjp(backward: Backward) -> dict[int, str]:
    results = [backward.builder.fresh(f"{backward.name}/Gradient") for _ in backward.wanted]
    node = gradient_node(backward.node, backward.incoming, backward.wanted, results)
    backward.builder.append(node.replace(name=backward.name))
    return dict(zip(backward.wanted, results))
