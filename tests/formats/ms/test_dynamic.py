"""No size of a dynamic dimension ends up in a graph that is read or written."""

import numpy as np
import pytest

import mstrain
from mstrain.formats import ms
from tests.formats.ms.cases import normal, standardized
from tests.formats.ms.dynamic_cases import DYNAMIC
from tests.formats.ms.files import File
from tests.formats.ms.models import assert_exports, predict_here
from tests.formats.ms.test_ops import assert_gives


def strided(file, shape, stride):
    return file.node("MaxPoolFusion", file.input(shape), kernel_size=(1, 1), strides=(stride, stride))


def test_the_rest_of_a_split():
    file, x = File(), normal(3, 7)
    parts = file.node("Split", file.input((-1, -1)), count=2, axis=1, output_num=2, size_splits=(2, -1))
    assert_gives(ms.read(file.bytes(*parts)).graph, x, [x[:, :2], x[:, 2:]])


def test_a_tile_of_a_map_that_has_one_cell_at_the_first_sizes():
    file, x = File(), normal(1, 256, 256, 1)
    y = file.node("TileFusion", strided(file, (1, -1, -1, 1), 128), [1, 2, 2, 1])
    assert_gives(ms.read(file.bytes(y)).graph, x, [np.tile(x[:, ::128, ::128], (1, 2, 2, 1))])


def test_a_scale_for_each_example():
    file, x = File(), normal(5, 3, 4, 4)
    image = file.input((-1, 3, 4, 4))
    y = file.node("ScaleFusion", image, file.node("ReduceFusion", image, [2, 3]), axis=0)
    assert_gives(ms.read(file.bytes(y)).graph, x, [x * x.mean((2, 3), keepdims=True)])


def test_a_channel_count_that_equals_the_first_size():
    file, x, gain = File(), normal(1, 5, 96), normal(96)
    y = file.node("InstanceNorm", file.input((1, -1, 96)), gain, gain, epsilon=0.01)
    assert_gives(ms.read(file.bytes(y)).graph, x, [standardized(x, 1, 0.01) * gain + gain])


@pytest.mark.parametrize(("height", "stride", "rows"), [(-1, 32, 2), (-1, 256, 2), (1, 32, 1)])
def test_a_pool_gets_no_pads_from_an_example_size(height, stride, rows):
    """The map is smaller than the window at the first sizes, and with a fixed height at every size."""
    file = File()
    y = file.node("AvgPoolFusion", strided(file, (1, height, -1, 1), stride), kernel_size=(7, 7), strides=(1, 1))
    x = np.ones((1, 8 * stride if height < 0 else height, 8 * stride, 1), np.float32)
    assert_gives(ms.read(file.bytes(y)).graph, x, [np.ones((1, rows, 2, 1), np.float32)])


def test_a_node_that_needs_a_fixed_size_is_refused():
    file = File()
    y = file.node("SpaceToDepth", file.input((1, 4, 4, -1)), block_size=2, name="focus")
    with pytest.raises(mstrain.ModelError, match=r"'focus'.*needs a fixed size"):
        ms.read(file.bytes(y))


@pytest.mark.parametrize("name", [name for name in DYNAMIC if "512" in name or "audio" in name or "branches" in name])
def test_an_export_is_right_at_lengths_far_apart(name, tmp_path):
    assert_exports(DYNAMIC[name], tmp_path / "model.ms", predict_here)
