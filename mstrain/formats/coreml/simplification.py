"""Leaving only ops that Core ML has layers for, and as few branches as possible."""

import functools
from collections.abc import Sequence

from mstrain.formats.coreml.table import WRITERS
from mstrain.formats.legalize import legalize
from mstrain.graph import Builder, Graph, Node, substituted
from mstrain.graph.symbolic import is_static
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.analysis.sizes import Sizes, infer_sizes
from mstrain.passes.branches import with_inlined_branches

BRANCHES = ("then_branch", "else_branch")


def simplified(graph: Graph) -> tuple[Graph, Sizes, dict[Node, str]]:
    """The legalised graph, its analysis, and the reason for each node that is left without layers.

    An If becomes its branch if only that one can be taken, and computes both and picks if both always run.
    """
    sizes = infer_sizes(graph)
    if sizes.faults:
        return graph, sizes, {}
    plainer = substituted(graph, functools.partial(_branch, sizes=sizes, data=dependents(graph, graph.input_names)))
    if plainer is not graph:
        return simplified(plainer.pruned())
    # What follows from stored values alone is computed before any layer is written.
    of_weights = graph.producers.keys() - graph.descendants(graph.input_names)
    plainer, reasons = legalize(graph, WRITERS, sizes, kept=of_weights)
    # A loop that has been written out may hold branches, and more is known of its results.
    before, after = ({node.outputs for node in each.nodes if node.subgraphs} for each in (graph, plainer))
    return (plainer, sizes, reasons) if before == after else simplified(plainer)


def with_first_branches(graph: Graph) -> Graph:
    """One way through a simplified graph. It serves to find inputs that the graph runs on."""
    graph = graph.replace(outputs=tuple(graph.producers))
    while taken := {node: BRANCHES[0] for node in graph.nodes if node.op == "If"}:
        graph = simplified(with_inlined_branches(graph, taken).pruned())[0]
    return graph


def _branch(builder: Builder, node: Node, sizes: Sizes, data: set[str]) -> Sequence[str] | None:
    if node.op != "If":
        return None
    condition, *operands = node.inputs
    if (truth := sizes.constant(condition)) is not None:
        return builder.inline(node.attrs["then_branch" if truth.any() else "else_branch"], operands)
    possible = [key for key in BRANCHES if not sizes.inside(node, key).faults]
    if len(possible) == 1:
        return builder.inline(node.attrs[possible[0]], operands)
    if condition not in data or not all(_always_runs(node, key, sizes) for key in BRANCHES):
        return None
    choice = builder.add("Reshape", condition, shape=())
    sides = [builder.inline(node.attrs[key], operands) for key in BRANCHES]
    return [builder.add("Where", choice, *pair) for pair in zip(*sides)]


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
