"""Rewriting a graph by rules, each a pattern and a function that gives what replaces a match."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mstrain.errors import ModelError
from mstrain.graph import Builder, Graph, Node, TensorType
from mstrain.graph.symbolic import Dims, SymbolicType, UndecidedError
from mstrain.passes.analysis.sizes import Sizes
from mstrain.passes.patterns import RESHAPES, Match, Matcher, Pattern

Replace = Callable[["RuleBuilder", Match], Node | str | None]
"""Gives the node that takes over the matched value, the name of an equal value, or None to decline."""


class Rule(NamedTuple):
    pattern: Pattern
    replace: Replace


def rule(pattern: Pattern) -> Callable[[Replace], Rule]:
    """Make a rule of a function. It declines too where it asks for a shape that is not known."""
    return lambda replace: Rule(pattern, replace)


def new_node(op: str, /, *inputs: str, **attrs: Any) -> Node:
    """A node whose output has no name yet."""
    return Node(op, inputs, (), attrs)


def rewrite(graph: Graph, *sweeps: Sequence[Rule], sizes: Sizes | None = None) -> Graph:
    """Go over the nodes once for each list of rules, and give each node to the first rule that takes it.

    A rule sees what has replaced earlier nodes. If none applies, the result is `graph` itself.

    Args:
        sizes: What is known of the values. By default, the graph's types or else its declared inputs.
    """
    if sizes is None:
        sizes = Sizes()
        sizes.declare_inputs(() if graph.types else graph.inputs)
    for rules in sweeps:
        graph = RuleBuilder(graph, sizes).sweep(rules)
    return graph


class RuleBuilder(Builder, Matcher):
    """The graph up to the node that is being matched, which is `root`. Types are inferred when a rule asks for them."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        # A value that is gone may still have a type, so its name stays taken.
        Builder.__init__(self, [*graph.input_names, *graph.tensors, *graph.producers, *graph.types, *sizes])
        Matcher.__init__(self, graph)
        self.tensors.update(graph.tensors)
        self.producers, self._sizes = dict(graph.producers), sizes
        self._renames: dict[str, str] = {}
        self._shared: set[str] = set()

    def sweep(self, rules: Sequence[Rule]) -> Graph:
        by_op = defaultdict(list)
        for each in rules:
            for op in each.pattern.ops:
                by_op[op].append(each)
        is_changed = False
        for node in self.source.nodes:
            if not self._renames.keys().isdisjoint(node.reads):
                node = node.renamed(self._renames)
                self.producers.update((name, node) for name in node.outputs if name)
            self.root = node
            result = self._replacement(by_op[node.op])
            is_changed |= result is not None
            if isinstance(result, Node):
                self.append(result.replace(outputs=node.outputs, name=result.name or node.name))
            elif result is None:
                self.nodes.append(node)
            elif node.output(0) in self.source.results:
                self.add("Identity", result, output=node.output(0), name=node.name)
            else:
                self._renames[node.output(0)] = result
                self._shared.add(result)
        return self._finish() if is_changed else self.source

    def _replacement(self, rules: Iterable[Rule]) -> Node | str | None:
        for pattern, replace in rules:
            with contextlib.suppress(UndecidedError):
                for match in pattern.matches(self, self.root.output(0), {}):
                    if result := replace(self, match):
                        return result
        return None

    def _finish(self) -> Graph:
        graph = self.source.replace(nodes=tuple(self.nodes), tensors=self.tensors).pruned()
        if not graph.types:
            return graph
        new = [name for name in (*graph.tensors, *graph.producers) if name not in graph.types]
        return graph.replace(types={**graph.types, **{name: TensorType.of(self.type(name)) for name in new}})

    def append(self, node: Node) -> None:
        super().append(node)
        self.producers.update((name, node) for name in node.outputs if name)

    def emit(self, node: Node) -> str:
        """Append a copy of `node` with an output of its own, and return that."""
        return self.add(node.op, *node.inputs, name=node.name or self.root.name, **node.attrs)

    def followed_by(self, node: Node, steps: Iterable[Node]) -> Node:
        """The last of `steps`, where each is applied again to the one before it, and the first to `node`."""
        for step in steps:
            node = step.replace(inputs=(self.emit(node), *step.inputs[1:]))
        return node

    def has_one_reader(self, name: str) -> bool:
        return name not in self._shared and self.source.sole_reader(name) is not None

    def unshaped(self, name: str) -> str:
        """The value that `name` is, before any reshapes."""
        while (node := self.producers.get(name)) and node.op in RESHAPES:
            name = node.input(0)
        return name

    def type(self, name: str) -> SymbolicType:
        sizes, pending = self._sizes, [name]
        while pending:
            value = pending.pop()
            if value in sizes:
                continue
            if value in self.tensors:
                sizes.store(value, self.tensors[value], is_variable=value in self.source.variables)
            elif value in self.source.types:
                sizes[value] = SymbolicType.of(self.source.types[value])
            elif (node := self.producers.get(value)) and (missing := [x for x in node.reads if x not in sizes]):
                pending += [value, *missing]
            else:
                sizes[value] = SymbolicType()
                # A node that cannot run is reported by the analysis of the whole graph.
                with contextlib.suppress(ModelError):
                    if node:
                        sizes.add(node)
        return sizes[name]

    def shape(self, name: str, rank: int = 0) -> Dims:
        """The shape of a value, as it broadcasts against one of `rank` axes."""
        shape = self.type(name).shape
        return (1,) * (rank - len(shape)) + shape

    def rank(self, name: str) -> int:
        return self.type(name).ndim
