import numpy as np
import pytest

from mstrain.graph import Builder
from mstrain.passes.analysis.endings import class_axis, find_ending
from tests.helpers import run_graph
from tests.passes.random_graphs import Net, seeded_inputs


@pytest.mark.parametrize("op", ["Softmax", "Activation"])
def test_the_sigmoid_of_binary_logits_is_the_output(op):
    net = Net(x=(4, 3))
    probabilities = net.add(op, "x", **{"kind": "sigmoid"} if op == "Activation" else {})
    graph = net.done(y := net.add("Gather", net.add("Identity", probabilities), net.constant(1), axis=1))
    builder = Builder.extending(graph)
    logits = find_ending(graph, y).logits(builder, binary=True)
    logits, expected = run_graph(builder.graph(graph.inputs, (logits, y)), seeded_inputs(graph)["x"])
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), expected, rtol=1e-5)


def test_arithmetic_after_a_softmax_is_no_ending():
    net = Net(x=(4, 3))
    y = net.add("Neg", net.add("Softmax", "x"))
    assert find_ending(net.done(y), y) is None


@pytest.mark.parametrize(
    ("ending", "axis"),
    [
        (lambda net: net.relu(net.conv("x", 2)), 1),
        (lambda net: net.add("Transpose", net.conv("x", 2), perm=(0, 2, 1)), -1),
        (lambda net: net.add("MatMul", net.conv("x", 2), net.values(5, 2)), -1),
        (lambda net: net.add("Softmax", net.conv("x", 2), axis=2), 2),
        (lambda net: net.add("Transpose", net.add("Softmax", "x"), perm=(0, 2, 1)), 1),
        (lambda net: net.add("Transpose", net.add("LogSoftmax", "x", axis=1), perm=(0, 2, 1)), -1),
    ],
)
def test_class_axis(ending, axis):
    net = Net(x=(2, 3, 5))
    y = ending(net)
    assert class_axis(net.done(y), y) == axis
