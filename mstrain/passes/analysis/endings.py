"""The final Softmax or Sigmoid of an output."""

from typing import NamedTuple

from mstrain.graph import Graph, Node
from mstrain.passes.analysis.context import GraphContext, rearranges  # noqa: F401
from mstrain.passes.analysis.outputs import SOFTMAX, Scale, find_meaning


class Ending(NamedTuple):
    node: Node


def find_ending(graph: Graph, output: str) -> Ending | None:
    meaning = find_meaning(GraphContext(graph), output)
    if meaning.scale != Scale.PROBABILITIES:
        return None
    return Ending(Node("Softmax" if meaning.activation == SOFTMAX else "Activation", (), ()))
