import numpy as np

from mstrain.graph import Graph, Node, TensorSpec
from mstrain.passes.forward_only import forward_only
from tests.helpers import op_types, run_graph
from tests.passes.random_graphs import FLOAT


def around(op, **attrs):
    return Graph((Node(op, ("x",), ("y",), attrs),), (TensorSpec("x", (2,), FLOAT),), ("y",))


def test_derivatives_go_at_every_depth():
    custom = around("CustomDerivative", forward=around("Neg"), backward=around("Exp"), wrt=(0,))
    assert op_types(forward_only(around("StopGradient"))) == ["Identity"]
    after = forward_only(forward_only(around("Scan", body=custom, carried=1, length=3)))
    assert op_types(after.nodes[0].attrs["body"]) == ["Neg", "Identity"]
    np.testing.assert_array_equal(run_graph(after, np.float32([1, 2])), [[-1, -2]])
