"""Translating ONNX nodes into ours: the table of readers, names in scope, and function calls."""

import dataclasses
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, helper

from mstrain.errors import ModelError
from mstrain.formats.onnx import protos
from mstrain.formats.onnx.hints import FLOAT, Hint, output_hints
from mstrain.formats.onnx.protos import text
from mstrain.graph import Builder, Node, Quantized, Ref, Stored, limits
from mstrain.graph.validation import in_running_order
from mstrain.graph.windows import Ints
from mstrain.ops import OPS

F = TypeVar("F", bound=Callable[..., Any])
Floats = tuple[float, ...]
Texts = tuple[str, ...]

READERS: dict[str, Callable[..., Any]] = {}
"""By op type, with the domain before it if it is not ONNX's own."""

_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Ints: AttributeProto.INTS,
    Floats: AttributeProto.FLOATS,
    Texts: AttributeProto.STRINGS,
    onnx.GraphProto: AttributeProto.GRAPH,
    onnx.TensorProto: AttributeProto.TENSOR,
    onnx.SparseTensorProto: AttributeProto.SPARSE_TENSOR,
    onnx.TypeProto: AttributeProto.TYPE_PROTO,
}
_ATTRIBUTE_TYPES |= {kind | None: code for kind, code in _ATTRIBUTE_TYPES.items()}


class LimitError(ModelError):
    """Ends the translation at once, where another fault is only noted."""


def reader(*op_types: str) -> Callable[[F], F]:
    """Register a function that takes a `Site`, the inputs' names and the attributes, and returns the outputs' names.

    Its signature is the op's schema: an attribute that it does not name, or of another type, is refused.
    """

    def register(function: F) -> F:
        READERS.update(dict.fromkeys(op_types, function))
        return function

    return register


