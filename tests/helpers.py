"""What tests of several packages share."""

from pathlib import Path

import jax
import numpy as np

from mstrain.ops import evaluate

LITE = Path(__file__).parent / "fixtures" / "lite"


def run_graph(graph, *inputs):
    return [np.asarray(output) for output in jax.jit(lambda *arrays: evaluate(graph, arrays))(*inputs)]


def op_types(graph):
    return [node.op for node in graph.nodes]
