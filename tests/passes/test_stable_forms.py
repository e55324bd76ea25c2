import numpy as np
import pytest

from mstrain.passes.differentiate import differentiate
from mstrain.passes.stable_forms import stable_forms
from tests.helpers import op_types, run_graph
from tests.passes.random_graphs import Net


def sigmoid(net):
    return net.add("Activation", "x", kind="sigmoid")


def sinc(net):
    ratio = net.add("Div", net.add("Sin", "x"), "x")
    return net.add("Where", net.add("Equal", "x", net.constant(0.0)), net.constant(1.0), ratio)


# A spelling; then x, and the value and slope there.
CASES = {
    "log-sigmoid": (lambda net: net.add("Log", sigmoid(net)), [-200, 0], [-200, -np.log(2)], [1, 0.5]),
    "its complement": (
        lambda net: net.add("Log", net.add("Sub", net.constant(1.0), sigmoid(net))),
        [30, 0],
        [-30, -np.log(2)],
        [-1, -0.5],
    ),
    "logaddexp": (
        lambda net: net.add("Log", net.add("Add", net.add("Exp", "x"), net.add("Exp", net.add("Neg", "x")))),
        [200, 0],
        [200, np.log(2)],
        [1, 0],
    ),
    "atan2": (
        lambda net: net.add("Atan", net.add("Div", net.constant(2.0), "x")),
        [0, 2],
        [np.pi / 2, np.pi / 4],
        [-0.5, -0.25],
    ),
    "sinc": (sinc, [0, np.pi], [1, 0], [0, -1 / np.pi]),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_slope_at_a_point_where_the_spelling_fails(case):
    spell, x, values, slopes = CASES[case]
    net = Net(x=(2,))
    y = spell(net)
    graph = stable_forms(net.done(net.add("Reduce", y, kind="sum"), y))
    _, found, gradient = run_graph(differentiate(graph, graph.outputs[0], ["x"])[0], np.float32(x))
    np.testing.assert_allclose([found, gradient], [values, slopes], atol=1e-6)


def test_other_logarithms_and_divisions_stay():
    net = Net(x=(2,))
    not_a_complement = net.add("Log", net.add("Sub", net.constant(2.0), sigmoid(net)))
    softplus = net.add("Log", net.add("Add", net.add("Exp", "x"), net.constant(1.0)))
    scaled = net.add("Div", "x", net.constant(8.0))
    masked = net.add("Where", net.add("Equal", "x", net.constant(0.0)), net.constant(-9.0), scaled)
    graph = net.done(not_a_complement, softplus, masked)
    assert op_types(stable_forms(graph)) == op_types(graph)
