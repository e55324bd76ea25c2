"""The properties of the passes and of the Core ML writer, on more seeds."""

import pytest

from tests.formats.coreml import test_layers
from tests.passes import test_differentiate, test_random_graphs, test_rebatch


@pytest.mark.parametrize("seed", range(10, 60))
def test_no_pass_changes_a_result(seed, tmp_path):
    test_random_graphs.test_layout_and_folding_change_no_result(seed)
    test_random_graphs.test_specialize_changes_no_result(seed)
    test_rebatch.test_random_graphs_take_any_batch(seed)
    test_differentiate.test_random_graphs(seed)
    test_layers.test_random_graphs(seed, tmp_path)
