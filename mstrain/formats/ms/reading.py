"""The builder into which Lite's nodes are translated."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.ms.wire import Record
from mstrain.graph import Builder, Graph, Node, Ref, Stored, TensorSpec, TensorType, limits, narrow_dtype
from mstrain.passes.specialize import _Folder

_LARGEST_LITERAL = 16


class Reading(Builder):
    """A builder that knows each value's type for example inputs.

    A translation may rely on ranks and channel counts. Other sizes can be dynamic, and must not end up in a node.

    Attributes:
        records: The file's record of each stored tensor.
        training: The file holds a training step.
        foreign: The file was converted from a framework other than MindSpore.
    """

    def __init__(
        self,
        names: Iterable[str],
        inputs: Mapping[str, TensorType],
        tensors: Mapping[str, Stored],
        records: Mapping[str, Record],
        *,
        written: Iterable[str],
        training: bool,
        foreign: bool,
    ) -> None:
        super().__init__(names)
        self.tensors.update(tensors)
        self.records, self.training, self.foreign = records, training, foreign
        self.updates: dict[str, str] = {}
        self.producers: dict[str, Node] = {}
        self.node_name = ""
        self._readers: dict[str, list[Node]] = {}
        self._written = frozenset(written)
        self._count = 0
        types = {name: TensorType.of(tensor) for name, tensor in tensors.items()}
        opaque = {name for name, kind in types.items() if kind.is_float and kind.size > _LARGEST_LITERAL}
        types |= {name: TensorType(kind.shape, narrow_dtype(kind.dtype)) for name, kind in inputs.items()}
        specs = tuple(TensorSpec(name, *kind) for name, kind in inputs.items())
        self._example = _Folder(Graph((), specs, (), tensors, self._written | opaque, types=types))
        self.types = self._example.types

    def store(self, name: str, values: Any) -> str:
        self._example.store(name, values)
        return super().store(name, values)

    def append(self, node: Node) -> None:
        self._count += 1
        if self._count > limits.NODES:
            raise ModelError(f"the model expands to more than {limits.NODES} nodes, which is the limit")
        if unknown := [name for name in node.reads if name not in self.types]:
            raise ValueError(f"nothing defines its input {unknown[0]!r}")
        node = node if node.name else node.replace(name=self.node_name)
        if node.op == "Identity":
            self.types[node.outputs[0]] = self.types[node.inputs[0]]
            if (value := self.example(node.inputs[0])) is not None:
                self._example.store(node.outputs[0], value)
        else:
            self._example.append(node)
        if self._example.faults:
            raise ValueError(self._example.faults.pop().removeprefix(f"{node}: "))
        self.producers.update((name, node) for name in node.outputs if name)
        for name in node.reads:
            self._readers.setdefault(name, []).append(node)
        super().append(node)

    def add(self, op: str, /, *inputs: str, output: str = "", name: str = "", **attrs: Any) -> str:
        return super().add(op, *inputs, output=output, name=name or self.node_name, **attrs)

    def readers(self, name: str) -> list[Node]:
        return self._readers.get(name, [])

    def shape(self, name: str) -> tuple[int, ...]:
        return self.types[name].shape

    def literal(self, name: str) -> np.ndarray | None:
        """The contents of a stored value that the file never changes."""
        return np.asarray(self.tensors[name]) if name in self.tensors and name not in self._written else None

    def example(self, name: str) -> np.ndarray | None:
        """The contents of a value that follows from literals and the example inputs' shapes."""
        return self._example.constant_value(name)

    def numbers(self, name: str) -> tuple[Any, ...]:
        """The elements of a literal."""
        if (values := self.literal(name)) is None:
            raise ValueError(f"its input {name!r} must be a constant")
        return tuple(values.reshape(-1).tolist())

    def attribute(self, name: str, *, scalar: bool = False) -> Any:
        """The value `name` as an attribute: a tuple or with `scalar` a number, or a `Ref` to one."""
        if self.literal(name) is None:
            return Ref(self.reshaped(name, () if scalar else (self.types[name].size,)))
        if scalar and self.types[name].size != 1:
            raise ValueError(f"expected one number in {name!r}, got shape {self.shape(name)}")
        return self.numbers(name)[0] if scalar else self.numbers(name)

    def reshaped(self, name: str, shape: Sequence[int]) -> str:
        """`name` in the given shape, through a Reshape only if it has another."""
        return name if self.shape(name) == tuple(shape) else self.add("Reshape", name, shape=tuple(shape))

    def ints(self, values: Any) -> str:
        return self.constant(np.array(values, np.int32), f"{self.node_name}/sizes")

    def scalar(self, value: float) -> str:
        return self.constant(np.float32(value), f"{self.node_name}/scalar")

    def folded(self, op: str, /, *inputs: str, **attrs: Any) -> str:
        """Like `add`, but for literal inputs the result is a literal."""
        name = self.add(op, *inputs, **attrs)
        if all(self.literal(value) is not None for value in inputs) and (result := self.example(name)) is not None:
            self.nodes.pop()
            self.store(name, result)
        return name

    def update(self, variable: str, value: str) -> None:
        """Make `value` the next value of a stored tensor."""
        if not isinstance(self.tensors.get(variable), np.ndarray):
            raise ValueError(f"it writes to {variable!r}, which is not a plain stored tensor")
        if variable in self.updates:
            raise ValueError(f"it writes to {variable!r}, as another node does, and their order is unclear")
        if self.types[value].dtype != self.types[variable].dtype:
            raise ValueError(f"it writes {self.types[value].dtype} to {variable!r} of {self.types[variable].dtype}")
        self.updates[variable] = self.reshaped(value, self.shape(variable))
