"""Making ONNX models for tests, and judging results."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from mstrain.formats.onnx import read
from mstrain.graph import narrow
from mstrain.passes.specialize import specialize
from tests.helpers import run_graph


def model_of(text, opset=18, **tensors):
    """A model from ONNX's text syntax, with `tensors` as initialisers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} main {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in tensors.items())
    return model


def load(model, folder=None):
    return read(model.SerializeToString(), folder)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def run_file(file, *arrays):
    outputs = run_graph(specialize(file.graph, [np.shape(array) for array in arrays]), *map(narrow, arrays))
    return [output.astype(spec.dtype) for output, spec in zip(outputs, file.outputs, strict=True)]


def run_onnxruntime(model, *arrays, optimize=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {spec.name: np.asarray(x) for spec, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_near(found, expected, tolerance=1e-4):
    """Within `tolerance` of the largest expected value."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected.astype(float)).max(initial=0))
