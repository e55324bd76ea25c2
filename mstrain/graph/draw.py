"""Drawing a graph as Graphviz text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mstrain.graph.core import Graph, Node, Ref
from mstrain.graph.tensors import Quantized

_LONGEST_LINE = 120
# Graphviz reads backslash escapes and HTML entities inside a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(graph: Graph, defaults: Mapping[str, Mapping[str, Any]] | None = None) -> str:
    """The graph in Graphviz's DOT language: a box for each node, and on each edge its value's name, dtype and shape.

    Computed values have a dtype and shape once the graph is specialised. Subgraphs are drawn as clusters, and a
    variable's update as a dashed edge back to it.

    Args:
        graph: What to draw.
        defaults: By op, the attributes to show for a node that does not give its own, such as its layouts.
    """
    lines = _statements(graph, "n", defaults or {})
    return "\n".join(["digraph model {", "  node [shape=box]", *(f"  {line}" for line in lines), "}", ""])


def _statements(graph: Graph, prefix: str, defaults: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    sources: dict[str, str] = {}
    for index, spec in enumerate(graph.inputs):
        sources[spec.name] = f"{prefix}i{index}"
        yield f"{sources[spec.name]} [shape=ellipse, label={_label(spec.name, _type_text(spec.dtype, spec.shape))}]"
    for index, (name, tensor) in enumerate(graph.tensors.items()):
        sources[name] = f"{prefix}t{index}"
        dtype = tensor.values.dtype if isinstance(tensor, Quantized) else tensor.dtype
        style = "filled" if name in graph.variables else "dotted"
        yield f"{sources[name]} [shape=note, style={style}, label={_label(name, _type_text(dtype, tensor.shape))}]"

    def edge(name: str, target: str, style: str = "solid") -> str:
        # Inputs and stored tensors have their names and types in their own boxes.
        lines = [name] if name in graph.producers else []
        if lines and (kind := graph.types.get(name)):
            lines.append(_type_text(kind.dtype, kind.shape))
        return f"{sources[name]} -> {target} [style={style}, label={_label(*lines)}]"

    for index, node in enumerate(graph.nodes):
        box = f"{prefix}n{index}"
        yield f"{box} [label={_label(*_description(node, defaults.get(node.op, {})))}]"
        yield from (edge(name, box) for name in node.reads)
        sources.update(dict.fromkeys(node.outputs, box))
        for number, (key, value) in enumerate(node.attrs.items()):
            if isinstance(value, Graph):
                yield f"subgraph cluster_{box}s{number} {{"
                yield f"  label={_label(f'{key} of {node}')}"
                yield from (f"  {line}" for line in _statements(value, f"{box}s{number}", defaults))
                yield "}"
    for index, name in enumerate(graph.outputs):
        yield f"{prefix}o{index} [shape=ellipse, peripheries=2, label={_label(name)}]"
        yield edge(name, f"{prefix}o{index}")
    yield from (edge(value, sources[variable], "dashed") for variable, value in graph.updates.items())


def _description(node: Node, defaults: Mapping[str, Any]) -> list[str]:
    attrs = {key: value for key, value in {**defaults, **node.attrs}.items() if not isinstance(value, Graph)}
    settings = (f"{key}={value.name if isinstance(value, Ref) else value}" for key, value in attrs.items())
    return [node.op, *filter(None, [node.name]), *settings]


def _type_text(dtype: Any, shape: Sequence[int | str | None]) -> str:
    return f"{np.dtype(dtype)}[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _label(*lines: str) -> str:
    """A quoted label in which every character stands for itself."""
    shortened = (line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..." for line in lines)
    printable = ("".join(char if char.isprintable() else repr(char)[1:-1] for char in line) for line in shortened)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in printable) + '"'
