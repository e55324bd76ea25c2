"""The end of a training step becomes a few calls that overwrite the variables.

    ok = AllFinite(g, ...); w2, m2, v2 = Adam(w, g, ...); Commit(ok, w2, w); ...  ->  Update(ok; w, g, ...; ...)

The calls compute every optimizer node and elementwise node whose results are only committed. So what an optimizer does
to a gradient before its rule, or to a weight after it, costs no further pass over memory.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mstrain.graph import Graph, Node, TensorType
from mstrain.kernels import terms
from mstrain.kernels.operators.updates import UpdateRule
from mstrain.kernels.parts.tensor_lists import batches_of
from mstrain.kernels.terms import Formula, Operand, Term
from mstrain.ops import OPS
from mstrain.ops.formulas import DTypes, formula_of
from mstrain.ops.registry import state_inputs
from mstrain.passes.fusion.builder import FusionBuilder
from mstrain.passes.fusion.gradient_checks import GradientCheck, is_norm, origin

_FLOAT = np.dtype(np.float32)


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
    replaced = {check, *tables.values(), *(commit for update in updates for commit in update.commits)}

    gradient_check, sparse = GradientCheck(builder, check), {}
    # The verdict waits for the norms, which follow the check in the graph and spare it their operands.
    first_reader = next(iter(graph.readers(check.outputs[0])), check)
    for node in graph.nodes:
        if node is first_reader:
            gradient_check.append_verdict()
        if is_norm(graph, node):
            gradient_check.append_norm(node)
        elif node not in replaced:
            builder.keep(node)
            for name in node.outputs:
                gradient_check.note(name)
        elif node.op == "KernelSegmentSum":
            sparse[node] = _append_row_sums(builder, node)
            gradient_check.substitute(node.outputs[0], sparse[node][1])

    @functools.cache
    def as_floats(name: str) -> str:
        return builder.add("Cast", name, dtype=_FLOAT) if graph.types[name].dtype == bool else name

    accepted = gradient_check.accepted
    for update, table in tables.items():
        places, sums = sparse[table]
        operands, position = list(map(as_floats, update.operands)), update.operands.index(table.outputs[0])
        operands[position] = sums
        attrs = {"rule": update.rule, "sums": position}
        builder.keep(Node("KernelTableUpdate", (accepted, places, *operands), _results([update]), attrs))
    for group in _groups(updates):
        for part in batches_of([update for update in group if update not in tables]):
            operands = [as_floats(name) for update in part for name in update.operands]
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


def _results(updates: Sequence[_Update]) -> tuple[str, ...]:
    return tuple(commit.outputs[0] for update in updates for commit in update.commits)


def _final_readers(graph: Graph, name: str) -> list[Node | None]:
    """The nodes that read a value or a reshape of it. None stands for the graph's caller."""
    readers: list[Node | None] = [None] if name in graph.results else []
    for node in graph.readers(name):
        readers += _final_readers(graph, node.outputs[0]) if OPS[node.op].reshapes else [node]
    return readers


def _node_formulas(graph: Graph, node: Node) -> tuple[Formula | None, ...]:
    """Each output of a node, in terms of its inputs."""
    dtypes = tuple(graph.types[name].dtype if name else None for name in node.inputs)
    return _op_formulas(node.op, tuple(node.attrs.items()), dtypes, len(node.outputs))


# A step has the same few nodes for each of its weights, so their formulas are cached.
@functools.lru_cache(maxsize=256)
def _op_formulas(op: str, attrs: tuple, dtypes: DTypes, count: int) -> tuple[Formula | None, ...]:
    operands = [None if dtype is None else Operand(index) for index, dtype in enumerate(dtypes)]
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
        return origin(self.graph, old) if role in OPS[node.op].scalars else None

    def _can_compute(self, node: Node) -> bool:
        types = self.graph.types
        kinds = [types[name] for name in (*node.inputs, *node.outputs) if name]
        if not all(node.outputs) or not all(kind.size and kind.dtype in (_FLOAT, bool) for kind in kinds):
            return False
        tensors = [name for position, name in enumerate(node.inputs) if name and not self._is_scalar(node, position)]
        is_broadcast = any(types[name].size != types[node.outputs[0]].size for name in tensors)
        return not is_broadcast and None not in _node_formulas(self.graph, node)

    def _is_setting(self, node: Node) -> bool:
        """Whether a node gives a scalar from tensors that no step changes, as a group's rate is. A rule computes it."""
        graph = self.graph
        if not OPS[node.op].elementwise or graph.types[node.outputs[0]].size != 1:
            return False
        return all(name in graph.tensors and name not in graph.updates for name in node.reads) and self._can_compute(
            node
        )

    def _takes_elements(self, reader: Node | None, name: str) -> bool:
        """Whether `reader` is part of an update, and reads the value element by element."""
        if reader not in self._parents:
            return False
        if old := self._scalar_state(name):
            return reader.op == "Commit" and reader.inputs[2] == old
        positions = (i for i, value in enumerate(reader.inputs) if origin(self.graph, value) == name)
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
        size, first = graph.types[variables[0]].size, origin(graph, results[0])
        if graph.producers.get(first) in self._parents and self._scalar_state(first):
            size = 1
        operands = {(name, False): Operand(index) for index, name in enumerate(variables)}

        @functools.cache
        def formula(name: str, is_scalar: bool) -> Formula:
            name = origin(graph, name)
            node = graph.producers.get(name)
            is_setting = is_scalar and node is not None and self._is_setting(node)
            if node is None or not (is_setting or node in self._parents):
                # A variable of one element needs no second operand to be read as a scalar.
                is_scalar = is_scalar and not (size == 1 and name in variables)
                operand = operands.setdefault((name, is_scalar), Operand(len(operands)))
                return Term("Greater", (operand, 0.0), dtype="bool") if graph.types[name].dtype == bool else operand
            result = _node_formulas(graph, node)[node.outputs.index(name)]
            inputs = [
                formula(value, is_setting or self._is_scalar(node, position))
                if position in _operands_read(result)
                else None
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
            others = [
                reader
                for reader in _final_readers(graph, name)
                if reader is not self.check and not is_norm(graph, reader)
            ]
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
