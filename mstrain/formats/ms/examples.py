"""Following a graph with dynamic dimensions at example sizes."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, TensorType, narrow_dtype
from mstrain.graph.windows import Ints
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
