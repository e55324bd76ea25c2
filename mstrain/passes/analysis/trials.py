"""Learning the shapes of a graph that has dynamic dimensions, by trying sizes for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node
from mstrain.ops.evaluate import resolved
from mstrain.passes.specialize import specialize

T = TypeVar("T")

TRIAL_SIZES = (96, 128, 224, 448, 7, 11, 2, 3, 4096, 8192)
"""A model may need multiples of its stride, few tokens or long signals."""


def trials(attempt: Callable[[int], T], sizes: Sequence[int] = TRIAL_SIZES) -> Iterator[T]:
    """What `attempt` gives for each size at which it raises no `ModelError`. If there is none, the first error."""
    errors = []
    for size in sizes:
        try:
            yield attempt(size)
        except ModelError as error:
            errors.append(error)
    if len(errors) == len(sizes):
        raise errors[0]


def with_every_value(graph: Graph, shapes: Sequence[Sequence[int]]) -> Graph:
    """`graph`, specialised so that each of its values keeps its name and each constant its contents."""
    return specialize(graph.replace(outputs=(*graph.tensors, *graph.producers)), shapes)


def resolved_in(typed: Graph, node: Node) -> Node:
    """A node of the source with the attributes that it has in the result of `with_every_value`."""
    return resolved(node, {name: typed.constant(name) for name in node.refs})


def common_shape(shapes: Iterable[Sequence[int]], name: str) -> tuple[int | None, ...]:
    """The shape of the value `name`, from its `shapes` in several trials: a size in which they differ becomes None.

    Raises:
        ModelError: If they differ in rank.
    """
    distinct = set(map(tuple, shapes))
    if len(set(map(len, distinct))) > 1:
        raise ModelError(f"the rank of {name!r} depends on the size of a dynamic dimension")
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*distinct))


def common_contents(values: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """The contents of a value, if all trials know them and agree bit for bit."""
    first, *others = values
    if first is None or any(other is None or other.shape != first.shape for other in others):
        return None
    return first if all(other is first or np.asarray(other).tobytes() == first.tobytes() for other in others) else None
