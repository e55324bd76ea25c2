"""The end of a training step becomes a few calls that overwrite the variables.

    ok = AllFinite(g, ...); w2, m2, v2 = Adam(w, g, ...); Commit(ok, w2, w); ...  ->  Update(ok; w, g, ...; ...)

An update that is not of this form is left to XLA, and then only committed by a kernel.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mstrain.graph import Graph, Node, TensorType
from mstrain.kernels.operators.updates import GRADIENT, RULES
from mstrain.kernels.parts.tensor_lists import MOST_TENSORS
from mstrain.ops import OPS, attributes
from mstrain.passes.fusion.plan import FusionBuilder

T = TypeVar("T")

_CHECKED_AT_ONCE = 1 << 17  # floats of a gradient that is checked as soon as it is made, while it is cached


class _Update(NamedTuple):
    rule: str
    attrs: tuple
    inputs: tuple[str, ...]
    commits: tuple[Node, ...]


def fuse_updates(graph: Graph) -> Graph:
    """Serve the check for non-finite values, and every update that it guards."""
    checks = [node for node in graph.nodes if node.op == "AllFinite"]
    if len(checks) != 1 or any(graph.types[name].dtype != np.float32 for name in checks[0].inputs):
        return graph
    (check,), plan = checks, FusionBuilder(graph)
    updates = _updates(graph, check)
    tables = {update: table for update in updates if (table := _sparse_gradient(graph, update, check))}
    replaced = {*tables.values(), *(commit for update in updates for commit in update.commits)}
    checked, waiting = {name: name for name in check.inputs if graph.types[name].size}, defaultdict(list)
    for name in checked:
        waiting[_origin(graph, name)].append(name)

    accepted, sparse = plan.value(()), {}
    for node in graph.nodes:
        if node is check:
            _append_check(plan, list(checked.values()), accepted)
            plan.keep(Node("Greater", (accepted, plan.writer.constant(np.float32(0))), check.outputs))
        elif node not in replaced:
            plan.keep(node)
            for name in node.outputs:
                if name in waiting and graph.types[name].size >= _CHECKED_AT_ONCE:
                    checked |= dict.fromkeys(waiting[name], _residue(plan, [name]))
        elif node.op != "Commit":
            sparse[node] = _append_row_sums(plan, node)
            checked |= dict.fromkeys(waiting[node.outputs[0]], sparse[node][1])

    # An assignment comes last, since an optimizer may read its variable.
    groups: dict[tuple, list[_Update]] = defaultdict(list)
    for update in updates:
        if update in tables:
            places, sums = sparse[tables[update]]
            inputs, attrs = (accepted, places, update.inputs[0], sums, *update.inputs[2:]), {"attrs": update.attrs}
            plan.keep(Node("KernelTableUpdate", inputs, _results([update]), {"rule": update.rule, **attrs}))
        else:
            groups[update.rule, update.attrs, tuple(map(bool, update.inputs))].append(update)
    for (rule, pairs, present), group in groups.items():
        for part in _batches(group):
            inputs = (accepted, *(name for update in part for name in update.inputs))
            plan.keep(
                Node("KernelUpdate", inputs, _results(part), {"rule": rule, "arity": len(present), "attrs": pairs})
            )
    return plan.finish()


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + MOST_TENSORS] for start in range(0, len(items), MOST_TENSORS))


def _results(updates: Sequence[_Update]) -> tuple[str, ...]:
    return tuple(commit.outputs[0] for update in updates for commit in update.commits)


def _origin(graph: Graph, name: str) -> str:
    """The value that `name` is a reshape of, or itself."""
    while (node := graph.producers.get(name)) and OPS[node.op].reshapes:
        name = node.inputs[0]
    return name


def _final_readers(graph: Graph, name: str) -> list[Node | None]:
    """The nodes that read a value or a reshape of it. None stands for the graph's caller."""
    readers: list[Node | None] = [None] if name in graph.results else []
    for node in graph.readers(name):
        readers += _final_readers(graph, node.outputs[0]) if OPS[node.op].reshapes else [node]
    return readers