@dataclass
class Translation:
    """What all the scopes of one model share. Names are unique across subgraphs, and stored values are global.

    Attributes:
        stored: Stored values in the file's own types.
        constants: Those that are not initialisers.
        fixed: The values that follow from constants and shapes.
        containers: Sequences and optionals, which exist only during translation.
        broken: Values that follow a fault.
        dequantized: The float tensor for stored integers and their scales.
        float_products: For the first operand of an integer product, what computes it in floats given the scales.
        preferred: Names that values should take if nothing else has them in the end.
    """

    decoder: protos.TensorDecoder
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    expand_standard: Callable[["Site", Sequence[str], Mapping[str, AttributeProto]], Any]
    names: Builder
    stored: dict[str, Stored] = field(default_factory=dict)
    hints: dict[str, Hint] = field(default_factory=dict)
    producers: dict[str, Node] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    containers: dict[str, Any] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)
    preferred: dict[str, str] = field(default_factory=dict)
    constants: set[str] = field(default_factory=set)
    dequantized: dict[Any, str] = field(default_factory=dict)
    float_products: dict[str, Callable[..., str]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    unsupported: dict[str, list[str]] = field(default_factory=dict)
    calls: int = 0

    def hint(self, name: str) -> Hint:
        if name not in self.hints:
            contents = self.containers.get(name)
            raise contents if isinstance(contents, ValueError) else ValueError("expected a tensor")
        return self.hints[name]

    def store(self, name: str, values: Stored) -> str:
        self.stored[name] = values
        self.hints[name] = Hint.of(values if isinstance(values, Quantized) else _stand_in(values))
        if values.size == 1 or self.hints[name].dtype != FLOAT:
            self.fixed.add(name)
        return name


def _stand_in(values: np.ndarray) -> np.ndarray:
    return np.empty((0,) * values.ndim, protos.widened(values.dtype))


@dataclass
class Scope:
    """A graph or a function's body, while its nodes are translated.

    Attributes:
        nodes: Where our nodes go. A function's body shares its caller's list.
        values: Our name for each of the file's.
        arguments: The attributes that a function was called with.
        prefix: What goes before the file's names. None in the main graph, which keeps them as they are.
    """

    model: Translation
    opsets: Mapping[str, int]
    nodes: list[Node] = field(default_factory=list)
    values: ChainMap[str, str] = field(default_factory=ChainMap)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str | None = None
    depth: int = 0
    ranks: Mapping[str, int] = field(default_factory=dict)

    def new_name(self, name: str) -> str:
        return name if self.prefix is None else self.model.names.fresh(self.prefix + name)

    def bind(self, name: str, value: str) -> None:
        if name in self.values.maps[0]:
            raise ValueError(f"the value {name!r} is defined twice")
        self.values[name] = value

    def lookup(self, name: str | bytes) -> str:
        if name and text(name) not in self.values:
            raise ValueError(f"nothing defines the value {text(name)!r}")
        return self.values[text(name)] if name else ""

    def nested(self, **changes: Any) -> "Scope":
        if self.depth >= limits.NESTING:
            raise LimitError(f"subgraphs or functions are nested past the limit of {limits.NESTING}")
        inner: dict[str, Any] = {
            "values": self.values.new_child(),
            "prefix": self.prefix or "",
            "depth": self.depth + 1,
            "ranks": {},
        }
        return dataclasses.replace(self, **inner | changes)

    def store_initializers(self, graph: onnx.GraphProto, payloads: Mapping[int, memoryview]) -> None:
        decoder = self.model.decoder
        dense = ((t.name, decoder.dense, (t, payloads.get(index))) for index, t in enumerate(graph.initializer))
        sparse = ((t.values.name, decoder.sparse, (t,)) for t in graph.sparse_initializer)
        for name, decode, arguments in (*dense, *sparse):
            try:
                self.bind(text(name), self.model.store(self.new_name(text(name)), decode(*arguments)))
            except (ValueError, TypeError, IndexError, OSError, RuntimeError) as error:
                self.fail(f"initialiser {text(name)!r}: {error}", [text(name)])

    def fail(self, fault: str, outputs: Iterable[str]) -> None:
        self.model.faults += [fault] * bool(fault)
        for name in filter(None, outputs):
            self.values[name] = self.model.names.fresh(name)
            self.model.broken.add(self.values[name])

    def translate(self, nodes: Sequence[onnx.NodeProto]) -> None:
        """Translate `nodes`, noting every fault."""
        self.model.calls += len(nodes)
        if self.model.calls > limits.NODES:
            raise LimitError(f"the model is past the limit of {limits.NODES} nodes, with functions expanded")
        outlines = {_outline(node): node for node in nodes}
        for outline in in_running_order(list(outlines)):
            site = Site(self, outlines[outline], outline)
            try:
                site.translate()
            except LimitError:
                raise
            except Exception as error:
                # A reader meets impossible attributes and inputs with exceptions of every kind.
                self.fail(f"{outline}: {error}", outline.outputs)


def _outline(node: onnx.NodeProto) -> Node:
    """A node that reads and writes what `node` does, its subgraphs included."""
    reads = [text(name) for name in node.input]
    for graph in (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH):
        inner = [_outline(each) for each in graph.node]
        local = {text(value.name) for value in (*graph.input, *graph.initializer)}
        local.update(name for each in inner for name in each.outputs)
        wanted = (*(name for each in inner for name in each.inputs), *(text(value.name) for value in graph.output))
        reads += [name for name in wanted if name not in local]
    domain = domain_of(node.domain)
    op_type = f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)
    return Node(op_type, tuple(reads), tuple(map(text, node.output)), name=text(node.name))


