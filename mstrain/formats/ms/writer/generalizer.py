"""Folding what does not depend on a dynamic dimension."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.graph import Builder, Graph, Node
from mstrain.ops import OPS
from mstrain.passes.analysis.sizes import Sizes


class Generalizer(Builder):
    """A builder that folds whatever is proven the same for all inputs, and so gives a graph for any size.

    Where `specialize` fixes every shape, this keeps the shape arithmetic that depends on a dynamic dimension.

    Attributes:
        types: The symbolic type of each value.
    """

    def __init__(self, source: Graph) -> None:
        super().__init__([*source.input_names, *source.tensors, *source.producers])
        self.source = source
        self.tensors.update(source.tensors)
        self.types = Sizes()
        self.types.declare_inputs(source.inputs)
        for name, tensor in source.tensors.items():
            self.types.store(name, tensor, is_variable=name in source.variables)
        self.same: dict[str, str] = {}

    def store(self, name: str, values: Any) -> str:
        super().store(name, values)
        self.types.store(name, self.tensors[name])
        return name

    def shape(self, name: str) -> tuple[int | None, ...]:
        """A value's shape, with None for each dynamic size."""
        return self.types.shape(name)

    def value(self, name: str) -> np.ndarray | None:
        """The contents of a value that depends on no input, weight or dynamic size."""
        return self.types.constant(name)

    def append(self, node: Node) -> None:
        self._taken.update(node.outputs)
        node = self.types.resolved(node.renamed({name: self.same[name] for name in node.reads if name in self.same}))
        if node.op == "If" and (condition := self.value(node.inputs[0])) is not None:
            branch = node.attrs["then_branch" if condition.any() else "else_branch"]
            return self.alias(node.outputs, self.inline(branch, node.inputs[1:]))
        if node.op in ("Identity", "Dropout"):
            return self.alias(node.outputs, node.inputs)
        self.types.add(node)
        contents = {name: self.value(name) for name in node.outputs if name}
        if all(value is not None for value in contents.values()):
            self.tensors.update(contents)  # type: ignore[arg-type]
        else:
            self.keep(self._with_plain_target(node) if OPS[node.op].reshapes else node)

    def keep(self, node: Node) -> None:
        self.nodes.append(node)

    def alias(self, names: Sequence[str], values: Sequence[str]) -> None:
        for name, value in zip(names, values):
            if name and name != value:
                self.same[name] = value = self.same.get(value, value)
                if name in self.types:
                    self._learn(value, name)
                self.types[name] = self.types[value]

    def _learn(self, value: str, original: str) -> None:
        """More may be known of a node's result than follows from the arithmetic that the node is lowered to."""
        kind, known = self.types[value], self.types[original]
        if kind.dims is None or known.dims is None or kind.ndim != known.ndim:
            return
        dims = tuple(map(self.types.constraints.require_equal, known.dims, kind.dims))
        is_arithmetic = kind.constant is None and known.contents is not None and kind.dtype == known.dtype
        self.types[value] = dataclasses.replace(
            kind, dims=dims, contents=known.contents if is_arithmetic else kind.contents
        )

    def _with_plain_target(self, node: Node) -> Node:
        """A Reshape whose target needs no arithmetic, if -1 and leading zeros can stand for its dynamic sizes."""
        if node.op != "Reshape":
            return node
        before, after = self.types[node.inputs[0]].dims, self.types[node.outputs[0]].dims
        if before is None or after is None or 0 in before:
            return node
        target = list(self.shape(node.outputs[0]))
        if target.count(None) > 1:
            for axis, (old, new) in enumerate(zip(before, after)):
                if old != new:
                    break
                if target[axis] is None:
                    target[axis] = 0
        if target.count(None) > 1:
            return node
        return node.replace(attrs={"shape": tuple(-1 if size is None else size for size in target), "copy_zeros": True})

    def finish(self) -> Graph:
        """The new graph, whose results keep their names."""
        for name in sorted(self.source.results & self.same.keys()):
            self.nodes.append(Node("Identity", (self.same[name],), (name,)))
        return self.source.replace(nodes=tuple(self.nodes), tensors=self.tensors, types={}).pruned()
