"""A graph on its way through fusion: a list of plain nodes and kernel calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mstrain.graph import Graph, Node, TensorType
from mstrain.graph.windows import Ints
from mstrain.kernels.steps import RESULT_COUNTS, Source, Step
from mstrain.ops import OPS
from mstrain.ops.kernel_nodes import is_kernel
from mstrain.ops.kernel_ops.calls import KernelCall
from mstrain.passes.rewriter import Rewriter

Item = Node | KernelCall


def all_floats(graph: Graph, *names: str) -> bool:
    """Whether each of the values that are present is float32 and not empty, as kernels need."""
    return all(graph.types[name].dtype == np.float32 and graph.types[name].size for name in names if name)


class FusionBuilder(Rewriter):
    """Items in an order in which they can run.

    Calls read a reshaped value under the name that it had first, so reshapes never come between two of them.

    Attributes:
        absorbed: The later nodes of the source that a call stands for already.
        replaced: Later nodes that a call has done most of, with the nodes that finish each in its place.
    """

    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.items: list[Item] = []
        self.absorbed: set[Node] = set()
        self.replaced: dict[Node, list[Node]] = {}
        self._origins: dict[str, str] = {}
        self._positions: dict[str, int] = {}

    def shape(self, name: str) -> Ints:
        return self.types[name].shape

    def origin(self, name: str) -> str:
        """The value that `name` is a reshape of, or itself."""
        return self._origins.get(name, name)

    def is_from_kernel(self, name: str) -> bool:
        """Whether a kernel computes the value."""
        return self.origin(name) in self._positions

    def order(self, name: str) -> int:
        """How late a kernel computes the value; -1 if none does."""
        return self._positions.get(self.origin(name), -1)

    def value(self, shape: Sequence[int], name: str = "") -> str:
        """`name`, or if that is empty a new float value of the given shape."""
        if not name:
            name = self.fresh("fused")
            self.types[name] = TensorType(tuple(shape), np.dtype(np.float32))
        return name

    def keep(self, *nodes: Node) -> None:
        for node in nodes:
            if OPS[node.op].reshapes:
                self._origins[node.outputs[0]] = self.origin(node.inputs[0])
            elif is_kernel(node):
                self._positions |= dict.fromkeys(node.outputs, len(self.items))
            self.items.append(node)

    def call(
        self,
        op: str,
        operands: Sequence[str | tuple[str, Ints]],
        outputs: Sequence[str],
        steps: Sequence[Step] = (),
        channels: int = 0,
        **options: Any,
    ) -> None:
        """Append a call. An operand is a name, or a name and the shape in which to read it."""
        pairs = [(operand, self.shape(operand)) if isinstance(operand, str) else operand for operand in operands]
        sources, shapes = tuple(Source(self.origin(name)) for name, _ in pairs), tuple(shape for _, shape in pairs)
        bound = tuple(step.map(self.origin) for step in steps)
        self.items.append(KernelCall(op, sources, shapes, bound, tuple(outputs), channels, tuple(options.items())))
        self._positions |= dict.fromkeys(outputs, len(self.items))

    def apply(self, name: str, steps: Sequence[Step], outputs: Sequence[str]) -> None:
        """Append a call that only applies steps to a value."""
        self.call("KernelSteps", [name], outputs, steps, self.shape(name)[-1])

    def combine(self, first: int, second: int, call: KernelCall) -> bool:
        """Put `call` in the place of the item `first` and drop the item `second`, unless that would make a cycle.

        Whatever `call` needs from between the two moves ahead of it.
        """
        needed, ahead, behind = set(call.reads), list[Item](), list[Item]()
        for item in reversed(self.items[first + 1 : second]):
            if needed.isdisjoint(item.outputs):
                behind.append(item)
            else:
                ahead.append(item)
                needed.update(item.reads)
        if not needed.isdisjoint(self.items[first].outputs):
            return False
        self.items[first : second + 1] = [*reversed(ahead), call, *reversed(behind)]
        return True

    def prune(self) -> None:
        """Drop the items and steps that nothing needs."""
        needed, kept = set(self.source.results), list[Item]()
        for item in reversed(self.items):
            if needed.isdisjoint(item.outputs):
                continue
            if isinstance(item, KernelCall) and item.steps:
                pairs = [pair for pair in item.results_by_step() if not pair[1] or not needed.isdisjoint(pair[1])]
                while pairs and pairs[-1][0].kind not in RESULT_COUNTS:
                    pairs.pop()
                item = item.with_steps(pairs)
            needed.update(item.reads)
            kept.append(item)
        self.items = kept[::-1]

    def finish(self, **changes: Any) -> Graph:
        self.nodes = [item.node(self.shape) if isinstance(item, KernelCall) else item for item in self.items]
        return super().finish(**changes)


FuseNode = Callable[[FusionBuilder, Node], bool]
"""Appends what stands for a node, or returns False to leave the node as it is."""


def fusion_pass(*rewrites: Callable[[FusionBuilder], None]) -> Callable[[FuseNode], Callable[[Graph], Graph]]:
    """Make a pass that offers each node to the decorated function, and then lets `rewrites` change the items."""

    def decorate(fuse_node: FuseNode) -> Callable[[Graph], Graph]:
        @functools.wraps(fuse_node)
        def run(graph: Graph) -> Graph:
            builder = FusionBuilder(graph)
            for node in graph.nodes:
                if node in builder.replaced:
                    builder.keep(*builder.replaced[node])
                elif node not in builder.absorbed and not fuse_node(builder, node):
                    builder.keep(node)
            builder.prune()
            for rewrite in rewrites:
                rewrite(builder)
                builder.prune()
            return builder.finish()

        return run

    return decorate
