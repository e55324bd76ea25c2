"""Reading Lite's subgraphs, whose tail calls are jumps, as one graph with If and While nodes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mstrain.errors import ModelError
from mstrain.formats.ms.open_graphs import detach, free_values
from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.graph import Graph, Node, TensorSpec, limits

CONTROL = ("PartialFusion", "Call", "Switch", "SwitchLayer")

UNROLLED_ROUNDS = 64
"""A loop whose condition is constant is unrolled, so that it has a gradient, for up to this many iterations."""
SUBGRAPHS = 2000
"""The limit on a model's subgraphs."""

_RETURN = -1


class Block(NamedTuple):
    """One of the file's subgraphs, with its nodes in running order."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


class _Closure(NamedTuple):
    block: int
    arguments: tuple[str, ...]


class _Branching(NamedTuple):
    condition: str
    if_true: "_Closure | _Branching"
    if_false: "_Closure | _Branching"


Target = _Closure | _Branching
Translate = Callable[[Node, dict[str, str]], None]


def _closures(target: Target) -> Iterator[_Closure]:
    pending = [target]
    while pending:
        if isinstance(target := pending.pop(), _Closure):
            yield target
        else:
            pending += target[1:]


class Walker:
    """Follows the calls from subgraph 0 on.

    Args:
        translate: Appends our nodes for one of Lite's, given the values that the file's names stand for in this run of
            its subgraph, and adds its outputs to those.
    """

    def __init__(self, builder: TypedBuilder, blocks: Sequence[Block], translate: Translate) -> None:
        self.builder, self.blocks, self.translate = builder, blocks, translate
        self._jumps = [self._successors(block) for block in blocks]
        self._budget = min(limits.NODES, 100 * UNROLLED_ROUNDS + 100 * sum(len(block.nodes) for block in blocks))

    def run(self, arguments: Sequence[str]) -> tuple[str, ...]:
        return self._region(_Closure(0, tuple(arguments)), _RETURN, frozenset(), 0)

    def _successors(self, block: Block) -> frozenset[int]:
        named: dict[str, frozenset[int]] = {}
        for node in block.nodes:
            if node.op == "PartialFusion":
                if not 0 <= node.attrs["sub_graph_index"] < len(self.blocks):
                    raise ModelError(f"{node}: there is no subgraph {node.attrs['sub_graph_index']}")
                named[node.output(0)] = frozenset([node.attrs["sub_graph_index"]])
            elif node.op in CONTROL:
                named[node.output(0)] = frozenset().union(*(named.get(name, ()) for name in node.inputs))
        return named[call.output(0)] if (call := self._tail_call(block)) else frozenset([_RETURN])

    @staticmethod
    def _tail_call(block: Block) -> Node | None:
        read = {name for node in block.nodes for name in node.inputs}
        calls = (node for node in block.nodes if node.op == "Call" and node.attrs["is_tail_call"])
        return next((node for node in calls if read.isdisjoint(node.outputs)), None)

    def _path(self, starts: Sequence[int], goal: int, avoided: frozenset[int]) -> list[int]:
        """A shortest chain of jumps from one of `starts` to `goal`, or nothing."""
        before: dict[int, int | None] = {start: None for start in starts if start == goal or start not in avoided}
        queue = list(before)
        for block in queue:
            if block == goal:
                path = [goal]
                while (earlier := before[path[-1]]) is not None:
                    path.append(earlier)
                return path[::-1]
            if block == _RETURN:
                continue
            for following in sorted(self._jumps[block]):
                if following not in before and (following == goal or following not in avoided):
                    before[following] = block
                    queue.append(following)
        return []

    def _body(self, closure: _Closure, depth: int) -> Target | tuple[str, ...]:
        """Translate one run of a subgraph, and give the target of its tail call or else its results."""
        block = self.blocks[closure.block]
        if len(closure.arguments) != len(block.inputs):
            raise ModelError(
                f"subgraph {closure.block} takes {len(block.inputs)} inputs, but gets {len(closure.arguments)}"
            )
        self._budget -= len(block.nodes) + 1
        if self._budget < 0:
            raise ModelError("the model's subgraphs call one another without end, or past the limit on nodes")
        values, targets = dict(zip(block.inputs, closure.arguments)), dict[str, Target]()
        tail = self._tail_call(block)
        for node in block.nodes:
            if node.op not in CONTROL:
                self.translate(node, values)
            elif node.op != "Call" or node is tail:
                targets[node.output(0)] = self._target(node, values, targets)
            else:
                results = self._region(self._target(node, values, targets), _RETURN, frozenset(), depth + 1)
                values.update(zip(node.outputs, results))
        return targets[tail.output(0)] if tail else tuple(values.get(name, name) for name in block.outputs)

    def _target(self, node: Node, values: dict[str, str], targets: dict[str, Target]) -> Target:
        builder = self.builder
        builder.node_name = node.name
        inputs = tuple(values.get(name, name) for name in node.inputs)
        if node.op == "PartialFusion":
            if unknown := [name for name in inputs if name not in builder.types]:
                raise ModelError(f"{node}: its argument {unknown[0]!r} is not a tensor that anything defines")
            return _Closure(node.attrs["sub_graph_index"], inputs)
        callees = node.inputs if node.op == "Call" else node.inputs[1:]
        options = [targets.get(name) for name in callees]
        choices = [option for option in options if option]
        expected = {"Call": 1, "Switch": 2}.get(node.op, max(len(options), 1))
        if not len(choices) == len(options) == expected:
            raise ModelError(f"{node}: expected {expected} results of PartialFusion or Switch among its inputs")
        if node.op == "Call":
            return choices[0]
        if inputs[0] not in builder.types or builder.types[inputs[0]].size != 1:
            raise ModelError(f"{node}: expected one element in its condition {inputs[0]!r}")
        if node.op == "Switch":
            return _Branching(inputs[0], *choices)
        target = choices[-1]
        for index in reversed(range(len(choices) - 1)):
            target = _Branching(builder.add("Equal", inputs[0], index), choices[index], target)
        return target

    def _region(self, start: Target, stop: int, loops: frozenset[int], depth: int) -> tuple[str, ...]:
        """Translate from `start` until a jump to the subgraph `stop`, and give its arguments or the final results.

        `loops` holds the first subgraphs of the loops around this region.
        """
        if depth > limits.NESTING:
            raise ModelError(f"the model's calls, branches and loops nest deeper than the limit of {limits.NESTING}")
        target: Target | tuple[str, ...] = start
        rounds: dict[int, int] = {}
        while isinstance(target, Target):
            if isinstance(target, _Branching):
                target = self._branch(target, stop, loops, depth)
            elif target.block == stop:
                return target.arguments
            elif target.block in loops:
                raise ModelError(
                    f"subgraph {target.block} is entered from inside an inner loop, which is not supported"
                )
            elif self._is_loop(target.block, loops):
                rounds[target.block] = rounds.get(target.block, 0) + 1
                target = self._loop(target, loops, depth, unroll=rounds[target.block] <= UNROLLED_ROUNDS)
            else:
                target = self._body(target, depth)
        if stop != _RETURN:
            raise ModelError("a subgraph returns from inside a loop, which is not supported")
        return target

    def _is_loop(self, block: int, loops: frozenset[int]) -> bool:
        return bool(self._path(sorted(self._jumps[block]), block, loops))

    def _known(self, condition: str) -> bool | None:
        value = self.builder.types.constant(condition)
        return None if value is None else bool(value.any())

    def _branch(self, choice: _Branching, stop: int, loops: frozenset[int], depth: int) -> Target | tuple[str, ...]:
        if (known := self._known(choice.condition)) is not None:
            return choice.if_true if known else choice.if_false
        starts = [closure.block for closure in _closures(choice)]
        path = self._path(starts, stop, loops)
        join = next((block for block in path[:-1] if not self._path(starts, stop, loops | {block})), stop)
        builder, sides = self.builder, list[Graph]()
        name = builder.node_name
        for side in (choice.if_true, choice.if_false):
            mark = len(builder.nodes)
            with builder.types.conditionally():
                results = self._region(side, join, loops, depth + 1)
                sides.append(detach(builder, mark, self._like(results, sides[0].outputs) if sides else results))
        operands = self._free(sides)
        then_branch, else_branch = (self._closed(side, operands) for side in sides)
        count = len(then_branch.outputs)
        results = self._add(
            "If", count, (choice.condition, *operands), name, then_branch=then_branch, else_branch=else_branch
        )
        return results if join == _RETURN else _Closure(join, results)

    def _loop(self, entry: _Closure, loops: frozenset[int], depth: int, *, unroll: bool) -> Target:
        builder, header = self.builder, entry.block

        def returns(side: Target) -> bool:
            return bool(self._path([closure.block for closure in _closures(side)], header, loops))

        def run_body(body: Target) -> tuple[str, ...]:
            return self._region(body, header, loops | {header}, depth + 1)

        def test(arguments: tuple[str, ...]) -> tuple[str, bool, Target, Target]:
            """The condition, the value at which the loop goes on, its body and what follows it."""
            choice = self._body(_Closure(header, arguments), depth)
            if isinstance(choice, _Branching):
                if returns(choice.if_true) and not returns(choice.if_false):
                    return choice.condition, True, choice.if_true, choice.if_false
                if returns(choice.if_false) and not returns(choice.if_true):
                    return choice.condition, False, choice.if_false, choice.if_true
            raise ModelError(
                f"subgraph {header} starts a loop, but does not end in a Switch between its body and its exit"
            )

        mark = len(builder.nodes)
        condition, goes_on, body, after = test(entry.arguments)
        if (known := self._known(condition)) is not None and (unroll or known != goes_on):
            return _Closure(header, run_body(body)) if known == goes_on else after
        del builder.nodes[mark:]
        name = builder.node_name
        carried = tuple(builder.fresh(argument) for argument in entry.arguments)
        for parameter, argument in zip(carried, entry.arguments):
            builder.types[parameter] = builder.types[argument].with_shape(builder.shape(argument))
        condition, goes_on, body, _ = test(carried)
        condition = condition if goes_on else builder.add("Not", condition)
        condition_graph = Graph(tuple(builder.nodes[mark:]), (), (condition,)).pruned()
        with builder.types.conditionally():
            body_graph = detach(builder, mark, self._like(run_body(body), carried))
        fixed = [value for value in self._free([condition_graph, body_graph]) if value not in carried]
        condition_graph, body_graph = (
            self._closed(graph, [*carried, *fixed]) for graph in (condition_graph, body_graph)
        )
        operands = (*entry.arguments, *fixed)
        last = self._add(
            "While", len(carried), operands, name, condition=condition_graph, body=body_graph, carried=len(carried)
        )
        *_, after = test(last)
        return after

    def _add(self, op: str, count: int, inputs: Sequence[str], name: str, /, **attrs: object) -> tuple[str, ...]:
        try:
            return self.builder.add_many(op, count, *inputs, name=name, **attrs)
        except ValueError as error:
            raise ModelError(f"node {name!r} ({op}): {error}") from error

    def _like(self, names: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
        """`names`, with each scalar spelled as its partner in `others` is: [] or [1]."""
        builder = self.builder
        if len(names) != len(others) or not all(name in builder.types for name in (*names, *others)):
            raise ModelError(
                f"two paths through the subgraphs give different results: {list(names)} and {list(others)}"
            )
        return tuple(
            builder.reshaped(name, builder.shape(other))
            if builder.types[name].size == builder.types[other].size == 1
            else name
            for name, other in zip(names, others)
        )

    @staticmethod
    def _free(graphs: Sequence[Graph]) -> list[str]:
        return list(dict.fromkeys(name for graph in graphs for name in free_values(graph.nodes, graph.outputs)))

    def _closed(self, graph: Graph, inputs: Sequence[str]) -> Graph:
        types = self.builder.types
        specs = (TensorSpec(name, (None,) * len(types[name].dims or ()), types[name].dtype) for name in inputs)
        return graph.replace(inputs=tuple(specs))
