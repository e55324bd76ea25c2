"""ONNX's own node test cases, run through `Model` with every input but the first made an initialiser."""

import copy
import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from mstrain import Model


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    # These drop at random when they are run, where we drop only in a training step.
    found = [case for case in found if "training_dropout" not in case.name or "zero_ratio" in case.name]
    # These expect the numbers that NumPy's generator gave.
    return {case.name: case for case in found if "bernoulli" not in case.name}


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def check(case):
    """Raise `ModelError` if the case is refused, and AssertionError if it gives a wrong value."""
    model = copy.deepcopy(case.model)
    inputs, outputs = ([_array(value) for value in side] for side in case.data_sets[0])
    for declared, value in list(zip(model.graph.input, inputs))[1:]:
        if isinstance(value, np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    results = Model.load(model.SerializeToString())(*inputs[:1])
    for found, expected in zip(results if isinstance(results, tuple) else [results], outputs, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected)
        else:
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)
