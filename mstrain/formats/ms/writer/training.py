"""The nodes that a step needs only because of how Lite's training runtime works. The reader drops them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from mstrain.formats.ms.conventions import CONVOLUTIONS, PRODUCTS, ZERO, written_by
from mstrain.formats.ms.open_graphs import detach
from mstrain.formats.ms.writer import finishing
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.graph import Graph, Node

_ARITHMETIC = re.compile(
    "(Add|Sub|Mul|Div)Fusion|Maximum|Minimum|FloorDiv|(Floor)?Mod|(Not|Less|Greater)?Equal|Less|Greater"
)
_CHANNEL_BLOCK = 32
"""A multiple of the blocks of 4, 8 and 16 channels in which the Arm, SSE and AVX kernels pack filters."""
_WINOGRAD_SIDE = 8
"""The longest side of a filter after Winograd's transform."""


def for_training(builder: LiteBuilder, step: Graph, predictions: Sequence[str]) -> Graph:
    """A lowered step, as Lite trains it without stale weights or a fault in its heap."""
    step = finishing.guarded(builder, finishing.labelled(builder, step)).replace(tensors=builder.tensors).pruned()
    step = _with_computed_weights(builder, step, step.ancestors(predictions))
    return _with_workspace(builder, step).replace(tensors=builder.tensors).pruned()


class _Guards:
    """Gives `weight + 0`, which Lite cannot take for a constant. Each sum is made once, and appended to `nodes`."""

    def __init__(self, builder: LiteBuilder, data: str, nodes: list[Node]) -> None:
        self.builder, self.data, self.nodes = builder, data, nodes
        self._sums: dict[tuple[str, bool], str] = {}
        self._zeros: dict[tuple[np.dtype, bool], str] = {}

    def __call__(self, weight: str, *, from_data: bool) -> str:
        """With `from_data`, the zero depends on the model's input. Otherwise the sum runs before all other nodes."""
        builder = self.builder
        if (weight, from_data) not in self._sums:
            zero = self._zero(builder.dtype(weight), from_data)
            self._sums[weight, from_data] = total = builder.like(weight)
            self.nodes.append(Node("AddFusion", (weight, zero), (total,), {}, f"{weight}/read"))
        return self._sums[weight, from_data]

    def _zero(self, dtype: np.dtype, from_data: bool) -> str:
        builder = self.builder
        if (dtype, from_data) in self._zeros:
            return self._zeros[dtype, from_data]
        if from_data:
            mark, builder.node_name = len(builder.nodes), ZERO
            element = builder("Gather", builder.reshape(self.data, (-1,)), builder.ints(0))
            # Unlike a product with 0, this is 0 for an infinite or missing value too.
            zero = builder.cast(builder("Less", element, element), dtype)
            self.nodes += detach(builder, mark, [zero]).nodes
        else:
            zero = builder.constant(np.zeros(1, dtype), ZERO)
        self._zeros[dtype, from_data] = zero
        return zero


def _with_computed_weights(builder: LiteBuilder, step: Graph, forward: set[str]) -> Graph:
    """Let each node read a sum with 0 in place of a stored tensor, where Lite would go wrong with the tensor itself."""
    written = {name for node in step.nodes for name in written_by(node)}
    is_forward = {node: not forward.isdisjoint(node.outputs) for node in step.nodes}
    packers = Counter(name for node in step.nodes if is_forward[node] and node.op in PRODUCTS for name in node.inputs)
    nodes: list[Node] = []
    guards = _Guards(builder, next(name for name in step.input_names if name in forward), nodes)

    def is_misread(node: Node, name: str) -> bool:
        if _ARITHMETIC.fullmatch(node.op):
            # A stored operand is broadcast once, when the file is loaded.
            return builder.types[name].size != builder.types[node.outputs[0]].size
        # A strided transposed convolution transforms its filter once. Exported products would share one packed form.
        return node.op == "Conv2dTransposeFusion" or (is_forward[node] and node.op in PRODUCTS and packers[name] > 1)

    for node in step.nodes:
        names = {name for name in node.inputs if name in written and is_misread(node, name)}
        # Lite's export computes nodes of stored inputs alone in memory that they share.
        # The Split of a fixed filter does not reach the file.
        is_stored = all(name in step.tensors for name in node.inputs)
        if is_forward[node] and is_stored and not names and not (node.op == "Split" and node.inputs[0] not in written):
            names.add(node.inputs[0])
        sums = {name: guards(name, from_data=is_forward[node]) for name in sorted(names)}
        nodes.append(node.renamed(sums))

    in_order: list[Node] = []
    guards.nodes = in_order
    late = _late_reads(nodes)
    for node in nodes:
        sums = {name: guards(name, from_data=False) for name in late.get(node, ())}
        in_order.append(node.renamed(sums))
    return step.replace(nodes=tuple(in_order))


def _late_reads(nodes: Sequence[Node]) -> dict[Node, list[str]]:
    """The variables that each node might read after their update.

    Lite runs nodes breadth first, whatever their order in the file, and so in the order of their depth.
    """
    made_at: dict[str, int] = {}
    written_at: dict[str, int] = {}
    for node in nodes:
        depth = 1 + max(made_at.get(name, 0) for name in node.inputs)
        made_at.update(dict.fromkeys(node.outputs, depth))
        written_at.update({name: min(depth, written_at.get(name, depth)) for name in written_by(node)})
    late = {}
    for node in nodes:
        read = (name for name in node.inputs if name not in written_by(node))
        late[node] = [name for name in read if written_at.get(name, math.inf) <= made_at[node.outputs[0]]]
    return late


def _packed_sizes(builder: LiteBuilder, convolution: Node) -> Iterator[int]:
    """The floats of workspace that a convolution may use, by the kernels that one build of Lite or another picks."""
    outputs, rows, columns, inputs = builder.sizes(convolution.inputs[1])
    if convolution.op == "Conv2dTransposeFusion":
        outputs, inputs = inputs, outputs
    channels = inputs * math.ceil(outputs / _CHANNEL_BLOCK) * _CHANNEL_BLOCK
    yield channels * rows * columns
    if 1 < rows == columns <= _WINOGRAD_SIDE:
        yield channels * _WINOGRAD_SIDE**2
    if rows == columns == 1:
        # With AVX it is a matrix product, whose filter lies after room for the whole input.
        yield channels + builder.count(convolution.inputs[0])


def _with_workspace(builder: LiteBuilder, step: Graph) -> Graph:
    """Add a product that nothing reads, whose operands are as large as the largest packed filter.

    Lite's convolutions pack their filters into a workspace, but only products, losses and gradients say how large it is.
    """
    convolutions = (node for node in step.nodes if node.op in CONVOLUTIONS)
    floats = max((size for node in convolutions for size in _packed_sizes(builder, node)), default=0)
    if not floats:
        return step
    builder.node_name, repeats = "workspace", floats // (2 * _CHANNEL_BLOCK) + 1
    block = builder.literal(np.zeros((1, _CHANNEL_BLOCK)))
    row, product = builder.spare((1, repeats * _CHANNEL_BLOCK)), builder.spare((1, 1))
    nodes = (
        Node("TileFusion", (block, builder.ints((1, repeats))), (row,), {}, builder.node_name),
        Node("MatMulFusion", (row, row), (product,), {"transpose_b": True}, builder.node_name),
    )
    return step.replace(nodes=(*step.nodes, *nodes), outputs=(*step.outputs, product))
