"""Graphs, nodes and the types of their values."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph.tensors import Stored

RANDOM_KEY = "<random key>"
"""The name of the uint32[2] input from which a training step draws its dropout masks."""


class TensorSpec(NamedTuple):
    """An input or output as its file declares it. A dimension that is not an int is dynamic."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype

    def fixed_to(self, sizes: Sequence[int | str | None]) -> "TensorSpec":
        """The spec with those of `sizes` that are numbers in the place of its own."""
        return self._replace(shape=tuple(new if isinstance(new, int) else old for old, new in zip(self.shape, sizes)))


def fits(declared: Sequence[int | str | None], shape: Sequence[int]) -> bool:
    """Whether `shape` is one that a declared shape allows."""
    return len(declared) == len(shape) and all(
        not isinstance(want, int) or want == have for want, have in zip(declared, shape)
    )


class TensorType(NamedTuple):
    """The static type of a value."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any) -> "TensorType":
        return cls(tuple(array.shape), np.dtype(array.dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"


@dataclass(frozen=True)
class Ref:
    """An attribute whose value the graph computes from constants and shapes, such as a Reshape's target."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an op. "" stands for an input that is absent or an output that is not wanted.

    Attributes are hashable: numbers, strings, dtypes, tuples of those, a `Ref` or a `Graph`.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""

    @property
    def refs(self) -> tuple[str, ...]:
        """The values that its attributes refer to."""
        return tuple(value.name for value in self.attrs.values() if isinstance(value, Ref))

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that the node needs, through inputs or attributes."""
        return (*filter(None, self.inputs), *self.refs)

    @property
    def subgraphs(self) -> tuple["Graph", ...]:
        return tuple(value for value in self.attrs.values() if isinstance(value, Graph))

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def output(self, position: int) -> str:
        return self.outputs[position] if position < len(self.outputs) else ""

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    def with_subgraphs(self, rewrite: Callable[["Graph"], "Graph"]) -> "Node":
        inner = {key: rewrite(value) for key, value in self.attrs.items() if isinstance(value, Graph)}
        return self.replace(attrs={**self.attrs, **inner}) if inner else self

    def renamed(self, names: Mapping[str, str]) -> "Node":
        """The same node with the values that it reads and writes renamed."""
        attrs = {
            key: Ref(names.get(value.name, value.name)) if isinstance(value, Ref) else value
            for key, value in self.attrs.items()
        }
        inputs, outputs = (tuple(names.get(name, name) for name in side) for side in (self.inputs, self.outputs))
        return Node(self.op, inputs, outputs, attrs, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Node":
        return self  # it never changes

    def __str__(self) -> str:
        return f"node {self.name or self.output(0)!r} ({self.op})"


Reads = Callable[[Node], Iterable[str]]
"""The values that a walk follows through a node."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Values are known by unique names.

    A subgraph is closed: it gets what it needs of the outer graph, weights included, as inputs.

    Attributes:
        tensors: Stored values, in the 32-bit types of `narrow`.
        variables: The stored values that may change. A pass may use their types, never their contents.
        updates: For a training step, the value that each variable takes. All reads see start-of-step values.
        types: The type of every value. Empty until `passes.specialize` has fixed the inputs' shapes.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    tensors: Mapping[str, Stored] = field(default_factory=dict)
    variables: frozenset[str] = frozenset()
    updates: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, TensorType] = field(default_factory=dict)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs)

    def all_nodes(self) -> Iterator[Node]:
        """Each node, followed by those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()

    @cached_property
    def results(self) -> frozenset[str]:
        """The values that are wanted outside the graph."""
        return frozenset((*self.outputs, *self.updates.values()))

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers[name].append(node)
        return dict(readers)

    def readers(self, name: str) -> list[Node]:
        return self._readers.get(name, [])

    def sole_reader(self, name: str) -> Node | None:
        """The one node that reads `name`, unless anything else wants the value."""
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.results else None

    def constant(self, name: str) -> np.ndarray | None:
        """The contents of a stored value that never changes."""
        return np.asarray(self.tensors[name]) if name in self.tensors and name not in self.variables else None

    def ancestors(self, names: Iterable[str], reads: Reads = attrgetter("reads")) -> set[str]:
        """`names` and every value that they are computed from."""
        found = set(names)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(reads(node))
        return found

    def descendants(self, names: Iterable[str], reads: Reads = attrgetter("reads")) -> set[str]:
        """`names` and every value that is computed from one of them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(reads(node)):
                found.update(filter(None, node.outputs))
        return found

    def replace(self, **changes: Any) -> "Graph":
        return dataclasses.replace(self, **changes)

    def renamed(self, names: Mapping[str, str]) -> "Graph":
        """The same graph with values renamed wherever they appear."""

        def new(name: str) -> str:
            return names.get(name, name)

        return Graph(
            tuple(node.renamed(names) for node in self.nodes),
            tuple(spec._replace(name=new(spec.name)) for spec in self.inputs),
            tuple(map(new, self.outputs)),
            {new(name): tensor for name, tensor in self.tensors.items()},
            frozenset(map(new, self.variables)),
            {new(name): new(value) for name, value in self.updates.items()},
            {new(name): kind for name, kind in self.types.items()},
        )

    def renamed_throughout(self, names: Mapping[str, str]) -> "Graph":
        """Like `renamed`, in the subgraphs too, for a graph whose subgraphs share its names."""
        if not names:
            return self
        nodes = (node.with_subgraphs(lambda inner: inner.renamed_throughout(names)) for node in self.nodes)
        return self.replace(nodes=tuple(nodes)).renamed(names)

    def pruned(self) -> "Graph":
        """The graph without the nodes and stored values that no result needs. Inputs stay."""
        live = self.ancestors(self.results) | set(self.updates)
        return self.replace(
            nodes=tuple(node for node in self.nodes if not live.isdisjoint(node.outputs)),
            tensors={name: tensor for name, tensor in self.tensors.items() if name in live},
            variables=self.variables & live,
        )

    def cut(self, outputs: Iterable[str]) -> "Graph":
        """The part of the graph that computes `outputs`, with only the inputs that it needs."""
        part = self.replace(outputs=tuple(outputs), updates={}).pruned()
        live = part.ancestors(part.outputs)
        return part.replace(inputs=tuple(spec for spec in self.inputs if spec.name in live))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        return self  # it never changes

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes, {self.input_names} -> {self.outputs}>"