def domain_of(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


class Site:
    """One ONNX node, with what its reader needs to add ours."""

    def __init__(self, scope: Scope, proto: onnx.NodeProto, outline: Node) -> None:
        self.scope, self.model, self.proto = scope, scope.model, proto
        self.op_type, self.outputs, self._reads = outline.op, outline.outputs, outline.inputs
        self.opset = scope.opsets.get("", 0)
        self.name = (scope.prefix or "") + outline.name if outline.name else (scope.prefix or "").removesuffix("/")
        self.label = self.name or next(filter(None, self.outputs), self.op_type)

    def translate(self) -> None:
        scope, model, proto = self.scope, self.model, self.proto
        inputs = [scope.lookup(name) for name in proto.input]
        attributes = {
            text(given.name): scope.arguments[text(given.ref_attr_name)] if given.ref_attr_name else given
            for given in proto.attribute
            if not given.ref_attr_name or text(given.ref_attr_name) in scope.arguments
        }
        function = model.functions.get((domain_of(proto.domain), text(proto.op_type), text(proto.overload)))
        start = len(scope.nodes)
        if function is not None:
            results = self.call(function, inputs, attributes)
        elif self.op_type not in READERS:
            results = model.expand_standard(self, inputs, attributes)
        elif model.broken.isdisjoint(scope.values.get(name) for name in self._reads):
            results = self._read(READERS[self.op_type], inputs, attributes)
        else:
            results = None
            for attribute in attributes.values():
                if attribute.type == AttributeProto.GRAPH:
                    self._look_for_faults(attribute.g)
        results = (results,) if isinstance(results, str) else results
        if results is None or not model.broken.isdisjoint(results):
            scope.fail("", self.outputs)
        else:
            self._name_outputs(results, start)

    def _look_for_faults(self, graph: onnx.GraphProto) -> None:
        inner = self.scope.nested(nodes=[])
        inner.fail("", (text(value.name) for value in (*graph.input, *graph.initializer)))
        inner.translate(graph.node)

    def _read(self, read: Callable, inputs: list[str], attributes: Mapping[str, AttributeProto]) -> Any:
        signature, required = _schema(read)
        values = {}
        for key, attribute in attributes.items():
            parameter = signature.parameters.get(key)
            if parameter is None or parameter.kind is not parameter.KEYWORD_ONLY:
                raise ValueError(f"the attribute {key!r} is unknown")
            if attribute.type != (expected := _ATTRIBUTE_TYPES[parameter.annotation]):
                spell = AttributeProto.AttributeType.Name
                raise ValueError(f"{key}: expected the type {spell(expected)}, got {spell(attribute.type)}")
            values[key] = _plain(helper.get_attribute_value(attribute))
        while inputs and not inputs[-1]:
            inputs.pop()
        if len(inputs) < required or not all(inputs[:required]):
            raise ValueError(f"expected at least {required} inputs, got {sum(map(bool, inputs[:required]))}")
        signature.bind(self, *inputs, **values)
        return read(self, *inputs, **values)

    def call(self, body: onnx.FunctionProto, inputs: Sequence[str], attributes: Mapping[str, AttributeProto]) -> Texts:
        """Translate a function's body in place."""
        if len(inputs) > len(body.input):
            raise ValueError(f"expected at most {len(body.input)} inputs, got {len(inputs)}")
        values = dict.fromkeys(map(text, body.input), "") | dict(zip(map(text, body.input), inputs))
        inner = self.scope.nested(
            opsets={**self.scope.opsets, **opsets_of(body.opset_import)},
            values=ChainMap(values),
            arguments={text(default.name): default for default in body.attribute_proto} | dict(attributes),
            prefix=f"{self.label[-200:]}/",
        )
        inner.translate(body.node)
        return tuple(inner.lookup(name) if wanted else "" for name, wanted in zip(body.output, self.outputs))

    def _name_outputs(self, results: Sequence[str], start: int) -> None:
        """Give the results the file's names: by renaming those made since `start`, else through an Identity."""
        scope, model = self.scope, self.model
        if any(self.outputs[len(results) :]):
            raise ValueError(f"expected at most {len(results)} outputs, got {len(self.outputs)}")
        made = {name for node in scope.nodes[start:] for name in node.outputs}
        names: dict[str, str] = {}
        for source, result in zip(self.outputs, results):
            if source and result and result not in model.stored and result not in model.containers:
                if result not in made or result in names:
                    result = self.add("Identity", result)
                names[result] = scope.new_name(source)
                hint = model.hints[result]
                model.hints[names[result]] = hint if hint.rank is not None else Hint(hint[0], scope.ranks.get(source))
                model.fixed.update([names[result]] * (result in model.fixed))
            if source:
                scope.bind(source, names.get(result, result))
        scope.nodes[start:] = [node.renamed(names) for node in scope.nodes[start:]]
        model.producers.update((name, node) for node in scope.nodes[start:] for name in node.outputs)

    def add(self, op: str, /, *inputs: str, **attrs: Any) -> str:
        return self.add_many(op, 1, *inputs, **attrs)[0]

    def add_many(self, op: str, count: int, /, *inputs: str, hints: Sequence[Hint] = (), **attrs: Any) -> Texts:
        """Append a node. One that has subgraphs comes with the `hints` of its outputs."""
        model = self.model
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        outputs = tuple(model.names.fresh(f"{self.label}/{op}") for _ in range(count))
        node = Node(op, inputs, outputs, attrs, self.name)
        known = [self.hint(name) if name else None for name in inputs]
        model.hints.update(zip(outputs, hints or output_hints(node, known)))
        contents = inputs[:1] if op == "CastLike" else node.reads
        if OPS[op].shape_only or (op not in ("Scan", "While") and model.fixed.issuperset(contents)):
            model.fixed.update(outputs)
        model.producers.update(dict.fromkeys(outputs, node))
        self.scope.nodes.append(node)
        return outputs

    def constant(self, values: Any, like: str = "") -> str:
        """Store `values`, in the type of the value `like` if that is given."""
        dtype = self.hint(like).dtype if like else FLOAT if isinstance(values, float) else None
        name = self.model.store(self.model.names.fresh(f"{self.label}/constant"), np.asarray(values, dtype))
        self.model.constants.add(name)
        return name

    def store_output(self, values: Stored, *, constant: bool) -> str:
        """Store `values` under the name of the node's output."""
        name = self.model.store(self.scope.new_name(self.outputs[0]), values)
        self.model.constants.update([name] * constant)
        return name

    def container(self, contents: Any) -> str:
        """A name for something that is not a tensor."""
        name = self.model.names.fresh(f"{self.label}/{self.op_type}")
        self.model.containers[name] = contents
        return name

    def withheld(self, reason: str) -> str:
        """An output that a file may name, but not use."""
        return self.container(ValueError(f"it uses an output of node {self.label!r}, but {reason}"))

    def hint(self, name: str) -> Hint:
        return self.model.hint(name)

    def stored(self, name: str) -> np.ndarray | None:
        """The contents of a stored value that is not quantised."""
        values = self.model.stored.get(name)
        return values if isinstance(values, np.ndarray) else None

    def attribute(self, name: str, default: Any = (), *, scalar: bool = False) -> Any:
        """An input that is an attribute to us: a number or tuple if it is stored, and otherwise a `Ref`."""
        if not name:
            return default
        values = self.stored(name)
        if values is None:
            return Ref(self.add("Reshape", name, shape=()) if scalar and self.hint(name).rank != 0 else name)
        if values.size > limits.FOLDED_ELEMENTS:
            raise ValueError(
                f"its input {name!r} is past the limit of {limits.FOLDED_ELEMENTS} values for an attribute"
            )
        values = values.astype(float if self.hint(name).dtype == FLOAT else values.dtype)
        return values.item() if scalar else tuple(values.reshape(-1).tolist())

    def size(self, x: str, axis: int) -> str:
        """The size of one axis, as a scalar."""
        return self.add("Gather", self.add("Shape", x), self.constant(axis))

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])


@cache
def _schema(read: Callable) -> tuple[inspect.Signature, int]:
    """A reader's signature, and how many inputs it requires."""
    signature = inspect.signature(read)
    positional = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return signature, sum(parameter.default is parameter.empty for parameter in positional) - 1


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return text(value) if isinstance(value, bytes) else value


def _annotation_for(default: Any) -> Any:
    return next((kind for kind in (str, int, float) if isinstance(default, kind)), Ints)


def declare_attributes(read: F, defaults: Mapping[str, Any]) -> F:
    """Give a reader that takes `**attrs` the attributes of a table, each with the type of its default."""
    signature = inspect.signature(read)
    kept = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    added = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=_annotation_for(value))
        for key, value in defaults.items()
    ]
    read.__signature__ = signature.replace(parameters=[*kept, *added])  # type: ignore[attr-defined]
    return read
