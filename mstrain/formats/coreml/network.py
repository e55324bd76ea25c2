"""A list of NeuralNetwork layers in the making."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.formats.coreml.preparation import FoldedGraph, Shape
from mstrain.formats.coreml.table import MOST_AXES, WRITERS, require
from mstrain.formats.decompositions.builder import Unwritable
from mstrain.graph import Builder, Graph, Node, Quantized, Ref, Stored
from mstrain.graph.symbolic import Dim, Dims, UndecidedError
from mstrain.ops import OPS, attributes

HALF_WHOLE, HALF_MAX, HALF_TINY = 2048, 65504.0, 2.0**-14
"""Of float16: the end of its exact whole numbers, its largest number, and its smallest normal one."""
COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
Writer = Callable[..., str | Sequence[str]]


class WeightParams(NamedTuple):
    """The contents of a `WeightParams`. A `Quantized` has 8-bit values, and varies along axis 0 at most."""

    tensor: Stored


class Layer(NamedTuple):
    """`kind` and the keys of `params` are field names in NeuralNetwork.proto.

    Attributes:
        rank: If not 0, the rank that the layer states for all its blobs.
        branches: The layers of the two sides of a "branch". Its inputs and outputs are all that they read and give.
    """

    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: dict[str, Any]
    rank: int = 0
    branches: tuple[Sequence["Layer"], ...] = ()

    def renamed(self, blobs: Mapping[str, str], layers: Callable[[str], str] = str) -> "Layer":
        inputs, outputs = (tuple(blobs.get(blob, blob) for blob in side) for side in (self.inputs, self.outputs))
        branches = tuple([layer.renamed(blobs, layers) for layer in branch] for branch in self.branches)
        return self._replace(name=layers(self.name), inputs=inputs, outputs=outputs, branches=branches)


def all_layers(layers: Sequence[Layer]) -> Iterator[Layer]:
    """`layers`, and those in their branches."""
    for layer in layers:
        yield layer
        for branch in layer.branches:
            yield from all_layers(branch)


def moves_elements(node: Node) -> bool:
    """Whether the node's results hold elements of its first input, or of all a Concat's, with their values unchanged."""
    if node.op == "Cast":
        return np.dtype(node.attrs["dtype"]).kind != "b"
    return OPS[node.op].copies or node.op in ("Gather", "GatherElements", "GatherND")


class CoreMLBuilder:
    """Turns nodes into layers. A blob is known by the name of its value; a stored one is loaded when a layer reads it.

    Every blob is float32 of rank 1 to 5: a scalar has the shape [1], and a bool is 0 or 1.

    Attributes:
        graph: The prepared graph, or the part of it that this network computes.
        hazards: What may go wrong in float16, whatever layers are chosen.
    """

    def __init__(self, prepared: FoldedGraph, graph: Graph) -> None:
        self.graph, self.sizes = graph, prepared.sizes
        self.hazards: list[str] = []
        self.layers: list[Layer] = []
        self.tensors = dict(prepared.graph.tensors)
        self.node = Node("", (), ())
        self._prepared = prepared
        self._blob_names, self._layer_names = Builder(prepared.sizes), Builder()
        self._blobs: dict[str, str] = {}

    @property
    def attrs(self) -> Any:
        """The node's attributes. A `Ref` among them names a blob."""
        return attributes(self.node)

    def numbers(self, key: str) -> Any:
        """One of the node's attributes, with a `SymbolicSize` or None for each number in it that varies."""
        try:
            return self.sizes.attributes(self.node)[key]
        except UndecidedError as error:
            raise Unwritable(f"Core ML has no layer for {key} of a length that varies") from error

    def is_at_least(self, number: Dim | None, least: int) -> bool:
        """Whether that is proven for one of the `numbers`."""
        return number is not None and self.sizes.constraints.lower_bound(number) >= least

    def fixed(self, *keys: str) -> list[Any]:
        """Attributes that must not follow a dynamic dimension."""
        varies = any(isinstance(self.attrs[key], Ref) for key in keys)
        require(not varies, f"{' or '.join(keys)} that vary with the input")
        return [self.attrs[key] for key in keys]

    def shape(self, value: str) -> Shape:
        return self._prepared.shapes[value]

    def dims(self, value: str) -> Dims:
        """A shape in which equal sizes are proven equal."""
        return self.sizes[value].shape

    def dtype(self, value: str) -> np.dtype:
        return self.sizes[value].dtype

    def knows(self, node: Node) -> bool:
        """Whether the ranks and types of all that `node` reads and writes are known."""
        return all(name in self._prepared.shapes for name in (*node.reads, *node.outputs) if name)

    @property
    def result_shape(self) -> Shape:
        return self.shape(self.node.output(0))

    def stored(self, value: str, what: str) -> Stored:
        require(value in self.tensors, f"{what} that the model computes")
        return self.tensors[value]

    def floats(self, value: str, what: str) -> np.ndarray:
        return np.asarray(self.stored(value, what), np.float32)

    def is_shared(self, value: str) -> bool:
        """Whether so many nodes read a stored value that it is better loaded once than held by each layer."""
        return len(self._prepared.graph.readers(value)) > 2

    def scalar(self, value: str) -> float | None:
        """The number that a stored value of one element holds."""
        tensor = self.tensors.get(value)
        return float(np.ravel(tensor)[0]) if tensor is not None and tensor.size == 1 else None

    def add_node(self, node: Node, writer: Writer | None = None) -> None:
        """Add the layers of `node`, by default with its op's writer.

        Raises:
            Unwritable: With the reason. The network is then of no use but to try further nodes on.
        """
        if not WRITERS.supports(node, self.sizes):
            raise Unwritable(self._prepared.reasons.get(node.outputs, "Core ML has no layer for this op"))
        require(self.knows(node), "values whose rank varies with the input")
        shapes = [self.shape(name) for name in (*node.inputs, *node.outputs) if name]
        fits = all(len(shape) <= MOST_AXES and 0 not in shape for shape in shapes)
        require(fits, "empty tensors or more than 5 axes")
        self.node, first = node, len(self.layers)
        results = (writer or WRITERS[node.op])(self, *node.inputs)
        blobs = [results] if isinstance(results, str) else list(results)
        wanted = (name for name in node.outputs[len(blobs) :] if name)
        whole = self._prepared.graph
        require(not any(whole.readers(name) or name in whole.outputs for name in wanted), "its later outputs")
        own = {blob for layer in self.layers[first:] if layer.kind != "loadConstantND" for blob in layer.outputs}
        names = {blob: name for blob, name in zip(blobs, node.outputs) if name and blob in own}
        self.layers[first:] = [layer.renamed(names) for layer in self.layers[first:]]
        self._blobs.update(
            (name, self._blob(blob)) for blob, name in zip(blobs, node.outputs) if name and blob not in own
        )

    def finish(self) -> list[Layer]:
        """The layers that the outputs need. Each output has its own name, and each input a reader, as Core ML demands."""
        for name in dict.fromkeys(self.graph.outputs):
            if (blob := self._blob(name)) != name:
                self.layers.append(self._copy(blob, name))
        needed, layers = set(self.graph.outputs), []
        for layer in reversed(self.layers):
            if not needed.isdisjoint(layer.outputs):
                needed.update(layer.inputs)
                layers.append(layer)
        unread = [name for name in self.graph.input_names if name not in needed]
        return [*reversed(layers), *(self._copy(name, self._blob_names.fresh(f"{name}_unused")) for name in unread)]

    def _copy(self, blob: str, name: str) -> Layer:
        linear = {"linear": {"alpha": 1.0}}
        return Layer(self._layer_names.fresh(f"CoreML_{name}"), "activation", (blob,), (name,), linear)

    def add_many(self, kind: str, count: int, /, *inputs: str, suffix: str = "", **params: Any) -> tuple[str, ...]:
        blobs, place = tuple(map(self._blob, inputs)), self.node.name or self.node.output(0)
        outputs = tuple(self._blob_names.fresh(f"{place}{suffix or '_' + kind}") for _ in range(count))
        self.layers.append(Layer(self._layer_names.fresh(f"CoreML_{place}{suffix}"), kind, blobs, outputs, params))
        return outputs

    def add(self, kind: str, /, *inputs: str, suffix: str = "", **params: Any) -> str:
        """Add a layer with one output, and return that blob."""
        return self.add_many(kind, 1, *inputs, suffix=suffix, **params)[0]

    def add_branch(self, condition: str, sides: Sequence[tuple["CoreMLBuilder", Mapping[str, str]]]) -> tuple[str, ...]:
        """Add a choice between two networks, each given with our value for each of its inputs."""
        operands = dict.fromkeys(operand for _, outer in sides for operand in outer.values())
        scalar = self.reshape(condition, ()) if len(self.shape(condition)) > 1 else condition
        outputs = self.add_many("branch", len(self.node.outputs), scalar, *operands)
        branches = []
        for inner, outer in sides:
            layers = inner.finish()
            own = dict.fromkeys(blob for layer in all_layers(layers) for blob in layer.outputs)
            names = {blob: self._blob_names.fresh(blob) for blob in own}
            names |= {name: self._blob(operand) for name, operand in outer.items()}
            layers = [layer.renamed(names, self._layer_names.fresh) for layer in layers]
            # Only a copy may write a blob that another layer writes too.
            for result, output in zip(inner.graph.outputs, outputs):
                name = self._layer_names.fresh(f"CoreML_{output}")
                layers.append(Layer(name, "copy", (names[result],), (output,), {}))
            branches.append(layers)
            self.hazards += inner.hazards
        self.layers[-1] = self.layers[-1]._replace(branches=tuple(branches))
        return outputs

    def constant(self, values: Any) -> str:
        name = self._blob_names.fresh(f"{self.node.name or self.node.output(0)}_values")
        self.tensors[name] = values if isinstance(values, Quantized) else np.asarray(values, np.float32)
        return name

    def binary(self, kind: str, a: str | float, b: str | float) -> str:
        """A broadcasting layer, such as "add" for addBroadcastable, on blobs or numbers."""
        if kind in ("add", "multiply") and not (isinstance(a, str) and isinstance(b, str)):
            x, number = (a, b) if isinstance(a, str) else (b, a)
            return self.add(kind, str(x), alpha=number)
        return self.add(f"{kind}Broadcastable", *(x if isinstance(x, str) else self.constant(x) for x in (a, b)))

    def unary(self, function: str, x: str, **params: Any) -> str:
        # An epsilon of 0 would stand for 1e-6.
        return self.add("unary", x, type=function, scale=1.0, epsilon=float(np.finfo(np.float32).tiny), **params)

    def activation(self, function: str, x: str, **params: Any) -> str:
        return self.add("activation", x, suffix="_activation", **{function: params})

    def transpose(self, x: str, perm: Sequence[int]) -> str:
        return x if list(perm) == sorted(perm) else self.add("transpose", x, axes=perm)

    def reshape(self, x: str, shape: Shape) -> str:
        """`x` in `shape`, in which one size at most varies."""
        return self.add("reshapeStatic", x, targetShape=[size or -1 for size in shape] or [1])

    def reshape_keeping(self, x: str, sizes: Sequence[int]) -> str:
        """`x` with as many axes as before. A size of 0 keeps that axis, and -1 takes the rest."""
        y = self.add("rankPreservingReshape", x, targetShape=sizes)
        self.layers[-1] = self.layers[-1]._replace(rank=len(sizes))
        return y

    def with_rank(self, x: str, rank: int) -> str:
        """The value `x`, with axes of size 1 in front."""
        missing = rank - max(len(self.shape(x)), 1)
        return self.add("expandDims", x, axes=range(missing)) if missing > 0 else x

    def _blob(self, name: str) -> str:
        if name in self.tensors and name not in self._blobs:
            self._blobs[name] = self._load(name, self.tensors[name])
        return self._blobs.get(name, name)

    def _load(self, name: str, tensor: Stored) -> str:
        if isinstance(tensor, Quantized) and tensor.scale.size > 1:
            # A constant has one scale, so layers apply those of its channels.
            levels, gains, shifts = levels_and_gains(tensor)
            scaled = self.binary("multiply", self.constant(levels), self.constant(gains))
            return self.binary("add", scaled, self.constant(shifts)) if shifts.any() else scaled
        blob = self._blob_names.fresh(f"{name}_const") if name in self._prepared.graph.outputs else name
        params = {"shape": tensor.shape or (1,), "data": weights(tensor)}
        self.layers.append(Layer(self._layer_names.fresh(f"{name}_const"), "loadConstantND", (), (blob,), params))
        return blob


