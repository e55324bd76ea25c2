import functools

import pytest
import torch

from mstrain import Model
from tests.extended.modules import load
from tests.extended.singular_points import FUNCTIONS, assert_pytorchs_gradients

READERS = {
    "torchscript": functools.partial(load, dynamic=()),
    "dynamo": functools.partial(load, dynamo=True),
    "from_torch": lambda module, x: Model.from_torch(module, torch.tensor(x)),
}
NOT_EXPORTED = {
    "torchscript": {
        *("pdist", "dist", "hypot", "complex abs", "spectrum", "angle", "renorm", "copysign", "asinh", "sinc", "xlogy"),
        *("nansum", "sort", "cumprod", "logaddexp", "logcumsumexp", "expm1 of clamp", "rounding", "smooth_l1"),
    },
    "dynamo": {"cdist", "cdist 1", "cdist 3", "pdist", "hypot", "copysign", "sort", "cumprod"},
}
NOT_EXPORTED["from_torch"] = NOT_EXPORTED["dynamo"]
# The file computes something else than PyTorch does, in ONNX Runtime too.
EXPORTED_WRONGLY = {
    "torchscript": {"cdist 1", "cdist 3", "cosine of one zero", "attention with a row of infinities"},
    "dynamo": {"attention with a masked row", "attention with a row of infinities"},
    "from_torch": set(),
}
GROUPS = 4


@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.parametrize("way", READERS)
def test_gradients_are_pytorchs(way, group):
    names = [name for name in FUNCTIONS if name not in NOT_EXPORTED[way] | EXPORTED_WRONGLY[way]]
    assert_pytorchs_gradients(names[group::GROUPS], READERS[way])
