"""Taking a graph's branches before it is compiled.

A compiled If needs both of its branches to suit the inputs and to give the same shapes, and neither runs on the kernels.
So a model such as one with a network for each sample rate is compiled once for each way through it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from mstrain.errors import ModelError, refuse
from mstrain.graph import Builder, Graph, Node, substituted
from mstrain.ops import OPS
from mstrain.ops.registry import contents_read
from mstrain.passes.specialize import ConstantFolder, with_input_types

Choices = tuple[tuple[str, bool], ...]
"""The name and the truth of each condition that decides the way through a graph."""

Decide = Callable[[Graph], bool | None]
"""Takes the specialised graph that computes one condition, and gives its truth, or None if that is not known."""


def branches_on_inputs(graph: Graph) -> bool:
    """Whether the contents of the inputs or weights may decide an If."""
    varying = graph.descendants((*graph.input_names, *graph.variables), contents_read)
    if any(node.op == "If" and node.input(0) in varying for node in graph.nodes):
        return True
    return any(
        branches_on_inputs(x) for node in graph.nodes if not varying.isdisjoint(node.outputs) for x in node.subgraphs
    )


def with_inlined_branches(graph: Graph, taken: Mapping[Node, str]) -> Graph:
    """`graph` with each If in `taken` replaced by the branch that this names."""

    def inlined(builder: Builder, node: Node) -> Sequence[str] | None:
        return builder.inline(node.attrs[taken[node]], node.inputs[1:]) if node in taken else None

    return substituted(graph, inlined)


def take_branches(graph: Graph, shapes: Iterable[Sequence[int]], decide: Decide) -> Graph:
    """Specialise `graph`, with the branch that `decide` picks in the place of an If.

        If(Equal(rate, 16000), wide(x), narrow(x))  ->  wide(x)

    An If stays if it is in a loop, or if weights or Dropout lead to its condition, which a training step must then compute
    for itself. Even those go if they cannot be compiled whole, provided that all rounds of the loop take the same branch.
    Where `decide` does not know, the first branch that suits the shapes is taken. All variables stay, read or not.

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


def _with_condition(loop: Node, name: str, truth: bool) -> Node:
    """The loop with a constant for the condition `name` of the Ifs in its body."""
    body = loop.attrs["body"]
    builder = Builder.rewriting(body)
    constant = builder.constant(np.array(truth))
    for node in body.nodes:
        is_decided = node.op == "If" and node.input(0) == name
        builder.append(node.replace(inputs=(constant, *node.inputs[1:])) if is_decided else node)
    return loop.replace(attrs={**loop.attrs, "body": builder.graph(body.inputs, body.outputs)})


class _BranchFolder(ConstantFolder):
    def __init__(self, source: Graph, decide: Decide) -> None:
        super().__init__(source)
        self._decide = decide
        self._truths: dict[str, bool] = {}

    def truth(self, node: Node) -> bool | None:
        name = node.input(0)
        if self.constant_value(name) is None and name not in self._truths:
            condition = self._graph_of(name)
            learnt = condition.variables or any(OPS[step.op].stochastic or step.subgraphs for step in condition.nodes)
            if learnt and self._runs(node):
                return None
        return self._answer(name, lambda: node.replace(attrs={**node.attrs, "else_branch": node.attrs["then_branch"]}))

    def adapted(self, node: Node) -> Node:
        if not OPS[node.op].loops or not branches_on_inputs(node.attrs["body"]) or self._runs(node):
            return node
        body, changing = node.attrs["body"], node.attrs["carried"] + node.attrs.get("sequences", 0)
        varying = body.descendants(body.input_names[:changing])
        for name in dict.fromkeys(step.input(0) for step in body.nodes if step.op == "If"):
            if name not in varying:
                (condition,) = self.inline(body.replace(outputs=(name,)).pruned(), node.inputs)
                if (condition := self.alias(condition)) in self.types:
                    node = _with_condition(
                        node, name, self._answer(condition, partial(_with_condition, node, name, True))
                    )
        return node

    def _answer(self, name: str, if_true: Callable[[], Node]) -> bool:
        """The truth of a condition. If nothing tells it, whether the node that a true one leads to can run."""
        if (constant := self.constant_value(name)) is not None:
            return bool(constant.any())
        if name not in self._truths:
            truth = self._decide(self._graph_of(name))
            self._truths[name] = self._runs(if_true()) if truth is None else truth
        return self._truths[name]

    def _graph_of(self, name: str) -> Graph:
        return self.finish(outputs=(name,)).cut([name])

    def _runs(self, node: Node) -> bool:
        try:
            self.infer(node)
        except ModelError:
            return False
        return True
