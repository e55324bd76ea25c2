"""Following symbolic types through a graph, with its branches and loops."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, Quantized, Ref, Stored, TensorSpec, TensorType, limits, narrow_dtype
from mstrain.graph.symbolic import Constraints, Dim, SymbolicSize, SymbolicType, UndecidedError, symbol
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import blamed_on, partly_resolved
from mstrain.passes.analysis.sizes import contents
from mstrain.passes.analysis.sizes.operators import dynamic_types
from mstrain.passes.rewriter import output_types
from mstrain.passes.specialize import folded, is_foldable

_LONGEST_EXPRESSION = 240
"""In characters. A longer size becomes an unknown one, which bounds the work for each node."""
_DEEPEST_LOOP = 4
"""A loop's body is followed a few times over, so the types inside deeper loops stay unknown."""
_NO_NAMES = ("none", "unk", "unknown", "dynamic")
"""What converters call dimensions that have nothing to do with one another."""


def infer_sizes(graph: Graph, shapes: Iterable[Sequence[int | str | None]] | None = None) -> "Sizes":
    """Analyse `graph`, for inputs of their declared shapes unless `shapes` gives others.

    Dynamic dimensions with one name have one size, unless a single input repeats the name.
    """
    specs = graph.inputs
    if shapes is not None:
        specs = tuple(spec._replace(shape=tuple(shape)) for spec, shape in zip(specs, shapes, strict=True))
    sizes = Sizes()
    sizes.declare_inputs(specs)
    sizes.follow(graph)
    return sizes


