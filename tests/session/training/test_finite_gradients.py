"""Gradients at points where a slope is infinite but PyTorch's gradient is not."""

import numpy as np
import pytest

from tests.models import Sketch, compiled, examples


def root_of_squares(s, x):
    return s.add("Sqrt", s.add("Reduce", s.add("Square", x), kind="sum", axes=(1,), keepdims=True))


def cubic_norm(s, x):
    cubes = s.add("Pow", s.add("Abs", x), s.constant(3.0))
    return s.add("Pow", s.add("Reduce", cubes, kind="sum", axes=(1,), keepdims=True), s.constant(1 / 3))


def cut_off_by_a_maximum(s, x):
    """The loser of a maximum gets no gradient, even where the winner's is infinite."""
    return s.add("Acosh", s.add("Maximum", s.add("Mul", x, s.constant(9.0)), s.constant(1.0)))


def attention_without_a_key(s, x):
    mask = s.add("Where", s.add("Equal", x, s.constant(0.0)), s.constant(-np.inf), s.constant(0.0))
    y = s.add("Softmax", s.add("Add", x, mask))
    return s.add("Where", s.add("IsNaN", y), s.constant(0.0), y)


@pytest.mark.parametrize("kernels", ["", "xla"])
@pytest.mark.parametrize("spell", [root_of_squares, cubic_norm, cut_off_by_a_maximum, attention_without_a_key])
def test_a_row_of_zeros_adds_nothing_to_the_gradient(spell, kernels, monkeypatch):
    if kernels:
        monkeypatch.setenv("MSTRAIN_KERNELS", kernels)
    s = Sketch(x=(4,))
    hidden = s.add("MatMul", "x", s.weight("first", 4, 5))
    model = s.model(s.dense(s.add("Mul", spell(s, hidden), s.constant(np.ones((1, 5)))), "last", 5, 3))
    x, y = examples(8)
    x[0] = 0
    found = compiled(model, trainable="first").gradients(x, y)["first"]
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, model.gradients(x[1:], y[1:])["first"] * 7 / 8, rtol=1e-4, atol=1e-6)
