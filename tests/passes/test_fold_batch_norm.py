import numpy as np
import pytest

from mstrain.graph import Quantized
from mstrain.passes.fold_batch_norm import fold_batch_norm
from tests.helpers import op_types
from tests.passes.random_graphs import NCHW, Net, assert_equivalent


def layer(net, kind, variable):
    if kind == "Conv":
        return net.conv("x", 6, groups=2, variable=variable)
    if kind == "ConvTranspose":
        return net.add(kind, "x", net.values(4, 3, 2, 2, variable=variable), filter_layout="ois", **NCHW)
    return net.add(kind, net.add("Flatten", "x"), net.values(3, 36, variable=variable), transpose_b=True)


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MatMul"])
def test_it_folds_and_keeps_results(kind, variable):
    net = Net(x=(2, 4, 3, 3))
    before = net.done(net.batch_norm(layer(net, kind, variable), variable=variable))
    after = fold_batch_norm(before, before.variables)
    on_data = after.descendants(["x"])
    assert [node.op for node in after.nodes if node.outputs[0] in on_data or not variable] == op_types(before)[:-1]
    assert_equivalent(before, after)
    assert op_types(fold_batch_norm(after, after.variables)) == op_types(after)


@pytest.mark.parametrize("obstacle", ["trains", "shared", "output", "quantized", "layout"])
def test_it_declines(obstacle):
    net = Net(x=(2, 4, 4, 4))
    y = net.conv("x", 4)
    weight = net.weights[0]
    outputs = [net.batch_norm(y, "channels_last" if obstacle == "layout" else "channels_first")]
    outputs += {"shared": [net.relu(y)], "output": [y]}.get(obstacle, [])
    if obstacle == "quantized":
        net.store(weight, Quantized(np.ones((4, 4, 3, 3), np.int8), *np.ones((3, 1, 1, 1, 1), np.float32)))
    graph = net.done(*outputs)
    frozen = graph.variables - {weight} if obstacle == "trains" else graph.variables
    assert op_types(fold_batch_norm(graph, frozen)) == op_types(graph)
