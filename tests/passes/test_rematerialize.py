import pytest

from mstrain.passes.differentiate import differentiate
from mstrain.passes.rematerialize import rematerialize
from tests.helpers import op_types
from tests.passes.random_graphs import Net, assert_equivalent, with_loss


def step_of(graph):
    """A graph with its gradients, and the number of its forward nodes."""
    graph = with_loss(graph)
    return differentiate(graph, graph.outputs[0], sorted(graph.variables))[0], len(graph.nodes)


def residual_blocks():
    net, x = Net(x=(2, 3)), "x"
    for _ in range(9):
        x = net.add("Add", x, net.add("Activation", net.add("MatMul", x, net.values(3, 3)), kind="tanh"))
    return step_of(net.done(x))


def kept(step, count):
    """How many forward values the rest reads."""
    made = {name for node in step.nodes[:count] for name in node.outputs}
    return len(made.intersection(name for node in step.nodes[count:] for name in node.reads))


@pytest.mark.parametrize("barriers", [False, True])
def test_it_keeps_fewer_values_and_the_same_gradients(barriers):
    before, count = residual_blocks()
    after = rematerialize(before, count, 0.3, barriers=barriers)
    assert kept(after, count) < 0.6 * kept(before, count)
    assert ("After" in op_types(after)) == barriers
    assert_equivalent(before, after)


def test_nothing_runs_twice_if_all_may_be_kept():
    step, count = residual_blocks()
    assert op_types(rematerialize(step, count, 1, barriers=True)) == op_types(step)
