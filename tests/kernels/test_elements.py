"""Typed loads and stores, and integer vectors, against NumPy."""

import ctypes
import operator

import numpy as np
import pytest

from mstrain import kernels
from mstrain.kernels.codegen.code import ELEMENT_TYPES, ENTRY, Buffer, Code
from mstrain.kernels.codegen.compiler import Library, compile_module
from mstrain.kernels.target import baseline_target

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")


@pytest.fixture(params=[kernels.current_target, baseline_target])
def target(request):
    return request.param()


def run(target, body, *arrays):
    code = Code(target)
    body(code, *(code[Buffer("output", index, array.dtype)] for index, array in enumerate(arrays)))
    library = Library(compile_module(code.module(), target), ENTRY)
    words = np.array([arrays[a.index].ctypes.data if isinstance(a, Buffer) else a for a in code.arguments], np.int64)
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.addresses[ENTRY])(0, words.ctypes.data, 0)


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_elements_convert_to_and_from_float32(target, dtype):
    x = np.random.default_rng(0).uniform(0 if dtype.kind == "u" else -120, 120, 19).astype(np.float32)
    x[::5] = 0
    stored, back, first = np.ones(20, dtype), np.ones(20, np.float32), np.ones(1, np.float32)

    def body(c, x, stored, back, first):
        c.each_vector(0, c.parameter(19), lambda at, lanes: c.store(stored + at, c.load(x + at, lanes), lanes))
        c.copy(back, stored, 19)
        c.store(first, c.broadcast(stored + 1), 1)

    run(target, body, x, stored, back, first)
    expected = [*x.astype(dtype).astype(np.float32), 1]
    assert stored.astype(np.float32).tolist() == back.tolist() == expected
    assert first[0] == expected[1]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, np.uint8])
def test_floats_beyond_an_integer_type_saturate(target, dtype):
    x, y = np.array([np.nan, -np.inf, 1e20, 2.9], np.float32), np.ones(4, dtype)
    run(target, lambda c, x, y: c.copy(y, x, 4), x, y)
    assert y.tolist() == [0, np.iinfo(dtype).min, np.iinfo(dtype).max, 2]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_arithmetic(target, dtype):
    a, b = np.random.default_rng(1).integers(2**32, size=(2, 4), dtype=np.uint32).view(dtype)
    a[0], b[1] = b[0], ~dtype(0)
    formulas = [getattr(operator, name) for name in ("add", "sub", "mul", "and_", "or_", "xor", "lt", "le", "gt", "ge")]
    formulas += [lambda a, b: a << 3, lambda a, b: b >> 5, lambda a, b: -a, lambda a, b: ~(a < b) ^ (a > b)]
    results = np.zeros((len(formulas), 4), dtype)

    def body(c, a, b, results):
        for row, formula in enumerate(formulas):
            c.store(results + 4 * row, formula(c.load_ints(a, 4), c.load_ints(b, 4)), 4)

    run(target, body, a, b, results)
    assert results.tolist() == [formula(a, b).astype(dtype).tolist() for formula in formulas]
