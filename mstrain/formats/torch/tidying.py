"""Removing what the exporter's optimiser would, had it been allowed to run, without touching the module's tensors."""

from collections.abc import Mapping

import numpy as np

from mstrain.graph import Builder, Graph, Node
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply, blamed_on, partly_resolved
from mstrain.passes.analysis.roles import Role, TensorRole, dependents, with_role

_REARRANGING = ("Cast", "Concat", "Reshape", "Squeeze", "Unsqueeze")


def tidied(graph: Graph, roles: Mapping[str, TensorRole]) -> Graph:
    """The graph without Identity nodes, and with the attributes that follow from literals spelt out.

        Reduce(Identity(x), axes=Reshape([2, 3], -1))  ->  Reduce(x, axes=(2, 3))

    A StopGradient that no gradient would pass goes too, such as those of a rotary table that is made under `no_grad`.

    Args:
        roles: Those of the module's own tensors.
    """
    floats = (spec.name for spec in graph.inputs if spec.dtype.kind == "f")
    varied = dependents(graph, [*with_role(roles, Role.WEIGHT, Role.FROZEN), *floats])
    builder = Builder.rewriting(graph)
    literals = {name: np.asarray(tensor) for name, tensor in graph.tensors.items() if name not in roles}
    same: dict[str, str] = {}
    for node in graph.nodes:
        node = partly_resolved(node.renamed(same), literals)
        if OPS[node.op].product and OPS[node.op].filters and _is_filled_with_zeros(graph, node.input(2), literals):
            node = node.replace(inputs=node.inputs[:2])
        passes_on = node.op == "Identity" or (node.op == "StopGradient" and node.input(0) not in varied)
        if graph.results.intersection(node.outputs):
            builder.append(node)
        elif passes_on:
            same[node.output(0)] = node.input(0)
        elif node.op in _REARRANGING and OPS[node.op].host and all(name in literals for name in node.reads):
            with blamed_on(node):
                (values,) = apply(node, [literals[name] for name in node.inputs])
            literals[builder.store(node.output(0), values)] = np.asarray(values)
        else:
            builder.append(node)
    return _with_direct_outputs(graph.replace(nodes=tuple(builder.nodes), tensors=builder.tensors).pruned())


def _is_filled_with_zeros(graph: Graph, name: str, literals: Mapping[str, np.ndarray]) -> bool:
    """Whether a value is what the exporter puts in the place of a missing bias."""
    while name not in literals and (node := graph.producers.get(name)) and OPS[node.op].copies and node.op != "Concat":
        name = node.input(0)
    return name in literals and not literals[name].any()


def _with_direct_outputs(graph: Graph) -> Graph:
    """Let the node that computes an output give it its name."""
    ends: dict[str, Node] = {}
    for node in map(graph.producers.get, graph.outputs):
        if node and node.op == "Identity" and node.input(0) in graph.producers.keys() - graph.results:
            ends.setdefault(node.input(0), node)
    nodes = tuple(node for node in graph.nodes if node not in ends.values())
    return graph.replace(nodes=nodes).renamed({name: node.output(0) for name, node in ends.items()})
