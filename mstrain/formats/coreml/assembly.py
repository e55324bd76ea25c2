"""Adding the layers of all a network's nodes, and those of its branches."""

from collections.abc import Sequence

from mstrain.errors import ModelError
from mstrain.formats.coreml import float16
from mstrain.formats.coreml.network import CoreMLBuilder
from mstrain.formats.coreml.preparation import prepare
from mstrain.formats.coreml.simplification import BRANCHES
from mstrain.formats.coreml.table import writes
from mstrain.formats.decompositions.builder import Unwritable
from mstrain.graph import Builder, Graph, Node, TensorSpec
from mstrain.graph.symbolic import Dim


def add_nodes(builder: CoreMLBuilder) -> dict[Node, str]:
    """Add the layers of the network's graph, and return the nodes that have none, each with the reason."""
    reasons, careful = {}, float16.careful_writers(builder)
    for node in builder.graph.nodes:
        try:
            builder.add_node(node, careful.get(node))
        except Unwritable as error:
            reasons[node] = str(error)
    builder.hazards += float16.hazards(builder)
    return reasons


@writes("If")
def _branch(builder: CoreMLBuilder, condition: str, *operands: str) -> Sequence[str]:
    networks = []
    for key in BRANCHES:
        graph, outer = _alone(builder, builder.attrs[key], operands)
        try:
            prepared = prepare(graph, is_branch=True)
        except ModelError as error:
            raise Unwritable(f"in its {key}, {error}") from error
        inner = CoreMLBuilder(prepared, prepared.graph)
        if reasons := add_nodes(inner):
            raise Unwritable(f"in its {key}, " + "; ".join(f"{node}: {why}" for node, why in reasons.items()))
        networks.append((inner, outer))
    return builder.add_branch(condition, networks)


def _alone(builder: CoreMLBuilder, branch: Graph, operands: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """A branch as a graph that holds its own weights, and the outer value that each of its inputs stands for."""
    inner, symbols = Builder.extending(branch), dict[Dim, str]()
    variables, inputs = set(), []
    for name, operand in zip(branch.input_names, operands, strict=True):
        if operand in builder.graph.tensors:
            inner.tensors[name] = builder.graph.tensors[operand]
            variables.update([name] if operand in builder.graph.variables else [])
        else:
            dims = builder.dims(operand)
            shape = (dim if isinstance(dim, int) else symbols.setdefault(dim, f"size{len(symbols)}") for dim in dims)
            inputs.append(TensorSpec(name, tuple(shape), builder.dtype(operand)))
    outputs = [inner.add("Identity", name) for name in branch.outputs]
    graph = inner.graph(inputs, outputs, variables=frozenset(variables)).cut(outputs)
    return graph, {name: operand for name, operand in zip(branch.input_names, operands) if name in graph.input_names}
