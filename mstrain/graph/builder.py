"""Building a graph node by node."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mstrain.graph.core import Graph, Node, TensorSpec, TensorType
from mstrain.graph.tensors import Quantized, Stored, narrow


class Builder:
    """Collects nodes and stored values, and hands out names that are not taken.

    Attributes:
        variables: The stored values that may change.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.tensors: dict[str, Stored] = {}
        self.variables: set[str] = set()
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    @classmethod
    def rewriting(cls, graph: Graph) -> "Builder":
        """A builder that holds the stored values of `graph` and knows its names, but has none of its nodes yet."""
        builder = cls([*graph.input_names, *graph.tensors, *graph.producers])
        builder.tensors.update(graph.tensors)
        builder.variables.update(graph.variables)
        return builder

    @classmethod
    def extending(cls, graph: Graph) -> "Builder":
        """A builder that holds all the nodes and stored values of `graph`."""
        builder = cls.rewriting(graph)
        builder.nodes.extend(graph.nodes)
        return builder

    def fresh(self, hint: str) -> str:
        """Reserve `hint` as a value's name, or a numbered form of it."""
        name = hint
        while not name or name in self._taken:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def store(self, name: str, values: Any) -> str:
        """Store `values` under exactly `name`."""
        self._taken.add(name)
        self.tensors[name] = values if isinstance(values, Quantized) else narrow(values, f"tensor {name!r}")
        return name

    def constant(self, values: Any, hint: str = "constant") -> str:
        """Store `values` under a fresh name."""
        return self.store(self.fresh(hint), values)

    def variable(self, name: str, values: Stored) -> str:
        """Store a variable under exactly `name`, unless it is here already.

        Raises:
            ValueError: If the name is that of another value, or of a variable of another type.
        """
        if name in self.variables:
            old, new = TensorType.of(self.tensors[name]), TensorType.of(values)
            if old != new:
                raise ValueError(f"the variable {name!r} is {old.dtype}{old.shape} here, not {new.dtype}{new.shape}")
            return name
        if name in self._taken:
            raise ValueError(f"the variable {name!r} has the name of another value; rename one of the two")
        self.variables.add(name)
        return self.store(name, values)

    def append(self, node: Node) -> None:
        self._taken.update(node.outputs)
        self.nodes.append(node)

    def add(self, op: str, /, *inputs: str, output: str = "", name: str = "", **attrs: Any) -> str:
        """Append a node with one output, and return that output's name."""
        output = output or self.fresh(f"{name}/{op}" if name else op)
        self.append(Node(op, inputs, (output,), attrs, name))
        return output

    def add_many(self, op: str, count: int, /, *inputs: str, name: str = "", **attrs: Any) -> tuple[str, ...]:
        """Append a node with `count` outputs, and return their names."""
        outputs = tuple(self.fresh(f"{name}/{op}" if name else op) for _ in range(count))
        self.append(Node(op, inputs, outputs, attrs, name))
        return outputs

    def inline(self, graph: Graph, arguments: Sequence[str]) -> tuple[str, ...]:
        """Append a call of `graph` on `arguments`, and return the names of its outputs.

        Nodes and constants are copied. Variables keep their names, so all calls share them and their gradients add up.
        To keep two models apart, rename the variables of one with `Graph.renamed`.
        """
        names = dict(zip(graph.input_names, arguments, strict=True))
        for name in sorted(graph.variables):
            names[name] = self.variable(name, graph.tensors[name])
        names |= {name: self.constant(tensor, name) for name, tensor in graph.tensors.items() if name not in names}
        names |= {name: self.fresh(name) for name in graph.producers}
        for node in graph.nodes:
            self.append(node.renamed(names))
        return tuple(names[name] for name in graph.outputs)

    def graph(self, inputs: Iterable[TensorSpec], outputs: Iterable[str], **fields: Any) -> Graph:
        fields.setdefault("variables", frozenset(self.variables))
        return Graph(tuple(self.nodes), tuple(inputs), tuple(outputs), dict(self.tensors), **fields)


def substituted(graph: Graph, replace: Callable[[Builder, Node], Node | Sequence[str] | None]) -> Graph:
    """`graph` with some of its nodes replaced, or `graph` itself if none is. Dead nodes stay, and new values get no types.

    `replace` may append nodes. It gives the node to put in this one's place, the values of its outputs, or None to keep it.
    """
    builder = Builder.rewriting(graph)
    for node in graph.nodes:
        result = replace(builder, node)
        if result is None or isinstance(result, Node):
            builder.append(result or node)
        else:
            builder.nodes += (Node("Identity", (x,), (y,), name=node.name) for x, y in zip(result, node.outputs) if y)
    nodes = tuple(builder.nodes)
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes, tensors=builder.tensors)
