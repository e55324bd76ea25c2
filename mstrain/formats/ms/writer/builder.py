"""The builder into which nodes are lowered to Lite's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.formats.ms.quantized import rearranged
from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.writer.generalizer import Generalizer
from mstrain.graph import Graph, Node, Quantized, Ref, Stored, limits
from mstrain.graph.symbolic import SymbolicType
from mstrain.graph.windows import Ints
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import apply
from mstrain.ops.registry import inputs_read
from mstrain.ops.training.optimizers import SLOTS

Values = str | Sequence[str] | None
Lowering = Callable[["Writing", Node], Values]


class Writing(Generalizer):
    """A builder whose `nodes` are Lite's: each has a primitive's name as its op, and that table's fields as attributes.

    Ordinary nodes may be appended too, and are lowered at once. Those that read only fixed weights are computed here.
    With `keeps_weights`, a float weight is at most rearranged, so that it can be trained again from the file.

    Attributes:
        training: The graph is a training step.
        producers: The ordinary node that gave each value.
        origins: For a tensor that was computed here, the weight that it stands for.
        ingredients: For such a tensor, all the weights that went into it.
        channels_first: Stored shapes that list the channels before the space axes, which Lite reads from their label.
        losses: What has been written for each loss, which its gradient shares.
        epsilons: The same for the epsilon that all Adam nodes share.
        tracing: The ops that are being taken apart into primitives, and so cannot be among their own parts.
        in_place: The values that Lite writes over a variable, with that variable.
    """

    def __init__(self, source: Graph, lower: Lowering, *, keeps_weights: bool = False) -> None:
        super().__init__(source)
        self.training = bool(source.updates)
        self.producers: dict[str, Node] = {}
        self.origins = {name: name for name in source.variables}
        self.ingredients = {name: {name} for name in source.variables}
        self.channels_first: set[str] = set()
        self.in_place: dict[str, str] = {}
        self.losses: dict[tuple[Any, ...], tuple[str, str, str]] = {}
        self.epsilons: dict[tuple[str, str], str] = {}
        self.tracing: set[str] = set()
        self.node_name = ""
        self._lower, self._keeps_weights = lower, keeps_weights
        self._changing = {*source.updates, *(name for node in source.nodes if node.op in SLOTS for name in node.inputs)}
        self._literals: dict[tuple[Any, ...], str] = {}
        self._folded: dict[tuple[Any, ...], tuple[str, ...]] = {}

    def keep(self, node: Node) -> None:
        if not self._fold(node):
            self.producers.update((name, node) for name in node.outputs if name)
            if values := self._lower(self, node):
                self.alias(node.outputs, [values] if isinstance(values, str) else values)

    def is_fixed(self, name: str) -> bool:
        return name in self.tensors and name not in self._changing

    def _would_lose_weight(self, node: Node) -> bool:
        if not self._keeps_weights or OPS[node.op].reshapes or node.op == "Transpose":
            return False
        return any(name in self.origins and not isinstance(self.tensors.get(name), Quantized) for name in node.inputs)

    def _fold(self, node: Node) -> bool:
        if (
            node.subgraphs
            or node.op == "Mark"
            or self._would_lose_weight(node)
            or not all(map(self.is_fixed, node.reads))
            or any(isinstance(v, Ref) for v in node.attrs.values())
        ):
            return False
        inputs = [self.tensors[name] if name else None for name in node.inputs]
        size = sum(self.count(name) for name in node.outputs if name)
        if size > max(sum(map(self.count, node.reads)) * 2, limits.FOLDED_ELEMENTS):
            return False
        # Two uses of a tied weight stay one tensor.
        key = node.op, node.inputs, tuple(node.attrs.items()), tuple(map(bool, node.outputs))
        if (earlier := self._folded.setdefault(key, node.outputs)) != node.outputs:
            self.alias(node.outputs, earlier)
            return True
        results: Sequence[Stored | None] | None = rearranged(node, inputs, self.sizes(node.output(0) or node.inputs[0]))
        if results is None:
            with jax.ensure_compile_time_eval():
                results = apply(node, [None if value is None else np.asarray(value) for value in inputs])
        for name, result in zip(node.outputs, results):
            if name:
                # The analysis of sizes need not look at weights.
                self.tensors[name] = result if isinstance(result, Quantized) else np.asarray(result)
                self.ingredients[name] = {
                    weight for read in inputs_read(node) for weight in self.ingredients.get(read, ())
                }
        if OPS[node.op].reshapes or node.op in ("Transpose", "Add", "Sub", "Mul", "Expand", "Tile"):
            alike = (name for name in node.inputs[: 2 if node.op == "Add" else 1] if self.types[name].size == size)
            if origin := next((self.origins[name] for name in alike if name in self.origins), None):
                self.origins[node.outputs[0]] = origin
        return True

    def __call__(self, op: str, /, *inputs: str | float, **attrs: Any) -> str:
        """Lower one ordinary node, and give its output. A number among its inputs takes the type of the last tensor."""
        dtype = next(
            (self.types[name].dtype for name in inputs[::-1] if name and isinstance(name, str)), np.dtype("float32")
        )
        dtype = np.dtype(np.float32) if op == "Where" and dtype.kind == "b" else dtype
        names = (value if isinstance(value, str) else self.literal(value, dtype) for value in inputs)
        output = self.add(op, *names, name=self.node_name, **attrs)
        return self.same.get(output, output)

    def many(self, op: str, count: int, /, *inputs: str, **attrs: Any) -> list[str]:
        return [self.same.get(name, name) for name in self.add_many(op, count, *inputs, name=self.node_name, **attrs)]

    def again(self, node: Node, *inputs: str, **attrs: Any) -> list[str]:
        """Lower a variant of `node`, and give its outputs."""
        return self.many(node.op, len(node.outputs), *(inputs or node.inputs), **{**node.attrs, **attrs})

    def inlined(self, graph: Graph, arguments: Sequence[str]) -> list[str]:
        """Lower a subgraph in place, and give its outputs."""
        return [self.same.get(name, name) for name in self.inline(graph, arguments)]

    def emit(self, primitive: str, inputs: Sequence[str], outputs: Sequence[str], /, **fields: Any) -> Sequence[str]:
        """Append one of Lite's nodes, whose outputs have their types already, and give those."""
        self.nodes.append(Node(primitive, tuple(inputs), tuple(outputs), fields, self.node_name))
        return outputs

    def like(self, other: str) -> str:
        """A fresh name for a value of the type of `other`."""
        name = self.fresh(other)
        self.types[name] = self.types[other].with_shape(self.types[other].shape)
        return name

    def spare(self, shape: Sequence[int] = (1,), dtype: Any = np.float32) -> str:
        """A fresh name for an output that Lite's op has and ours lacks."""
        name = self.fresh(f"{self.node_name}/unused")
        self.types[name] = SymbolicType(tuple(shape), np.dtype(dtype))
        return name

    def rank(self, name: str) -> int:
        return self.types[name].ndim

    def dtype(self, name: str) -> np.dtype:
        return self.types[name].dtype

    def sizes(self, name: str, axes: slice | Sequence[int] = slice(None)) -> Ints:
        """The sizes of those axes of a value that must be fixed."""
        shape = self.shape(name)
        sizes = shape[axes] if isinstance(axes, slice) else tuple(shape[axis] for axis in axes)
        if None in sizes:
            raise Unwritable("Lite can compute it only for fixed sizes, and its input has dynamic ones")
        return tuple(size for size in sizes if size is not None)

    def count(self, name: str) -> int:
        """The number of elements of a value whose sizes must be fixed."""
        return math.prod(self.sizes(name))

    def fixed_attrs(self, node: Node) -> dict[str, Any]:
        """All attributes of a node, none of which may vary."""
        if varying := [key for key, value in node.attrs.items() if isinstance(value, Ref)]:
            raise Unwritable(f"Lite needs a fixed {varying[0]}, and this one depends on a dynamic size")
        return dict(attributes(node))

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        """`name` in the given shape, through a Reshape only if it has another."""
        return name if self.shape(name) == tuple(shape) else self("Reshape", name, shape=tuple(shape))

    def reshape_like(self, name: str, other: str) -> str:
        return self("Reshape", name, shape=Ref(self("Shape", other)))

    def cast(self, name: str, dtype: Any = np.float32) -> str:
        return self("Cast", name, dtype=np.dtype(dtype))

    def literal(self, values: Any, dtype: Any = np.float32, *, channels_first: bool = False) -> str:
        """A small constant, stored once however often it is asked for."""
        array = np.array(values, dtype)
        key = array.dtype, array.shape, array.tobytes(), channels_first
        if key not in self._literals:
            self._literals[key] = self.constant(array, "Default/data")
            if channels_first:
                self.channels_first.add(self._literals[key])
        return self._literals[key]

    def ints(self, values: Any) -> str:
        """An attribute as the int32 vector that Lite takes as an input."""
        if isinstance(values, Ref):
            return self.reshape(values.name, (self.count(values.name),))
        return self.literal(np.clip(np.array(values, np.int64).reshape(-1), -(2**31), 2**31 - 1), np.int32)
