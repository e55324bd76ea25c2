"""What is known of values before the inputs' shapes are: always the dtype, and often the rank.

The size analysis knows more, but a reader needs these facts node by node, before there is a graph, and without tracing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Node, narrow_dtype
from mstrain.ops.registry import declared_types

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)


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
    dtypes, ranks = [hint and hint.dtype for hint in inputs], [hint.rank if hint else 0 for hint in inputs]
    return [Hint(INT if dtype is None else dtype, rank) for dtype, rank in declared_types(node, dtypes, ranks)]
