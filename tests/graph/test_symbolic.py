"""Expressions agree with Python's integers, whatever they are simplified to."""

import itertools
import operator
import random

import pytest

from mstrain.graph.symbolic import Constraints, exact_quotient, lower_bound, maximum, minimum, symbol, value_at

N, M = symbol("n"), symbol("m")
SIZES = (1, 2, 3, 7, 31, 32, 33, 511, 512, 700, 80001)


def random_expression(rng, depth):
    """An expression, and the same as a function of integers."""
    if not depth or rng.random() < 0.15:
        number = rng.choice([-3, -1, 1, 2, 5, 32, 512])
        return rng.choice([(N, lambda n, m: n), (M, lambda n, m: m), (number, lambda n, m: number)])
    left, compute_left = random_expression(rng, depth - 1)
    if rng.random() < 0.4:
        function, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, 4, 512, -2])
        return function(left, divisor), lambda n, m: function(compute_left(n, m), divisor)
    right, compute_right = random_expression(rng, depth - 1)
    symbolic, plain = rng.choice(
        [(maximum, max), (minimum, min), *[(f, f) for f in (operator.add, operator.sub, operator.mul)]]
    )
    return symbolic(left, right), lambda n, m: plain(compute_left(n, m), compute_right(n, m))


def test_values_and_bounds_of_random_expressions():
    rng = random.Random(0)
    for _ in range(400):
        expression, compute = random_expression(rng, 4)
        for n, m in rng.sample(list(itertools.product(SIZES, SIZES)), 10):
            assert value_at(expression, {"n": n, "m": m}) == compute(n, m), expression
            assert lower_bound(expression) <= compute(n, m) <= -lower_bound(-expression), expression


def test_equal_sizes_have_one_form():
    halved = N
    for _ in range(5):
        halved = (halved - 1) // 2 + 1
    assert halved == (N + 31) // 32
    assert (N + (512 - N % 512) % 512) % 512 == 0
    assert maximum(N, minimum(N, 1000)) == N
    assert exact_quotient((N - 2) * (M // 2 - 1) * 8, (N - 2) * 4) == M // 2 * 2 - 2
    assert exact_quotient(N * 8 + 4, N) is None


def test_a_requirement_fixes_a_size_or_rules_sizes_out():
    constraints = Constraints()
    assert constraints.require_equal(N * M * 6, M * 48) == M * 48
    assert constraints.simplified(N + 1) == 9
    constraints.require_at_least(M // 4 - 1, 1)
    assert [constraints.refute({"m": size}) for size in (7, 8)] == [True, False]
    with pytest.raises(ValueError, match="expected equal"):
        constraints.require_equal(N, 5)


def test_what_a_branch_requires_stays_in_it():
    constraints = Constraints()
    constraints.nested().require_equal(N, 8)
    assert constraints.simplified(N) == N
