"""Writing a graph with static types, node by node."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.graph import Builder, Graph, Node, TensorType, limits
from mstrain.ops import OPS, activations, elementwise, linear, normalization, reductions
from mstrain.ops.evaluate import apply, blamed_on
from mstrain.ops.kernel_nodes import is_kernel, trace_node
from mstrain.ops.training import optimizers
from mstrain.ops.training.gradient_nodes import forward_node

# Without jit a loop is unrolled, or cannot be traced at all.
_WITHOUT_LOOPS = {
    family.__name__ for family in (activations, elementwise, linear, normalization, optimizers, reductions)
}


class Rewriter(Builder):
    """A builder that starts with the inputs and stored values of a graph, and infers the type of each new value."""

    def __init__(self, source: Graph) -> None:
        super().__init__([*source.input_names, *source.tensors, *source.producers, *source.types])
        self.source = source
        self.tensors.update(source.tensors)
        self.variables.update(source.variables)
        self.types = dict(source.types)

    def store(self, name: str, values: Any) -> str:
        super().store(name, values)
        self.types[name] = TensorType.of(self.tensors[name])
        return name

    def constant_value(self, name: str) -> np.ndarray | None:
        """The contents of a stored value that never changes."""
        return np.asarray(self.tensors[name]) if name in self.tensors and name not in self.variables else None

    def infer(self, node: Node) -> tuple[TensorType, ...]:
        """The types of the outputs of a node that reads values of this graph."""
        if is_kernel(node):
            with blamed_on(node):
                return tuple(map(TensorType.of, trace_node(node, self.types).results))
        kinds = tuple(self.types[name] if name else None for name in node.inputs)
        constants = {}
        if forward_node(node).subgraphs:
            constants = {
                i: value for i, name in enumerate(node.inputs) if (value := self.constant_value(name)) is not None
            }
        with blamed_on(node):
            return output_types(node, kinds, constants)

    def append(self, node: Node) -> None:
        self.types.update((name, kind) for name, kind in zip(node.outputs, self.infer(node)) if name)
        self._taken.update(node.outputs)
        self.keep(node)

    def keep(self, *nodes: Node) -> None:
        """Append nodes whose outputs have their types already."""
        self.nodes.extend(nodes)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        """`name` in the given shape, through a Reshape only if it has another."""
        return name if self.types[name].shape == tuple(shape) else self.add("Reshape", name, shape=tuple(shape))

    def finish(self, **changes: Any) -> Graph:
        """The new graph, with the source's interface unless `changes` say otherwise, and without dead nodes."""
        fields = {"nodes": tuple(self.nodes), "tensors": self.tensors, "types": self.types}
        return self.source.replace(**fields | {"variables": frozenset(self.variables)} | changes).pruned()


def with_producers(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """`graph` with each of `nodes` in place of the node that makes its first output, and without what only that needed."""
    new = {node.outputs[0]: node for node in nodes}
    return graph.replace(nodes=tuple(new.get(node.output(0), node) for node in graph.nodes)).pruned() if new else graph


def output_types(node: Node, kinds: tuple, constants: Mapping[int, np.ndarray]) -> tuple[TensorType, ...]:
    """The types of a node's outputs, given those of its inputs and the contents of its constant ones, by position."""
    if forward_node(node).subgraphs:
        # A subgraph's shapes may follow from the contents of the constants that it is given.
        return _trace_types(node, kinds, constants)
    return _remembered_types(node.op, kinds, tuple(node.attrs.items()), len(node.outputs), repr(node.attrs))


@functools.lru_cache(maxsize=4096)
def _remembered_types(op: str, kinds: tuple, attrs: tuple, count: int, spelling: str) -> tuple[TensorType, ...]:
    """`spelling` keeps apart attributes that compare equal, such as 1 and 1.0."""
    return _trace_types(Node(op, (), ("",) * count, dict(attrs)), kinds, {})


def traced_outputs(node: Node, kinds: Sequence[Any], constants: Mapping[int, np.ndarray]) -> tuple[Any, ...]:
    """The shape and dtype of each output, from a trace. Sizes may be JAX's symbolic ones."""

    def outputs(*inputs: Any) -> tuple[Any, ...]:
        return apply(node, [constants.get(position, value) for position, value in enumerate(inputs)])

    # JAX remembers a trace of each `jax.numpy` function at each shape, long after a model is gone, unless jit is off.
    with jax.disable_jit(OPS[node.op].function.__module__ in _WITHOUT_LOOPS):
        return jax.eval_shape(outputs, *(kind and jax.ShapeDtypeStruct(*kind) for kind in kinds))


def _trace_types(node: Node, kinds: tuple, constants: Mapping[int, np.ndarray]) -> tuple[TensorType, ...]:
    results = traced_outputs(node, kinds, constants)
    if len(results) < len(node.outputs):
        raise ValueError(f"expected at most {len(results)} outputs, got {len(node.outputs)}")
    found = tuple(map(TensorType.of, results))
    for kind in found:
        if kind.nbytes > limits.TENSOR_BYTES or kind.ndim > limits.RANK:
            raise ValueError(
                f"its result of shape {kind.shape} is past the limit of {limits.TENSOR_BYTES} bytes or {limits.RANK} axes"
            )
    return found
