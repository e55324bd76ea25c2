"""Telling a user, once, that batches of many shapes each cost a compilation."""

import warnings
from collections import defaultdict
from collections.abc import Hashable

from mstrain import checks
from mstrain.graph.windows import Ints

_MANY = 10
"""More than lists of examples are ever padded to."""


class ShapeHint:
    """Counts the shapes of one model's batches."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, set[tuple[Ints, ...]]] = defaultdict(set)
        self._has_spoken = False

    def forget(self) -> None:
        """Start counting afresh, as the data has changed."""
        self._seen.clear()

    def note(self, purpose: Hashable, shapes: tuple[Ints, ...]) -> None:
        if self._has_spoken:
            return
        self._seen[purpose].add(shapes)
        if len(self._seen[purpose]) >= _MANY:
            self._has_spoken = True
            message = (
                f"x: its batches have come in {_MANY} shapes so far, now {', '.join(map(checks.shape_text, shapes))}, "
                "and each new shape is compiled anew. Pass all examples as lists, as in fit([x1, x2, ...], [y1, y2, ...]), "
                "to have them padded to a few sizes; or pad your batches to a few sizes yourself."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
