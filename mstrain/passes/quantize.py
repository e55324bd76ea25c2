"""Storing weights in fewer bits."""

from collections.abc import Collection

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, Quantized, Stored
from mstrain.graph.enums import FilterLayout
from mstrain.graph.windows import filter_perm
from mstrain.ops import OPS, attributes

KINDS = ("int8", "float16")

_LEVELS = 127
# With fewer elements a channel, the scales would take more room than the integers save.
_SMALLEST_CHANNEL = 8


def quantize(graph: Graph, kind: str, weights: Collection[str]) -> tuple[Graph, float]:
    """Store `weights` as float16, or as int8 with one symmetric scale for each output channel.

    Vectors stay as they are under int8: they are small, and their errors would count the most.

    Returns:
        The graph, and the largest change of any weight's element.
    """
    tensors: dict[str, Stored] = dict(graph.tensors)
    worst = 0.0
    for name in weights:
        values = np.asarray(tensors[name])
        if kind == "float16":
            tensors[name] = _as_float16(name, values)
        elif isinstance(tensors[name], Quantized) or (axis := _channel_axis(graph, name, values.ndim)) is None:
            continue
        elif values.size >= _SMALLEST_CHANNEL * values.shape[axis]:
            tensors[name] = _as_int8(values, axis)
        worst = max(worst, float(np.abs(np.asarray(tensors[name], np.float32) - values).max()))
    return graph.replace(tensors=tensors), worst


def _as_float16(name: str, values: np.ndarray) -> np.ndarray:
    if (largest := np.abs(values).max()) > np.finfo(np.float16).max:
        raise ModelError(f"the weight {name!r} holds {largest:g}, which float16 cannot")
    return values.astype(np.float16)


def _as_int8(values: np.ndarray, axis: int) -> Quantized:
    others = tuple(other for other in range(values.ndim) if other != axis)
    largest = np.maximum(values.max(others, keepdims=True), -values.min(others, keepdims=True))
    scale = np.where(largest > 1e-30, largest / _LEVELS, 1).astype(np.float32)
    return Quantized(
        np.rint(values / scale).astype(np.int8), scale, np.zeros(scale.shape, np.int32), np.zeros_like(scale)
    )


def _channel_axis(graph: Graph, name: str, rank: int) -> int | None:
    """The axis of a weight along which its first reader's outputs, or a table's rows, differ."""
    node = next(iter(graph.readers(name)), None)
    if rank < 2 or node is None:
        return None
    if node.op == "Transpose":
        axis = _channel_axis(graph, node.output(0), rank)
        return None if axis is None else (node.attrs.get("perm") or range(rank)[::-1])[axis] % rank
    return _axis_for(node, node.inputs.index(name), rank) if name in node.inputs else None


def _axis_for(node: Node, position: int, rank: int) -> int | None:
    attrs = attributes(node)
    if position in OPS[node.op].filters:
        return filter_perm(rank, attrs["filter_layout"], FilterLayout.SIO)[-2 if node.op == "ConvTranspose" else -1]
    if node.op == "MatMul" and position < 2:
        return rank - 1 if attrs[("transpose_a", "transpose_b")[position]] != bool(position) else rank - 2
    if node.op == "Gather":
        return attrs["axis"] % rank
    return rank - 2 if position in OPS[node.op].weights else None
