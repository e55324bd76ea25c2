"""The table of readers. A reader's signature is its op's schema."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import onnx
from onnx import AttributeProto, helper

from mstrain.formats.onnx.names import without_absent_tail
from mstrain.formats.onnx.protos import text
from mstrain.graph.registry import Registry
from mstrain.graph.windows import Ints

F = TypeVar("F", bound=Callable[..., Any])
Floats = tuple[float, ...]
Texts = tuple[str, ...]

READERS = Registry[Callable[..., Any]]()
"""By op type, with the domain before it if it is not ONNX's own."""
reader = READERS.register
"""Register a function that takes a `Site`, the inputs' names and the attributes, and returns the outputs' names.

Its signature is the op's schema: an attribute that it does not name, or of another type, is refused.
"""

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


def checked_arguments(
    read: Callable[..., Any], inputs: Sequence[str], attributes: Mapping[str, AttributeProto]
) -> tuple[list[str], dict[str, Any]]:
    """A node's inputs and attributes as `read` takes them, provided that they fit its signature."""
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
    given = list(without_absent_tail(inputs))
    if len(given) < required or not all(given[:required]):
        raise ValueError(f"expected at least {required} inputs, got {sum(map(bool, given[:required]))}")
    signature.bind(None, *given, **values)
    return given, values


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
