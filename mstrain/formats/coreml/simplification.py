"""Replacing the nodes that Core ML has no layers for by plainer ones."""

from collections.abc import Callable, Sequence

from mstrain.formats.decompositions.loops import USUAL_GATES, recurrent_as_scans, scan_operands, unrolled_scan
from mstrain.formats.decompositions.windows import conv_by_planes, pool_by_slices
from mstrain.graph import Builder, Graph, Node
from mstrain.graph.symbolic import is_static
from mstrain.ops import attributes
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.analysis.sizes import Sizes, infer_sizes

MOST_NODES = 20_000
"""A graph is not written out beyond this size."""
BRANCHES = ("then_branch", "else_branch")
_NODES_IN_A_CELL = 16

Replace = Callable[[Builder, Node, int], Sequence[str] | None]
"""Adds at most about so many nodes in the place of one, and gives their results; or gives None to keep it."""


def simplified(graph: Graph) -> tuple[Graph, Sizes]:
    """The graph once there is no replacement left to make, and its analysis.

    An If becomes its branch if only that one can be taken, and computes both and picks if both always run. A Scan or a
    recurrent layer of a fixed length becomes a copy of its body for each step. Dilated pools and windows over three axes
    become slices.
    """
    while True:
        sizes = infer_sizes(graph)
        plainer = graph if sizes.faults else _rewritten(graph, _replacements(graph, sizes))
        if plainer is graph:
            return graph, sizes
        graph = plainer


def with_first_branches(graph: Graph) -> Graph:
    """One way through a simplified graph. It serves to find inputs that the graph runs on."""

    def first(b: Builder, node: Node, room: int) -> Sequence[str] | None:
        return b.inline(node.attrs[BRANCHES[0]], node.inputs[1:]) if node.op == "If" else None

    graph = graph.replace(outputs=tuple(graph.producers))
    while (plainer := _rewritten(graph, first)) is not graph:
        graph = simplified(plainer)[0]
    return graph


def _rewritten(graph: Graph, replace: Replace) -> Graph:
    """`graph` itself if nothing is replaced."""
    b = Builder.rewriting(graph)
    for position, node in enumerate(graph.nodes):
        results = replace(b, node, MOST_NODES - len(b.nodes) - (len(graph.nodes) - position))
        if results is None:
            b.append(node)
        else:
            b.nodes.extend(Node("Identity", (x,), (name,)) for x, name in zip(results, node.outputs) if name)
    nodes = tuple(b.nodes)
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes, tensors=b.tensors).pruned()


def _replacements(graph: Graph, sizes: Sizes) -> Replace:
    data = dependents(graph, graph.input_names)

    def replace(b: Builder, node: Node, room: int) -> Sequence[str] | None:
        if node.op == "If":
            return _branch(b, node, sizes, data)
        replacer = _REPLACERS.get(node.op)
        if replacer is None or any(sizes[name].dims is None for name in node.inputs if name):
            return None
        return replacer(b, sizes.resolved(node), sizes, room)

    return replace


def _branch(b: Builder, node: Node, sizes: Sizes, data: set[str]) -> Sequence[str] | None:
    condition, *operands = node.inputs
    if (truth := sizes.constant(condition)) is not None:
        return b.inline(node.attrs[BRANCHES[not truth.any()]], operands)
    possible = [key for key in BRANCHES if not sizes.inside(node, key).faults]
    if len(possible) == 1:
        return b.inline(node.attrs[possible[0]], operands)
    if condition not in data or not all(_always_runs(node, key, sizes) for key in BRANCHES):
        return None
    choice = b.add("Reshape", condition, shape=())
    return [b.add("Where", choice, *pair) for pair in zip(*(b.inline(node.attrs[key], operands) for key in BRANCHES))]


def _always_runs(node: Node, key: str, sizes: Sizes) -> bool:
    """Whether a branch suits the inputs that do not take it too, and gives the shapes of the If's own results."""
    branch, inner = node.attrs[key], sizes.inside(node, key)
    # The condition may be what keeps an index in range, or a loop finite.
    if any(step.subgraphs or step.op.startswith(("Gather", "Scatter")) for step in branch.nodes):
        return False
    # Only a batch may be dynamic, and it must be the same in all that the branch takes, computes and gives.
    shapes = [sizes[name].dims for name in (*node.inputs[1:], *node.outputs) if name]
    shapes += [inner[name].dims for name in (*branch.input_names, *branch.producers)]
    if any(shape is None or not is_static(*shape[1:]) for shape in shapes):
        return False
    is_as_given = all(inner[own].dims == sizes[outer].dims for own, outer in zip(branch.input_names, node.inputs[1:]))
    return is_as_given and len({shape[0] for shape in shapes if shape and not is_static(shape[0])}) <= 1


def _scan(b: Builder, node: Node, sizes: Sizes, room: int) -> Sequence[str] | None:
    attrs, (_, sequences, _) = attributes(node), scan_operands(node)
    length = sizes.shape(sequences[0])[0] if sequences else attrs["length"]
    nodes_in_a_step = len(attrs["body"].nodes) + len(node.inputs) + len(node.outputs)
    return unrolled_scan(b, node, length) if isinstance(length, int) and 0 < length * nodes_in_a_step <= room else None


def _recurrent(b: Builder, node: Node, sizes: Sizes, room: int) -> Sequence[str] | None:
    length, (directions, rows, hidden) = sizes.shape(node.inputs[0])[0], sizes.shape(node.inputs[2])
    if not (length and directions and rows and hidden) or length * directions * _NODES_IN_A_CELL > room:
        return None
    return recurrent_as_scans(b, node, (directions, rows, hidden), length)


def _window(b: Builder, node: Node, sizes: Sizes, room: int) -> Sequence[str] | None:
    shape, result = sizes.shape(node.inputs[0]), None
    if node.refs or len(shape) > 5 or str(sizes[node.inputs[0]].known_dtype) != "float32":
        return None
    if node.op in ("Conv", "ConvTranspose"):
        result = conv_by_planes(b, node, shape, sizes.shape(node.inputs[1])) if len(shape) == 5 else None
    elif len(shape) == 5 or max(attributes(node)["dilations"], default=1) > 1:
        result = pool_by_slices(b, node, shape)
    return None if result is None else [result]


_REPLACERS = (
    {"Scan": _scan}
    | dict.fromkeys(USUAL_GATES, _recurrent)
    | dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AvgPool"), _window)
)
