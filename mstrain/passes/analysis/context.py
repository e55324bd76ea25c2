"""A graph together with what analyses ask of its values."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.symbolic import Dims
from mstrain.passes.analysis.roles import dependents, operands
from mstrain.passes.analysis.sizes import Sizes, infer_sizes

_RESULT_SUBGRAPHS = ("then_branch", "else_branch", "body", "forward")


class GraphContext:
    """Answers on demand, so that a question which a graph's last nodes settle costs no pass over its sizes.

    Attributes:
        data: The values that depend on the contents of the model's inputs.
        learnt: The values that depend on its variables.
    """

    def __init__(
        self,
        graph: Graph,
        data: Iterable[str] | None = None,
        learnt: Iterable[str] = (),
        sizes: Callable[[], Sizes] | None = None,
    ) -> None:
        self.graph = graph
        self.data = dependents(graph, graph.input_names if data is None else data)
        self.learnt = dependents(graph, (*graph.variables, *learnt))
        self._infer_sizes = sizes or (lambda: infer_sizes(graph))

    @cached_property
    def sizes(self) -> Sizes:
        return self._infer_sizes()

    def shape(self, name: str) -> Dims:
        """Raises an `UndecidedError` if not even the rank is known."""
        typed = self.graph.tensors.get(name, self.graph.types.get(name))
        return self.sizes[name].shape if typed is None else typed.shape

    def constant(self, name: str) -> np.ndarray | None:
        """The contents of a value that is the same for all inputs and weights."""
        if not name or name in self.data or name in self.learnt:
            return None
        return self.graph.constant(name) if name in self.graph.tensors else self.sizes.constant(name)

    def number(self, name: str) -> float | None:
        """The value of a constant whose elements are all equal."""
        values = self.constant(name)
        if values is None or not values.size or values.min() != values.max():
            return None
        return float(values.flat[0])

    def leading_to(self, names: Iterable[str], sources: Callable[[Node], Iterable[str]]) -> list[Node]:
        """In the graph's order, the nodes met on the way back from `names` to the `sources` of each."""
        wanted = self.graph.ancestors(names, lambda node: self.data.intersection(sources(node)))
        return [node for node in self.graph.nodes if not wanted.isdisjoint(node.outputs)]

    def inside(self, node: Node) -> Iterator[tuple["GraphContext", dict[str, str]]]:
        """Each subgraph that may give the outputs of `node`, with the value that each of its inputs starts from."""
        keys = [key for key in _RESULT_SUBGRAPHS if key in node.attrs]
        if node.op == "If" and (condition := self.constant(node.input(0))) is not None:
            keys = ["then_branch" if condition.any() else "else_branch"]
        for key in keys:
            yield self._entered(node, key)

    def _entered(self, node: Node, key: str) -> tuple["GraphContext", dict[str, str]]:
        subgraph = node.attrs[key]
        given = operands(node, subgraph)
        carried = subgraph.input_names[: node.attrs.get("carried", 0)]
        data = [*carried, *(inner for inner, outer in given.items() if outer in self.data)]
        learnt = [inner for inner, outer in given.items() if outer in self.learnt]
        return GraphContext(subgraph, data, learnt, lambda: self.sizes.inside(node, key)), given
