"""The end of a training step becomes a few calls that overwrite the variables.

    ok = AllFinite(g, ...); w2, m2, v2 = Adam(w, g, ...); Commit(ok, w2, w); ...  ->  Update(ok; w, g, ...; ...)

The calls compute every optimizer node and elementwise node whose results are only committed. So what an optimizer does
to a gradient before its rule, or to a weight after it, costs no further pass over memory.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mstrain.graph import Graph, Node, TensorType
from mstrain.kernels import terms
from mstrain.kernels.operators.updates import UpdateRule
from mstrain.kernels.parts.tensor_lists import MOST_TENSORS
from mstrain.kernels.terms import Formula, Operand
from mstrain.ops import OPS
from mstrain.ops.formulas import formula_of
from mstrain.ops.registry import state_inputs
from mstrain.passes.fusion.plan import FusionBuilder, all_floats

T = TypeVar("T")

_CHECKED_AT_ONCE = 1 << 17  # floats of a gradient that is checked as soon as it is made, while it is cached


class _Update(NamedTuple):
    """Commits that one loop over `size` elements computes. Their variables are the first operands."""

    commits: tuple[Node, ...]
    rule: UpdateRule
    operands: tuple[str, ...]
    size: int


def fuse_updates(graph: Graph) -> Graph:
    """Give kernels the check for non-finite values, and every update that it guards."""
    checks = [node for node in graph.nodes if node.op == "AllFinite"]
    if len(checks) != 1 or any(graph.types[name].dtype != np.float32 for name in checks[0].inputs):
        return graph
    (check,), builder = checks, FusionBuilder(graph)
    finder = _UpdateFinder(graph, check)
    updates = finder.updates()
    tables = {update: table for update in updates if (table := finder.sparse_gradient(update))}
    replaced = {*tables.values(), *(commit for update in updates for commit in update.commits)}
    checked, waiting = {name: name for name in check.inputs if graph.types[name].size}, defaultdict(list)
    for name in checked:
        waiting[_origin(graph, name)].append(name)

    accepted, sparse = builder.value(()), {}
    for node in graph.nodes:
        if node is check:
            _append_check(builder, list(checked.values()), accepted)
            builder.keep(Node("Greater", (accepted, builder.writer.constant(np.float32(0))), check.outputs))
        elif node not in replaced:
            builder.keep(node)
            for name in node.outputs:
                if name in waiting and graph.types[name].size >= _CHECKED_AT_ONCE:
                    checked |= dict.fromkeys(waiting[name], _residue(builder, [name]))
        elif node.op != "Commit":
            sparse[node] = _append_row_sums(builder, node)
            checked |= dict.fromkeys(waiting[node.outputs[0]], sparse[node][1])

    for update, table in tables.items():
        places, sums = sparse[table]
        operands, position = list(update.operands), update.operands.index(table.outputs[0])
        operands[position] = sums
        attrs = {"rule": update.rule, "sums": position}
        builder.keep(Node("KernelTableUpdate", (accepted, places, *operands), _results([update]), attrs))
    for group in _groups(updates):
        for part in _batches([update for update in group if update not in tables]):
            operands = [name for update in part for name in update.operands]
            attrs = {"rule": part[0].rule, "sizes": tuple(update.size for update in part)}
            builder.keep(Node("KernelUpdate", (accepted, *operands), _results(part), attrs))
    return builder.finish()


def _groups(updates: Sequence[_Update]) -> list[list[_Update]]:
    """The updates by rule. Those whose variables another reads come last, or the schedule would have to copy these."""
    read = {name for update in updates for name in update.operands[len(update.commits) :]}
    groups = defaultdict(list)
    for update in updates:
        is_read = not read.isdisjoint(update.operands[: len(update.commits)])
        groups[is_read, update.rule].append(update)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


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


def _node_formulas(node: Node) -> tuple[Formula | None, ...]:
    """Each output of a node on floats, in terms of its inputs."""
    return _op_formulas(node.op, tuple(node.attrs.items()), tuple(map(bool, node.inputs)), len(node.outputs))


# A step has the same few nodes for each of its weights, so their formulas are cached.
@functools.lru_cache(maxsize=256)
def _op_formulas(op: str, attrs: tuple, present: tuple[bool, ...], count: int) -> tuple[Formula | None, ...]:
    operands = [Operand(index) if is_present else None for index, is_present in enumerate(present)]
    dtypes = tuple(np.dtype(np.float32) if is_present else None for is_present in present)
    return tuple(formula_of(Node(op, (), (), dict(attrs)), operands, dtypes, output) for output in range(count))


@functools.lru_cache(maxsize=256)
def _operands_read(formula: Formula) -> set[int]:
    return {part.index for part in terms.parts(formula) if isinstance(part, Operand)}


_substituted = functools.lru_cache(maxsize=256)(terms.substituted)


class _UpdateFinder:
    """Finds the commits that a check guards, and the nodes that are computed along with them."""

    def __init__(self, graph: Graph, check: Node) -> None:
        self.graph, self.check = graph, check
        self.commits = [node for node in graph.readers(check.outputs[0]) if self._is_final_commit(node)]
        # A union-find forest of the commits and the fused nodes, with a tree for each update.
        self._parents = {commit: commit for commit in self.commits}
        for node in reversed(graph.nodes):
            if (OPS[node.op].elementwise or OPS[node.op].is_optimizer) and node not in self._parents:
                self._fuse(node)

    def _is_final_commit(self, node: Node) -> bool:
        graph = self.graph
        if node.op != "Commit" or graph.updates.get(node.inputs[2]) != node.outputs[0]:
            return False
        new, old = (graph.types[name] for name in node.inputs[1:])
        is_word = new.dtype == old.dtype and old.dtype.itemsize == 4
        return is_word and old.size > 0 and not graph.readers(node.outputs[0])

    def _root(self, node: Node) -> Node:
        while self._parents[node] is not node:
            node = self._parents[node]
        return node

    def _is_scalar(self, node: Node, position: int) -> bool:
        """Whether all elements of a node's result use the first element of that input."""
        definition, types = OPS[node.op], self.graph.types
        if definition.is_optimizer:
            return definition.input_names[position] in definition.scalars
        return types[node.inputs[position]].size == 1 < types[node.outputs[0]].size

    def _scalar_state(self, name: str) -> str | None:
        """If a value is an optimizer node's result of which only the first element is new, the value that it follows."""
        node = self.graph.producers.get(name)
        if not node or not OPS[node.op].is_optimizer:
            return None
        role, old = list(state_inputs(node).items())[node.outputs.index(name)]
        return _origin(self.graph, old) if role in OPS[node.op].scalars else None

    def _can_compute(self, node: Node) -> bool:
        types = self.graph.types
        if not all(node.outputs) or not all_floats(self.graph, *node.inputs, *node.outputs):
            return False
        tensors = [name for position, name in enumerate(node.inputs) if name and not self._is_scalar(node, position)]
        is_broadcast = any(types[name].size != types[node.outputs[0]].size for name in tensors)
        return not is_broadcast and None not in _node_formulas(node)

    def _takes_elements(self, reader: Node | None, name: str) -> bool:
        """Whether `reader` is part of an update, and reads the value element by element."""
        if reader not in self._parents:
            return False
        if old := self._scalar_state(name):
            return reader.op == "Commit" and reader.inputs[2] == old
        positions = (i for i, value in enumerate(reader.inputs) if _origin(self.graph, value) == name)
        return reader.op == "Commit" or not any(self._is_scalar(reader, position) for position in positions)

    def _fuse(self, node: Node) -> None:
        """Join a node to the updates that read it, if nothing else does."""
        uses = [(reader, name) for name in node.outputs for reader in _final_readers(self.graph, name)]
        if not uses or not all(self._takes_elements(*use) for use in uses) or not self._can_compute(node):
            return
        self._parents[node] = node
        for reader, name in uses:
            # The commit of a scalar state is an update of its own, over one element.
            if reader and not self._scalar_state(name):
                self._parents[self._root(reader)] = self._root(node)

    def updates(self) -> list[_Update]:
        trees = defaultdict(list)
        for commit in self.commits:
            trees[self._root(commit)].append(commit)
        return [self._update(commits) for commits in trees.values()]

    def _update(self, commits: Sequence[Node]) -> _Update:
        graph = self.graph
        variables, results = ([commit.inputs[position] for commit in commits] for position in (2, 1))
        size, first = graph.types[variables[0]].size, _origin(graph, results[0])
        if graph.producers.get(first) in self._parents and self._scalar_state(first):
            size = 1
        operands = {(name, False): Operand(index) for index, name in enumerate(variables)}

        @functools.cache
        def formula(name: str, is_scalar: bool) -> Formula:
            name = _origin(graph, name)
            node = graph.producers.get(name)
            if node not in self._parents:
                # A variable of one element needs no second operand to be read as a scalar.
                is_scalar = is_scalar and not (size == 1 and name in variables)
                return operands.setdefault((name, is_scalar), Operand(len(operands)))
            result = _node_formulas(node)[node.outputs.index(name)]
            inputs = [
                formula(value, self._is_scalar(node, position)) if position in _operands_read(result) else None
                for position, value in enumerate(node.inputs)
            ]
            return _substituted(result, tuple(inputs))

        formulas = tuple(formula(name, False) for name in results)
        rule = UpdateRule(formulas, tuple(is_scalar for _, is_scalar in operands))
        return _Update(tuple(commits), rule, tuple(name for name, _ in operands), size)

    def sparse_gradient(self, update: _Update) -> Node | None:
        """The sum by id that is the update's gradient, if most of its rows are zero and nothing else reads it."""
        graph, root = self.graph, self._root(update.commits[0])
        for name in update.operands:
            node = graph.producers.get(name)
            if not node or node.op != "KernelSegmentSum" or name not in self.check.inputs:
                continue
            others = [reader for reader in _final_readers(graph, name) if reader is not self.check]
            is_private = all(
                self._takes_elements(other, name) and self._root(other) is root for other in others if other
            )
            is_sparse = graph.types[name].size > 2 * graph.types[node.inputs[0]].size
            if is_sparse and is_private and None not in others:
                return node
        return None


def _append_row_sums(builder: FusionBuilder, node: Node) -> tuple[str, str]:
    (x, ids), (count, *row) = zip(node.inputs, node.attrs["shapes"]), builder.shape(node.outputs[0])
    places, sums = builder.value((count,)), builder.value((builder.types[ids[0]].size, *row))
    builder.types[places] = TensorType((count,), np.dtype(np.int32))
    builder.call("KernelSumRows", [x, ids], [places, sums], count=count)
    return places, sums


def _residue(builder: FusionBuilder, names: Sequence[str]) -> str:
    """A float that is finite if all of `names` are."""
    builder.call("KernelCheckFinite", names, [residue := builder.value(())], yes=0.0, no=math.inf)
    return residue


def _append_check(builder: FusionBuilder, names: Sequence[str], accepted: str) -> None:
    names = list(dict.fromkeys(names)) or [builder.writer.constant(np.float32(0))]
    while len(names) > MOST_TENSORS:
        names = [_residue(builder, part) for part in _batches(names)]
    builder.call("KernelCheckFinite", names, [accepted], yes=1.0, no=0.0)
