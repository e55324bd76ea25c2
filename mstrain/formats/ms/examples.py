"""Following a graph with dynamic dimensions at example sizes, to tell what is fixed from what varies."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Builder, Graph, Node, Ref, TensorType, narrow_dtype
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.ops.evaluate import resolved
from mstrain.passes.specialize import Folder, example_shapes, specialize

SIZES = (96, 224, 448, 7, 11, 2, 3, 4096, 8192)
"""Examples for dynamic dimensions. A model may need multiples of its stride, few tokens or long signals."""
_ODD_SIZES = (89, 7)

Shapes = Sequence[Ints]


class Example(Folder):
    """The type of each value for inputs of the given `shapes`, and its contents if they follow from shapes and constants."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        types = {name: TensorType.of(tensor) for name, tensor in graph.tensors.items()}
        types |= {
            spec.name: TensorType(tuple(shape), narrow_dtype(spec.dtype)) for spec, shape in zip(graph.inputs, shapes)
        }
        super().__init__(graph.replace(types=types))

    def follow(self, node: Node) -> None:
        self.append(node)
        if self.faults:
            raise ModelError(self.faults.pop())
        for name in node.outputs:
            if (source := self._same.pop(name, None)) is not None:
                self.types[name] = self.types[source]
                if (value := self.constant_value(source)) is not None:
                    self.store(name, value)


def examples_for(graph: Graph) -> list[Shapes]:
    """Input shapes at which `graph` runs, and which differ in every dynamic dimension; just one set if it has none."""
    if all(isinstance(size, int) for spec in graph.inputs for size in spec.shape):
        return [example_shapes(graph)]
    errors: list[ModelError] = []

    def working() -> Iterator[Shapes]:
        batch = 2
        for size in SIZES:
            try:
                specialize(graph, shapes := example_shapes(graph, batch, size))
            except ModelError as error:
                errors.append(error)
            else:
                yield shapes
                batch += 1

    found = list(itertools.islice(working(), 2))
    if len(found) < 2:
        raise errors[0]
    # Round and equal sizes hide what depends on a remainder, or on which axis is which.
    for size in (
        _ODD_SIZES if any(not isinstance(size, int) for spec in graph.inputs for size in spec.shape[1:]) else ()
    ):
        uneven = [
            tuple(
                dim if isinstance(dim, int) else size + 6 * axis if axis else 5 for axis, dim in enumerate(spec.shape)
            )
            for spec in graph.inputs
        ]
        with contextlib.suppress(ModelError):
            specialize(graph, uneven)
            return [*found, uneven]
    return found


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
        shapes = [example.types[name].shape for example in self.examples]
        if len(set(map(len, shapes))) > 1:
            raise ModelError(f"the rank of {name!r} depends on the size of a dynamic dimension")
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))

    def value(self, name: str) -> np.ndarray | None:
        """The contents of a value that depends on no input, weight or dynamic size."""
        first, *others = (example.constant_value(name) for example in self.examples)
        if first is None or any(o is None or o.shape != first.shape or o.tobytes() != first.tobytes() for o in others):
            return None
        return first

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
