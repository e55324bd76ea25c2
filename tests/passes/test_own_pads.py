import numpy as np
import pytest

from mstrain.passes.own_pads import absorb_pads
from mstrain.passes.quantization.activations import spell_rounding
from mstrain.passes.quantization.grids import Grid
from tests.helpers import op_types
from tests.passes.random_graphs import Net, assert_equivalent

AROUND = (0, 1, 0, 0, 0, 2, 1, 0)
GRID = Grid(0.01, -20)


def conv(net, x, **attrs):
    return net.add("Conv", x, net.values(3, 3, net.shape(x)[-1], 5), strides=(2, 1), **attrs)


def pool(net, x, **attrs):
    return net.add("MaxPool", x, window=(3, 3), strides=(2, 2), **attrs)


@pytest.mark.parametrize(
    ("layer", "filling", "rectified", "pad", "attrs", "is_absorbed"),
    [
        (conv, None, False, {}, {}, True),
        (conv, 0.0, False, {"pads": (5, 0), "axes": (-2,)}, {"dilations": (1, 2)}, True),
        (pool, -np.inf, False, {}, {}, True),
        (pool, None, True, {}, {}, True),
        (pool, None, False, {}, {}, False),
        (pool, -np.inf, False, {"pads": (3, 0), "axes": (1,)}, {}, False),
        (pool, -np.inf, False, {}, {"rounding": "ceil"}, False),
        (conv, 1.0, False, {}, {}, False),
        (conv, None, False, {}, {"pads": "same"}, False),
        (conv, None, False, {"mode": "reflect"}, {}, False),
        (conv, None, False, {"pads": (1, 0), "axes": (3,)}, {}, False),
        (conv, None, False, {"pads": (-1, 1), "axes": (1,)}, {}, False),
    ],
)
def test_only_neutral_padding_is_absorbed(layer, filling, rectified, pad, attrs, is_absorbed):
    net = Net(x=(2, 6, 7, 4))
    value = [] if filling is None else [net.constant(np.float32(filling))]
    padded = net.add("Pad", net.relu("x") if rectified else "x", *value, **{"pads": AROUND} | pad)
    before = net.done(layer(net, padded, **attrs))
    after = absorb_pads(before)
    assert ("Pad" not in op_types(after)) == is_absorbed
    if "axes" not in pad or layer is conv:  # a window of padding alone gives -inf
        assert_equivalent(before, after)


@pytest.mark.parametrize(
    ("first", "second", "roundings"),
    [(GRID, GRID, 1), (GRID, GRID._replace(scale=0.03), 2), (*[GRID._replace(low=-10)] * 2, 2)],
)
def test_padding_is_not_rounded_again_if_the_grid_holds_it(first, second, roundings):
    net = Net(x=(2, 6, 7, 4))
    before = net.done(conv(net, second.round(net, net.add("Pad", first.round(net, "x"), pads=AROUND))))
    after = absorb_pads(spell_rounding(before, ()))
    assert op_types(after).count("RoundToScale") == roundings
    assert ("Pad" in op_types(after)) == (roundings == 2)
    assert_equivalent(before, after)
