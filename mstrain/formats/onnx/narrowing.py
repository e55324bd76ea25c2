"""Bringing a graph's stored values from the file's types to 32 bits. Large 16-bit ones keep their size."""

import numpy as np

from mstrain.errors import refuse
from mstrain.formats.onnx.protos import widened
from mstrain.graph import Graph, Quantized, Stored, narrow_dtype
from mstrain.graph.tensors import is_worth_keeping_in_16_bits

# These only compare their operands, so the largest int32 can stand for any larger number.
_ORDERING_OPS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Minimum", "Maximum", "Shape")


def narrowed(graph: Graph) -> Graph:
    """Convert the stored values. An integer that does not fit is clamped if it is used only as a bound."""
    distinct = {id(values): values for values in graph.tensors.values()}
    converted = {key: _clamped(values) for key, values in distinct.items()}
    clamped = {name for name, values in graph.tensors.items() if converted[id(values)][1]}
    computed_with = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op not in _ORDERING_OPS and not computed_with.isdisjoint(node.outputs):
            computed_with.update(node.inputs[:1] if node.op == "Clip" else node.inputs)
    reasons = (f"tensor {name!r} has integers that do not fit" for name in sorted(clamped & computed_with))
    refuse("models compute in 32 bits", reasons)
    return graph.replace(tensors={name: converted[id(values)][0] for name, values in graph.tensors.items()})


def _clamped(values: Stored) -> tuple[Stored, bool]:
    """`values` in the type that a graph computes in, and whether an integer changed."""
    if isinstance(values, Quantized):
        return values, False
    if is_worth_keeping_in_16_bits(values):
        return Quantized.of_floats(values), False
    dtype = narrow_dtype(widened(values.dtype))
    with np.errstate(all="ignore"):
        if values.dtype.itemsize < 8:
            return values.astype(dtype, copy=False), False
        if dtype.kind == "f":
            # The lowest float64 stands in masks, which must stay finite.
            most = np.finfo(dtype).max
            return np.where(np.isinf(values), values, values.clip(-most, most)).astype(dtype), False
    fitted = np.asarray(values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
    return fitted.astype(dtype), bool((fitted != values).any())
