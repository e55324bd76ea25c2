import numpy as np
import pytest

from mstrain.graph import Node
from mstrain.ops import attributes
from mstrain.passes.layout import to_layout
from tests.helpers import op_types
from tests.passes.random_graphs import NCHW, Net, assert_equivalent


def moved(before, *layouts):
    after = to_layout(before, *layouts)
    assert_equivalent(before, after)
    assert op_types(to_layout(after, *layouts)) == op_types(after)
    return after


def image_transposes(graph):
    on_data = graph.descendants(graph.input_names)
    return [node for node in graph.nodes if node.op == "Transpose" and node.inputs[0] in on_data]


@pytest.mark.parametrize("batch", [1, 2])
def test_one_transpose_serves_a_whole_network(batch):
    net = Net(x=(batch, 3, 4, 4))
    x = net.add("Sub", "x", net.values(3, 1, 1, variable=False))
    x = net.relu(net.add("Add", net.batch_norm(net.conv(x, 3)), x))
    gate = net.conv(net.add("Reduce", x, kind="mean", axes=(2, 3), keepdims=True), 3, 1)
    left, right = net.add_many("Split", 2, net.add("Mul", x, gate), axis=1, sizes=(1, 2))
    x = net.add("Concat", net.conv(left, 2), net.add("Softmax", right, axis=1), axis=1)
    x = net.add("Slice", net.add("Pad", x, pads=(0, 0, 1, 0, 0, 0, 0, 2)), starts=(0, 1), ends=(9, 4))
    x = net.add("AvgPool", net.add("Mul", x, net.values(3, 1, 1)), window=(5, 6), **NCHW)
    after = moved(net.done(net.add("Flatten", x)))
    assert len(image_transposes(after)) == 1
    assert {attributes(node).get("layout") for node in after.nodes} == {None, "channels_last"}


def test_the_other_way_round_restores_the_graph():
    net = Net(x=(2, 3, 4, 4))
    before = net.done(net.add("Flatten", net.relu(net.conv(net.conv("x", 4), 2))))
    there = moved(before)
    assert len(image_transposes(there)) == 2
    assert op_types(moved(there, "channels_first", "ois")) == ["Conv", "Conv", "Activation", "Flatten"]


def test_constants_are_transposed_at_once():
    net = Net(x=(2, 4, 4, 3))
    assert op_types(moved(net.done(net.conv("x", 4, layout="channels_last", variable=False)))) == ["Conv"]


def test_a_channel_shuffle_needs_only_its_own_transpose():
    net = Net(x=(2, 4, 3, 3))
    grouped = net.add("Transpose", net.reshape(net.conv("x", 6), (2, 2, 3, 3, 3)), perm=(0, 2, 1, 3, 4))
    y = net.add("Reduce", net.conv(net.reshape(grouped, (2, 6, 3, 3)), 2), kind="max", axes=(2, 3))
    assert [node.attrs["perm"] for node in image_transposes(moved(net.done(y)))] == [(0, 2, 3, 1), (0, 1, 2, 4, 3)]


def test_branches_share_a_transpose():
    net = Net(x=(2, 3, 4, 4))
    y = net.add("AddN", *(net.conv(net.add(op, "x"), 2) for op in ("Neg", "Abs", "Exp")))
    assert len(image_transposes(moved(net.done(net.add("Reduce", y, kind="sum"))))) == 1


def test_transposes_that_cancel_leave_the_outputs_their_names():
    net = Net(x=(2, 3))
    assert op_types(moved(net.done(net.add("Transpose", net.add("Transpose", "x"))))) == ["Identity"]


@pytest.mark.parametrize("by_rule", [True, False])
def test_a_training_step_on_filters_stored_for_the_kernels_moves_only_its_input(by_rule):
    net = Net(x=(2, 3, 4, 4))
    stored = [net.values(3, 3, 3, 5) for _ in range(2)]
    w, velocity = (net.add("Transpose", name, perm=(3, 2, 0, 1)) for name in stored)
    attrs = {"filter_layout": "ois", "pads": "same", **NCHW}
    y = net.relu(net.add("Conv", "x", w, **attrs))
    pooled = net.add("Reduce", y, kind="mean", axes=(2, 3), keepdims=True)
    dy = net.add("ActivationGrad", net.add("Tile", pooled, repeats=(1, 1, 4, 4)), y, kind="relu")
    if by_rule:
        dw = net.add("ConvWeightGrad", dy, "x", window=(3, 3), **attrs)
    else:
        dw = net.add("Gradient", "x", w, dy, of="Conv", attrs=tuple(attrs.items()), arity=2, wrt=(1,))
    rate = net.constant(np.float32([0.1]))
    net.append(Node("SGD", (w, dw, rate, velocity, rate), ("new_w", "new_velocity")))
    accepted = net.add("AllFinite", dw)
    kept = [net.add("Commit", accepted, new, old) for new, old in (("new_w", w), ("new_velocity", velocity))]
    updates = {name: net.add("Transpose", new, perm=(2, 3, 1, 0)) for name, new in zip(stored, kept)}
    assert op_types(moved(net.done(pooled, updates=updates))).count("Transpose") == 1
