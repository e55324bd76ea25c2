"""Updates that read each other's variables, or are no floats. `tests/kernels/graph_cases.py` has the optimizers."""

import numpy as np
import pytest

from mstrain.kernels import current_target
from tests.kernels.graph_cases import Sketch


def check_commits(s, updates, gone):
    accepted = s.add("AllFinite", s.random(3))
    updates = {name: s.add("Commit", accepted, value, name) for name, value in updates.items()}
    case = s.case(s.built(s.add("Report", accepted), updates=updates, variables=frozenset(updates)), ["Commit", *gone])
    expected = case.defined(*case.arrays)
    for run in (case.by_kernels, case.scheduled):
        for got, wanted in zip(run(current_target(), *case.arrays), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.fixture
def s():
    return Sketch(np.random.default_rng(0))


@pytest.mark.parametrize("size", [1, 37, 100_000])
def test_every_update_reads_the_values_from_before_the_step(s, size):
    a, b, c, d = (s.constant(s.rng.normal(size=size).astype(np.float32)) for _ in range(4))
    check_commits(s, {a: b, b: a, c: s.add("Sub", d, a), d: s.add("Sub", c, d)}, ["Sub"])


def test_integers_keep_all_their_bits(s):
    count, key = s.constant(np.int32(0)), s.constant(np.zeros(2, np.uint32))
    check_commits(s, {count: s.given(np.int32(2**24 + 1)), key: s.given(np.uint32([0x7F800001, 1]))}, [])


def test_a_broadcast_row_is_no_scalar(s):
    table, scale = s.constant(np.ones((4, 5), np.float32)), s.constant(np.float32(3))
    doubled = s.add("Add", scale, scale)
    check_commits(s, {table: s.add("Mul", s.add("Add", table, s.random(5)), doubled), scale: doubled}, ["Mul"])
