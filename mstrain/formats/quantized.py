"""Rearranging quantised weights without leaving their levels."""

from collections.abc import Sequence

import jax
import numpy as np

from mstrain.graph import Node, Quantized, Stored
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply
from mstrain.ops.shapes import transpose_perm


def rearranged(node: Node, inputs: Sequence[Stored | None], shape: Ints) -> list[Stored] | None:
    """The results of a node that only moves or picks elements of quantised tensors, and None for any other node.

    A result is float32 if its scales no longer vary along one axis alone.

    Args:
        shape: That of the node's first result.
    """
    sources = inputs if node.op == "Concat" else inputs[:1]
    tensors = [tensor for tensor in sources if isinstance(tensor, Quantized)]
    if not tensors or len(tensors) < len(sources):
        return None
    if node.op == "Transpose":
        return [tensors[0].transpose(transpose_perm(node.attrs, tensors[0].ndim))]
    if OPS[node.op].reshapes:
        return [_reshaped(tensors[0], shape)]
    if node.op not in ("Split", "Slice", "Gather", "Concat"):
        return None
    others = [None if value is None else np.asarray(value) for value in inputs[len(tensors) :]]
    with jax.ensure_compile_time_eval():
        parts = [
            apply(node, [*(spread_parts(tensor)[index] for tensor in tensors), *others])
            for index in range(len(tensors[0].parts))
        ]
    return [compacted(*map(np.asarray, result)) for result in zip(*parts)]


def _reshaped(tensor: Quantized, shape: Ints) -> Stored:
    spread = [1] * len(shape)
    if tensor.scale.size > 1:
        before = np.prod(tensor.shape[: np.argmax(tensor.scale.shape)])
        axes = [
            axis for axis, size in enumerate(shape) if size == tensor.scale.size and np.prod(shape[:axis]) == before
        ]
        if not axes:
            return np.asarray(tensor).reshape(shape)
        spread[axes[0]] = -1
    return Quantized(tensor.unpacked().values.reshape(shape), *(part.reshape(spread) for part in tensor.parts[1:]))


def compacted(values: np.ndarray, *parameters: np.ndarray) -> Stored:
    """A quantised tensor from a scale, zero point and offset for each element; floats if those vary along two axes."""
    varying = [
        axis
        for axis in range(values.ndim)
        if values.size and any((part != part.take([0], axis)).any() for part in parameters)
    ]
    if len(varying) > 1 or not values.size:
        return np.asarray(Quantized(values, *parameters))
    channels = tuple(slice(None if axis in varying else 1) for axis in range(values.ndim))
    return Quantized(values, *(np.array(part[channels]) for part in parameters))


def spread_parts(tensor: Quantized) -> list[np.ndarray]:
    """The arguments from which `compacted` gives `tensor`."""
    return [np.broadcast_to(part, tensor.shape) for part in tensor.unpacked().parts]
