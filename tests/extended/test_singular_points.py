"""The functions whose spellings in ONNX need a rule of ours. `test_all_singular_points.py` has the whole sweep."""

import functools

import pytest

from tests.extended.modules import load
from tests.extended.singular_points import assert_pytorchs_gradients

NAMES = [
    *("norm", "norm 3", "norm 0.5", "matrix_norm", "normalize", "cosine", "pairwise_distance", "cdist of many", "std"),
    *("sqrt of clamp at 0", "pow 0", "pow by zero", "atan2", "acos of clamp", "logsigmoid", "bce with logits", "prod"),
    *("masked softmax", "masked logsumexp"),
]


@pytest.mark.parametrize(("dynamo", "more"), [(False, "attention with a masked row"), (True, "sinc")])
def test_gradients_are_pytorchs(dynamo, more):
    assert_pytorchs_gradients([*NAMES, more], functools.partial(load, dynamic=(), dynamo=dynamo))