def levels_and_gains(tensor: Quantized) -> tuple[Quantized, np.ndarray, np.ndarray]:
    """`levels * gains + shifts` is the tensor. The levels have one scale, which keeps all three within float16's range."""
    step = np.full((1,) * tensor.ndim, 2.0 ** (1 - 8 * tensor.values.itemsize), np.float32)
    shifts = np.asarray(tensor.offset - tensor.zero_point * tensor.scale, np.float32)
    return Quantized(tensor.values, step, 0 * step, 0 * step), tensor.scale / step, shifts


def weights(tensor: Stored) -> WeightParams:
    """`tensor` at the precision that it is stored in, if Core ML has that."""
    if isinstance(tensor, Quantized):
        fits = tensor.values.itemsize == 1 and math.prod(tensor.scale.shape[1:]) == 1
        return WeightParams(tensor if fits else np.asarray(tensor))
    return WeightParams(tensor if tensor.dtype == np.float16 else np.asarray(tensor, np.float32))


def with_bias(matrix: Stored, bias: Stored | None) -> dict[str, Any]:
    """The fields for a layer's weights and bias, which may not mix float16 with float32."""
    if bias is None:
        return {"weights": weights(matrix)}
    dtype = np.float16 if matrix.dtype == bias.dtype == np.float16 else np.float32
    matrix = matrix if isinstance(matrix, Quantized) else matrix.astype(dtype, copy=False)
    return {"weights": weights(matrix), "hasBias": True, "bias": weights(np.asarray(bias, dtype))}