def _updates(graph: Graph, check: Node) -> list[_Update]:
    """Optimizer nodes whose results are only committed, then the other commits."""
    commits = {
        node.inputs[2]: node
        for node in graph.readers(check.outputs[0])
        if node.op == "Commit"
        and graph.updates.get(node.inputs[2]) == node.outputs[0]
        and not graph.readers(node.outputs[0])
        and graph.types[node.inputs[2]].size
        and graph.types[node.inputs[1]].dtype == graph.types[node.inputs[2]].dtype
        and graph.types[node.inputs[2]].dtype.itemsize == 4
    }
    found = [update for node in graph.nodes if node.op in RULES and (update := _optimizer(graph, node, commits))]
    taken = {commit for update in found for commit in update.commits}
    for old, commit in commits.items():
        if commit not in taken and _origin(graph, commit.inputs[1]) not in graph.updates:
            found.append(_Update("Assign", (), (old, commit.inputs[1]), (commit,)))
    return found


def _optimizer(graph: Graph, node: Node, commits: dict[str, Node]) -> _Update | None:
    rule, inputs = RULES[node.op], [_origin(graph, name) if name else "" for name in node.inputs]
    state = [position for position in (*rule.state, rule.cleared) if position is not None and node.input(position)]
    if len(state) != len(node.outputs) or any(graph.types[name].dtype != np.float32 for name in node.reads):
        return None
    for position, result in zip(state, node.outputs):
        if inputs[position] not in commits or _final_readers(graph, result) != [commits[inputs[position]]]:
            return None
        if inputs.count(inputs[position]) > 1:
            return None
    if (
        len({graph.types[node.inputs[position]].shape for position in (GRADIENT, *state) if position != rule.cleared})
        > 1
    ):
        return None
    # An optimizer's result may be overwritten while another's gradient or scalar is still to be read.
    read = {name for position, name in enumerate(inputs) if position not in state}
    if any(
        graph.producers.get(_origin(graph, commits[name].inputs[1]), node).op in RULES for name in read & commits.keys()
    ):
        return None
    return _Update(node.op, tuple(attributes(node).items()), tuple(inputs), tuple(commits[inputs[p]] for p in state))


def _sparse_gradient(graph: Graph, update: _Update, check: Node) -> Node | None:
    """The sum by id that is the gradient, if most of its rows are zero and nothing else wants it."""
    node = graph.producers.get(update.inputs[GRADIENT])
    if update.rule == "Assign" or not node or node.op != "KernelSegmentSum":
        return None
    others = [reader for reader in _final_readers(graph, node.outputs[0]) if reader is not check]
    is_sparse = graph.types[node.outputs[0]].size > 2 * graph.types[node.inputs[0]].size
    return node if len(others) == 1 and is_sparse and node.outputs[0] in check.inputs else None


def _append_row_sums(plan: FusionBuilder, node: Node) -> tuple[str, str]:
    (x, ids), (count, *row) = zip(node.inputs, node.attrs["shapes"]), plan.shape(node.outputs[0])
    places, sums = plan.value((count,)), plan.value((plan.types[ids[0]].size, *row))
    plan.types[places] = TensorType((count,), np.dtype(np.int32))
    plan.call("KernelSumRows", [x, ids], [places, sums], count=count)
    return places, sums


def _residue(plan: FusionBuilder, names: Sequence[str]) -> str:
    """A float that is finite if all of `names` are."""
    plan.call("KernelCheckFinite", names, [residue := plan.value(())], yes=0.0, no=math.inf)
    return residue


def _append_check(plan: FusionBuilder, names: Sequence[str], accepted: str) -> None:
    names = list(dict.fromkeys(names)) or [plan.writer.constant(np.float32(0))]
    while len(names) > MOST_TENSORS:
        names = [_residue(plan, part) for part in _batches(names)]
    plan.call("KernelCheckFinite", names, [accepted], yes=1.0, no=0.0)
