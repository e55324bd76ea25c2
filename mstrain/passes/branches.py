"""Taking a graph's branches before it is compiled.

A compiled If needs both of its branches to suit the inputs and to give the same shapes, and the kernels serve neither.
So a model such as one with a network for each sample rate is compiled once for each way through it.
"""

from collections.abc import Callable, Iterable, Sequence

from mstrain.errors import ModelError, refuse
from mstrain.graph import Graph, Node
from mstrain.ops.registry import contents_read
from mstrain.passes.specialize import Folder, with_input_types

Choices = tuple[tuple[str, bool], ...]
"""The name and the truth of each condition that decides the way through a graph."""

Decide = Callable[[Graph], bool | None]
"""Takes the specialised graph that computes one condition, and gives its truth, or None if that is not known."""


def branches_on_inputs(graph: Graph) -> bool:
    """Whether the contents of the inputs or weights may decide an If, outside loops."""
    varying = {*graph.input_names, *graph.variables}
    for node in graph.nodes:
        if not varying.isdisjoint(contents_read(node)):
            if node.op == "If" and (node.input(0) in varying or any(map(branches_on_inputs, node.subgraphs))):
                return True
            varying.update(node.outputs)
    return False


def take_branches(graph: Graph, shapes: Iterable[Sequence[int]], decide: Decide) -> Graph:
    """Specialise `graph`, with the branch that `decide` picks in the place of an If.

        If(Equal(rate, 16000), wide(x), narrow(x))  ->  wide(x)

    An If stays if weights or Dropout lead to its condition, which a training step must then compute for itself, unless
    it cannot be compiled whole. Where `decide` does not know, the first branch that suits the shapes is taken. The
    result keeps all the variables, read or not.

    Raises:
        ModelError: Listing every node on the way that cannot run on these shapes.
    """
    folder = _BranchFolder(with_input_types(graph, shapes), decide)
    for node in graph.pruned().nodes:
        folder.append(node)
    refuse("the model cannot run", folder.faults)
    taken = folder.finish()
    variables = {name: graph.tensors[name] for name in graph.variables}
    return taken.replace(tensors={**taken.tensors, **variables}, variables=graph.variables)


class _BranchFolder(Folder):
    def __init__(self, source: Graph, decide: Decide) -> None:
        super().__init__(source)
        self._decide = decide
        self._truths: dict[str, bool] = {}

    def truth(self, node: Node) -> bool | None:
        name = node.input(0)
        if (constant := super().truth(node)) is not None:
            return constant
        if name not in self._truths:
            condition = self.finish(outputs=(name,)).cut([name])
            learnt = condition.variables or any(step.op == "Dropout" or step.subgraphs for step in condition.nodes)
            if learnt and self._runs(node):
                return None
            truth = self._decide(condition)
            if truth is None:
                then_only = node.replace(attrs={**node.attrs, "else_branch": node.attrs["then_branch"]})
                truth = self._runs(then_only)
            self._truths[name] = truth
        return self._truths[name]

    def _runs(self, node: Node) -> bool:
        try:
            self.infer(node)
        except ModelError:
            return False
        return True
