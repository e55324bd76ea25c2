"""Following a graph with dynamic dimensions at example sizes."""

from collections.abc import Sequence

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, TensorType, narrow_dtype
from mstrain.graph.windows import Ints
from mstrain.passes.specialize import Folder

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
