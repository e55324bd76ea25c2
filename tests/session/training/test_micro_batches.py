import numpy as np
import pytest

from mstrain.session.training import steps
from tests.models import Sketch, assert_same, compiled, examples

X, Y = examples(8)


def scaled(by_batch_size):
    s = Sketch(x=(4,))
    size = s.add("Cast", s.add("Gather", s.add("Shape", "x"), s.constant(np.int32(0))), dtype=np.dtype(np.float32))
    return s.model(s.dense(s.add("Mul", "x", size if by_batch_size else s.constant(8.0)), "fc", 4, 3))


@pytest.mark.parametrize("by_batch_size", [False, True])
def test_a_batch_is_not_split_where_the_model_computes_with_its_size(by_batch_size, monkeypatch):
    allowed = []

    def halves_if_allowed(work, budget, build):
        allowed.append(work.can_split)
        plan = steps.MemoryPlan(4 if work.can_split else 8)
        return plan, build(plan)

    monkeypatch.setattr(steps, "choose_plan", halves_if_allowed)
    tight, free = (compiled(scaled(by_batch_size), "sgd", memory_budget=budget) for budget in ("1MB", None))
    assert tight.train_step(X, Y) == pytest.approx(free.train_step(X, Y), rel=1e-6)
    assert_same(tight, free, 1e-6)
    assert allowed == [not by_batch_size]
