import pytest

from mstrain.passes.dense import merge_dense_layers
from tests.helpers import op_types
from tests.passes.random_graphs import Net, assert_equivalent


def merged(before):
    after = merge_dense_layers(before)
    assert_equivalent(before, after)
    assert op_types(merge_dense_layers(after)) == op_types(after)
    return op_types(after)


@pytest.mark.parametrize("perm", [(), (1, 0), (-1, -2)])
def test_a_layer_becomes_one_node(perm):
    net = Net(x=(2, 5, 3))
    product = net.add("MatMul", net.add("Dropout", "x", rate=0.5), net.add("Transpose", net.values(4, 3), perm=perm))
    assert merged(net.done(net.add("Add", net.values(4), product))) == ["MatMul"]


@pytest.mark.parametrize("obstacle", ["shared", "output", "computed", "per row", "has a bias", "channels first"])
def test_the_sum_stays_apart(obstacle):
    net = Net(x=(2, 4, 3))
    product = net.add("MatMul", "x", net.values(3, 4), *[net.values(4)] * (obstacle == "has a bias"))
    bias = net.values(4, 1) if obstacle == "per row" else net.values(4)
    if obstacle == "channels first":
        total = net.add("BiasAdd", product, bias, layout="channels_first")
    else:
        total = net.add("Add", product, net.relu(bias) if obstacle == "computed" else bias)
    graph = net.done(total, *{"shared": [net.relu(product)], "output": [product]}.get(obstacle, []))
    assert merged(graph) == op_types(graph)


def test_other_transposes_and_a_last_dropout_stay():
    net = Net(x=(3, 3, 3))
    product = net.add("MatMul", net.add("Transpose", "x"), net.add("Transpose", net.values(3, 3), perm=(0, 1)))
    graph = net.done(net.add("Dropout", product, rate=0.5))
    assert merged(graph) == op_types(graph)
