"""Fourier transforms as matrix products, for a step that has no FFT to call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.windows import Ints, inverse
from mstrain.ops import attributes
from mstrain.ops.signal import dft_matrix
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.specialize import specialize

_LARGEST_BASIS = 4096 * 4098  # elements: for half the spectrum of 4,096 real samples


def fourier_as_products(graph: Graph, shapes: Sequence[Ints]) -> Graph:
    """Multiply by a stored basis in place of each DFT and STFT that is short enough.

    STFT(x, window)  ->  MatMul(Mul(Gather(x, frames), window), basis)
    """
    if not any(node.op in ("DFT", "STFT") for node in graph.nodes):
        return graph
    graph = specialize(graph, shapes)
    builder = Rewriter(graph)
    for node in graph.nodes:
        result = None
        if node.op == "DFT":
            result = _transformed(builder, node, node.inputs[0], **attributes(node))
        elif node.op == "STFT":
            result = _transformed(builder, node, _frames(builder, node), onesided=attributes(node)["onesided"])
        builder.keep(Node("Identity", (result,), node.outputs, name=node.name) if result else node)
    return builder.finish()


def _frames(builder: Rewriter, stft: Node) -> str:
    """What an STFT transforms, as [N, frames, length, 1 or 2]."""
    x, window, attrs = stft.inputs[0], stft.input(1), attributes(stft)
    count, samples, *parts = builder.types[x].shape
    length = attrs["length"] or (builder.types[window].size if window else samples)
    places = np.add.outer(np.arange(0, samples - length + 1, attrs["step"]), np.arange(length)).astype(np.int32)
    frames = builder.add("Gather", x, builder.constant(places), axis=1)
    frames = builder.reshape(frames, (count, *places.shape, math.prod(parts)))
    return builder.add("Mul", frames, builder.reshape(window, (length, 1))) if window else frames


def _transformed(builder: Rewriter, node: Node, x: str, *, axis: int = -2, **attrs: Any) -> str | None:
    shape, result = builder.types[x].shape, builder.types[node.outputs[0]].shape
    axis %= len(shape)
    numbers = shape[axis] * shape[-1]
    if numbers * result[axis] * result[-1] > _LARGEST_BASIS:
        return None
    basis = dft_matrix(shape[axis], shape[-1], **attrs).reshape(numbers, -1)
    perm = (*(other for other in range(len(shape) - 1) if other != axis), axis, len(shape) - 1)
    rows = builder.reshape(builder.add("Transpose", x, perm=perm), (math.prod(shape) // numbers, numbers))
    product = builder.add("MatMul", rows, builder.constant(basis), name=node.name)
    return builder.add("Transpose", builder.reshape(product, [result[other] for other in perm]), perm=inverse(perm))
