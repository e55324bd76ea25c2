import numpy as np
import pytest

from mstrain.passes.analysis.channels import channel_axis, find_channels, input_channel_axis, whole_axes
from mstrain.passes.analysis.context import GraphContext
from tests.passes.random_graphs import NCHW, Net


def shuffled(net, x, split, perm, shape):
    return net.reshape(net.add("Transpose", net.reshape(x, (2, *split)), perm=perm), (2, *shape))


def group_norm(net, x):
    grouped = net.add("GroupNorm", net.reshape(x, (2, 2, -1)), "", "", epsilon=1e-5, **NCHW)
    return net.add("Mul", net.reshape(grouped, net.shape(x)), net.values(8, 1, 1))


AFTER_A_CONVOLUTION = {
    "group norm": (group_norm, 1),
    "pixel shuffle": (lambda net, x: shuffled(net, x, (2, 2, 2, 4, 4), (0, 1, 4, 2, 5, 3), (2, 8, 8)), 1),
    "depth to space": (lambda net, x: shuffled(net, x, (2, 2, 2, 4, 4), (0, 3, 4, 1, 5, 2), (2, 8, 8)), 1),
    "space to depth": (lambda net, x: shuffled(net, x, (8, 2, 2, 2, 2), (0, 3, 5, 1, 2, 4), (32, 2, 2)), 1),
    "channel shuffle": (lambda net, x: shuffled(net, x, (2, 4, 4, 4), (0, 2, 1, 3, 4), (8, 4, 4)), 1),
    "tokens as an image": (lambda net, x: shuffled(net, x, (8, 16), (0, 2, 1), (4, 4, 8)), -1),
    "anchors": (lambda net, x: shuffled(net, x, (2, 4, 4, 4), (0, 3, 4, 1, 2), (32, 4)), -1),
    "flat": (lambda net, x: net.reshape(x, (2, -1)), None),
    "dense": (lambda net, x: net.add("MatMul", x, net.values(4, 4)), -1),
}


@pytest.mark.parametrize(("tail", "axis"), AFTER_A_CONVOLUTION.values(), ids=AFTER_A_CONVOLUTION)
def test_channel_axis(tail, axis):
    net = Net(x=(2, 3, 4, 4))
    y = net.relu(tail(net, net.conv("x", 8)))
    assert channel_axis(GraphContext(net.done(y)), y) == axis


@pytest.mark.parametrize(
    ("start", "axis"),
    [
        (lambda net: net.conv(net.relu("x"), 2), 1),
        (lambda net: net.conv(net.add("Transpose", "x", perm=(0, 3, 1, 2)), 2), -1),
        (lambda net: net.add("Reduce", "x", kind="mean", axes=(1, 2)), -1),
        (lambda net: net.add("Flatten", "x"), None),
    ],
)
def test_input_channel_axis(start, axis):
    net = Net(x=(2, 3, 4, 5))
    assert input_channel_axis(net.done(start(net)), "x") == axis


@pytest.mark.parametrize("seed", range(40))
def test_channels_are_where_numbered_elements_say(seed):
    """Random reshapes and transposes: an axis is found if and only if only the channel changes along it."""
    rng, net = np.random.default_rng(seed), Net(x=(2, 3, 4, 4))
    y = net.conv("x", 4)
    cells = np.arange(128).reshape(2, 4, 4, 4)
    for _ in range(3):
        cuts = np.diff([0, *sorted(rng.choice(np.arange(1, 6), rng.integers(1, 4), replace=False)), 6])
        shape, perm = (2, *(2 ** int(cut) for cut in cuts)), (0, *map(int, 1 + rng.permutation(len(cuts))))
        y, cells = net.add("Transpose", net.reshape(y, shape), perm=perm), cells.reshape(shape).transpose(perm)
    places = cells - cells // 16 % 4 * 16
    expected = tuple(axis for axis in range(1 - cells.ndim, 0) if not np.diff(places, axis=axis).any())
    assert whole_axes(find_channels(GraphContext(net.done(y)), y)) == (expected or None)
