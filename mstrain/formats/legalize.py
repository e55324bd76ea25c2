"""Rewriting a graph into the ops that a format has."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mstrain.errors import ModelError
from mstrain.formats.decompositions import (  # noqa: F401  (they fill the table of decompositions)
    elementwise,
    indexing,
    loops,
    products,
    reductions,
    resizing,
    windows,
)
from mstrain.formats.decompositions.builder import DECOMPOSITIONS, SymbolicBuilder, Unwritable
from mstrain.formats.decompositions.traced import traced
from mstrain.graph import Graph, Node
from mstrain.graph.symbolic import SymbolicType, UndecidedError
from mstrain.ops.formulas import expand
from mstrain.ops.training.gradient_nodes import forward_node
from mstrain.passes.analysis.sizes import Sizes

Supported = Callable[[Node, Sizes], bool]
F = TypeVar("F", bound=Callable[..., Any])


class WriterTable(dict[str, Callable[..., Any]]):
    """The function with which one format writes each op."""

    def __init__(self) -> None:
        super().__init__()
        self._conditions: dict[str, Supported] = {}

    def register(self, *ops: str, when: Supported = lambda node, sizes: True) -> Callable[[F], F]:
        """Register the writer of `ops`. A node for which `when` is false is decomposed instead."""

        def register(function: F) -> F:
            self.update(dict.fromkeys(ops, function))
            self._conditions.update(dict.fromkeys(ops, when))
            return function

        return register

    def supports(self, node: Node, sizes: Sizes) -> bool:
        try:
            return node.op in self and self._conditions[node.op](node, sizes)
        except UndecidedError:
            return True  # The writer either needs less than a decomposition does, or says what it lacks.


def on_floats(node: Node, sizes: Sizes) -> bool:
    return all(sizes[name].is_float for name in node.inputs if name)


def legalize(graph: Graph, supported: Supported, sizes: Sizes) -> tuple[Graph, dict[Node, str]]:
    """Decompose each node that is not `supported`, in subgraphs too, until all its parts are.

    LogSumExp(x) -> Add(Log(Reduce(Exp(Sub(x, peak)))), peak)

    Other nodes stay as they are, and all values keep their names. `sizes` is the graph's analysis. It gains the new
    values, and so holds for the result too.

    Returns:
        The graph, and the reason for each node in it that is not supported and cannot be decomposed.
    """
    builder = Legalizer(graph, supported, sizes)
    reasons: dict[Node, str] = {}
    for node in graph.nodes:
        if not supported(builder.types.resolved(node), builder.types):
            try:
                builder.replace(node)
                continue
            except (Unwritable, UndecidedError, ModelError) as error:
                reasons[node] = str(error)
        elif node.subgraphs:
            attrs = dict(node.attrs)
            for key in (key for key, value in node.attrs.items() if isinstance(value, Graph)):
                attrs[key], inner_reasons = legalize(attrs[key], supported, _sizes_inside(node, key, builder.types))
                reasons |= inner_reasons
            node = node if attrs == node.attrs else node.replace(attrs=attrs)
        builder.nodes.append(node)
    if tuple(builder.nodes) == graph.nodes:
        return graph, reasons
    return graph.replace(nodes=tuple(builder.nodes), tensors=builder.tensors, types={}).pruned(), reasons


def _sizes_inside(node: Node, key: str, sizes: Sizes) -> Sizes:
    try:
        return sizes.inside(node, key)
    except KeyError:
        # The analysis has not entered this subgraph, so only the declared dtypes of its inputs are known.
        inner = Sizes()
        for spec in node.attrs[key].inputs:
            inner[spec.name] = SymbolicType(None, spec.dtype)
        inner.follow(node.attrs[key])
        return inner


class Legalizer(SymbolicBuilder):
    """A builder that passes each supported node to `write`, and decomposes the others as they are appended."""

    def __init__(self, source: Graph, supported: Supported, types: Sizes | None = None) -> None:
        super().__init__(source, types)
        self._supported = supported
        self._tracing: set[str] = set()

    def keep(self, node: Node) -> None:
        if self._supported(node, self.types):
            self.write(node)
        else:
            self.alias(node.outputs, self.decompose(node))

    def write(self, node: Node) -> None:
        self.nodes.append(node)

    def decompose(self, node: Node) -> Sequence[str]:
        """Append the first there is of: the op's decomposition, its formula, and the trace of its JAX function.

        Raises:
            Unwritable: If there is none, or the format cannot express one of its parts.
        """
        if node.op in DECOMPOSITIONS and (values := DECOMPOSITIONS[node.op](self, node)):
            return self.current([values] if isinstance(values, str) else values)
        subject = f"gradient for {forward_node(node).op}" if node.op == "Gradient" else f"op like {node.op}"
        if node.op in self._tracing or node.subgraphs:
            raise Unwritable(f"the format has no {subject}")
        if values := expand(self, node, self.types):
            return self.current(values)
        self._tracing.add(node.op)
        try:
            if values := traced(self, node):
                return values
            raise Unwritable(f"the format has no {subject}")
        finally:
            self._tracing.remove(node.op)

    def replace(self, node: Node) -> None:
        """Append the decomposition of a node of the source, under that node's names. If it fails, nothing is appended."""
        start, self.node_name = len(self.nodes), node.name or node.output(0)
        try:
            values = self.decompose(self.types.resolved(node))
            parts = self.nodes[start:]
        finally:
            del self.nodes[start:]
        computed = {name for part in parts for name in part.outputs}
        names: dict[str, str] = {}
        for value, name in zip(values, node.outputs):
            if name and value in computed and value not in names:
                names[value] = name
            elif name:
                parts.append(Node("Identity", (value,), (name,)))
        self.nodes += (part.renamed(names).replace(name=self.node_name) for part in parts)
