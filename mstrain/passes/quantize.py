"""Storing weights in fewer bits."""

from collections.abc import Collection

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Quantized, Stored
from mstrain.graph.tensors import exportable
from mstrain.passes.analysis.weight_axes import layers_of

KINDS = ("int8", "float16")

_LEVELS = 127
_NEGLIGIBLE = 1e-30
# With fewer elements a channel, the scales would take more room than the integers save.
_SMALLEST_CHANNEL = 8


def quantize(graph: Graph, kind: str, weights: Collection[str]) -> tuple[Graph, float]:
    """Store `weights` as float16, or as int8 with one symmetric scale for each output channel.

    Biases, scales and slopes stay as they are under int8: they are small, and their errors would count the most.

    Returns:
        The graph, and the largest change of any weight's element.
    """
    tensors: dict[str, Stored] = dict(graph.tensors)
    worst = 0.0
    for name in weights:
        tensors[name] = exportable(tensors[name])
        values = np.asarray(tensors[name])
        if kind == "float16":
            tensors[name] = _as_float16(name, values)
        elif isinstance(tensors[name], Quantized) or not (use := next(layers_of(graph, name, values.ndim), None)):
            continue
        elif values.size >= _SMALLEST_CHANNEL * values.shape[axis := use[1]]:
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
    scale = np.where(largest > _NEGLIGIBLE, largest / _LEVELS, 1).astype(np.float32)
    return Quantized(
        np.rint(values / scale).astype(np.int8), scale, np.zeros(scale.shape, np.int32), np.zeros_like(scale)
    )
