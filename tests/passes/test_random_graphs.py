import pytest

from mstrain.passes.fold_batch_norm import fold_batch_norm
from mstrain.passes.layout import to_layout
from tests.passes.random_graphs import RandomNet, assert_equivalent


@pytest.mark.parametrize("seed", range(30))
def test_no_pass_changes_a_result(seed):
    graph = RandomNet(seed, batch=1 + seed % 2).grow(25)
    layouts = [("channels_last", "sio"), ("channels_first", "ois"), ("channels_last", "osi")][seed % 3]
    assert_equivalent(graph, to_layout(fold_batch_norm(graph, graph.variables), *layouts))
