"""Tracing a NaN or an infinity among a graph's outputs back to where it arose."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.ops import run


class NonFiniteSource(NamedTuple):
    """The node that first gives `value`, "NaN" or "infinity", and the suspected tensors that lead to it, nearest first."""

    node: Node
    value: str
    tensors: tuple[str, ...]


def find_origin(graph: Graph, inputs: Sequence[np.ndarray], suspects: Collection[str]) -> NonFiniteSource | None:
    """None if the outputs are finite, or if no stored tensor among `suspects` has a part in it.

    The search goes back from the outputs, because sound models hold infinities too, as in attention masks.
    """
    values = run(graph, dict(zip(graph.input_names, inputs, strict=True)))
    affected = graph.descendants(suspects)
    name = _worst(graph.outputs, values, affected)
    while name in graph.producers:
        node = graph.producers[name]
        source = _worst(node.reads, values, affected)
        if source is None or source in suspects:
            if not (tensors := _nearest(graph, node, suspects)):
                return None
            return NonFiniteSource(node, "NaN" if np.isnan(values[name]).any() else "infinity", tensors)
        name = source
    return None


def _worst(names: Sequence[str], values: Mapping[str, Any], affected: Collection[str]) -> str | None:
    """Of the values that are not finite, one with NaN if there is any, and else one that the suspects affect."""
    failed = [name for name in names if not np.isfinite(values[name]).all()]
    return max(failed, key=lambda name: (bool(np.isnan(values[name]).any()), name in affected), default=None)


def _nearest(graph: Graph, node: Node, suspects: Collection[str]) -> tuple[str, ...]:
    seen, waiting = dict.fromkeys(node.reads), deque(node.reads)
    while waiting:
        producer = graph.producers.get(waiting.popleft())
        for name in producer.reads if producer else ():
            if name not in seen:
                seen[name] = None
                waiting.append(name)
    return tuple(name for name in seen if name in suspects)
