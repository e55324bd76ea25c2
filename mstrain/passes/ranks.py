"""Giving one rank to values whose rank seems to depend on a dynamic size."""

from collections.abc import Iterator, Sequence

from mstrain.graph import Graph, Node
from mstrain.graph.symbolic import Dims
from mstrain.ops.shapes import squeezed_axes
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.analysis.sizes import Sizes, infer_sizes
from mstrain.passes.branches import with_inlined_branches

_MOST_BRANCHES = 16

Path = tuple[tuple[tuple[str, ...], str], ...]
"""The way to a subgraph: the outputs of each node around it, and the attribute of that node to go into."""


def with_known_ranks(graph: Graph) -> Graph:
    """The graph after both of the passes here, for a writer that needs the rank of every value."""
    graph = without_dead_ends(graph)
    return with_squeezed_axes(graph)[0] if any(map(_squeezes_any_axis, graph.nodes)) else graph


def with_squeezed_axes(graph: Graph, shapes: Sequence[Sequence[int | str | None]] | None = None) -> tuple[Graph, Sizes]:
    """The graph in which a Squeeze without axes spares the dynamic ones, even at the size 1, and its analysis.

    x[batch, tokens, 1] -> Squeeze()  ->  x[batch, tokens, 1] -> Squeeze(axes=2)
    """
    while True:
        sizes, explicit = infer_sizes(graph, shapes), {}
        for node in filter(_squeezes_any_axis, graph.nodes):
            before, after = sizes[node.inputs[0]].dims, sizes[node.outputs[0]].dims
            if before is not None and after is None:
                explicit[node] = with_explicit_axes(node, before)
        if not explicit:
            return graph, sizes
        graph = graph.replace(nodes=tuple(explicit.get(node, node) for node in graph.nodes))


def _squeezes_any_axis(node: Node) -> bool:
    return node.op == "Squeeze" and node.attrs.get("axes", ()) == ()


def with_explicit_axes(squeeze: Node, shape: Dims) -> Node:
    """A Squeeze that takes from any operand the axes that `squeeze` is sure to take from one of `shape`."""
    axes = squeezed_axes(squeeze.attrs, shape)
    return squeeze.replace(attrs={"axes": axes}) if axes else squeeze.replace(op="Identity", attrs={})


def without_dead_ends(graph: Graph) -> Graph:
    """Replace an If on shapes by one of its branches, where the other gives a rank that later nodes cannot take.

        If(Equal(frames, 1), Squeeze(x, axes=2), x) -> LSTM  ->  Squeeze(x, axes=2) -> LSTM

    PyTorch writes such an If for `x.squeeze(2)` on a dynamic axis, and behind it no rank is known. The result is the
    same for all inputs that the graph runs on. An If stays if the model may run either way.
    """
    tried: set[tuple[Path, tuple[str, ...]]] = set()
    while any(node.op == "If" for node in graph.nodes) and len(tried) < _MOST_BRANCHES:
        open_ranks = _open_ranks(graph, infer_sizes(graph), ())
        if not (place := next((place for place in open_ranks if place not in tried), None)):
            break
        tried.add(place)
        variants = (_taking(graph, *place, key) for key in ("then_branch", "else_branch"))
        possible = [variant for variant in variants if not _inside(variant, place[0]).faults]
        if len(possible) == 1:
            graph = possible[0]
    return graph


def _open_ranks(graph: Graph, sizes: Sizes, path: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Where each If lies that shapes alone decide, and that gives a value of no known rank."""
    data = dependents(graph, (*graph.input_names, *graph.variables))
    for node in graph.nodes:
        if node.op == "If" and all(sizes[name].known_dtype is not None for name in node.inputs):
            for key in ("then_branch", "else_branch"):
                yield from _open_ranks(node.attrs[key], sizes.inside(node, key), (*path, (node.outputs, key)))
            if node.inputs[0] not in data and any(sizes[name].dims is None for name in node.outputs if name):
                yield path, node.outputs


def _node_giving(graph: Graph, outputs: Sequence[str]) -> Node:
    return graph.producers[next(filter(None, outputs))]


def _inside(graph: Graph, path: Path) -> Sizes:
    sizes = infer_sizes(graph)
    for outputs, key in path:
        node = _node_giving(graph, outputs)
        graph, sizes = node.attrs[key], sizes.inside(node, key)
    return sizes


def _taking(graph: Graph, path: Path, outputs: tuple[str, ...], branch: str) -> Graph:
    """`graph` with the If that gives `outputs`, in the subgraph at `path`, replaced by its `branch`."""
    if not path:
        return with_inlined_branches(graph, {_node_giving(graph, outputs): branch})
    target, key = _node_giving(graph, path[0][0]), path[0][1]
    changed = target.replace(attrs={**target.attrs, key: _taking(target.attrs[key], path[1:], outputs, branch)})
    return graph.replace(nodes=tuple(changed if node is target else node for node in graph.nodes))
