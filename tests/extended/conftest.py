import sys

import pytest


@pytest.fixture(autouse=True)
def seeded_torch():
    # Some suites here run without PyTorch.
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
