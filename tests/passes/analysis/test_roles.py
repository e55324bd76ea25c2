import numpy as np
import pytest

from mstrain.passes.analysis.roles import Role, TensorRole, dependents, find_roles, with_role
from tests.passes.random_graphs import Net


def weights_of(graph):
    return with_role(find_roles(graph, {}), Role.WEIGHT)


def test_slots_and_preprocessing():
    net = Net(x=(2, 3, 4))
    graph = net.done(net.batch_norm(net.conv(net.add("Sub", "x", net.values(3, 1)), 2)))
    assert weights_of(graph) == tuple(net.weights[1:5])
    assert with_role(find_roles(graph, {}), Role.STATISTIC) == tuple(net.weights[5:])
    stated = {net.weights[0]: TensorRole(Role.WEIGHT), net.weights[1]: TensorRole(Role.CONSTANT)}
    assert with_role(find_roles(graph, stated), Role.WEIGHT) == (net.weights[0], *net.weights[2:5])


@pytest.mark.parametrize(
    ("values", "trains"),
    [
        pytest.param([0.1, 0.2], True, id="position embedding"),
        pytest.param([1.0, 1.0], True, id="layer scale"),
        pytest.param([0.5], False, id="scalar"),
        pytest.param([0.0, 1.0], False, id="mask"),
        pytest.param([0.0, -np.inf], False, id="additive mask"),
        pytest.param([[0.1, 0.2]] * 3, False, id="one copy for each example"),
    ],
)
def test_a_tensor_outside_any_slot(values, trains):
    net = Net(x=(3, 4))
    other = net.constant(values)
    graph = net.done(net.add("Add", net.add("MatMul", "x", net.values(4, 2)), other))
    assert (other in weights_of(graph)) == trains


def test_reading_a_type_is_no_dependence():
    net = Net(x=(2,))
    outputs = net.add("Shape", "x"), net.add("CastLike", net.constant(1), "x"), net.add("CastLike", "x", "x")
    assert dependents(net.done(*outputs), ["x"]) == {"x", outputs[2]}


@pytest.mark.parametrize(
    ("outputs", "shape", "has_bias", "trains"),
    [
        (1, (1,), False, True),
        (1, (1, 1), False, True),
        (1, (), False, False),
        (2, (1,), False, False),
        (1, (1,), True, False),
    ],
)
def test_the_bias_of_a_layer_with_one_output(outputs, shape, has_bias, trains):
    net = Net(x=(3, 5, 4))
    product = net.add("MatMul", "x", net.add("Transpose", net.values(outputs, 4)), *[net.values(1)] * has_bias)
    graph = net.done(net.add("Add", bias := net.values(*shape), product))
    assert (bias in weights_of(graph)) == trains
