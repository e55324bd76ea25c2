"""Folding what does not depend on a dynamic dimension."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.formats.ms.examples import Example, Shapes
from mstrain.graph import Builder, Graph, Node, Ref
from mstrain.ops import OPS
from mstrain.ops.evaluate import resolved
from mstrain.passes.analysis.trials import common_contents, common_shape
from mstrain.passes.analysis.varied_trials import varied_trials
from mstrain.passes.specialize import example_shapes


def examples_for(graph: Graph) -> list[Shapes]:
    """Input shapes at which `graph` runs, and which differ as its dynamic dimensions allow."""
    if all(isinstance(size, int) for spec in graph.inputs for size in spec.shape):
        return [example_shapes(graph)]
    return [[trial.types[name].shape for name in graph.input_names] for trial in varied_trials(graph)]


class Generalizer(Builder):
    """A builder that folds whatever is the same in all examples, and so gives a graph for any size.

    Where `specialize` fixes every shape, this keeps the shape arithmetic that depends on a dynamic dimension.

    Attributes:
        types: The types in the first example.
    """

    def __init__(self, source: Graph, examples: Sequence[Shapes]) -> None:
        super().__init__([*source.input_names, *source.tensors, *source.producers])
        self.source = source
        self.tensors.update(source.tensors)
        self.examples = [Example(source, shapes) for shapes in examples]
        self.types = self.examples[0].types
        self.same: dict[str, str] = {}

    def store(self, name: str, values: Any) -> str:
        for example in self.examples:
            example.store(name, values)
        return super().store(name, values)

    def shape(self, name: str) -> tuple[int | None, ...]:
        """A value's shape, with None for each dynamic size."""
        return common_shape([example.types[name].shape for example in self.examples], name)

    def value(self, name: str) -> np.ndarray | None:
        """The contents of a value that depends on no input, weight or dynamic size."""
        return common_contents([example.constant_value(name) for example in self.examples])

    def append(self, node: Node) -> None:
        self._taken.update(node.outputs)
        node = node.renamed({name: self.same[name] for name in node.reads if name in self.same})
        refs = {key: self.value(value.name) for key, value in node.attrs.items() if isinstance(value, Ref)}
        if known := {key: node.attrs[key] for key, value in refs.items() if value is not None}:
            values = {ref.name: refs[key] for key, ref in known.items()}
            node = node.replace(attrs={**node.attrs, **resolved(node.replace(attrs=known), values).attrs})
        if node.op == "If" and (condition := self.value(node.inputs[0])) is not None:
            branch = node.attrs["then_branch" if condition.any() else "else_branch"]
            return self.alias(node.outputs, self.inline(branch, node.inputs[1:]))
        if node.op in ("Identity", "Dropout"):
            return self.alias(node.outputs, node.inputs)
        for example in self.examples:
            example.follow(node)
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
                self.same[name] = self.same.get(value, value)
                for example in self.examples:
                    example.follow(Node("Identity", (self.same[name],), (name,)))

    def _with_plain_target(self, node: Node) -> Node:
        """A Reshape whose target needs no arithmetic, if -1 and leading zeros can stand for its dynamic sizes."""
        x, target = node.inputs[0], list(self.shape(node.outputs[0]))
        for axis in range(min(len(target), self.types[x].ndim)) if target.count(None) > 1 else ():
            if any(
                example.types[x].shape[axis] != example.types[node.outputs[0]].shape[axis] for example in self.examples
            ):
                break
            target[axis] = 0 if target[axis] is None else target[axis]
        if target.count(None) > 1 or not self.types[x].size or (node.op != "Reshape" and len(node.inputs) == 1):
            return node
        attrs = {"shape": tuple(-1 if size is None else size for size in target), "copy_zeros": True}
        return Node("Reshape", (x,), node.outputs, attrs, node.name)

    def finish(self) -> Graph:
        """The new graph, typed for the first example. Its results keep their names."""
        for name in sorted(self.source.results & self.same.keys()):
            self.nodes.append(Node("Identity", (self.same[name],), (name,)))
        return self.source.replace(nodes=tuple(self.nodes), tensors=self.tensors, types=self.types).pruned()
