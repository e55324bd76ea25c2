"""The last resort for an op that a format lacks: the primitives of its JAX function."""

from typing import Any

import jax

from mstrain.formats.decompositions.builder import SymbolicBuilder
from mstrain.graph import Node
from mstrain.ops.evaluate import apply
from mstrain.passes.forward_only import forward_only

_STAND_IN_SIZE = 97


def traced(builder: SymbolicBuilder, node: Node) -> list[str] | None:
    """Read the op's JAX function as a graph, and append that. None if it has a primitive that is no op."""
    from mstrain.formats import jaxpr  # Every load of a model imports this module.

    builder.fixed_attrs(node)
    operands = [name for name in dict.fromkeys(node.inputs) if name and builder.value(name) is None]

    def function(_: None, *arrays: Any) -> list[Any]:
        given = dict(zip(operands, arrays))
        results = apply(node, [given.get(name, builder.value(name)) if name else None for name in node.inputs])
        return list(results[: len(node.outputs)])

    # The trace leaves the first axis open. Any other that is dynamic is refused below, so no stand-in is written.
    shapes = [tuple(_STAND_IN_SIZE if size is None else size for size in builder.shape(name)) for name in operands]
    try:
        examples = [jax.ShapeDtypeStruct(shape, builder.dtype(name)) for shape, name in zip(shapes, operands)]
        graph = forward_only(jaxpr.read(function, None, examples).graph)
    except (ValueError, TypeError):
        return None
    for spec, name in zip(graph.inputs, operands):
        builder.sizes(name, [axis for axis, size in enumerate(spec.shape) if isinstance(size, int)])
    return builder.inlined(graph, operands)
