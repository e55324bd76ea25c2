"""Nodes that are read as other arithmetic than the file's, against ONNX Runtime."""

import numpy as np
import pytest

from mstrain import Model
from tests.formats.onnx.files import assert_near, load, model_of, normal, run_file, run_onnxruntime

X = normal(2, 3, 4, 4)
FILTER = {"w": normal(3, 3, 3, 3), "b": normal(3)}
CONV = "y = com.microsoft.FusedConv<pads = [1, 1, 1, 1], activation = "
GEMM = "m = Flatten(x) y = com.microsoft.FusedGemm<transB = 1, activation = "
ASSIGNMENT = """mask = Less(m, zero) found = NonZero(mask) at = Transpose(found) picked = GatherND(x, at)
    shape = Shape(picked) values = Expand(fill, shape) y = ScatterND(x, at, values)"""
NUMBERS = {"zero": np.float32(0), "fill": np.float32(7)}


@pytest.mark.parametrize(
    ("nodes", "tensors"),
    [
        (CONV + '"Relu">(x, w, b, x)', FILTER),
        (CONV + '"Clip", activation_params = [0.0, 6.0]>(x, w, b)', FILTER),
        (CONV + '"HardSigmoid", activation_params = [0.1, 0.4]>(x, w, b)', FILTER),
        (GEMM + '"LeakyRelu", activation_alpha = 0.2>(m, w, b)', {"w": normal(3, 48), "b": normal(3)}),
        ("y = com.microsoft.FusedMatMul<alpha = 0.5, transA = 1>(x, w)", {"w": normal(4, 5)}),
        ("y = com.microsoft.FusedMatMul<transB = 1, transBatchA = 1, transBatchB = 1>(x, x)", {}),
        ("y = com.microsoft.QuickGelu(x)", {}),
        ("m = Identity(x)" + ASSIGNMENT, NUMBERS),
        ("m = ReduceMean<keepdims = 0>(x, axes)" + ASSIGNMENT, NUMBERS | {"axes": [2, 3]}),
    ],
)
def test_results(nodes, tensors):
    model = model_of(f"(float[N, 3, 4, 4] x) => (y) {{ {nodes} }}", **tensors)
    assert_near(run_file(load(model), X)[0], run_onnxruntime(model, X, optimize=False)[0])


@pytest.mark.parametrize("mask", ["", "mask", "lengths"])
def test_an_optimised_encoder(mask):
    model = model_of(
        f"""(int32[N, T] ids, int32[N, T] mask) => (y) {{
            x, lengths = com.microsoft.EmbedLayerNormalization(ids, mask, words, places, kinds, scale, offset, mask)
            y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 6]>(x, w, b, "{mask}") }}""",
        **{name: normal(rows, 4) for name, rows in (("words", 9), ("places", 7), ("kinds", 2))},
        **{"scale": normal(4), "offset": normal(4, seed=1), "w": normal(4, 14), "b": normal(14)},
    )
    inputs = np.int32([[1, 8, 2], [3, 3, 0]]), np.int32([[1, 1, 1], [1, 1, 0]])
    assert_near(run_file(load(model), *inputs)[0], run_onnxruntime(model, *inputs)[0])


def test_a_loop_on_a_counter_loads_again_after_export(tmp_path):
    source = model_of(
        """(float[N, T] x) => (float[T, N] y) {
            shape = Shape(x) steps = Gather(shape, one) start = Less(zero, steps)
            last, y = Loop("", start, zero) <body = body (int64 n, bool go, int64 i) => (bool on, int64 j, float[N] z) {
                z = Gather<axis = 1>(x, i) j = Add(i, one) on = Less(j, steps) }> }""",
        zero=0,
        one=1,
    )
    Model.load(source.SerializeToString()).export(tmp_path / "m.onnx")
    assert_near(Model.load(tmp_path / "m.onnx")(normal(2, 5)), normal(2, 5).T)
