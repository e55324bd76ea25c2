"""Standard ops that ONNX itself defines by a function of other ops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import AttributeProto, defs, helper

from mstrain.formats.onnx.site import Site

# Its body works on sequences whose length only a run tells.
_NOT_EXPANDED = {"SequenceMap"}


class FunctionCall(NamedTuple):
    body: onnx.FunctionProto
    arguments: Mapping[str, AttributeProto]


def defining_schema(op_type: str, opset: int) -> defs.OpSchema | None:
    """The op's schema at `opset` if that has a function, or else its newest schema if that one has."""
    if op_type in _NOT_EXPANDED or not op_type.isidentifier() or not defs.has(op_type):
        return None
    versions = (opset, defs.onnx_opset_version())
    schemas = (defs.get_schema(op_type, version) for version in versions if defs.has(op_type, version))
    return next((s for s in schemas if s.has_function or s.has_context_dependent_function), None)  # type: ignore[attr-defined]


def standard_function(
    builder: Site, inputs: Sequence[str], attributes: Mapping[str, AttributeProto]
) -> FunctionCall | None:
    """The function of the node's op. An op that has none is noted as unsupported."""
    schema = defining_schema(builder.op_type, builder.opset)
    if schema is None:
        builder.model.unsupported.setdefault(builder.op_type, []).append(builder.label)
        return None
    if not builder.model.broken.isdisjoint(inputs):
        return None
    defaults = {key: each.default_value for key, each in schema.attributes.items() if each.default_value.name}
    arguments = defaults | dict(attributes)
    node = helper.make_node(
        builder.op_type,
        [name and f"x{i}" for i, name in enumerate(inputs)],
        [name and f"y{i}" for i, name in enumerate(builder.outputs)],
    )
    node.attribute.extend(arguments.values())
    for attribute, key in zip(node.attribute, arguments):
        attribute.name = key
    # The functions are built by C++ code that trusts the node to fit its schema.
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": schema.since_version}
    if not schema.deprecated:
        onnx.checker.check_node(node, context)
    return FunctionCall(_body(builder, schema, node, inputs), arguments)


def _body(builder: Site, schema: defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[str]) -> onnx.FunctionProto:
    if schema.has_function:  # type: ignore[attr-defined]
        return schema.function_body
    types = [onnx.TypeProto() for _ in inputs]
    for kind, name in zip(types, inputs):
        if name:
            dtype, rank = builder.hint(name)
            shape: Sequence[int | None] | None = None if rank is None else [None] * rank
            if name in builder.model.stored:
                shape = builder.model.stored[name].shape
            kind.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape))
    data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        min(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
        node.SerializeToString(),
        [kind.SerializeToString() for kind in types],
    )
    body = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise ValueError("ONNX defines no function for these attributes and input types")
    return body
