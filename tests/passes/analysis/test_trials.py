import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.passes.analysis.trials import common_contents, common_shape, trials


def test_sizes_that_fail_are_skipped_unless_all_do():
    def half(size):
        if size % 2:
            raise ModelError(f"{size} is odd")
        return size // 2

    assert list(trials(half, (3, 4, 5, 8))) == [2, 4]
    with pytest.raises(ModelError, match="3 is odd"):
        list(trials(half, (3, 5)))


def test_sizes_that_differ_become_dynamic():
    assert common_shape([(2, 7, 3), (2, 7, 3), (5, 7, 4)], "y") == (None, 7, None)
    with pytest.raises(ModelError, match="rank of 'y'"):
        common_shape([(2, 7), (2,)], "y")


def test_contents_are_common_if_all_trials_agree():
    value = np.float32([1, np.nan])
    assert common_contents([value, value.copy()]) is value
    for other in (None, value[::-1], value[None]):
        assert common_contents([value, other]) is common_contents([other, value]) is None
