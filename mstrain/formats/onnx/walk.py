"""Going through ONNX nodes: handing each to its reader, or translating its function in place."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto

from mstrain.formats.onnx.functions import standard_function
from mstrain.formats.onnx.hints import Hint
from mstrain.formats.onnx.names import NAME_TAIL
from mstrain.formats.onnx.protos import domain_of, opsets_of, text
from mstrain.formats.onnx.registry import READERS, Texts, checked_arguments
from mstrain.formats.onnx.scope import LimitError, Scope
from mstrain.formats.onnx.site import Site
from mstrain.graph import Node, limits
from mstrain.graph.validation import in_running_order

Attributes = Mapping[str, AttributeProto]


def translate(scope: Scope, nodes: Sequence[onnx.NodeProto]) -> None:
    """Translate `nodes`, noting every fault."""
    scope.model.node_count += len(nodes)
    if scope.model.node_count > limits.NODES:
        raise LimitError(f"the model is past the limit of {limits.NODES} nodes, with functions expanded")
    outlines = {outline_of(node): node for node in nodes}
    for outline in in_running_order(list(outlines)):
        try:
            _translate_node(scope, outlines[outline], outline)
        except LimitError:
            raise
        except Exception as error:
            # A reader meets impossible attributes and inputs with exceptions of every kind.
            scope.fail(f"{outline}: {error}", outline.outputs)


def outline_of(node: onnx.NodeProto) -> Node:
    """A node that reads and writes what `node` does, its subgraphs included."""
    reads = [text(name) for name in node.input]
    for graph in (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH):
        inner = [outline_of(each) for each in graph.node]
        local = {text(value.name) for value in (*graph.input, *graph.initializer)}
        local.update(name for each in inner for name in each.outputs)
        wanted = (*(name for each in inner for name in each.inputs), *(text(value.name) for value in graph.output))
        reads += [name for name in wanted if name not in local]
    domain = domain_of(node.domain)
    op_type = f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)
    return Node(op_type, tuple(reads), tuple(map(text, node.output)), name=text(node.name))


def _translate_node(scope: Scope, proto: onnx.NodeProto, outline: Node) -> None:
    builder, model, start = Site(scope, outline), scope.model, len(scope.nodes)
    inputs = [scope.lookup(name) for name in proto.input]
    attributes = {
        text(given.name): scope.arguments[text(given.ref_attr_name)] if given.ref_attr_name else given
        for given in proto.attribute
        if not given.ref_attr_name or text(given.ref_attr_name) in scope.arguments
    }
    function = model.functions.get((domain_of(proto.domain), text(proto.op_type), text(proto.overload)))
    results: Any = None
    if function is not None:
        results = _call(builder, function, inputs, attributes)
    elif builder.op_type not in READERS:
        if standard := standard_function(builder, inputs, attributes):
            results = _call(builder, standard.body, inputs, standard.arguments)
    elif model.broken.isdisjoint(scope.values.get(name) for name in outline.inputs):
        given, values = checked_arguments(READERS[builder.op_type], inputs, attributes)
        results = READERS[builder.op_type](builder, *given, **values)
    else:
        _look_for_faults(scope, attributes)
    results = (results,) if isinstance(results, str) else results
    if results is None or not model.broken.isdisjoint(results):
        scope.abandon(builder.outputs)
    else:
        _name_outputs(builder, results, start)


def _look_for_faults(scope: Scope, attributes: Attributes) -> None:
    """Go through the subgraphs of a node that follows a fault, so that one error lists theirs too."""
    for graph in (attribute.g for attribute in attributes.values() if attribute.type == AttributeProto.GRAPH):
        inner = scope.nested(nodes=[])
        inner.abandon(text(value.name) for value in (*graph.input, *graph.initializer))
        translate(inner, graph.node)


def _call(builder: Site, body: onnx.FunctionProto, inputs: Sequence[str], attributes: Attributes) -> Texts:
    """Translate a function's body in place."""
    if len(inputs) > len(body.input):
        raise ValueError(f"expected at most {len(body.input)} inputs, got {len(inputs)}")
    values = dict.fromkeys(map(text, body.input), "") | dict(zip(map(text, body.input), inputs))
    inner = builder.scope.nested(
        opsets={**builder.scope.opsets, **opsets_of(body.opset_import)},
        values=ChainMap(values),
        arguments={text(default.name): default for default in body.attribute_proto} | dict(attributes),
        prefix=f"{builder.label[NAME_TAIL]}/",
    )
    translate(inner, body.node)
    return tuple(inner.lookup(name) if wanted else "" for name, wanted in zip(body.output, builder.outputs))


def _name_outputs(builder: Site, results: Sequence[str], start: int) -> None:
    """Give the results the file's names: by renaming those made since `start`, else through an Identity."""
    scope, model = builder.scope, builder.model
    if any(builder.outputs[len(results) :]):
        raise ValueError(f"expected at most {len(results)} outputs, got {len(builder.outputs)}")
    made = {name for node in scope.nodes[start:] for name in node.outputs}
    names: dict[str, str] = {}
    for source, result in zip(builder.outputs, results):
        if source and result and result not in model.stored and result not in model.containers:
            if result not in made or result in names:
                result = builder.add("Identity", result)
            names[result] = scope.new_name(source)
            hint = model.hints[result]
            model.hints[names[result]] = hint if hint.rank is not None else Hint(hint.dtype, scope.ranks.get(source))
            if result in model.fixed:
                model.fixed.add(names[result])
        if source:
            scope.bind(source, names.get(result, result))
    scope.nodes[start:] = [node.renamed(names) for node in scope.nodes[start:]]
    model.producers.update((name, node) for node in scope.nodes[start:] for name in node.outputs)
