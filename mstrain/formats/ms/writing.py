"""The builder into which nodes are lowered to Lite's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mstrain.graph import Graph, Node, Ref, TensorType
from mstrain.passes.rewriter import Rewriter

FUSED_ACTIVATIONS = ("RELU", "RELU6")


class Unwritable(Exception):
    """A node has no equivalent among Lite's ops. The message says why."""


class Writing(Rewriter):
    """A builder whose `nodes` are Lite's: each has a primitive's name as its op, and that table's fields as attributes.

    Ordinary nodes may be appended too, and are lowered at once.

    Attributes:
        training: The graph is a training step.
        channels_first: Stored shapes that list the channels before the space axes, which Lite reads from their label.
    """

    def __init__(self, source: Graph, lower: Callable[["Writing", Node], None], *, training: bool) -> None:
        super().__init__(source)
        self.training = training
        self.channels_first: set[str] = set()
        self.producers: dict[str, Node] = {}
        self.node_name = ""
        self._lower = lower
        self._literals: dict[tuple[Any, ...], str] = {}

    def append(self, node: Node) -> None:
        node = node if node.name else node.replace(name=self.node_name)
        if any(name not in self.types for name in node.outputs if name):
            self.types.update((name, kind) for name, kind in zip(node.outputs, self.infer(node)) if name)
        self._taken.update(node.outputs)
        self.producers.update((name, node) for name in node.outputs if name)
        self._lower(self, node)

    def add(self, op: str, /, *inputs: str, output: str = "", name: str = "", **attrs: Any) -> str:
        return super().add(op, *inputs, output=output, name=name or self.node_name, **attrs)

    def emit(self, primitive: str, inputs: Sequence[str], outputs: Sequence[str], /, **fields: Any) -> str:
        """Append one of Lite's nodes, whose outputs have their types already, and return its first output."""
        self.keep(Node(primitive, tuple(inputs), tuple(outputs), fields, self.node_name))
        return outputs[0]

    def spare(self, shape: Sequence[int], dtype: Any = np.float32) -> str:
        """A fresh name for a value of this type."""
        name = self.fresh(f"{self.node_name}/value")
        self.types[name] = TensorType(tuple(shape), np.dtype(dtype))
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        return self.types[name].shape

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
            return self.reshape(values.name, (self.types[values.name].size,))
        return self.literal(np.clip(np.array(values, np.int64).reshape(-1), -(2**31), 2**31 - 1), np.int32)