class Sizes(Mapping[str, SymbolicType]):
    """The `SymbolicType` of each value, by name. A builder may go on adding to it.

    Attributes:
        constraints: What the nodes so far demand of the dynamic dimensions.
        faults: A message for each node that can run at no size. Nothing is known of its outputs.
    """

    def __init__(self, constraints: Constraints | None = None, loop_depth: int = 0) -> None:
        self.constraints = constraints or Constraints()
        self.faults: list[str] = []
        self._types: dict[str, SymbolicType] = {}
        self._subgraphs: dict[tuple[tuple[str, ...], str], Sizes] = {}
        self._loop_depth = loop_depth

    def __getitem__(self, name: str) -> SymbolicType:
        kind = self._types[name]
        if kind.dims is None or (kind.is_static and kind.contents is kind.constant):
            return kind
        # A later node may have fixed a size, or shown two to be equal.
        simplified = self.constraints.simplified
        elements = contents.mapped(simplified, kind)
        return SymbolicType(tuple(map(simplified, kind.dims)), kind.known_dtype, elements)

    def __setitem__(self, name: str, kind: SymbolicType) -> None:
        self._types[name] = kind

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def shape(self, name: str) -> tuple[int | None, ...]:
        """A value's shape, with None for each size that is not proven constant.

        Raises:
            ModelError: If its rank is not known.
        """
        if (dims := self[name].dims) is None:
            raise ModelError(f"the rank of {name!r} depends on the size of a dynamic dimension, or on a branch")
        return tuple(dim if isinstance(dim, int) else None for dim in dims)

    def constant(self, name: str) -> np.ndarray | None:
        """The contents of a value that depends on no input, variable or dynamic size."""
        return self[name].constant

    def resolved(self, node: Node) -> Node:
        """`node` with the contents in place of each `Ref` to a constant. The other `Ref`s stay."""
        return partly_resolved(node, {name: self.constant(name) for name in node.refs})

    def attributes(self, node: Node) -> dict[str, Any]:
        """All attributes of `node`. A `Ref` gives way to numbers, `SymbolicSize`s, and None for what is not known.

        Raises:
            UndecidedError: If it is not known how many numbers an attribute holds.
        """
        attrs = dict(attributes(self.resolved(node)))
        for key, value in attrs.items():
            if isinstance(value, Ref):
                attrs[key] = contents.as_attribute(self[value.name])
                if attrs[key] is None and OPS[node.op].defaults.get(key, 0) is None:
                    # None would say that this optional length is absent.
                    attrs[key] = self.constraints.unknown()
        return attrs

    def inside(self, node: Node, key: str) -> "Sizes":
        """The analysis of the subgraph in the attribute `key` of a node. In a loop it holds for every round."""
        return self._subgraphs[node.outputs, key]

    def declare_inputs(self, specs: Sequence[TensorSpec]) -> None:
        repeated = {name for spec in specs for name, count in Counter(spec.shape).items() if count > 1}

        def size(spec: TensorSpec, axis: int) -> Dim:
            dim = spec.shape[axis]
            if isinstance(dim, int):
                return dim
            is_named = dim is not None and dim.isidentifier() and dim.lower() not in _NO_NAMES
            return symbol(str(dim) if is_named and dim not in repeated else f"{spec.name!r}[{axis}]")

        for spec in specs:
            shape = tuple(size(spec, axis) for axis in range(len(spec.shape)))
            self[spec.name] = SymbolicType(shape, narrow_dtype(spec.dtype))

    def store(self, name: str, tensor: Stored, *, is_variable: bool = False) -> None:
        kind = SymbolicType.of(tensor)
        if not is_variable and not (isinstance(tensor, Quantized) and tensor.size > limits.FOLDED_ELEMENTS):
            kind = dataclasses.replace(kind, contents=np.asarray(tensor))
        self[name] = kind

    def follow(self, graph: Graph) -> None:
        """Add the stored values and the nodes of a graph whose inputs have their types."""
        for name, tensor in graph.tensors.items():
            self.store(name, tensor, is_variable=name in graph.variables)
        live = graph.ancestors(graph.results)
        for node in graph.nodes:
            is_live = not live.isdisjoint(node.outputs)
            try:
                with contextlib.nullcontext() if is_live else self.conditionally():
                    self.add(node)
            except ModelError as error:
                if is_live:
                    self.faults.append(str(error))
                self._types.update((name, SymbolicType()) for name in node.outputs if name)

    @contextlib.contextmanager
    def conditionally(self) -> Iterator[None]:
        """Add nodes that may not run, so that what they demand of the sizes is forgotten afterwards."""
        outer, self.constraints = self.constraints, self.constraints.nested()
        try:
            yield
        finally:
            self.constraints = outer

    def add(self, node: Node) -> None:
        """Give the outputs of `node` their types.

        Raises:
            ModelError: If it can run at no size.
        """
        with blamed_on(node):
            try:
                results = self._infer(node)
            except UndecidedError:
                results = [SymbolicType()] * len(node.outputs)
            if any(node.outputs[len(results) :]):
                raise ValueError(f"expected at most {len(results)} outputs, got {len(node.outputs)}")
            self._types.update((name, self._bounded(kind)) for name, kind in zip(node.outputs, results) if name)

    def _bounded(self, kind: SymbolicType) -> SymbolicType:
        """Note that its sizes are not negative, and keep their expressions short."""

        def short(dim: Any) -> Any:
            return self.constraints.unknown(dim) if len(str(dim)) > _LONGEST_EXPRESSION else dim

        if kind.dims is None:
            return kind
        if len(kind.dims) > limits.RANK:
            raise ValueError(f"its result is past the limit of {limits.RANK} axes")
        for dim in kind.dims:
            self.constraints.require_at_least(dim, 0)
        elements = contents.mapped(lambda dim: None if len(str(dim)) > _LONGEST_EXPRESSION else dim, kind)
        return SymbolicType(tuple(map(short, kind.dims)), kind.known_dtype, elements)

    def _infer(self, node: Node) -> Sequence[SymbolicType]:
        node = self.resolved(node)
        inputs = [self[name] if name else None for name in node.inputs]
        if node.op == "Identity" and len(inputs) == 1:
            return [self[node.inputs[0]]]
        is_static = not node.refs and all(kind.is_static for kind in inputs if kind)
        if OPS[node.op].loops or node.op in ("If", "CustomDerivative"):
            results = self._through_subgraphs(node, [self[name] for name in node.inputs])
            if is_static and node.op != "If" and not all(kind.is_static for kind in results):
                # An unrolled loop may grow its values by a fixed amount in each round.
                with contextlib.suppress(ModelError):
                    return _static_types(node, inputs)
            return results
        if is_static:
            results = _static_types(node, inputs)
            if node.op != "Mark" and is_foldable(node, lambda name: self.constant(name) is not None, lambda: results):
                values = folded(node, [(kind, kind.constant) if kind else None for kind in inputs])
                return [SymbolicType(value.shape, value.dtype, value) for value in values]
        else:
            results = dynamic_types(self.constraints, node, inputs, lambda: self.attributes(node))
        return results if node.refs else contents.with_contents(self.constraints, node, inputs, results)

    def _through_subgraphs(self, node: Node, operands: list[SymbolicType]) -> Sequence[SymbolicType]:
        if node.op == "If":
            return self._branch(node, operands[0].constant, operands[1:])
        if node.op == "CustomDerivative":
            return _results(self._enter(node, "forward", operands, self.constraints), node.attrs["forward"])
        if self._loop_depth == _DEEPEST_LOOP:
            return [SymbolicType()] * len(node.outputs)
        return self._loop(node, operands)

    def _enter(self, node: Node, key: str, operands: Sequence[SymbolicType], constraints: Constraints) -> "Sizes":
        inner = Sizes(constraints, self._loop_depth + OPS[node.op].loops)
        inner._types.update(zip(node.attrs[key].input_names, operands, strict=True))
        inner.follow(node.attrs[key])
        self._subgraphs[node.outputs, key] = inner
        return inner

    def _branch(self, node: Node, condition: np.ndarray | None, operands: list[SymbolicType]) -> Sequence[SymbolicType]:
        keys = ["then_branch", "else_branch"]
        if condition is not None:
            taken, skipped = keys if condition.any() else keys[::-1]
            self._enter(node, skipped, operands, self.constraints.nested())
            return _results(self._enter(node, taken, operands, self.constraints), node.attrs[taken])
        branches = {key: self._enter(node, key, operands, self.constraints.nested()) for key in keys}
        # A branch that cannot run is not taken by any input that the graph runs on.
        possible = [key for key in keys if not branches[key].faults] or keys
        sides = [_results(branches[key], node.attrs[key]) for key in possible]
        return [self._either(kinds[0], kinds[-1]) for kinds in zip(*sides, strict=True)]

    def _either(self, first: SymbolicType, second: SymbolicType) -> SymbolicType:
        """What holds for a value of one type or the other. Its contents are left open, since they depend on the data."""
        dtype = first.known_dtype if str(first.known_dtype) == str(second.known_dtype) else None
        if first.dims is None or second.dims is None or first.ndim != second.ndim:
            return SymbolicType(None, dtype)
        dims = (a if a == b else self.constraints.unknown() for a, b in zip(first.dims, second.dims))
        return SymbolicType(tuple(dims), dtype)

    def _loop(self, node: Node, operands: list[SymbolicType]) -> Sequence[SymbolicType]:
        attrs = self.attributes(node)
        carried, sequences = attrs["carried"], attrs.get("sequences", 0)
        walked, fixed = operands[carried : carried + sequences], operands[carried + sequences :]
        slices = [SymbolicType(kind.dims and kind.dims[1:], kind.known_dtype) for kind in walked]
        state = [SymbolicType(kind.dims, kind.known_dtype) for kind in operands[:carried]]
        changing: set[Dim] = set()
        while True:
            body = self._enter(node, "body", [*state, *slices, *fixed], self.constraints.nested())
            results = _results(body, attrs["body"])
            widened = [self._widened(*pair, body.constraints, changing) for pair in zip(state, results)]
            if all(old is new for old, new in zip(state, widened)):
                break
            state = widened
        if node.op == "While":
            self._enter(node, "condition", [*state, *fixed], self.constraints.nested())
        if walked and walked[0].dims:
            rounds = walked[0].dims[0]
        elif isinstance(attrs.get("length"), int | SymbolicSize):
            rounds = self.constraints.maximum(attrs["length"], 0)
        else:
            rounds = self.constraints.unknown()
        stacked = [kind if kind.dims is None else kind.with_shape((rounds, *kind.dims)) for kind in results[carried:]]
        # Inside the loop, a size that changes stands for that at the start of a round.
        final = [
            kind.with_shape(self.constraints.unknown() if dim in changing else dim for dim in kind.dims)
            if kind.dims
            else kind
            for kind in state
        ]
        return [*final, *stacked]

    def _widened(self, start: SymbolicType, end: SymbolicType, inner: Constraints, changing: set[Dim]) -> SymbolicType:
        """A carried value's type that allows for what a round makes of it: `start` itself, if that does already."""
        dtype = start.known_dtype if str(start.known_dtype) == str(end.known_dtype) else None
        dims: list[Dim] | None = None
        if start.dims is not None and end.dims is not None and start.ndim == end.ndim:
            dims = list(start.dims)
            for axis, (before, after) in enumerate(zip(start.dims, end.dims)):
                if before not in changing and inner.simplified(before) != after:
                    dims[axis] = self.constraints.unknown()
                    changing.add(dims[axis])
        widened = SymbolicType(None if dims is None else tuple(dims), dtype)
        return start if widened.dims == start.dims and dtype is start.known_dtype else widened


def _results(inner: Sizes, graph: Graph) -> list[SymbolicType]:
    if inner.faults:
        raise ValueError(inner.faults[0])
    return [inner[name] for name in graph.outputs]


def _static_types(node: Node, inputs: Sequence[SymbolicType | None]) -> list[SymbolicType]:
    kinds = tuple(kind and TensorType.of(kind) for kind in inputs)
    constants = {position: kind.constant for position, kind in enumerate(inputs) if kind and kind.constant is not None}
    return [SymbolicType.of(kind) for kind in output_types(node, kinds, constants)]
