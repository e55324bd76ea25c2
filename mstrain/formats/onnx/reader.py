"""From the bytes of an ONNX file to a `ModelFile`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from mstrain.errors import ModelError, refuse
from mstrain.formats.model_file import ModelFile
from mstrain.formats.onnx import protos, readers
from mstrain.formats.onnx.functions import expand_standard
from mstrain.formats.onnx.hints import Hint
from mstrain.formats.onnx.names import METADATA_KEY
from mstrain.formats.onnx.protos import text
from mstrain.formats.onnx.scope import Scope, Translation, domain_of, opsets_of
from mstrain.graph import Builder, Graph, Node, Quantized, Stored, TensorSpec, validate

__all__ = ["read", "readers"]

OLDEST_OPSET = 7
_HEADLINE = "the ONNX model cannot be loaded"
# Only order matters to these, so the largest int32 serves them as well as any larger number.
_ORDERING_OPS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Minimum", "Clip", "Shape", "TripCount", "While")


def read(data: bytes | memoryview, folder: Path | None) -> ModelFile:
    """Read an ONNX model whose external data, if it has any, lies in `folder`.

    Large tensors are read-only views of `data` or of mapped files.

    Raises:
        ModelError: Listing everything that is malformed or unsupported.
    """
    proto, payloads = protos.parse(data)
    scope = _main_scope(proto, folder)
    model = scope.model
    scope.store_initializers(proto.graph, payloads)
    inputs = _declare_inputs(scope, proto.graph)
    scope.translate(proto.graph.node)
    outputs = tuple(_declare_outputs(scope, proto.graph))
    unsupported = [
        f"the op {op_type} is not supported (node {nodes[0]!r}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)})"
        for op_type, nodes in model.unsupported.items()
    ]
    refuse(_HEADLINE, [*unsupported, *model.faults])
    graph = Graph(tuple(scope.nodes), inputs, tuple(spec.name for spec in outputs), model.stored).pruned()
    live = {*graph.input_names, *graph.tensors, *graph.producers}
    free = {wanted: name for name, wanted in model.preferred.items() if name in live and wanted not in live}
    if free:
        graph = graph.renamed({name: wanted for wanted, name in free.items()})
    graph = validate(graph.replace(tensors=_narrowed(graph)))
    properties = {text(entry.key): text(entry.value) for entry in proto.metadata_props}
    return ModelFile(graph, outputs, metadata=_json_object(properties, METADATA_KEY))


def _main_scope(proto: onnx.ModelProto, folder: Path | None) -> Scope:
    graph, opsets = proto.graph, opsets_of(proto.opset_import)
    if not graph.output:
        raise ModelError("not an ONNX model, or a truncated one: it has no graph with outputs")
    if not opsets:
        raise ModelError("the ONNX model is truncated or corrupt: it names no opset")
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        cure = (
            "onnx.version_converter can raise it" if opsets[""] < OLDEST_OPSET else "a newer onnx package may know it"
        )
        raise ModelError(f"expected an ONNX opset from {OLDEST_OPSET} to {newest}, got {opsets['']}; {cure}")
    taken = [text(value.name) for value in (*graph.input, *graph.initializer, *graph.output)]
    taken += [text(tensor.values.name) for tensor in graph.sparse_initializer]
    taken += [text(name) for node in graph.node for name in node.output]
    functions = {(domain_of(f.domain), text(f.name), text(f.overload)): f for f in proto.functions}
    ranks = {
        text(value.name): len(value.type.tensor_type.shape.dim)
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.shape.dim
    }
    model = Translation(protos.TensorDecoder(folder), functions, expand_standard, Builder(taken))
    return Scope(model, {"": newest} | opsets, ranks=ranks)


def _declare_inputs(scope: Scope, graph: onnx.GraphProto) -> tuple[TensorSpec, ...]:
    specs = []
    # Old files list their initialisers among the inputs.
    for value in [value for value in graph.input if text(value.name) not in scope.values]:
        try:
            spec = protos.spec_of(value)
            if not spec.name or not value.type.tensor_type.HasField("shape"):
                raise ValueError("expected a name and a shape, whose sizes may be dynamic")
            scope.bind(spec.name, spec.name)
            scope.model.hints[spec.name] = Hint.of(spec)
            specs.append(spec)
        except ValueError as error:
            scope.fail(f"input {text(value.name)!r}: {error}", [text(value.name)])
    return tuple(specs)


def _declare_outputs(scope: Scope, graph: onnx.GraphProto) -> Iterator[TensorSpec]:
    model = scope.model
    for value in graph.output:
        try:
            name = scope.lookup(value.name)
            if name in model.broken:
                continue
            dtype, rank = model.hint(name)
            if not value.type.WhichOneof("value"):
                value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            spec = protos.spec_of(value)
            if Hint.of(spec).dtype != dtype:
                raise ValueError(f"it is declared as {spec.dtype}, but computed as {dtype}")
            if name != spec.name:
                scope.nodes.append(Node("Identity", (name,), (spec.name,)))
                scope.values[spec.name], model.hints[spec.name] = spec.name, model.hints[name]
            yield spec if value.type.tensor_type.HasField("shape") else spec._replace(shape=(None,) * (rank or 0))
        except ValueError as error:
            model.faults.append(f"output {text(value.name)!r}: {error}")


def _narrowed(graph: Graph) -> dict[str, Stored]:
    """The stored values in 32 bits. An integer that does not fit is saturated where it only stands for "no bound"."""
    narrowed: dict[int, Stored] = {}
    saturated = set()
    for name, values in graph.tensors.items():
        if isinstance(values, Quantized):
            narrowed[id(values)] = values
        elif id(values) not in narrowed or values.dtype.itemsize == 8:
            narrowed[id(values)], changed = protos.saturated(values)
            saturated.update([name] * changed)
    refuse(
        _HEADLINE, (f"tensor {name!r}: its integers do not fit in 32 bits" for name in _computed_with(graph, saturated))
    )
    return {name: narrowed[id(values)] for name, values in graph.tensors.items()}


def _computed_with(graph: Graph, names: set[str]) -> Iterable[str]:
    """Those of `names` whose contents reach an output other than as a bound."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes) if names else ():
        if not needed.isdisjoint(node.outputs):
            bounded = node.op in _ORDERING_OPS
            needed.update(name for i, name in enumerate(node.inputs) if not bounded or (node.op == "Clip" and not i))
    return sorted(names & needed)


def _json_object(properties: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        found = json.loads(properties.get(key, "{}"))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the metadata under {key!r} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise ModelError(f"the metadata under {key!r} is not a JSON object")
    return found
