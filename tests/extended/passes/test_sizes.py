"""The analysis of sizes, on more random graphs than the quick tests have."""

import pytest

from tests.passes.analysis.sizes.test_claims import check_random_sizes


@pytest.mark.parametrize("seed", range(20, 300))
def test_random_arithmetic_on_sizes(seed):
    check_random_sizes(seed)
