"""The types of one node's outputs, where its inputs or attributes depend on dynamic sizes.

An op's shape rule gives them if it has one. Any other op's own function is traced with JAX's symbolic dimensions.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.graph import Node, TensorType
from mstrain.graph.symbolic import Constraints, Dim, SymbolicSize, SymbolicType, UndecidedError
from mstrain.ops import OPS
from mstrain.ops.registry import NO_AXIS_MAP, SHAPE_RULES, declared_types
from mstrain.ops.shapes import as_ints
from mstrain.passes.rewriter import output_types, traced_outputs

Inputs = Sequence[SymbolicType | None]
Signature = tuple[tuple[tuple[int | str, ...], np.dtype] | None, ...]
"""The shape and dtype of each input, with a short name for each distinct dynamic size."""

_AXES = ("axis", "axes", "perm")


def dynamic_types(
    constraints: Constraints, node: Node, inputs: Inputs, attributes: Callable[[], Mapping[str, Any]]
) -> Sequence[SymbolicType]:
    """`attributes` gives those of the node, with symbolic sizes in place of `Ref`s."""
    definition = OPS[node.op]
    if node.op == "TripCount":
        return [SymbolicType((), np.dtype(np.int32), np.array(constraints.unknown(), object))]
    attrs = None
    with contextlib.suppress(UndecidedError):
        attrs = attributes()
        if node.refs and not all(isinstance(x, int) for key in _AXES for x in as_ints(attrs.get(key, ()))):
            raise UndecidedError("its axes are not known")
        inputs = _with_image_ranks(constraints, node, inputs, attrs)
        if node.op in SHAPE_RULES:
            return definition.in_layouts(functools.partial(SHAPE_RULES[node.op], constraints), inputs, attrs)
        if definition.elementwise:
            shape = constraints.broadcast(*(kind.shape for kind in inputs if kind))
            return [SymbolicType(shape, dtype) for dtype in _elementwise_dtypes(node, inputs)]
        return _traced(constraints, node, inputs, attrs)
    return _without_sizes(constraints, node, inputs, attrs)


def _with_image_ranks(constraints: Constraints, node: Node, inputs: Inputs, attrs: Mapping[str, Any]) -> Inputs:
    """An image has the rank that its filter or window says, whatever else is unknown of it."""
    definition, image = OPS[node.op], inputs[0] if inputs else None
    if not definition.images or image is None or image.dims is not None:
        return inputs
    filters = [kind for position in definition.filters if (kind := inputs[position])]
    if not filters and "window" not in attrs:
        return inputs
    rank = filters[0].ndim if filters else len(attrs["window"]) + 2
    return [image.with_shape(constraints.unknown() for _ in range(rank)), *inputs[1:]]


def _elementwise_dtypes(node: Node, inputs: Inputs) -> list[np.dtype | None]:
    if node.refs or any(kind and kind.known_dtype is None for kind in inputs):
        return [None] * len(node.outputs)
    scalars = tuple(kind and TensorType((), kind.dtype) for kind in inputs)
    return [kind.dtype for kind in output_types(node, scalars, {})]


def _named(value: Any, names: dict[Dim, str]) -> Any:
    """`value` with a short name for each dynamic size. `names` gains those that it lacks."""
    if isinstance(value, tuple):
        return tuple(_named(part, names) for part in value)
    return names.setdefault(value, f"size{len(names)}") if isinstance(value, SymbolicSize) else value


def _traced(constraints: Constraints, node: Node, inputs: Inputs, attrs: Mapping[str, Any]) -> list[SymbolicType]:
    names: dict[Dim, str] = {}
    signature = tuple(kind and (_named(kind.shape, names), kind.dtype) for kind in inputs)
    given = {key: attrs[key] for key in node.attrs}
    if node.refs and _has_unknown(tuple(given.values())):
        raise UndecidedError("an attribute is not known")
    spelt = tuple((key, _named(value, names)) for key, value in given.items())
    found = _traced_shapes(node.op, signature, spelt, tuple(names.values()), repr(spelt))
    if found is None:
        raise UndecidedError("JAX cannot trace it with symbolic dimensions")
    sizes = {name: dim for dim, name in names.items()}

    def parsed(text: str) -> Dim:
        """The text is JAX's only public view of an expression. Ops that make more than products have rules."""
        factors = [factor.partition("^") for factor in text.split("*")]
        if not all((base.isdigit() or base in sizes) and (power or "1").isdigit() for base, _, power in factors):
            return constraints.unknown((text, tuple(names)))
        return math.prod(sizes.get(base) or int(base) for base, _, power in factors for _ in range(int(power or 1)))

    return [SymbolicType(tuple(map(parsed, shape)), dtype) for shape, dtype in found]


def _has_unknown(value: Any) -> bool:
    return any(map(_has_unknown, value)) if isinstance(value, tuple) else value is None


def _with_sizes(value: Any, sizes: Mapping[str, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_with_sizes(part, sizes) for part in value)
    return sizes.get(value, value) if isinstance(value, str) else value


@functools.lru_cache(maxsize=1024)
def _traced_shapes(
    op: str, signature: Signature, attrs: tuple, names: tuple[str, ...], spelling: str
) -> list[tuple[tuple[str, ...], np.dtype]] | None:
    """`spelling` keeps apart attributes that compare equal, such as 1 and 1.0."""
    sizes = dict(zip(names, jax.export.symbolic_shape(", ".join(names))))
    node = Node(op, (), (), {key: _with_sizes(value, sizes) for key, value in attrs})
    try:
        results = traced_outputs(node, [kind and (_with_sizes(kind[0], sizes), kind[1]) for kind in signature], {})
    except Exception:
        # JAX gives up with exceptions of every kind, and that does not show that the node cannot run.
        return None
    return [(tuple(map(str, result.shape)), np.dtype(result.dtype)) for result in results]


def _without_sizes(
    constraints: Constraints, node: Node, inputs: Inputs, attrs: Mapping[str, Any] | None
) -> Sequence[SymbolicType]:
    """What the op declares whatever the sizes are: its dtypes, and its rank if those of its inputs are known."""
    definition = OPS[node.op]
    if definition.elementwise:
        return [SymbolicType(None, dtype) for dtype in _elementwise_dtypes(node, inputs)]
    mixes_dtypes = len({kind.known_dtype for kind in inputs if kind}) > 1
    if definition.axes is NO_AXIS_MAP or (mixes_dtypes and (definition.product or node.op == "Concat")):
        return [SymbolicType()] * len(node.outputs)
    dtypes = [kind.known_dtype if kind else None for kind in inputs]
    shapes = [kind.dims if kind else () for kind in inputs]
    declared = declared_types(node.replace(attrs=attrs or node.attrs), dtypes, [len(dims or ()) for dims in shapes])
    if not definition.shape_only and (attrs is None or None in shapes):
        return [SymbolicType(None, dtype) for dtype, _ in declared]
    return [
        SymbolicType(None if rank is None else tuple(constraints.unknown() for _ in range(rank)), dtype)
        for dtype, rank in declared
    ]
