import jax
import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, TensorSpec
from mstrain.ops import run
from mstrain.passes.differentiate import differentiate
from tests.helpers import op_types
from tests.passes.random_graphs import FLOAT, NCHW, Net, RandomNet, results, seeded_inputs, with_loss


def assert_gradients_are_those_of_jax(graph):
    """The rules against `jax.grad` of the ops' definitions."""
    graph = with_loss(graph)
    loss, given, weights = graph.outputs[0], seeded_inputs(graph), sorted(graph.variables)
    after, gradients = differentiate(graph, loss, weights)
    assert after.outputs == (loss, *gradients.values())
    found = dict(zip(gradients, results(after, given)[0][1:]))
    total = jax.jit(jax.grad(lambda values: run(graph, given | values)[loss]))
    for name, expected in total({name: graph.tensors[name] for name in weights}).items():
        actual = found.get(name, np.zeros(expected.shape))
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=1e-4 * max(1, np.abs(expected).max()), err_msg=name)


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs(seed):
    net = RandomNet(seed)
    net.pool.append(net.add("Mul", "x", net.values(*net.shape("x"))))
    assert_gradients_are_those_of_jax(net.grow(14))


def test_products_of_every_form():
    net, outputs = Net(x=(1,)), []
    for left, right in [((2, 3, 3), (3, 3)), ((3, 3), (2, 3, 3)), ((2, 1, 3, 3), (4, 3, 3))]:
        for flips in [(False, False), (False, True), (True, False), (True, True)]:
            operands = net.values(*left), net.values(*right), net.values(3, 1)
            outputs.append(net.add("MatMul", *operands, **dict(zip(("transpose_a", "transpose_b"), flips))))
    assert_gradients_are_those_of_jax(net.done(*outputs, net.add("MatMul", net.values(3), net.values(3, 2))))


def test_tables_quotients_and_transposed_convolutions():
    net = Net(x=(1,))
    rows = net.add("Gather", net.values(4, 2, 3), net.constant([0, -1, 3]))
    quotient = net.add("Div", rows, net.values(2, 1, low=0.5))
    normalized = net.add_many("LayerNorm", 3, quotient, net.values(3), axis=1, epsilon=1e-3)[0]
    attrs = {"strides": (2,), "pads": ((1, 0),), "output_pads": (1,), "filter_layout": "ois", **NCHW}
    y = net.add("ConvTranspose", normalized, net.values(2, 5, 3), net.values(5), **attrs)
    assert_gradients_are_those_of_jax(net.done(y))


def test_the_backward_pass_stops_at_the_first_weight_and_at_stop_gradient():
    net = Net(x=(2, 3, 4))
    frozen = net.relu(net.conv("x", 2, bias=False))
    stopped = net.add("StopGradient", net.values(2, 1))
    graph = with_loss(net.done(net.add("Mul", net.conv(frozen, 2, bias=False), stopped)))
    after, gradients = differentiate(graph, graph.outputs[0], net.weights[1:])
    assert list(gradients) == net.weights[2:]
    assert {"ConvInputGrad", "ActivationGrad"}.isdisjoint(op_types(after))


def test_a_loop_of_unknown_length_is_refused_only_behind_a_weight():
    state = (TensorSpec("s", (), FLOAT),)
    condition = Graph((Node("Less", ("s", "ten"), ("more",)),), state, ("more",), {"ten": np.array(10, FLOAT)})
    body = Graph((Node("Exp", ("s",), ("next",)),), state, ("next",))
    net = Net(x=())
    grown = net.add("While", net.add("Mul", "x", net.values()), name="grow", condition=condition, body=body, carried=1)
    graph = net.done(net.add("Mul", grown, net.values()))
    with pytest.raises(ModelError, match=r"'grow'.*trip count"):
        differentiate(graph, graph.outputs[0], net.weights)
    assert list(differentiate(graph, graph.outputs[0], net.weights[1:])[1]) == net.weights[1:]
