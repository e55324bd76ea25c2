import numpy as np
import pytest

from mstrain.passes.groups import merge_group_norms
from tests.helpers import op_types, run_graph
from tests.kernels.graph_cases import Sketch


def spelt_out(groups=3, scale=1.0, shape=(2, 6, 4, 5)):
    s = Sketch(np.random.default_rng(0))
    grouped = s.add("Reshape", s.random(2, 6, 4, 5), shape=(2, groups, -1))
    weights = (s.constant(np.full(groups, value, np.float32)) for value in (scale, 0))
    normalized = s.add("GroupNorm", grouped, *weights, epsilon=1e-5, layout="channels_first")
    return s.built(s.add("Reshape", normalized, shape=shape)), *s.arrays.values()


def test_keeps_results():
    graph, x = spelt_out()
    merged = merge_group_norms(graph)
    assert op_types(merged) == op_types(merge_group_norms(merged)) == ["GroupNorm"]
    np.testing.assert_allclose(run_graph(merged, x), run_graph(graph, x), atol=1e-6)


@pytest.mark.parametrize("change", [{"groups": 4}, {"scale": 2.0}, {"shape": (2, 6, 20)}])
def test_declines(change):
    graph, _ = spelt_out(**change)
    assert merge_group_norms(graph) is graph
