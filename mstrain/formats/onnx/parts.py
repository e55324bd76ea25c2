"""Reading only a part of an ONNX file, and naming the part that a refused file could give."""

import contextlib
from collections.abc import Sequence

import onnx

from mstrain import checks
from mstrain.formats.cutting import refuse_with_cut, require_computed, shaped_by_data
from mstrain.formats.onnx.hints import FLOAT
from mstrain.formats.onnx.protos import text
from mstrain.formats.onnx.scope import Scope
from mstrain.formats.onnx.walk import outline_of
from mstrain.graph import Graph
from mstrain.graph.validation import in_running_order
from mstrain.passes.analysis.roles import dependents


def _outline(graph: onnx.GraphProto) -> Graph:
    nodes = in_running_order([outline_of(node) for node in graph.node])
    return Graph(nodes, (), tuple(text(value.name) for value in graph.output))


def cut_to(graph: onnx.GraphProto, outputs: Sequence[str]) -> set[str]:
    """Leave in `graph` the nodes and inputs that `outputs` need, and return the names of all that they need."""
    outline = _outline(graph)
    require_computed("outputs", outputs, outline)
    needed = outline.ancestors(outputs) - {""}
    declared = {text(value.name): value for value in (*graph.value_info, *graph.output)}
    kept = {
        "node": [node for node in graph.node if not needed.isdisjoint(map(text, node.output))],
        "input": [value for value in graph.input if text(value.name) in needed],
        "output": [declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs],
    }
    for field, messages in kept.items():
        graph.ClearField(field)
        getattr(graph, field).extend(messages)
    return needed


def infer_output_types(proto: onnx.ModelProto) -> None:
    """Declare the type of each output that has none, where ONNX can tell it. Our graph would say int32 for an int64."""
    if untyped := [value for value in proto.graph.output if not value.type.WhichOneof("value")]:
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = onnx.shape_inference.infer_shapes(proto).graph
            codes = {value.name: value.type.tensor_type.elem_type for value in (*inferred.output, *inferred.value_info)}
            for value in untyped:
                if codes.get(value.name):
                    value.type.tensor_type.elem_type = codes[value.name]


def refuse_faults(scope: Scope, source: onnx.GraphProto, graph: Graph) -> None:
    """Refuse a file whose translation met faults. `graph` holds the outputs that were translated."""
    model, outline = scope.model, _outline(source)
    unsupported = [
        f"the op {op_type} is not supported (node {checks.first_few(map(repr, nodes), 1)})"
        for op_type, nodes in model.unsupported.items()
    ]
    # What a failed node reads would be needed too, if that node were supported.
    failed_nodes = [node for node in outline.nodes if any(scope.values.get(x) in model.broken for x in node.outputs)]
    read = [scope.values[name] for node in failed_nodes for name in node.reads if name in scope.values]
    graph = graph.replace(nodes=tuple(scope.nodes), outputs=(*graph.outputs, *read)).pruned()
    by_data = list(shaped_by_data(graph))
    lost = graph.descendants(name for node, _ in by_data for name in node.outputs) | model.broken
    failed = [name for name in outline.producers if scope.values.get(name) in lost]
    failed += [name for name in outline.outputs if name not in graph.outputs]
    data = dependents(graph.replace(nodes=tuple(scope.nodes)), graph.input_names)

    def is_useful(name: str) -> bool:
        value = scope.values.get(name)
        return value in data and model.hints[value].dtype == FLOAT

    reasons = [*unsupported, *model.faults, *(reason for _, reason in by_data)]
    refuse_with_cut("the ONNX model cannot be loaded", reasons, outline, failed, is_useful)
