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

    def declare(self, name: str, kind: TensorType) -> str:
        """Declare a variable whose values are in the store."""
        return self.variable(name, blank(*kind))

    def committed(self, accepted: str, updates: Mapping[str, str]) -> dict[str, str]:
        """`updates`, each through a Commit node that keeps the old value unless the step is `accepted`."""
        return {name: self.add("Commit", accepted, value, name, name=name) for name, value in updates.items()}
