"""Translating our nodes into ONNX's: the table of writers, and what they work with.

Inside a written graph floats are float32 and every int32 is an int64, the type that ONNX's shapes and indices have.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from onnx import helper

from mstrain.errors import ModelError
from mstrain.formats.legalize import WriterTable, legalize
from mstrain.formats.onnx.hints import BOOL, FLOAT, INT, Hint, output_hints
from mstrain.formats.onnx.names import NAME_TAIL, without_absent_tail
from mstrain.graph import Builder, Graph, Node, Quantized, Ref, Stored
from mstrain.graph.enums import Layout
from mstrain.graph.symbolic import SymbolicType
from mstrain.graph.windows import image_perm
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import blamed_on, resolved
from mstrain.passes.analysis.sizes import Sizes, infer_sizes

_Path = tuple[tuple[Node, str], ...]
"""The way into a subgraph: each node that holds one, with the key of that attribute."""

WRITERS = WriterTable()
"""Each function takes the builder, the inputs' names and all attributes, and returns the outputs' names."""
writer = WRITERS.register

USUAL_OPSET = 19
_LOGIC = ("And", "Or", "Xor", "Not")


def inner_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int64) if dtype == INT else dtype


def type_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Subgraph(NamedTuple):
    """ONNX nodes that may read the values around them."""

    nodes: list[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]


class OnnxBuilder:
    """Collects ONNX nodes, held as `Node`s, and tensors.

    Attributes:
        tensors: Stored values in the types to write.
        hints: What is known of each value that stands for one of ours.
        titles: The source's name for a value that was written under a temporary one.
        node: The node of ours that is being written.
    """

    def __init__(self, graph: Graph, weights: Collection[str], taken: Sequence[str]) -> None:
        # A weight counts as a variable, so that no decomposition folds it into a constant.
        graph = graph.replace(variables=frozenset(weights))
        self._sizes = infer_sizes(graph)
        self.source, self._reasons = legalize(graph, WRITERS.supports, self._sizes)
        graph = self.source
        self.names = Builder([*taken, *graph.input_names, *graph.tensors, *graph.producers])
        self.nodes: list[Node] = []
        self.tensors: dict[str, np.ndarray] = {}
        self.hints: dict[str, Hint] = {}
        self.titles: dict[str, str] = {}
        self.faults: list[str] = []
        self.opset = USUAL_OPSET
        self.node = Node("", (), ("",))
        self._stored: dict[str, Stored] = {}
        self._path: _Path = ()
        self._origins: dict[str, tuple[_Path, str]] = {}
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
        self.hints[name] = Hint.of(array)
        return name

    def vector(self, value: Any, dtype: Any = np.int64) -> str:
        """An attribute as an input of rank 1."""
        if not isinstance(value, Ref):
            return self.constant(np.reshape(value, -1), dtype)
        name = self.cast(value.name, Hint.of(np.empty(0, dtype)).dtype)
        return name if self.hints[name].rank == 1 else self.add("Reshape", name, self.vector(-1))

    def optional(self, value: Any, dtype: Any = np.int64) -> str:
        return "" if value == () else self.vector(value, dtype)

    def scalar(self, value: Any, dtype: Any = np.int64) -> str:
        """An attribute as an input of rank 0, or none."""
        if not isinstance(value, Ref):
            return "" if value is None else self.constant(value, dtype)
        name = self.cast(value.name, Hint.of(np.empty(0, dtype)).dtype)
        return name if self.hints[name].rank == 0 else self.add("Reshape", name, self.vector(()))

    def cast(self, name: str, dtype: np.dtype) -> str:
        """`name` in the type that stands for our `dtype`."""
        if self.hints[name].dtype == dtype:
            return name
        result = self.add("Cast", name, to=type_code(inner_type(dtype)))
        self.hints[result] = self.hints[name]._replace(dtype=dtype)
        return result

    def transpose(self, name: str, perm: tuple[int, ...]) -> str:
        if list(perm) == sorted(perm):
            return name
        if name in self._channels_first and perm == image_perm(len(perm), Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST):
            return self._channels_first[name]
        result = self.add("Transpose", name, perm=tuple(perm))
        if name in self.hints:
            self.hints[result] = self.hints[name]._replace(rank=len(perm))
        return result

    def has_channels_first(self, name: str) -> bool:
        return name in self._channels_first

    def channels_first(self, name: str, rank: int) -> str:
        """A channels-last image as ONNX wants it. The Transposes between two layers fall away."""
        return self.transpose(name, image_perm(rank, Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST))

    def channels_last(self, name: str, rank: int) -> str:
        result = self.transpose(name, image_perm(rank, Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST))
        if result != name:
            self._channels_first[result] = name
        return result

    def rank(self, name: str) -> int:
        rank = self.hints[name].rank
        return len(self.shape(name)) if rank is None else rank

    def shape(self, name: str) -> tuple[Any, ...]:
        """The sizes of a value, with None for those that follow the inputs' dynamic ones."""
        if name in self._stored:
            return self._stored[name].shape
        kind = self._analysed(name)
        if kind.dims is None:
            raise ValueError("ONNX needs the shape of one of its inputs, which is not known")
        return tuple(size if isinstance(size, int) else None for size in kind.dims)

    def settled(self, value: Any) -> Any:
        """An attribute that ONNX cannot take as an input, provided that it is the same for all shapes."""
        if not isinstance(value, Ref):
            return value
        if (contents := self._analysed(value.name).constant) is None:
            raise ValueError("ONNX needs one of its attributes to be constant, but it follows from dynamic shapes")
        return resolved(Node("", (), (), {"value": value}), {value.name: contents}).attrs["value"]

    def _analysed(self, name: str) -> SymbolicType:
        """What holds at every size for the value of ours that `name` stands for."""
        if name not in self._origins:
            return SymbolicType()
        path, origin = self._origins[name]
        return self._sizes_in(path).get(origin, SymbolicType())

    def never_runs(self, key: str) -> bool:
        """Whether the subgraph in an attribute of the node is proven to suit no inputs."""
        return bool(self._sizes_in((*self._path, (self.node, key))).faults)

    def _sizes_in(self, path: _Path) -> Sizes:
        try:
            return functools.reduce(lambda sizes, step: sizes.inside(*step), path, self._sizes)
        except KeyError:
            # The analysis does not enter every subgraph.
            return Sizes()

    def store(self, name: str, tensor: Stored) -> str:
        """Store `tensor` under `name`, and return the value that holds it in a graph's type."""
        if isinstance(tensor, Quantized):
            value = self._dequantized(name, tensor)
        else:
            self.tensors[name] = tensor.astype(inner_type(tensor.dtype), copy=False)
            value = (
                self.add("Cast", name, to=type_code(FLOAT)) if tensor.dtype != Hint.of(tensor).dtype == FLOAT else name
            )
        self.hints[value], self._stored[value] = Hint.of(tensor), tensor
        return value

    def _dequantized(self, name: str, tensor: Quantized) -> str:
        values, scale, zero_point, offset = map(np.asarray, tensor.parts)
        self.tensors[name] = values
        if values.dtype.itemsize == 2:
            self.need(21)
        # ONNX has a zero point only in the type of the levels, and none for int32.
        if not np.array_equal(zero_point.astype(values.dtype), zero_point) or values.dtype == INT:
            zero_point, offset = np.zeros_like(zero_point), offset - zero_point * scale
        axis = int(np.argmax(scale.shape)) if scale.size > 1 else None
        parts = scale.astype(FLOAT), zero_point.astype(values.dtype)
        grid = (self.constant(part.reshape(() if axis is None else -1)) for part in parts)
        value = self.add("DequantizeLinear", name, *grid, axis=axis)
        return self.add("Add", value, self.constant(offset, FLOAT)) if offset.any() else value

    def emit(self, graph: Graph, arguments: Sequence[str]) -> list[str]:
        """Write the nodes of `graph` in place, and return its outputs. After a fault, some of them are ""."""
        is_main, outer, outer_path = graph is self.source, self.node, self._path
        self._path += tuple((outer, key) for key, value in outer.attrs.items() if value is graph)[:1]
        values = dict(zip(graph.input_names, arguments, strict=True))
        for name, tensor in graph.tensors.items():
            self.node = Node("", (), (name,))
            values[name] = self.store(name if is_main else self.names.fresh(name), tensor)
        for name, value in values.items():
            self._origins.setdefault(value, (self._path, name))
        for node in graph.nodes:
            self.node = node
            try:
                if node in self._reasons:
                    raise ModelError(f"{node}: {self._reasons[node]}")
                if all(values.get(name) for name in node.reads):
                    with blamed_on(node):
                        values.update(zip(node.outputs, self._write(node.renamed(values))))
            except ModelError as error:
                self.faults.append(str(error))
            for name in node.outputs:
                if name in values and name and values[name] not in self._origins:
                    self._origins[values[name]] = self._path, name
                    if is_main:
                        self.titles[values[name]] = name
        self.node, self._path = outer, outer_path
        return [values.get(name, "") for name in graph.outputs]

    def subgraph(self, hints: Sequence[Hint], build: Callable[..., Sequence[str]]) -> Subgraph:
        """The nodes that `build` writes, given the names of inputs of the kinds `hints`."""
        inputs = [self.names.fresh(f"{self.node.output(0)[NAME_TAIL]}/input") for _ in hints]
        self.hints.update(zip(inputs, hints))
        outer, self.nodes = self.nodes, []
        try:
            results = build(*inputs)
            if not all(results):
                raise ValueError("its subgraph cannot be written")
            outputs = [self.add("Identity", result) for result in results]
            self.hints.update(zip(outputs, map(self.hints.__getitem__, results)))
            return Subgraph(self.nodes, inputs, outputs)
        finally:
            self.nodes = outer

    def _write(self, node: Node) -> Sequence[str]:
        refs = [name for name in node.refs if name in self._stored]
        known = node.replace(attrs={k: v for k, v in node.attrs.items() if isinstance(v, Ref) and v.name in refs})
        constants: Mapping[str, Any] = {name: np.asarray(self._stored[name]) for name in refs}
        node = node.replace(attrs={**node.attrs, **resolved(known, constants).attrs}, inputs=self._promoted(node))
        hints = [] if node.subgraphs else output_hints(node, [self.hints.get(name) for name in node.inputs])
        images = [name for name in node.inputs if name and not (name in self._stored and self._stored[name].size == 1)]
        ranks = {self.hints[name].rank for name in images}
        # An elementwise op between two layers stays in their layout.
        stays = OPS[node.op].elementwise and len(ranks) == 1 and all(name in self._channels_first for name in images)
        inputs = [self._channels_first.get(name, name) for name in node.inputs] if stays else node.inputs
        results = WRITERS[node.op](self, *inputs, **attributes(node))
        results = (results,) if isinstance(results, str) else results
        if stays and results[0] not in self.hints:
            self.hints[results[0]] = hints[0]
        if stays:
            results = (self.channels_last(results[0], self.rank(results[0])),)
        for name, hint in zip(results, hints):
            self.hints.setdefault(name, hint)
            if name in self._channels_first:
                self.hints[self._channels_first[name]] = self.hints[name]
        return results

    def _promoted(self, node: Node) -> tuple[str, ...]:
        """The inputs in one type, which ONNX demands where our ops follow JAX's promotion."""
        if node.op in _LOGIC:
            return tuple(self.cast(name, BOOL) for name in node.inputs)
        if node.op == "Pow" or not (OPS[node.op].elementwise or node.op in ("Concat", "MatMul")):
            return node.inputs
        conditions, operands = (node.inputs[:1], node.inputs[1:]) if node.op == "Where" else ((), node.inputs)
        dtypes = {self.hints[name].dtype for name in operands if name}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(jnp.result_type(*dtypes))
        return *(self.cast(name, BOOL) for name in conditions), *(name and self.cast(name, dtype) for name in operands)
