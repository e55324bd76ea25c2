"""A branch that is not taken need not suit the input. ONNX Runtime and gradients worked by hand are the judges."""

import numpy as np
import pytest

from mstrain import Model, ModelError
from tests.formats.export_cases import BRANCHES
from tests.formats.onnx.files import assert_near, model_of, normal, run_onnxruntime

RATES = BRANCHES["a network for each rate"]
HIGH, LOW = RATES.batches
CHOICE = """y = If (high) <
    then_branch = high_rate () => (float[N, 1] a) { a = MatMul (x, wide) },
    else_branch = low_rate () => (float[N, 1] b) { b = MatMul (x, narrow) }>"""
WEIGHTS = {"wide": normal(8, 1), "narrow": normal(4, 1)}


def loaded(text, **tensors):
    source = model_of(text, **tensors)
    return source, Model.load(source.SerializeToString())


@pytest.mark.parametrize("name", BRANCHES)
def test_each_way_predicts_in_any_order(name):
    case = BRANCHES[name]
    model = case.model()
    for arrays in [*case.batches, *case.batches[::-1]]:
        found, expected = model(*arrays), case.expected(arrays)
        for one, other in zip(found if expected[1:] else [found], expected, strict=True):
            assert_near(one, other)


def test_a_taken_branch_that_does_not_suit_is_named():
    with pytest.raises(ModelError, match=r"'b' \(MatMul\)"):
        RATES.model()(HIGH[0], LOW[1])


def test_a_condition_that_weights_lead_to():
    text = f"""(float[N, T] x, float[N, 2] hint) => (float[N, 1] y) {{
        votes = MatMul (hint, gate) total = ReduceSum <keepdims = 0> (votes) high = Greater (total, zero) {CHOICE} }}"""
    source, model = loaded(text, gate=np.ones((2, 1), np.float32), zero=np.float32(0), **WEIGHTS)
    hint = np.ones((2, 2), np.float32)
    for arrays in ((normal(2, 8), hint), (normal(2, 4), -hint)):
        assert_near(model(*arrays), run_onnxruntime(source, *arrays)[0])
    model.set_weights({"gate": -np.ones((2, 1), np.float32)})
    assert_near(model(normal(2, 4), hint), normal(2, 4) @ WEIGHTS["narrow"])


def test_a_model_of_fixed_shapes_with_a_branch_that_never_suits(tmp_path):
    _, model = loaded(f"(float[2, 8] x, bool high) => (float[2, 1] y) {{ {CHOICE} }}", **WEIGHTS)
    arrays = normal(2, 8), np.array(True)
    model.export(tmp_path / "out.onnx")
    for found in (model(*arrays), run_onnxruntime(tmp_path / "out.onnx", *arrays)[0]):
        assert_near(found, normal(2, 8) @ WEIGHTS["wide"])


def test_a_setting_decides_a_branch_inside_a_loop():
    text = f"""(float[N, T] x, bool high) => (float[2, N, 1] all) {{
        all = Loop (two, yes) <body = step (int64 i, bool going) => (bool again, float[N, 1] y) {{
            again = Identity (going) {CHOICE} }}> }}"""
    source, model = loaded(text, two=np.int64(2), yes=np.array(True), **WEIGHTS)
    for arrays in ((normal(3, 8), np.array(True)), (normal(3, 4), np.array(False))):
        assert_near(model(*arrays), run_onnxruntime(source, *arrays)[0])


def test_only_the_taken_branch_trains():
    """As in PyTorch, decay and momentum leave a weight alone in a step that does not use it."""
    model = RATES.model()
    model.compile("adamw", "mse")
    for arrays, taken, other in ((HIGH, "wide", "narrow"), (LOW, "narrow", "wide")):
        before, x = model.get_weights(), arrays[0]
        y = np.ones((len(x), 1), np.float32)
        gradients = model.gradients(arrays, y)
        assert_near(gradients[taken], 2 * x.T @ (x @ before[taken] - y) / len(x))
        assert not gradients[other].any()
        model.train_step(arrays, y)
        moved = {name for name, values in model.get_weights().items() if not np.array_equal(values, before[name])}
        assert moved == {taken}


def test_batches_of_one_shape_take_their_own_branches():
    """Also where a frozen branch's features are cached."""
    text = """(float[N, 256] x, bool high) => (float[N, 1] y) {
        picked = If (high) <
            then_branch = one () => (float[N, 256] a) { a = MatMul (x, first) },
            else_branch = other () => (float[N, 256] b) { b = MatMul (x, second) }>
        features = Tanh (picked) y = MatMul (features, head) }"""
    weights = {"first": normal(256, 256) / 16, "second": normal(256, 256, seed=1) / 16, "head": normal(256, 1) / 16}
    model, x, y = loaded(text, **weights)[1], normal(64, 256), np.zeros((64, 1), np.float32)
    model.compile("sgd", "mse", trainable="head", learning_rate=0.0)
    history = model.fit([((x, np.array(high)), y) for high in (True, False)], epochs=2, verbose=False)
    losses = [np.square(np.tanh(x @ weights[name]) @ weights["head"]).mean() for name in ("first", "second")]
    np.testing.assert_allclose(history["loss"], [np.mean(losses)] * 2, 1e-4)


def test_arrays_are_cut_into_batches_beside_a_setting():
    model, x = RATES.model(), normal(70, 4)
    y = x @ np.float32([[1], [2], [3], [4]])
    assert_near(model.predict((x, LOW[1])), x @ WEIGHTS["narrow"])
    model.compile("sgd", "mse", learning_rate=0.2)
    model.fit((x, LOW[1]), y, epochs=15, validation_split=0.2, verbose=False)
    assert model.evaluate((x, LOW[1]), y, verbose=False)["loss"] < 1e-3
