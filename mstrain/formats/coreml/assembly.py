"""Adding the layers of all a network's nodes, and those of its branches."""

from collections.abc import Sequence

from mstrain.errors import ModelError
from mstrain.formats.coreml import float16
from mstrain.formats.coreml.network import DeclinedError, LayerWriter, writes
from mstrain.formats.coreml.preparation import prepare
from mstrain.formats.coreml.simplification import BRANCHES
from mstrain.graph import Builder, Graph, Node, TensorSpec
from mstrain.graph.symbolic import Dim


def add_nodes(network: LayerWriter) -> dict[Node, str]:
    """Add the layers of the network's graph, and return the nodes that have none, each with the reason."""
    reasons, careful = {}, float16.careful_writers(network)
    for node in network.graph.nodes:
        try:
            network.add_node(node, careful.get(node))
        except DeclinedError as error:
            reasons[node] = str(error)
    network.hazards += float16.hazards(network)
    return reasons


@writes("If")
def _branch(net: LayerWriter, condition: str, *operands: str) -> Sequence[str]:
    networks = []
    for key in BRANCHES:
        graph, outer = _alone(net, net.attrs[key], operands)
        try:
            prepared = prepare(graph, is_branch=True)
        except ModelError as error:
            raise DeclinedError(f"in its {key}, {error}") from error
        inner = LayerWriter(prepared, prepared.graph)
        if reasons := add_nodes(inner):
            raise DeclinedError(f"in its {key}, " + "; ".join(f"{node}: {why}" for node, why in reasons.items()))
        networks.append((inner, outer))
    return net.add_branch(condition, networks)


def _alone(net: LayerWriter, branch: Graph, operands: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """A branch as a graph that holds its own weights, and the outer value that each of its inputs stands for."""
    b, symbols = Builder.extending(branch), dict[Dim, str]()
    variables, inputs = set(), []
    for name, operand in zip(branch.input_names, operands, strict=True):
        if operand in net.graph.tensors:
            b.tensors[name] = net.graph.tensors[operand]
            variables.update([name] if operand in net.graph.variables else [])
        else:
            dims = net.dims(operand)
            shape = (dim if isinstance(dim, int) else symbols.setdefault(dim, f"size{len(symbols)}") for dim in dims)
            inputs.append(TensorSpec(name, tuple(shape), net.dtype(operand)))
    outputs = [b.add("Identity", name) for name in branch.outputs]
    graph = b.graph(inputs, outputs, variables=frozenset(variables)).cut(outputs)
    return graph, {name: operand for name, operand in zip(branch.input_names, operands) if name in graph.input_names}
