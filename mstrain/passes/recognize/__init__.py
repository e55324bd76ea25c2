"""Finding whole ops where a source has spelt them out as arithmetic."""

from mstrain.graph import Graph
from mstrain.passes.analysis.sizes import Sizes
from mstrain.passes.recognize.activations import SMOOTH_AT_ZERO, activations
from mstrain.passes.recognize.norms import layer_norm, layer_norm_weights
from mstrain.passes.recognize.reductions import binary_softmax, mean, softmax
from mstrain.passes.rules import rewrite


def recognize(graph: Graph, sizes: Sizes | None = None) -> Graph:
    """Replace the arithmetic of activations, means, softmax and LayerNorm by whole ops, in a graph with or without types.

        Mul(Mul(x, Add(Erf(Div(x, 1.41421)), 1)), 0.5)  ->  Activation(x, kind="gelu")

    It declines where a coefficient is a variable or has another value. It leaves the spellings of a ReLU and its
    relatives, since each has its own gradient at 0.
    """
    wholes = [mean, softmax, binary_softmax, layer_norm, activations(SMOOTH_AT_ZERO)]
    return rewrite(graph, wholes, [layer_norm_weights(graph)], sizes=sizes)
