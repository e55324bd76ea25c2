"""The last resort for an op that Lite lacks: the primitives of its definition."""

from typing import Any

import jax

from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.graph import Node
from mstrain.ops.evaluate import apply
from mstrain.ops.training.gradient_nodes import forward_node
from mstrain.passes.forward_only import forward_only

_STAND_IN_SIZE = 97


def traced(w: Writing, node: Node) -> Values:
    """Read the op's JAX function as a graph, and lower that."""
    from mstrain.formats import jaxpr  # Every load of a .ms file imports this module.

    subject = f"gradient for {forward_node(node).op}" if node.op == "Gradient" else f"op like {node.op}"
    if node.op in w.tracing:
        raise Unwritable(f"Lite has no {subject}")
    w.fixed_attrs(node)
    operands = [name for name in dict.fromkeys(node.inputs) if name and w.value(name) is None]

    def function(_: None, *arrays: Any) -> list[Any]:
        given = dict(zip(operands, arrays))
        results = apply(node, [given.get(name, w.value(name)) if name else None for name in node.inputs])
        return list(results[: len(node.outputs)])

    # The trace leaves the first axis open. Any other that is dynamic is refused below, so no stand-in is written.
    shapes = [tuple(_STAND_IN_SIZE if size is None else size for size in w.shape(name)) for name in operands]
    try:
        examples = [jax.ShapeDtypeStruct(shape, w.dtype(name)) for shape, name in zip(shapes, operands)]
        graph = forward_only(jaxpr.read(function, None, examples).graph)
    except (ValueError, TypeError) as error:
        raise Unwritable(f"Lite has no {subject}") from error
    for spec, name in zip(graph.inputs, operands):
        w.sizes(name, [axis for axis, size in enumerate(spec.shape) if isinstance(size, int)])
    w.tracing.add(node.op)
    try:
        return w.inlined(graph, operands)
    except Unwritable as error:
        raise Unwritable(f"Lite has no {subject}") from error
    finally:
        w.tracing.remove(node.op)
