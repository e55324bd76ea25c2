"""Adding variables and their updates to a specialised graph."""

from collections.abc import Mapping

from mstrain.graph import Graph, TensorType
from mstrain.passes.rewriter import Rewriter
from mstrain.session.store import blank


class StepBuilder(Rewriter):
    """A rewriter that starts with all the nodes of a graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.keep(*graph.nodes)
        self.variables = set(graph.variables)

    def variable(self, name: str, kind: TensorType) -> str:
        self.variables.add(name)
        return self.store(name, blank(*kind))

    def committed(self, accepted: str, updates: Mapping[str, str]) -> dict[str, str]:
        return {name: self.add("Commit", accepted, value, name, name=name) for name, value in updates.items()}

    def finish_step(self, outputs: tuple[str, ...], updates: Mapping[str, str]) -> Graph:
        return self.finish(outputs=outputs, updates=updates, variables=frozenset(self.variables))
