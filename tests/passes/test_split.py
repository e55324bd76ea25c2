import numpy as np

from mstrain.passes.split import split
from tests.helpers import op_types, run_graph
from tests.passes.random_graphs import Net, seeded_inputs


def test_the_parts_together_give_the_results():
    net = Net(x=(2, 3))
    early = net.add("Exp", net.add("Neg", "x"))
    graph = net.done(net.add("Add", net.add("Mul", early, w := net.values(3)), "x"), net.relu(early))
    first, rest = split(graph, [w])
    assert (op_types(first), op_types(rest)) == (["Neg", "Exp", "Activation"], ["Mul", "Add"])
    assert (first.variables, rest.variables) == (set(), {w})
    x = seeded_inputs(graph)["x"]
    np.testing.assert_allclose(run_graph(rest, x, *run_graph(first, x)), run_graph(graph, x), atol=1e-6)
