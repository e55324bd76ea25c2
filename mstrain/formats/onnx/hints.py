"""What is known of values before the inputs' shapes are: always the dtype, and often the rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Node, Ref, narrow_dtype
from mstrain.graph.enums import Reduction
from mstrain.ops import OPS, attributes
from mstrain.ops.shapes import as_ints

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)

_PREDICATES = "Equal NotEqual Less LessEqual Greater GreaterEqual And Or Xor Not IsFinite IsNaN"
_COUNTERS = "Shape ArgMax ArgMin NonZero MaxPoolIndices TripCount"
_DTYPES = (
    dict.fromkeys(_PREDICATES.split(), BOOL)
    | dict.fromkeys(_COUNTERS.split(), INT)
    | dict.fromkeys(("Dequantize", "MelWeightMatrix"), FLOAT)
)
_TYPED_BY_SECOND_INPUT = ("Where", "OneHot", "CastLike")
_RANKS = {"Shape": 1, "Range": 1, "Flatten": 2, "NonZero": 2, "TripCount": 0}
_KEEP_RANK = {
    *("Softmax", "LogSoftmax", "LayerNorm", "Slice", "Split", "Pad", "Tile", "Resize", "CastLike", "Transpose", "TopK"),
    *("Accumulate", "GatherElements", "ScatterElements", "ScatterND", "DFT", "FakeQuantize", "Quantize", "Dequantize"),
}


class Hint(NamedTuple):
    dtype: np.dtype
    rank: int | None = None

    @classmethod
    def of(cls, array: Any) -> "Hint":
        return cls(narrow_dtype(array.dtype), len(array.shape))

    def either(self, other: "Hint") -> "Hint":
        """What holds for a value that may be of this kind or the `other`."""
        if self.dtype != other.dtype:
            raise ValueError(f"expected values of one type, got {self.dtype} and {other.dtype}")
        return self if self == other else Hint(self.dtype)

    def stacked(self, axes: int = 1) -> "Hint":
        return self if self.rank is None else Hint(self.dtype, self.rank + axes)


def output_hints(node: Node, inputs: Sequence[Hint | None]) -> list[Hint]:
    """A hint for each output of a node that has no subgraph."""
    attrs, given = attributes(node), [hint for hint in inputs if hint]
    if node.op in _DTYPES:
        dtype = _DTYPES[node.op]
    elif attrs.get("dtype") is not None:
        dtype = narrow_dtype(attrs["dtype"])
    elif attrs.get("kind") in (Reduction.ALL, Reduction.ANY):
        dtype = BOOL
    elif given:
        dtype = given[node.op in _TYPED_BY_SECOND_INPUT].dtype
    else:
        dtype = FLOAT if isinstance(attrs.get("start"), float) else INT
    first = Hint(dtype, _rank(node.op, attrs, [hint.rank for hint in given]))
    if node.op == "DynamicRange":
        return [Hint(FLOAT, 0), Hint(np.dtype(np.uint8), 0)]
    return [first, first._replace(dtype=INT)] if node.op == "TopK" else [first] * len(node.outputs)


def _rank(op: str, attrs: Any, ranks: list[Any]) -> int | None:
    def count(key: str) -> int | None:
        return None if isinstance(attrs[key], Ref) else len(as_ints(attrs[key]))

    if op in _RANKS:
        return _RANKS[op]
    if op == "Reshape":
        return count("shape")
    if op == "Transpose" and count("perm"):
        return count("perm")
    if "window" in attrs:
        return len(attrs["window"]) + 2
    if op == "Concat" or OPS[op].filters:
        return next((rank for rank in ranks[:2] if rank is not None), None)
    if op in _KEEP_RANK or OPS[op].image_outputs or attrs.get("keepdims"):
        return ranks[0]
    if None in ranks or not ranks:
        return None
    if OPS[op].elementwise or (op == "MatMul" and min(ranks[:2]) > 1):
        return max(ranks)
    if op == "Expand" and (axes := count("shape")) is not None:
        return max(ranks[0], axes)
    if op in ("OneHot", "ArgMax", "ArgMin"):
        return ranks[0] + (1 if op == "OneHot" else -1)
    if op == "Gather":
        return ranks[0] + ranks[1] - 1
    if op in ("Unsqueeze", "Squeeze", "Reduce") and (axes := count("axes")):
        return ranks[0] + (axes if op == "Unsqueeze" else -axes)
    return None
