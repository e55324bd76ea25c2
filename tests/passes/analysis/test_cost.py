from mstrain.passes.analysis.cost import operations
from tests.passes.random_graphs import Net


def test_products_count_their_multiply_adds_and_other_ops_their_results():
    net = Net(x=(2, 4, 5, 5))
    features = net.add("Flatten", net.conv("x", 6, groups=2))
    graph = net.done(net.add("MatMul", features, net.values(150, 7)))
    assert operations(graph) == 2 * 300 * (2 * 9) + 300 + 2 * 14 * 150
