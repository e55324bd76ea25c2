"""Frozen weights are packed once, rather than by each call of the kernel that reads them.

    KernelConv(x, w)  ->  KernelConv(x, KernelPackWeights(w))

The new node depends on no input, so a program runs it ahead of time.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from mstrain.graph import Graph, Node
from mstrain.kernels.parts.packing import Packing
from mstrain.ops.kernel_nodes import trace_node
from mstrain.ops.kernel_ops.calls import KernelCall, PackedSource, QuantizedSource
from mstrain.passes.quantization.dequantize import part_names
from mstrain.passes.rewriter import Rewriter

PACK = "KernelPackWeights"
_READERS = ("KernelMatMul", "KernelConv", "KernelConvInputGrad")
_WEIGHT = 1  # its position among their sources
# A weight that meets more rows is packed in a few percent of its product's time, and only a small one gains by a phase less.
_MOST_ROWS, _SMALL_BYTES = 512, 256 << 10
_BUDGET = 64 << 20  # bytes of copies for one program
_PADDING = 1.25  # up to which a packed weight counts as no larger than the one that it replaces


class _Candidate(NamedTuple):
    """A reader's packing, and the memory that it takes in addition."""

    reader: Node
    packing: Packing
    nbytes: int


def pack_frozen_weights(graph: Graph, frozen: Collection[str], *, copies_floats: bool) -> Graph:
    """Pack the weights that depend only on constants and the variables `frozen`, smallest first.

    A weight that is computed ahead of time anyway takes no more memory if its packed form replaces it. Levels are
    copied for a product in integers, and floats only with `copies_floats`.
    """
    candidates = sorted(_candidates(graph, frozen), key=lambda candidate: candidate.nbytes)
    candidates = [each for each in candidates if copies_floats or each.packing.keeps_levels or not each.nbytes]
    # Copies of a small part of a model would gain little.
    budget = _BUDGET if sum(candidate.nbytes for candidate in candidates) <= 4 * _BUDGET else 0
    packings = {}
    for reader, packing, nbytes in candidates:
        if nbytes <= budget:
            packings[reader], budget = packing, budget - nbytes
    if not packings:
        return graph
    builder, packed = Rewriter(graph), dict[tuple[object, Packing], str]()
    for node in graph.nodes:
        if node in packings:
            call, packing = KernelCall.of(node), packings[node]
            key = call.sources[_WEIGHT], packing
            if key not in packed:
                packed[key] = builder.fresh("packed")
                operand = (call.sources[_WEIGHT],), (call.shapes[_WEIGHT],)
                pack = KernelCall(PACK, *operand, (), (packed[key],), options=(("packing", packing),))
                builder.append(pack.node({packed[key]: packing.shape}.__getitem__))
            node = _reading_packed(graph, node, packed[key])
        builder.keep(node)
    return builder.finish()


def _candidates(graph: Graph, frozen: Collection[str]) -> Iterator[_Candidate]:
    changing = graph.descendants([*graph.input_names, *graph.variables.difference(frozen)])
    frozen_levels = {part_names(name)[0] for name in frozen}
    for node in graph.nodes:
        if node.op not in _READERS:
            continue
        call = KernelCall.of(node)
        source = call.sources[_WEIGHT]
        if isinstance(source, QuantizedSource):
            levels = source.parts[0]
            packing = _packing(graph, node, levels) if source.input_grid and levels in frozen_levels else None
            if packing and packing.keeps_levels:
                yield _Candidate(node, packing, packing.nbytes)
        elif source.tensor not in changing and (packing := _packing(graph, node, source.tensor)):
            nbytes, weight = packing.nbytes, graph.types[source.tensor]
            is_replaced = source.tensor in graph.producers and graph.sole_reader(source.tensor)
            if is_replaced and nbytes <= _PADDING * weight.nbytes:
                yield _Candidate(node, packing, 0)
            elif math.prod(call.shapes[0][:-1]) <= _MOST_ROWS or nbytes <= _SMALL_BYTES:
                yield _Candidate(node, packing, nbytes)


def _packing(graph: Graph, node: Node, stand_in: str) -> Packing | None:
    """The packing that a node's kernel asks for, if it can do with one."""
    return trace_node(_reading_packed(graph, node, stand_in), graph.types).kernels[-1].kernel.packing


def _reading_packed(graph: Graph, node: Node, packed: str) -> Node:
    call = KernelCall.of(node)
    operand, weight = call.sources
    source = PackedSource(packed, weight.input_grid if isinstance(weight, QuantizedSource) else None)
    changed = replace(call, sources=(operand, source)).node(lambda name: graph.types[name].shape)
    return changed.replace(attrs={**node.attrs, **changed.attrs})
