"""Fixing a graph's shapes, and folding what follows from them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.errors import ModelError, refuse
from mstrain.graph import Graph, Node, TensorSpec, TensorType, limits, narrow_dtype
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply, blamed_on, resolved
from mstrain.ops.registry import contents_read, is_stochastic
from mstrain.passes.rewriter import Rewriter


def specialize(graph: Graph, shapes: Iterable[Sequence[int]]) -> Graph:
    """Give every value a static type, for inputs of the given shapes.

        Reshape(x, shape=Concat(Gather(Shape(x), 0), -1))  ->  Reshape(x, shape=(32, -1))

    Nodes that read only shapes and constants are folded, an If on a constant becomes its branch, and Identity and dead
    nodes go. No `Ref` is left outside subgraphs. Variables and random numbers are never folded.

    Raises:
        ModelError: Listing every node that cannot run on these shapes.
    """
    folder = ConstantFolder(with_input_types(graph, shapes))
    for node in graph.pruned().nodes:
        folder.append(node)
    refuse("the model cannot run", folder.faults)
    return folder.finish()


def with_input_types(graph: Graph, shapes: Iterable[Sequence[int]]) -> Graph:
    """`graph` with inputs of the given shapes, and with the types of those and of its stored values."""
    inputs = tuple(spec._replace(shape=tuple(shape)) for spec, shape in zip(graph.inputs, shapes, strict=True))
    types = {spec.name: _type_of(spec) for spec in inputs}
    types |= {name: TensorType.of(tensor) for name, tensor in graph.tensors.items()}
    return graph.replace(inputs=inputs, types=types)


def example_shapes(graph: Graph, batch: int = 1, size: int = 1) -> list[tuple[int, ...]]:
    """The shapes of the inputs, with `batch` on a dynamic first axis and `size` on the other dynamic ones."""

    def example(axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        return batch if axis == 0 else size

    return [tuple(example(axis, dim) for axis, dim in enumerate(spec.shape)) for spec in graph.inputs]


def _type_of(spec: TensorSpec) -> TensorType:
    return TensorType(tuple(int(dim or 0) for dim in spec.shape), narrow_dtype(spec.dtype))


class ConstantFolder(Rewriter):
    """A rewriter that folds nodes as they are appended, and notes in `faults` those that cannot run."""

    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.faults: list[str] = []
        self._same: dict[str, str] = {}

    def append(self, node: Node) -> None:
        node = node.renamed(self._same)
        # A value without a type follows a node that has been reported.
        if all(name in self.types for name in node.reads):
            try:
                self._fold(node)
            except ModelError as error:
                self.faults.append(str(error))

    def truth(self, node: Node) -> bool | None:
        """The condition of an If, where it is known."""
        condition = self.constant_value(node.input(0))
        return None if condition is None else bool(condition.any())

    def adapted(self, node: Node) -> Node:
        """A subclass's chance to change a node whose attributes are known, before it is folded."""
        return node

    def alias(self, name: str) -> str:
        """The value that stands for `name`, which differs if an Identity gave that."""
        return self._same.get(name, name)

    def _fold(self, node: Node) -> None:
        with blamed_on(node):
            node = resolved(node, {name: self.constant_value(name) for name in node.refs})
        node = self.adapted(node)
        if node.op == "If" and (truth := self.truth(node)) is not None:
            taken = node.attrs["then_branch" if truth else "else_branch"]
            for name, value in zip(node.outputs, self.inline(taken, node.inputs[1:])):
                self.append(Node("Identity", (value,), (name,)))
        elif node.op == "Identity" and len(node.reads) == 1 and node.output(0) not in self.source.results:
            self._same[node.output(0)] = node.inputs[0]
        elif is_foldable(node, self._is_constant, lambda: self.infer(node)):
            inputs = [(self.types[name], self.constant_value(name)) if name else None for name in node.inputs]
            with blamed_on(node):
                results = folded(node, inputs)
            for name, result in zip(node.outputs, results):
                if name:
                    self.store(name, result)
        else:
            super().append(node)

    def _is_constant(self, name: str) -> bool:
        return name in self.tensors and name not in self.source.variables


def is_foldable(node: Node, is_constant: Callable[[str], bool], results: Callable[[], Iterable[Any]]) -> bool:
    """Whether a node with static types is to be computed now. `results` gives the types of its outputs."""
    if OPS[node.op].shape_only:
        return True
    if node.subgraphs or is_stochastic(node):
        return False
    return all(map(is_constant, contents_read(node))) and sum(kind.size for kind in results()) <= limits.FOLDED_ELEMENTS


def folded(node: Node, inputs: Iterable[tuple[Any, np.ndarray | None] | None]) -> list[np.ndarray]:
    """The outputs of such a node, from the type and the contents of each input."""

    def argument(kind: Any, contents: np.ndarray | None) -> np.ndarray:
        """For a value of which only the type is read, a stand-in that takes no memory."""
        return np.broadcast_to(np.zeros((), kind.dtype), kind.shape) if contents is None else contents

    with jax.ensure_compile_time_eval():
        return [np.asarray(result) for result in apply(node, [pair and argument(*pair) for pair in inputs])]
