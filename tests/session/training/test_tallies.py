import jax
import numpy as np
import pytest

from mstrain import metrics
from mstrain.session.training.tallies import looped


@pytest.mark.parametrize("metric", [metrics.Accuracy(), metrics.F1(), metrics.Perplexity(), metrics.ConfusionMatrix()])
@pytest.mark.parametrize("count", [1, 4, 300])
def test_equals_the_tally_of_the_batch(metric, count):
    rng = np.random.default_rng(count)
    scores, labels = rng.standard_normal((count, 4), np.float32), rng.choice(np.int32([-100, 0, 1, 2, 3]), count)
    np.testing.assert_allclose(jax.jit(looped(metric.tally))(scores, labels), metric.tally(scores, labels), rtol=1e-5)
