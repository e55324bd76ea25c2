import re
from types import SimpleNamespace

import numpy as np
import pytest

from mstrain import checks
from mstrain.session.training.budget import StepCosts, choose_plan
from tests.models import assert_same, cnn, compiled, examples, mlp

X, Y = examples(8, (2, 16, 16))


@pytest.fixture(autouse=True)
def two_threads_at_most(monkeypatch):
    """Each thread has scratch memory that no plan saves. With many, it outweighs these small models' activations."""
    monkeypatch.setenv("MSTRAIN_THREADS", "2")


def deep(norm=True, dropout=0.0, **options):
    return compiled(
        cnn(width=16, depth=6, size=16, norm=norm, dropout=dropout), "momentum", learning_rate=0.01, **options
    )


def need(model):
    return checks.byte_size("need", re.search(r"(\S+)( of a budget of \S+)? in all", model.summary())[1])


@pytest.mark.parametrize(
    ("options", "share", "plan"),
    [({}, 0.85, "keeping"), ({"norm": False, "metrics": ["accuracy"]}, 0.55, "micro-batches")],
)
def test_a_budget_changes_the_plan_and_not_the_result(options, share, plan):
    free = deep(**options)
    history = free.fit(X, Y, epochs=2, verbose=False)
    tight = deep(memory_budget=int(need(free) * share), **options)
    assert_same(dict(tight.fit(X, Y, epochs=2, verbose=False)), dict(history), 1e-5)
    assert_same(tight, free, 1e-5)
    assert f"Plan for batches of 8: {plan}" in tight.summary()
    assert need(tight) < need(free)


def test_a_refusal_names_the_smallest_budget_that_works_and_dropout_stays_the_same():
    model, free = deep(dropout=0.2, memory_budget="1kB"), deep(dropout=0.2)
    with pytest.raises(ValueError, match="batches of 8 need at least") as refusal:
        model.fit(X, Y, verbose=False)
    assert_same(model, free)
    tight = deep(dropout=0.2, memory_budget=re.search(r"at least (\S+),", str(refusal.value))[1])
    assert tight.train_step(X, Y) == pytest.approx(free.train_step(X, Y), rel=1e-6)
    assert_same(tight, free, 1e-5)


def test_a_refusal_tells_a_budget_from_a_need_that_rounds_to_the_same_figure():
    work = StepCosts(batch_size=1, held=0, gradients=0, split_cost=0, can_split=False)
    with pytest.raises(ValueError, match=r"at least 4\.9MB, and the budget is 4,810,000 bytes"):
        choose_plan(work, 4_810_000, lambda plan: SimpleNamespace(working_bytes=4_700_000))


def test_one_bad_micro_batch_skips_the_whole_step():
    free = deep(norm=False)
    free.train_step(X, Y)
    tight, x = deep(norm=False, memory_budget=int(need(free) * 0.55)), X.copy()
    x[-1] = np.nan
    with pytest.warns(RuntimeWarning, match="not finite"):
        tight.train_step(x, Y)
    tight.train_step(X, Y)
    assert_same(tight, free, 1e-5)


def test_summary_shows_the_plan_before_training():
    assert "Plan for batches of 32: whole batches" in compiled(mlp(), memory_budget="1MiB").summary()


@pytest.mark.parametrize("kernels", ["", "xla"])
@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.1), ("float16", 0.03)])
def test_half_precision_gradients_are_close_to_float32(precision, error, kernels, monkeypatch):
    if kernels:
        monkeypatch.setenv("MSTRAIN_KERNELS", kernels)
    x, y = examples(7, (2, 5, 5))
    exact, rounded = (
        compiled(cnn(width=7, depth=2, size=5), precision=kind).gradients(x, y) for kind in ("float32", precision)
    )
    for name, gradient in rounded.items():
        assert gradient.dtype == np.float32
        assert np.linalg.norm(gradient - exact[name]) < error * np.linalg.norm(exact[name])
    assert not np.array_equal(rounded["conv2.weight"], exact["conv2.weight"])
