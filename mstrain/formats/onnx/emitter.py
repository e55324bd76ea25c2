"""Translating our nodes into ONNX's: the table of writers, and what they work with.

Inside a written graph floats are float32 and every int32 is an int64, the type that ONNX's shapes and indices have.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from onnx import helper

from mstrain.errors import ModelError
from mstrain.formats.decompositions.layouts import Layouts
from mstrain.formats.legalize import WriterTable, legalize, sizes_inside
from mstrain.formats.onnx.hints import BOOL, FLOAT, INT
from mstrain.formats.onnx.names import NAME_TAIL, without_absent_tail
from mstrain.formats.onnx.scheme import Scheme
from mstrain.graph import Builder, Graph, Node, Quantized, Ref, Stored, narrow_dtype
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.symbolic import SymbolicType
from mstrain.graph.windows import image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import blamed_on
from mstrain.passes.analysis.sizes import infer_sizes
from mstrain.passes.quantization.grids import has_fixed_grids

WRITERS = WriterTable(Layouts(Layout.CHANNELS_FIRST, FilterLayout.OIS))
"""Each function takes the builder, the inputs' names and all attributes, and returns the outputs' names."""
writer = WRITERS.register

USUAL_OPSET = 19
_LOGIC = ("And", "Or", "Xor", "Not")


def inner_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int64) if dtype == INT else dtype


def type_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _to_first(rank: int) -> tuple[int, ...]:
    return image_perm(rank, Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST)


def fixed(value: Any) -> Any:
    """An attribute that ONNX cannot take as an input."""
    if isinstance(value, Ref):
        raise ValueError("ONNX needs one of its attributes to be constant, but it follows from dynamic shapes")
    return value


class Subgraph(NamedTuple):
    """ONNX nodes that may read the values around them."""

    nodes: list[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]


def needed(nodes: Sequence[Node], live: set[str]) -> list[Node]:
    """The written nodes that the `live` values need, in subgraphs too. `live` gains all that they read."""
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(filter(None, node.inputs))
            for key, inner in node.attrs.items():
                if isinstance(inner, Subgraph):
                    live.update(inner.outputs)
                    node = node.replace(attrs={**node.attrs, key: inner._replace(nodes=needed(inner.nodes, live))})
            kept.append(node)
    return kept[::-1]


class OnnxBuilder:
    """Collects ONNX nodes, held as `Node`s, and tensors.

    Attributes:
        tensors: Stored values in the types to write.
        quantized: The quantised ones, which nodes read as floats until `schemes.respell` has stored their parts.
        parameters: The stored values that are levels, scales or zero points.
        has_fixed_grids: Whether the graph rounds activations with stored scales.
        types: The type of each value that stands for one of ours.
        titles: The source's name for a value that was written under a temporary one.
        node: The node of ours that is being written.
    """

    def __init__(self, graph: Graph, weights: Collection[str], taken: Sequence[str], scheme: Scheme) -> None:
        # A weight counts as a variable, so that no decomposition folds it into a constant.
        graph = graph.replace(variables=graph.variables.union(weights))
        self._moves_layers = any(attributes(node).get("layout") == Layout.CHANNELS_LAST for node in graph.nodes)
        self._sizes = infer_sizes(graph)
        self.source, self._reasons = legalize(graph, WRITERS, self._sizes)
        graph = self.source
        self.names = Builder([*taken, *graph.input_names, *graph.tensors, *graph.producers])
        self.nodes: list[Node] = []
        self.tensors: dict[str, np.ndarray] = {}
        self.quantized: dict[str, Quantized] = {}
        self.parameters: set[str] = set()
        self.scheme = scheme
        self.has_fixed_grids = has_fixed_grids(graph)
        self.types: dict[str, SymbolicType] = {}
        self.titles: dict[str, str] = {}
        self.faults: list[str] = []
        self.opset = USUAL_OPSET
        self.node = Node("", (), ("",))
        self._channels_first: dict[str, str] = {}

    def need(self, opset: int) -> None:
        self.opset = max(self.opset, opset)

    def add(self, op_type: str, /, *inputs: str, **attrs: Any) -> str:
        return self.add_many(op_type, 1, *inputs, **attrs)[0]

    def add_many(self, op_type: str, count: int, /, *inputs: str, **attrs: Any) -> tuple[str, ...]:
        """Append an ONNX node, leaving out the attributes that are None or empty."""
        outputs = tuple(self.names.fresh(f"{self.node.output(0)[NAME_TAIL]}/{op_type}") for _ in range(count))
        given = {key: value for key, value in attrs.items() if value is not None and value != ()}
        self.nodes.append(Node(op_type, without_absent_tail(inputs), outputs, given, self.node.name))
        return outputs

    def constant(self, values: Any, dtype: Any = None) -> str:
        """A Python float becomes a float32, and an int an int64."""
        array = np.asarray(values, dtype)
        name = self.names.fresh("constant")
        self.tensors[name] = array.astype(FLOAT) if array.dtype == np.float64 else array
        self.types[name] = SymbolicType.of(array)
        return name

    def vector(self, value: Any, dtype: Any = np.int64) -> str:
        """An attribute as an input of rank 1."""
        if not isinstance(value, Ref):
            return self.constant(np.reshape(value, -1), dtype)
        name = self.cast(value.name, narrow_dtype(dtype))
        return name if self.known_rank(name) == 1 else self.add("Reshape", name, self.vector(-1))

    def optional(self, value: Any, dtype: Any = np.int64) -> str:
        return "" if value == () else self.vector(value, dtype)

    def scalar(self, value: Any, dtype: Any = np.int64) -> str:
        """An attribute as an input of rank 0, or none."""
        if not isinstance(value, Ref):
            return "" if value is None else self.constant(value, dtype)
        name = self.cast(value.name, narrow_dtype(dtype))
        return name if self.known_rank(name) == 0 else self.add("Reshape", name, self.vector(()))

    def cast(self, name: str, dtype: np.dtype) -> str:
        """`name` in the type that stands for our `dtype`."""
        if self.dtype(name) == dtype:
            return name
        result = self.add("Cast", name, to=type_code(inner_type(dtype)))
        self.types[result] = SymbolicType(self.types[name].dims, dtype)
        return result

    def transpose(self, name: str, perm: tuple[int, ...]) -> str:
        """The Transposes between two layers that were channels-last fall away."""
        if list(perm) == sorted(perm):
            return name
        if name in self._channels_first and perm == _to_first(len(perm)):
            return self._channels_first[name]
        result = self.add("Transpose", name, perm=tuple(perm))
        if self._moves_layers and inverse(perm) == _to_first(len(perm)):
            self._channels_first[result] = name
        return result

    def is_from_layer(self, name: str) -> bool:
        """Whether `name` is the result of a channels-last layer, and so was computed with the channels first."""
        return name in self._channels_first

    def channels_first(self, name: str, rank: int) -> str:
        return self.transpose(name, _to_first(rank))

    def channels_last(self, name: str, rank: int) -> str:
        return self.transpose(name, inverse(_to_first(rank)))

    def dtype(self, name: str) -> np.dtype:
        return self.types[name].dtype

    def known_rank(self, name: str) -> int | None:
        return None if self.types[name].dims is None else self.types[name].ndim

    def rank(self, name: str) -> int:
        return self.types[name].ndim

    def shape(self, name: str) -> tuple[Any, ...]:
        """The sizes of a value, with None for those that follow the inputs' dynamic ones."""
        return tuple(size if isinstance(size, int) else None for size in self.types[name].shape)

    def never_runs(self, key: str) -> bool:
        """Whether the subgraph in an attribute of the node is proven to suit no inputs."""
        return bool(sizes_inside(self.node, key, self._sizes).faults)

    def store(self, name: str, tensor: Stored) -> str:
        """Store `tensor` under `name`, and return the value that holds it in a graph's type."""
        if isinstance(tensor, Quantized):
            self.quantized[name] = tensor
            return name
        self.tensors[name] = tensor.astype(inner_type(tensor.dtype), copy=False)
        is_other_float = tensor.dtype != FLOAT and narrow_dtype(tensor.dtype) == FLOAT
        return self.add("Cast", name, to=type_code(FLOAT)) if is_other_float else name

    def emit(self, graph: Graph, arguments: Sequence[str]) -> list[str]:
        """Write the source, or a subgraph of the node, in place, and return its outputs. After a fault, some are ""."""
        is_main, outer, outer_sizes = graph is self.source, self.node, self._sizes
        if not is_main:
            key = next(key for key, value in outer.attrs.items() if value is graph)
            self._sizes = sizes_inside(outer, key, outer_sizes)
        values = dict(zip(graph.input_names, arguments, strict=True))
        for name, tensor in graph.tensors.items():
            self.node = Node("", (), (name,))
            values[name] = self.store(name if is_main else self.names.fresh(name), tensor)
        for name, value in values.items():
            self.types.setdefault(value, self._sizes[name])
        named = set(values.values())
        for node in graph.nodes:
            self.node = node
            if node in self._reasons:
                self.faults.append(f"{node}: {self._reasons[node]}")
            elif all(values.get(name) for name in node.reads):
                try:
                    with blamed_on(node):
                        values.update(zip(node.outputs, self._write(self._sizes.resolved(node).renamed(values))))
                except ModelError as error:
                    self.faults.append(str(error))
            for name in node.outputs:
                if name and values.get(name) and values[name] not in named:
                    named.add(values[name])
                    self._note(values[name], self._sizes[name])
                    if is_main:
                        self.titles[values[name]] = name
        self.node, self._sizes = outer, outer_sizes
        return [values.get(name, "") for name in graph.outputs]

    def _note(self, value: str, kind: SymbolicType) -> None:
        self.types.setdefault(value, kind)
        if value in self._channels_first and kind.dims is not None:
            self.types.setdefault(self._channels_first[value], kind.transpose(_to_first(kind.ndim)))

    def subgraph(self, count: int, build: Callable[..., Sequence[str]]) -> Subgraph:
        """The nodes that `build` writes, given the names of `count` inputs."""
        inputs = [self.names.fresh(f"{self.node.output(0)[NAME_TAIL]}/input") for _ in range(count)]
        outer, self.nodes = self.nodes, []
        try:
            results = build(*inputs)
            if not all(results):
                raise ValueError("its subgraph cannot be written")
            outputs = [self.add("Identity", result) for result in results]
            self.types.update((output, self.types[result]) for output, result in zip(outputs, results))
            return Subgraph(self.nodes, inputs, outputs)
        finally:
            self.nodes = outer

    def _write(self, node: Node) -> Sequence[str]:
        inputs = self._promoted(node)
        # Legalising has put the node into ONNX's layouts.
        attrs = {key: value for key, value in attributes(node).items() if key not in ("layout", "filter_layout")}
        if rank := self._rank_between_layers(node, inputs):
            inputs = tuple(self._in_layers_layout(name, rank) for name in inputs)
            return (self.channels_last(WRITERS[node.op](self, *inputs, **attrs), rank),)
        results = WRITERS[node.op](self, *inputs, **attrs)
        return (results,) if isinstance(results, str) else results

    def _rank_between_layers(self, node: Node, inputs: Sequence[str]) -> int:
        """For an elementwise node that can stay in the layout of the layers before it, their rank. Otherwise 0."""
        ranks = {self.known_rank(name) for name in inputs if name in self._channels_first}
        is_elementwise = OPS[node.op].elementwise or (node.op == "FakeQuantize" and self.types[inputs[1]].size == 1)
        if not is_elementwise or len(ranks) != 1 or not (rank := ranks.pop()):
            return 0
        others = [self.types[name] for name in inputs if name and name not in self._channels_first]
        if any(kind.dims is None or kind.ndim > rank for kind in others):
            return 0
        return rank if all(kind.ndim == 1 or kind.size == 1 for kind in others) else 0

    def _in_layers_layout(self, name: str, rank: int) -> str:
        if not name or name in self._channels_first or self.types[name].size == 1:
            return self._channels_first.get(name, name)
        column = self.add("Reshape", name, self.vector((-1, *(1,) * (rank - 2))))
        self.types[column] = self.types[name].with_shape((*self.types[name].shape, *(1,) * (rank - 2)))
        return column

    def _promoted(self, node: Node) -> tuple[str, ...]:
        """The inputs in one type, which ONNX demands where our ops follow JAX's promotion."""
        if node.op in _LOGIC:
            return tuple(self.cast(name, BOOL) for name in node.inputs)
        if node.op == "Pow" or not (OPS[node.op].elementwise or node.op in ("Concat", "MatMul")):
            return node.inputs
        conditions, operands = (node.inputs[:1], node.inputs[1:]) if node.op == "Where" else ((), node.inputs)
        dtypes = {self.dtype(name) for name in operands if name}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(jnp.result_type(*dtypes))
        return *(self.cast(name, BOOL) for name in conditions), *(name and self.cast(name, dtype) for name in operands)
