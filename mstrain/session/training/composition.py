"""An objective's trace with the models' graphs in the place of its passes."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from mstrain.graph import Builder, Graph, Node
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.batch_size import reads_batch_size
from mstrain.session.objectives.function import TRAINED

IN_PASS = "<pass "
"""How the name of each value starts that a model computes."""


class Composition(NamedTuple):
    """An objective and its models as one graph, which gives the losses and then the outputs of the first `net(...)`.

    Attributes:
        first_inputs: The inputs of that first pass.
        dropping: The outputs of the Dropout nodes that drop, in all passes.
        feeds_plainly: Whether every model gets the batch's arrays or a model's outputs, and ignores the batch's size.
    """

    graph: Graph
    first_inputs: tuple[str, ...]
    dropping: frozenset[str]
    feeds_plainly: bool


def compose(
    traced: Graph, graph_of: Callable[[int, tuple[Ints, ...]], Graph], dropping: Collection[str]
) -> Composition:
    """Inline `graph_of(model, shapes)` for each pass, in the order of the calls.

    Args:
        dropping: What drops in one pass of the model that trains.
    """
    traced = traced.renamed({name: f"<objective>/{name}" for name in (*traced.tensors, *traced.producers)})
    builder, plain = Builder.rewriting(traced), set(traced.input_names)
    trained: list[Node] = []
    dropped: set[str] = set()
    feeds_plainly = True
    for position, node in enumerate(traced.nodes):
        if node.op != "Apply" or "model" not in node.attrs:
            builder.append(node)
            continue
        number = node.attrs["model"]
        graph, prefix = graph_of(number, node.attrs["shapes"]), f"{IN_PASS}{position} of model {number}>/"
        # Names of its own, in subgraphs too, keep a pass's dropout apart from that of the others.
        own = graph.renamed_throughout({name: prefix + name for name in _names(graph) if name not in graph.variables})
        results = builder.inline(own, node.inputs)
        for result, name in zip(results, node.outputs):
            builder.append(Node("Identity", (result,), (name,)))
        feeds_plainly &= plain.issuperset(node.inputs) and not reads_batch_size(graph)
        plain.update(node.outputs)
        if number == TRAINED:
            trained.append(node)
            dropped.update(prefix + name for name in dropping)
    if not trained:
        raise ValueError("loss: the objective's result depends on no call of net(...), so nothing would train")
    whole = builder.graph(traced.inputs, (*traced.outputs, *trained[0].outputs))
    return Composition(whole, trained[0].inputs, frozenset(dropped), feeds_plainly)


def _names(graph: Graph) -> Iterator[str]:
    yield from (*graph.input_names, *graph.tensors, *graph.producers)
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _names(subgraph)
