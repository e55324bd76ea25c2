"""Exported random ops, in Lite's runtime."""

import numpy as np
import pytest
from scipy import stats

from tests.session.training.test_random import ZEROS, assert_follows, loaded


@pytest.mark.parametrize(
    ("steps", "distribution"),
    [
        ("y = RandomNormalLike<scale = 2.0>(x)", stats.norm(0, 2)),
        ("a = RandomUniform<shape = [2000, 8]>() y = Add(x, a)", stats.uniform()),
    ],
)
def test_each_run_draws_anew(steps, distribution, wheel, path):
    loaded(steps, "float[2000, 8] y", batch=2000).export(path)
    (first,), (second,) = wheel.predict_each(path, [[ZEROS]] * 2)
    assert_follows(first, distribution)
    assert not np.allclose(first, second)
