"""Learning the shapes of a graph that has dynamic dimensions, by trying sizes for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, Ref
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
    return resolved(node, {ref.name: typed.constant(ref.name) for ref in node.attrs.values() if isinstance(ref, Ref)})
